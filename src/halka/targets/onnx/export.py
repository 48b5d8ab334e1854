"""Exporting a model: trace, tune, lower, write, and run the file before letting it stand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from halka.calibration import Forward, run_checked, to_batch
from halka.errors import ExportError, brief
from halka.files import staged_file
from halka.graph import Axis, Shapes, accepts, named_outputs, probe_shapes, tensors_of, without_cache
from halka.layers import make_plain, working_copy
from halka.targets.onnx.lower import lower
from halka.targets.onnx.skeleton import Parts, trace
from halka.targets.onnx.support import check_model, slow_paths
from halka.targets.onnx.tune import shield_float_layers, tune
from halka.targets.onnx.verify import operators_after_optimization, verify

INLINE_LIMIT = 2**31 - 2**26  # protobuf holds 2 GiB, and the graph needs some of it


@dataclass(frozen=True)
class ExportInfo:
    files: list[Path]
    error: float  # the largest relative difference between an output of the file and of the model
    notes: list[str]
    operators: dict[str, int]  # what the runtime runs, after its own fusions


def export_onnx(model: nn.Module, path: Path, example: Any, forward: Forward | None = None) -> ExportInfo:
    check_model(model)
    # ONNX Runtime's CPU kernels are float32. A half-precision model's compressed weights stay as they are.
    model = make_plain(working_copy(model)).cpu().float()
    batch = to_batch(model, example, forward).map(_on_cpu_as_float32)
    if not tensors_of(batch.inputs):
        raise ExportError(
            "The example gives the model no tensor. With forward=, it must call the model itself."
        )
    if not named_outputs(run_checked(model, batch, 1)):
        raise ExportError("The model returns no tensor.")
    probed = probe_shapes(model, without_cache(model, batch.inputs))

    failures: list[Exception] = []
    with staged_file(path) as scratch:
        for shapes in probed.fallbacks():
            onnx_model = None
            try:
                onnx_model = _build(model, shapes)
                _write(onnx_model, scratch)
                fixed = _fixed_axes(onnx_model, probed)
                del onnx_model
                usable = Shapes(probed.example, tuple(axis for axis in probed.axes if axis not in fixed))
                error = verify(scratch, model, (call for call in usable.trials() if accepts(model, call)))
                break
            except OSError:
                raise
            except Exception as failure:
                failures.append(failure)
        else:
            raise _explained(failures[0])
        operators = operators_after_optimization(scratch)
        files = [path.with_name(file.name) for file in sorted(scratch.parent.iterdir())]
    notes = slow_paths(model)
    for axis in fixed:
        name, dim = axis.members[0]
        size = tensors_of(probed.example)[name].shape[dim]
        notes.append(f"The file takes only {size} in dimension {dim} of '{name}': tracing fixed that size.")
    return ExportInfo(files, error, notes, operators)


def _on_cpu_as_float32(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)


def _explained(failure: Exception) -> ExportError:
    if isinstance(failure, ExportError):
        return failure
    cause: BaseException = failure
    while cause.__cause__ is not None:
        cause = cause.__cause__
    hint = (
        " Its control flow depends on tensor values, which a graph cannot hold."
        if "Guard" in brief(cause)
        else ""
    )
    error = ExportError(f"The model cannot be exported to ONNX.{hint} ({brief(cause)})")
    error.__cause__ = failure
    return error


def _build(model: nn.Module, shapes: Shapes) -> ir.Model:
    onnx_model = trace(model, shapes)
    tune(onnx_model, Parts(model))
    passes.TopologicalSortPass()(onnx_model)
    passes.RemoveUnusedNodesPass()(onnx_model)
    lower(onnx_model, model)
    shield_float_layers(onnx_model.graph)
    for step in (
        passes.RemoveUnusedNodesPass(),
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),
    ):
        step(onnx_model)
    _name_axes(onnx_model.graph, shapes)
    onnx_model.producer_name, onnx_model.producer_version = "halka", None
    return onnx_model


def _name_axes(graph: ir.Graph, shapes: Shapes) -> None:
    """Give the tracer's symbols names that say what they are."""
    inputs = {value.name: value for value in graph.inputs}
    names: dict[str | None, str] = {}
    for number, axis in enumerate(shapes.axes):
        name, dim = axis.members[0]
        rank = len(inputs[name].shape or ())
        label = (
            "batch"
            if number == dim == 0
            else ("height", "width")[dim - 2]
            if rank == 4 and dim > 1
            else "sequence"
        )
        for name, dim in axis.members:
            size = inputs[name].shape[dim]  # type: ignore[index]
            if not isinstance(size, int) and size.value not in names:
                # Two symbols never get one name: that would promise the runtime that they are equal.
                names[size.value] = f"{name}_{label}_{dim}" if label in names.values() else label
    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(
                [size if isinstance(size, int) else names.get(size.value) for size in value.shape]
            )


def _fixed_axes(onnx_model: ir.Model, shapes: Shapes) -> list[Axis]:
    sizes: dict[str | None, Any] = {value.name: value.shape for value in onnx_model.graph.inputs}
    return [
        axis for axis in shapes.axes if any(isinstance(sizes[name][dim], int) for name, dim in axis.members)
    ]


def _write(onnx_model: ir.Model, path: Path) -> None:
    size = sum(
        value.const_value.nbytes for value in onnx_model.graph.initializers.values() if value.const_value
    )
    ir.save(onnx_model, path, external_data=f"{path.name}.data" if size > INLINE_LIMIT else None)
