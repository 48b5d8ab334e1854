"""What the exporters that trace a model have in common."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import Batch, Forward, run_checked, to_batch
from halka.errors import ExportError, brief
from halka.graph import (
    Shapes,
    StaticModel,
    named_outputs,
    probe_shapes,
    signature_of,
    tensors_of,
    without_cache,
)

NO_TENSOR_IN = "The example gives the model no tensor. With forward=, it must call the model itself."
NO_TENSOR_OUT = "The model returns no tensor."


def in_float32(model: nn.Module) -> nn.Module:
    """Move a working copy to the CPU and to float32, as the runtimes compute. Compressed weights stay."""
    if isinstance(model, StaticModel):
        model.compute_in_float32()
    return model.cpu().float()


def example_batch(model: nn.Module, example: Any, forward: Forward | None) -> Batch:
    if example is None:
        raise ExportError(
            "This file is traced on an example. Pass one batch: halka.export(model, path, batch)."
        )
    batch = to_batch(model, example, forward).map(on_cpu_as_float32)
    if not tensors_of(batch.inputs):
        raise ExportError(NO_TENSOR_IN)
    if not named_outputs(run_checked(model, batch, 1)):
        raise ExportError(NO_TENSOR_OUT)
    return batch


def probe_example(model: nn.Module, example: Any, forward: Forward | None) -> tuple[Shapes, list[str]]:
    """The example's free axes, and any note on how it was read."""
    batch = example_batch(model, example, forward)
    note = "The example's last item was taken for a label. If it is an input, give a dict by argument name."
    doubtful = isinstance(example, list | tuple) and batch.label is not None and _has_room(model, batch)
    return probe_shapes(model, without_cache(model, batch.inputs)), [note] * doubtful


def _has_room(model: nn.Module, batch: Batch) -> bool:
    return len(signature_of(model).parameters) > len(batch.inputs)


def on_cpu_as_float32(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)


def without_locals(failure: Exception) -> Exception:
    """For one that is kept while the export is tried again.

    Its frames would keep the graph and the opened file, and Windows cannot write over a mapped file.
    """
    cause: BaseException | None = failure
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__
    return failure


def explained(failure: Exception, format: str) -> ExportError:
    if isinstance(failure, ExportError):
        return ExportError(str(failure))
    cause: BaseException = failure
    while cause.__cause__ is not None:
        cause = cause.__cause__
    hint = " Its control flow depends on tensor values, which a graph cannot hold." * (
        "Guard" in brief(cause)
    )
    return ExportError(f"The model cannot be exported to {format}.{hint} ({brief(cause)})")


def explained_all(failures: Sequence[Exception], format: str) -> ExportError:
    """The first attempt has the most free axes, and the last the fewest."""
    first, last = (str(explained(each, format)) for each in (failures[0], failures[-1]))
    return ExportError(first if first == last else f"{first} With fewer free axes: {last}")
