"""The backend for ONNX Runtime."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from torch import Tensor, nn

from halka.backends.backend import Backend, ExportInfo, ExportOptions, Optimum, Storage
from halka.backends.memory import Memory, memory_of
from halka.backends.onnx.export import DIALECT, export_onnx
from halka.backends.onnx.file import OnnxFile
from halka.backends.onnx.kv_cache import export_decoder, export_generating
from halka.backends.onnx.optimum import settings_for
from halka.backends.onnx.profile import profile_layers
from halka.backends.onnx.target import TARGET, fits_blocked_kernel, gathers_packed
from halka.backends.onnx.timing import timings
from halka.backends.onnx.usage import ANY_FILE, usage_lines
from halka.backends.runner import LIKE_UNCACHED, InputShapes, LayerRun, LibraryRunner
from halka.backends.timing import Timings
from halka.backends.usage import Preparation
from halka.calibration import Batch
from halka.graph.kv_cache import Step, before_last, generates, stepping
from halka.layers import BlockStore
from halka.numerics import Format
from halka.scratch import scratch_folder

# Bytes beside the codes: for each output, a scale and a bias; for packed codes, the nodes that unpack them.
_FOR_AN_OUTPUT = {"linear": 8, "conv": 13, "depthwise": 13, "embedding": 4, "other": 8}
_FOR_UNPACKING = 1200


def model_files(path: Path) -> list[Path]:
    """An ONNX file and the external data files that it names."""
    graph = onnx.load(path, load_external_data=False).graph
    names = {ExternalDataInfo(tensor).location for tensor in graph.initializer if uses_external_data(tensor)}
    return [path, *(path.parent / name for name in sorted(names))]


class OnnxRunner(LibraryRunner):
    @cached_property
    def opened(self) -> OnnxFile:
        return OnnxFile(self.path, self.threads)

    @cached_property
    def files(self) -> list[Path]:
        return model_files(self.path)

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        shapes = self.shapes(Batch({}))
        kinds = {arg.name: arg.type for arg in self.opened.session.get_inputs() if arg.name in shapes}
        return {name: torch.float32 if "float" in kind else torch.int64 for name, kind in kinds.items()}

    @property
    def caches(self) -> bool:
        return self.opened.caches

    def shapes(self, example: Batch) -> InputShapes:
        return LIKE_UNCACHED if self.opened.caches else self.opened.shapes

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        return self.opened(batch.tensors)

    def timed(self, batch: Batch) -> Callable[[], object]:
        return partial(self.opened.session.run, None, self.opened.feed(batch.tensors))

    def timed_step(self, batch: Batch) -> Callable[[], object] | None:
        if not self.opened.caches:
            return None
        before, last = before_last(batch.tensors)
        past: dict[str, np.ndarray] = {}
        self.opened.decoder(past)(before)
        return partial(self.opened.session.run, None, self.opened.feed(last, past))

    def steps(self, batch: Batch) -> Step | None:
        return stepping(self.opened.decoder(), batch.tensors) if self.opened.caches else None

    def memory(self, batch: Batch) -> Memory | None:
        with scratch_folder() as scratch:
            arrays = scratch / "feed.npz"
            np.savez(arrays, *self.opened.feed(batch.tensors).values())
            self.close()  # or the file would be in memory twice
            return memory_of(Path(__file__).with_name("probe.py"), self.path, arrays, self.threads or 0)

    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        self.close()  # it is opened anew, with the profiler on
        return profile_layers(self.path, batch.tensors, self.threads, layers)

    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> str:
        return usage_lines(self.opened, self.path.name, batch, prepared, ending)


class OnnxBackend(Backend):
    target, usage, kv_cache = TARGET, ANY_FILE, True
    halves = "encoder_model.onnx", "decoder_model_merged.onnx"
    optimum = Optimum("optimum.onnxruntime", "ORT")

    @property
    def label(self) -> str:
        return f"ONNX Runtime {onnxruntime.__version__}"

    @property
    def versions(self) -> dict[str, str]:
        return {module.__name__: module.__version__ for module in (onnx, onnxruntime)}

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        cache = options.cache
        if cache is None:
            cache = any(isinstance(module, BlockStore) for module in model.modules())
        return (
            export_decoder(DIALECT, model, path)
            if cache
            else export_onnx(model, path, example, options.forward)
        )

    def write_generating(self, model: nn.Module, folder: Path, example: Batch) -> list[ExportInfo]:
        return export_generating(DIALECT, model, folder, self.halves, example)

    def settings_for(self, folder: Path, model: nn.Module) -> dict[str, Any]:
        if not (generates(model) and (path := self.path_in(folder)).is_file()):
            return {}
        return settings_for(model.config, onnx.load(path, load_external_data=False).graph.input)

    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> OnnxRunner:
        return OnnxRunner(path, threads)

    def timings(self, machine: str, threads: int) -> Timings:
        return timings(machine, threads)

    def storage(self, grid: Format, role: str, activations: str | None, columns: int) -> Storage:
        blocked = activations == "dynamic" and fits_blocked_kernel(grid)
        packed = blocked or (role == "embedding" and gathers_packed(grid, columns))
        each = grid.bits / 8 + ((2.5 if packed else 3) / grid.group_size if grid.group_size else 0)
        # It holds the file's bytes and, unless a kernel reads them packed, each step of widening the weights.
        widened = 0 if packed or role == "embedding" else 8 * (not activations) + 8 * (grid.bits < 8)
        return Storage(each, each + widened, _FOR_AN_OUTPUT[role], _FOR_UNPACKING * (grid.bits < 8))
