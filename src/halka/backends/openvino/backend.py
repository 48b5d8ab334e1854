"""The backend for OpenVINO."""

import json
from collections.abc import Callable, Collection
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.backends.backend import Backend, ExportInfo, ExportOptions, Optimum, Storage
from halka.backends.memory import Memory, memory_of
from halka.backends.onnx.editing import export_edited
from halka.backends.onnx.export import export_traced
from halka.backends.onnx.kv_cache import export_decoder, export_generating
from halka.backends.openvino.export import AXES_KEY, DIALECT
from halka.backends.openvino.file import IN_FLOAT32, OpenVinoFile, core, library
from halka.backends.openvino.profile import profile_layers
from halka.backends.openvino.target import TARGET, packs
from halka.backends.openvino.timing import timings
from halka.backends.runner import LIKE_UNCACHED, InputShapes, LayerRun, LibraryRunner
from halka.backends.timing import Timings
from halka.backends.usage import Preparation, numpy_inputs, script
from halka.calibration import Batch
from halka.errors import ExportError
from halka.graph.kv_cache import MASK, Step, before_last, stepping
from halka.lifting import OnnxModel
from halka.numerics import Format
from halka.scratch import scratch_folder
from halka.tasks import Task

_LOAD = [
    f"settings = {IN_FLOAT32!r}  # or a CPU that has bf16 would compute in that",
    f"model = openvino.compile_model({TARGET.file_name!r}, 'CPU', settings)",
]
_FOR_A_LAYER = 8000  # bytes of XML


class OpenVinoRunner(LibraryRunner):
    @cached_property
    def opened(self) -> OpenVinoFile:
        return OpenVinoFile(self.path, self.threads)

    @cached_property
    def holding(self) -> OpenVinoFile:
        return OpenVinoFile(self.path, self.threads, held=self.held)

    @property
    def files(self) -> list[Path]:
        return [self.path, self.path.with_suffix(".bin")]

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        shapes = self.shapes(Batch({}))
        ports = ((name, port) for name, port in self.opened.inputs.items() if name in shapes)
        return {name: torch.float32 if port.element_type.is_real() else torch.int64 for name, port in ports}

    @property
    def caches(self) -> bool:
        return self.opened.caches

    def shapes(self, example: Batch) -> InputShapes:
        graph = core().read_model(str(self.path))
        return LIKE_UNCACHED if graph.get_sinks() else json.loads(graph.get_rt_info(AXES_KEY).astype(str))

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        return (self.holding if self.held else self.opened)(batch.tensors)

    def timed(self, batch: Batch) -> Callable[[], object]:
        request = self.opened.request
        infer = partial(request.infer, self.opened.feed(batch.tensors), share_inputs=True)
        return (lambda: (request.reset_state(), infer())) if self.opened.caches else infer

    def timed_step(self, batch: Batch) -> Callable[[], object] | None:
        """A state cannot be wound back, so each call has one more token before it."""
        if not self.opened.caches:
            return None
        before, last = before_last(batch.tensors)
        (decode := self.opened.decoder(self.opened.compiled.create_infer_request()))(before)

        def step() -> None:
            decode(last)
            last[MASK] = F.pad(last[MASK], (0, 1), value=1)

        return step

    def steps(self, batch: Batch) -> Step | None:
        return stepping(self.opened.decoder(), batch.tensors) if self.opened.caches else None

    def memory(self, batch: Batch) -> Memory | None:
        with scratch_folder() as scratch:
            np.savez(arrays := scratch / "feed.npz", *self.opened.feed(batch.tensors).values())
            self.close()
            return memory_of(Path(__file__).with_name("probe.py"), self.path, arrays, self.threads or 0)

    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        self.close()  # it is opened anew, with the counters on
        return profile_layers(self.path, batch.tensors, self.threads, layers)

    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> str | None:
        if self.opened.caches:
            return None
        feed = self.opened.feed(batch.tensors)
        imports, lines, inputs, _ = numpy_inputs(feed, prepared)
        entries = [f"    {name!r}: {inputs[name]}," for name in feed]
        body = [*_LOAD, *lines, "output = model({", *entries, "})[0]", *ending]
        return script(["import openvino", *imports], body)


class OpenVinoBackend(Backend):
    target, kv_cache, takes_onnx, process_seconds = TARGET, True, True, 2.0
    halves = "openvino_encoder_model.xml", "openvino_decoder_model.xml"
    optimum = Optimum("optimum.intel", "OV", {"ov_config": IN_FLOAT32})
    usage = script(
        ["import openvino"], [*_LOAD, "print(model.inputs)", "# outputs = model({name: array, ...})"]
    )

    @property
    def label(self) -> str:
        return f"OpenVINO {self.versions.get('openvino', '')}"

    @property
    def versions(self) -> dict[str, str]:
        try:
            return {"openvino": version("openvino")}
        except PackageNotFoundError:
            return {}

    def start(self, threads: int) -> int:
        library()
        return threads

    def names_for(self, task: Task | None) -> list[str]:
        return [Path(name).stem + suffix for name in super().names_for(task) for suffix in (".xml", ".bin")]

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        library()
        if (weights := path.with_suffix(".bin")).exists() and not path.exists():
            raise ExportError(
                f"{path.name} keeps its weights in {weights}, which is taken. Use another name."
            )
        if isinstance(model, OnnxModel):
            return export_edited(DIALECT, model, path, example, options)
        if options.cache:
            return export_decoder(DIALECT, model, path)
        return export_traced(DIALECT, model, path, example, options.forward)

    def write_generating(self, model: nn.Module, folder: Path, example: Batch) -> list[ExportInfo]:
        return export_generating(DIALECT, model, folder, self.halves, example)

    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> OpenVinoRunner:
        return OpenVinoRunner(path, threads)

    def timings(self, machine: str, threads: int) -> Timings:
        return timings(machine, threads)

    def storage(self, grid: Format, role: str, activations: str | None, columns: int) -> Storage:
        """The file is mapped, and a kernel keeps a copy of what it reads, in a layout of its own."""
        if role == "embedding":  # of which only the scales are read whole
            each = grid.bits / 8 + (3 / grid.group_size if grid.group_size else 0)
            return Storage(each, 5 / (grid.group_size or columns), 4, _FOR_A_LAYER)
        each = grid.bits / 8 + (2.5 / grid.group_size if grid.group_size else 0)
        if activations and not grid.group_size:
            copy = 2.0 if grid.bits < 8 else 1.0
        else:
            copy = each if role == "linear" and packs(grid, columns) else 8
        return Storage(each, each + copy, 12, _FOR_A_LAYER)
