"""The backend for PyTorch with halka's kernels. The file is the checkpoint."""

import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halka.backends.backend import Backend, ExportInfo, ExportOptions, Storage
from halka.backends.dummy_layers import dummy_layer
from halka.backends.memory import Memory, memory_of
from halka.backends.pytorch.export import export_checkpoint
from halka.backends.pytorch.profile import profile_layers
from halka.backends.pytorch.target import TARGET
from halka.backends.runner import InputShapes, LayerRun, LibraryRunner
from halka.backends.timing import Product, Timings, each_alone, median_ms
from halka.backends.usage import Preparation, script, torch_inputs
from halka.calibration import Batch
from halka.calibration.calling import cached_steps, inputs_on_cpu, run_module, timed_call, torch_threads
from halka.checkpoint import checkpoint_in, load_checkpoint, read_plan
from halka.graph import map_tensors, named_outputs, probe_shapes, signature_of
from halka.graph.kv_cache import Step
from halka.kernels import chosen, slow_text, unannounced
from halka.numerics import Format
from halka.progress import say
from halka.scratch import scratch_folder

_OWN_MODEL = "model = halka.load('.', architecture)  # the original model, with any weights"
ANY_FILE = script(["import halka"], [_OWN_MODEL])
_VERSION = 1  # of the layers that are timed; tables of another are not read


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def usage_lines(
    model: nn.Module, rebuilds: bool, batch: Batch, prepared: Preparation | None, ending: list[str]
) -> str:
    """`rebuilds` says that the checkpoint describes its own architecture."""
    imports, lines, tensors, _ = torch_inputs(batch, prepared)
    kinds = {each.kind for each in signature_of(model).parameters.values()}
    named = kinds.isdisjoint({Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL})
    inputs = map_tensors(batch.inputs, lambda name, _: _Code(tensors[name]))
    body = [
        "model = halka.load('.')" if rebuilds else _OWN_MODEL,
        *lines,
        "with torch.no_grad():",
        "    output = model(",
        *(f"        {f'{name}=' * named}{value!r}," for name, value in inputs.items()),
        "    )" + _path_to_first(run_module(model, batch)),
        *ending,
    ]
    return script(["import halka", "import torch", *imports], body)


def _path_to_first(output: Any) -> str:
    """What picks the first tensor out of a model's output."""
    if isinstance(output, Tensor):
        return ""
    if isinstance(output, Mapping | list | tuple):
        items = output.items() if isinstance(output, Mapping) else enumerate(output)
        steps = {f"[{key!r}]": item for key, item in items}
    else:
        steps = {f".{key}": item for key, item in vars(output).items()}
    return next(step + _path_to_first(item) for step, item in steps.items() if named_outputs(item))


@dataclass(eq=False)
class TorchRunner(LibraryRunner):
    architecture: nn.Module

    @cached_property
    def opened(self) -> nn.Module:
        return load_checkpoint(self.path, self.architecture)

    def shapes(self, example: Batch) -> InputShapes:
        shapes: InputShapes = {name: list(x.shape) for name, x in example.tensors.items()}
        for number, axis in enumerate(probe_shapes(self.opened, inputs_on_cpu(self.opened, example)).axes):
            for name, dim in axis.members:
                shapes[name][dim] = "batch" if number == axis.members[0][1] == 0 else f"axis_{number}"
        return shapes

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        with torch_threads(self.threads):
            return named_outputs(run_module(self.opened, batch))

    def timed(self, batch: Batch) -> Callable[[], object]:
        return timed_call(self.opened, batch)

    def steps(self, batch: Batch) -> Step | None:
        return cached_steps(self.opened, batch, self.threads)

    def memory(self, batch: Batch) -> Memory | None:
        with scratch_folder() as scratch:
            given = scratch / "given.pt"
            try:
                torch.save((self.architecture, inputs_on_cpu(self.architecture, batch)), given)
            except Exception:  # a class or a hook that only this process has
                return None
            probe, threads = Path(__file__).with_name("probe.py"), self.threads or torch.get_num_threads()
            return memory_of(probe, self.path, given, threads, *sys.path)

    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        with torch_threads(self.threads):
            return profile_layers(self.opened, batch, layers)

    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> str:
        rebuilds = read_plan(self.path)["ledger"]["origin"] is not None
        return usage_lines(self.opened, rebuilds, batch, prepared, ending)


class TorchBackend(Backend):
    target, usage, eager, process_seconds = TARGET, ANY_FILE, True, 10.0
    standalone = False

    @property
    def label(self) -> str:
        found = chosen()
        return f"PyTorch {torch.__version__} ({'no' if isinstance(found, str) else found.name} kernels)"

    @property
    def versions(self) -> dict[str, str]:
        found = {"torch": str(torch.__version__)}
        with suppress(PackageNotFoundError):
            found["numba"] = version("numba")
        return found

    @property
    def handicap(self) -> str | None:
        found = chosen()
        return slow_text(found) if isinstance(found, str) else None

    def start(self, threads: int) -> int:
        if self.handicap:  # the report says so too, but only after minutes
            say(f"Note: {self.handicap}")
        return threads

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        assert options.original is not None
        return export_checkpoint(model, path, example, options.original)

    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> TorchRunner:
        assert original is not None
        return TorchRunner(path, threads, original)

    def path_in(self, folder: Path) -> Path:
        return checkpoint_in(folder)

    def timings(self, machine: str, threads: int) -> Timings:
        return timings((machine, self.label, self.versions, version("halka")), threads)

    def storage(self, grid: Format, role: str, activations: str | None, columns: int) -> Storage:
        # A group has a scale of 2 bytes and a zero point of 1; otherwise each output has a scale of 4.
        for_a_group = 3 / grid.group_size if grid.group_size else 0
        scale = (4 + (not grid.symmetric)) * (grid.scaled and not grid.group_size)
        each = grid.bits / 8 + for_a_group
        packed = 0 if role == "embedding" else 1 if activations else each
        return Storage(each, each + packed, scale + 4 * (role != "embedding"))


def timings(machine: object, threads: int) -> Timings:
    return Timings((_VERSION, machine, threads), _as_run, each_alone(partial(_measure, threads=threads)))


def _as_run(product: Product) -> Product:
    """Narrow integers are widened when they are packed."""
    return product._replace(weights="int8") if product.compute in ("static", "dynamic") else product


def _measure(product: Product, threads: int) -> float:
    with torch.no_grad(), torch_threads(threads), unannounced():
        layer, x = dummy_layer(product, TARGET)
        return median_ms(partial(layer, x))
