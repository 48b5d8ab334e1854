"""Writing a checkpoint, and loading it back before letting it stand."""

from pathlib import Path

import torch
from torch import Tensor, nn

from halka.backends.backend import ExportInfo
from halka.backends.tracing import NO_TENSOR_IN, NO_TENSOR_OUT
from halka.calibration import Batch
from halka.calibration.calling import on_cpu, run_module
from halka.checkpoint import load_checkpoint, save_checkpoint
from halka.errors import CheckpointError, ExportError
from halka.files import staged_file
from halka.graph import named_outputs, same_outputs, tensors_of
from halka.kernels import unannounced


def export_checkpoint(model: nn.Module, path: Path, example: Batch, architecture: nn.Module) -> ExportInfo:
    if not tensors_of(example.inputs):
        raise ExportError(NO_TENSOR_IN)
    if not (expected := _outputs(on_cpu(model), example)):
        raise ExportError(NO_TENSOR_OUT)
    with staged_file(path) as scratch:
        save_checkpoint(model, scratch)
        try:
            found = _outputs(load_checkpoint(scratch, architecture), example)
        except CheckpointError as error:
            why = str(error).replace(str(scratch), "It")
            raise ExportError(
                f"The checkpoint does not load on the model that was given. {why} If that model is "
                "quantized already, start from the float one."
            ) from error
        if not same_outputs(found, expected):
            raise ExportError(
                "Loaded back, the checkpoint does not answer like the model. The model may keep state "
                "outside its parameters and buffers, or change them when it is called."
            )
    return ExportInfo([path], max(map(_error, found.values(), expected.values())), [], {})


def _outputs(model: nn.Module, example: Batch) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]), unannounced():
        torch.manual_seed(0)  # stochastic rounding must draw the same in both models
        return named_outputs(run_module(model, example))


def _error(found: Tensor, exact: Tensor) -> float:
    found, exact = (x.double().nan_to_num(0, 0, 0) for x in (found, exact))
    return float((found - exact).norm() / exact.norm().clamp(min=1e-30))
