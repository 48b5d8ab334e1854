"""The backend for ExecuTorch."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halka.backends.backend import Backend, ExportInfo, ExportOptions, Storage
from halka.backends.executorch import library
from halka.backends.executorch.export import export_pte
from halka.backends.executorch.profile import profile_layers
from halka.backends.executorch.program import NAME, Program, use_threads
from halka.backends.executorch.support import stored_bits
from halka.backends.executorch.target import TARGET
from halka.backends.executorch.timing import timings
from halka.backends.memory import Memory, memory_of
from halka.backends.runner import InputShapes, LayerRun, LibraryRunner
from halka.backends.timing import Timings
from halka.backends.usage import Preparation, script, torch_inputs
from halka.calibration import Batch
from halka.numerics import Format
from halka.scratch import scratch_folder

_IMPORT = "from executorch.runtime import Runtime"
_LOAD = ["program = Runtime.get().load_program('model.pte')", "forward = program.load_method('forward')"]
_FOR_A_LAYER = 900  # bytes of the graph


class PteRunner(LibraryRunner):
    @cached_property
    def opened(self) -> Program:
        return Program(self.path, self.threads)

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {name: getattr(torch, given.dtype) for name, given in self.opened.interface.inputs.items()}

    @property
    def longest(self) -> int | None:
        tokens = self.opened.interface.inputs.get("input_ids")
        return tokens.most[-1] if tokens else None

    @property
    def longest_answer(self) -> int | None:
        tokens = self.opened.interface.inputs.get("decoder_input_ids")
        return tokens.most[-1] if tokens else None

    @property
    def notes(self) -> list[str]:
        return [f"The file takes {self.opened.limits}. --batch-size and --seq-len set those bounds."]

    def shapes(self, example: Batch) -> InputShapes:
        return {
            name: ["batch" if dim == given.batch else size for dim, size in enumerate(given.most)]
            for name, given in self.opened.interface.inputs.items()
        }

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        return self.opened.in_parts(batch.tensors)

    def timed(self, batch: Batch) -> Callable[[], object]:
        return partial(self.opened.forward, self.opened.feed(batch.tensors))

    def memory(self, batch: Batch) -> Memory | None:
        """Not the whole process's. That is mostly PyTorch, which the Python package loads and no app does."""
        with scratch_folder() as scratch:
            torch.save(self.opened.feed(batch.tensors), feed := scratch / "feed.pt")
            found = memory_of(Path(__file__).with_name("probe.py"), self.path, feed, self.threads or 0)
        return None if found is None else Memory(None, found.working)

    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        return profile_layers(self.path, batch.tensors, self.threads, layers)

    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> str:
        imports, lines, tensors, _ = torch_inputs(batch, prepared)
        feed = [f"    {tensors[name]}.to({dtype}).contiguous()," for name, dtype in self.dtypes.items()]
        body = [*_LOAD, *lines, "output = forward.execute([", *feed, "])[0]", *ending]
        return script(["import torch", _IMPORT, *imports], body)


class ExecuTorchBackend(Backend):
    target, bounded, process_seconds = TARGET, True, 8.0
    usage = script([_IMPORT], [*_LOAD, "# outputs = forward.execute([tensor, ...])"])

    @property
    def label(self) -> str:
        return f"{NAME} {library.installed_version()} (XNNPACK)"

    @property
    def versions(self) -> dict[str, str]:
        return {"executorch": found} if (found := library.installed_version()) else {}

    def start(self, threads: int) -> int:
        return use_threads(threads)

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        return export_pte(model, path, example, options.extent, options.forward)

    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> PteRunner:
        return PteRunner(path, threads)

    def timings(self, machine: str, threads: int) -> Timings:
        return timings(machine, threads)

    def storage(self, grid: Format, role: str, activations: str | None, columns: int) -> Storage:
        if role == "embedding" and not grid.scaled:
            return Storage(grid.bits / 8, grid.bits / 8, 0)
        if role != "embedding" and not activations:
            return Storage(4, 4, 4, _FOR_A_LAYER)
        for_a_group = (2 if grid.symmetric else 3) / grid.group_size if grid.group_size else 0
        each = stored_bits(grid.bits, role) / 8 + for_a_group
        return Storage(each, each, 4 * (not grid.group_size) + 4 * (role != "embedding"), _FOR_A_LAYER)
