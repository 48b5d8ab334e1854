"""The backend for ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from torch import nn

from halka.backends.backend import Backend, ExportInfo, ExportOptions, Optimum, Storage
from halka.backends.onnx.editing import export_edited
from halka.backends.onnx.export import DIALECT, export_traced
from halka.backends.onnx.kv_cache import export_decoder, export_generating
from halka.backends.onnx.optimum import settings_for
from halka.backends.onnx.original import OriginalRunner
from halka.backends.onnx.runner import OnnxRunner
from halka.backends.onnx.target import TARGET, fits_blocked_kernel, gathers_packed
from halka.backends.onnx.timing import timings
from halka.backends.onnx.usage import ANY_FILE
from halka.backends.runner import Runner
from halka.backends.timing import Timings
from halka.calibration import Batch
from halka.graph.kv_cache import generates
from halka.layers import BlockStore
from halka.lifting import OnnxModel, is_as_lifted
from halka.numerics import Format
from halka.tasks import Task

# Bytes beside the codes: for each output, a scale and a bias; for packed codes, the nodes that unpack them.
_FOR_AN_OUTPUT = {"linear": 8, "conv": 13, "depthwise": 13, "embedding": 4, "other": 8}
_FOR_UNPACKING = 1200


class OnnxBackend(Backend):
    target, usage, kv_cache, takes_onnx = TARGET, ANY_FILE, True, True
    halves = "encoder_model.onnx", "decoder_model_merged.onnx"
    optimum = Optimum("optimum.onnxruntime", "ORT")

    @property
    def label(self) -> str:
        return f"ONNX Runtime {onnxruntime.__version__}"

    @property
    def versions(self) -> dict[str, str]:
        return {module.__name__: module.__version__ for module in (onnx, onnxruntime)}

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        if isinstance(model, OnnxModel):
            return export_edited(DIALECT, model, path, example, options)
        cache = options.cache
        if cache is None:
            cache = any(isinstance(module, BlockStore) for module in model.modules())
        if cache:
            return export_decoder(DIALECT, model, path)
        return export_traced(DIALECT, model, path, example, options.forward)

    def export_reference(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> Callable[[], Runner]:
        opens = super().export_reference(task, model, folder, example, options)
        if is_as_lifted(model):
            return partial(OriginalRunner, model.lifted.path, options.threads, self.path_in(folder))
        return opens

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
