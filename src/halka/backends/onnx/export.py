"""Exporting a model by way of ONNX: trace, lower, write, and run the file before letting it stand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import onnx_ir as ir
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from halka.backends.backend import ExportInfo
from halka.backends.onnx.cross_attention import branch_on_first_step
from halka.backends.onnx.file import OnnxFile
from halka.backends.onnx.lower import Lowering, lower
from halka.backends.onnx.naming import name_nodes
from halka.backends.onnx.opset import downgrade
from halka.backends.onnx.optimum import take_any_empty_cache
from halka.backends.onnx.skeleton import OPSET, Limits, Parts, trace
from halka.backends.onnx.support import check_model, round_inputs, slow_paths
from halka.backends.onnx.target import TARGET
from halka.backends.onnx.tune import keep_sums_from_norms, shield_float_layers, tune
from halka.backends.onnx.verify import operators_after_optimization
from halka.backends.tracing import explained, explained_all, in_float32, probe_example, without_locals
from halka.backends.verify import verify
from halka.calibration import Forward
from halka.errors import ExportError
from halka.files import staged_file
from halka.graph import (
    Axis,
    Shapes,
    accepts,
    resize,
    size_of,
    tensors_of,
)
from halka.graph.calls import Inputs
from halka.graph.guards import LARGEST_TRIED, Guards
from halka.graph.kv_cache import Decode
from halka.layers import (
    BlockStore,
    WeightStore,
    convolve_in_float,
    make_plain,
    name_some,
    replace_modules,
    working_copy,
)
from halka.lifting.files import OLDEST_OPSET
from halka.memory import release_memory
from halka.models.embedding import SentenceEmbedder
from halka.numerics import Grid
from halka.spec import Target

INLINE_LIMIT = 2**31 - 2**26  # protobuf holds 2 GiB, and the graph needs some of it
# The later ones bring a scale by channel, int8 arithmetic, bitwise operators and 16-bit codes.
_OPSETS = OLDEST_OPSET, 13, 14, 18, OPSET


class File(Protocol):
    def __call__(self, inputs: Inputs) -> dict[str, Tensor]: ...

    def decoder(self) -> Decode:
        """Of a file with a KV cache, which starts empty."""


@dataclass(frozen=True)
class Dialect:
    """How one runtime's file is made from a traced graph.

    Attributes:
        format: what messages call the file.
        lower: turns the skeleton of a model into the nodes that the runtime runs best.
        lower_layers: the same for an ONNX file's own graph, whose other nodes stay as they are.
        opsets: those to which such a graph may be raised.
        operators: counts what it runs of a file, after its own fusions.
        notes: on the layers that will not be as small or fast as hoped.
        for_generation: readies a copy of a model to run one token at a time, and returns notes.
        keep_cache: gives a lowered decoder the inputs that its libraries pass, by its configuration.
    """

    target: Target
    format: str
    lower: Callable[[ir.Model, nn.Module], None]
    lower_layers: Callable[[ir.Model, nn.Module], None]
    opsets: tuple[int, ...]
    write: Callable[[ir.Model, nn.Module, Path], None]
    open: Callable[..., File]  # takes a path, and may take `held`
    operators: Callable[[Path], dict[str, int]]
    notes: Callable[[nn.Module], list[str]]
    for_generation: Callable[[nn.Module], list[str]] = lambda model: []
    keep_cache: Callable[[ir.Model, Any], None] = lambda onnx_model, config: None


def export_traced(
    dialect: Dialect, model: nn.Module, path: Path, example: Any, forward: Forward | None
) -> ExportInfo:
    model = exportable_copy(model, dialect.target)
    if isinstance(model, SentenceEmbedder):
        model.with_tokens = True
    probed, remarks = probe_example(model, example, forward)

    failures: list[Exception] = []
    with staged_file(path) as scratch:
        pending = probed.fallbacks()
        while True:
            shapes = pending.pop(0)
            try:
                error, free = _attempt(dialect, model, shapes, scratch)
                if error is not None:
                    break
                pending.insert(0, shapes.only(free))
            except OSError:
                raise
            except Exception as failure:
                failures.append(without_locals(failure))
                if not pending:
                    raise explained_all(failures, dialect.format) from failures[0]
        operators = dialect.operators(scratch)
        files = [path.with_name(file.name) for file in sorted(scratch.parent.iterdir())]
    notes = []
    why = (
        f"with it free, export failed. {explained(failures[0], dialect.format)}"
        if failures
        else "tracing fixed that size."
    )
    for axis in (axis for axis in probed.axes if axis not in free):
        name, dim = axis.members[0]
        notes.append(
            f"The file takes only {size_of(shapes.example, axis)} in dimension {dim} of '{name}': {why}"
        )
    return ExportInfo(files, error, [*notes, *remarks, *dialect.notes(model)], operators)


def _attempt(
    dialect: Dialect, model: nn.Module, shapes: Shapes, path: Path
) -> tuple[float | None, list[Axis]]:
    """Write and verify the file. Returns its error, and the axes that stayed free.

    The error is None if the tracer fixed an axis at a size that was only chosen for tracing.
    """
    onnx_model, limits, guards = build(dialect, model, shapes, _labelled(shapes))
    free, small = [], list[Inputs]()
    for axis in shapes.axes:
        name, dim = axis.members[0]
        low, high = limits[name][dim]
        if all(len(set(limits[other][own])) > 1 for other, own in axis.members):
            free.append(axis)
            if (
                high
                and high < LARGEST_TRIED
                and accepts(model, resize(shapes.example, axis.members, high + 1))
            ):
                raise ExportError(
                    f"The model takes another path when dimension {dim} of '{name}' is over {high}."
                )
            # A least size may be only the tracer's rule that no size is 1, as after a strided convolution.
            small += [
                resize(shapes.example, axis.members, size)
                for size in {low - 1, low // 2, 2}
                if 0 < size < low
            ]
        elif size_of(shapes.example, axis) != size_of(shapes.given or shapes.example, axis):
            return None, [each for each in shapes.axes if each is not axis]
    dialect.write(onnx_model, model, path)
    held = Shapes(shapes.example, tuple(free), shapes.given)
    calls = chain(filter(partial(accepts, model), chain(held.trials(), small)), guards.trials(model, held))
    return verify(dialect.target.kernels, dialect.open(path), model, calls), free


def _lower(onnx_model: ir.Model, model: nn.Module) -> None:
    tune(onnx_model, Parts(model))
    passes.TopologicalSortPass()(onnx_model)
    passes.RemoveUnusedNodesPass()(onnx_model)
    downgrade(onnx_model)
    _lower_layers(onnx_model, model)


def _lower_layers(onnx_model: ir.Model, model: nn.Module) -> None:
    keep_sums_from_norms(onnx_model.graph)
    lower(onnx_model, model, Lowering)
    shield_float_layers(onnx_model.graph)


def build(
    dialect: Dialect, model: nn.Module, shapes: Shapes, axes: Mapping[str, Axis]
) -> tuple[ir.Model, Limits, Guards]:
    """The lowered graph, whose free `axes` have those names."""
    onnx_model, limits, guards = trace(model, shapes)
    dialect.lower(onnx_model, model)
    passes.RemoveUnusedNodesPass()(onnx_model)
    passes.NameFixPass()(onnx_model)
    name_nodes(onnx_model.graph, model)
    passes.ClearMetadataAndDocStringPass()(onnx_model)
    _name_axes(onnx_model.graph, axes)
    onnx_model.producer_name, onnx_model.producer_version = "halka", None
    return onnx_model, limits, guards


def _labelled(shapes: Shapes) -> dict[str, Axis]:
    """The free axes, by names that say what they are."""
    tensors, axes = tensors_of(shapes.example), dict[str, Axis]()
    for number, axis in enumerate(shapes.axes):
        name, dim = axis.members[0]
        in_image = tensors[name].ndim == 4 and dim > 1
        label = "batch" if number == dim == 0 else ("height", "width")[dim - 2] if in_image else "sequence"
        axes[f"{name}_{label}_{dim}" if label in axes else label] = axis
    return axes


def _name_axes(graph: ir.Graph, axes: Mapping[str, Axis]) -> None:
    """In place of the tracer's symbols."""
    inputs = {value.name: value for value in graph.inputs}
    names: dict[str | None, str] = {}
    for label, axis in axes.items():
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


def write(onnx_model: ir.Model, path: Path) -> None:
    """It takes the weights out of `onnx_model`."""
    size = sum(
        value.const_value.nbytes for value in onnx_model.graph.initializers.values() if value.const_value
    )
    ir.save(onnx_model, path, external_data=f"{path.name}.data" if size > INLINE_LIMIT else None)
    for value in onnx_model.graph.initializers.values():  # onnxscript's rewriter keeps the last graph alive
        value.const_value = None
    release_memory()


def exportable_copy(model: nn.Module, target: Target) -> nn.Module:
    """A float32 copy on the CPU, with plain layers and plain stores. Refuses what a file cannot hold."""
    model = working_copy(model, temporary=True)
    check_model(model if target.dynamic_windows else convolve_in_float(model), target)
    stores = {name: store for name, store in model.named_modules() if isinstance(store, BlockStore)}
    if refused := {name.removesuffix(".store"): x.kind.name for name, x in stores.items() if x.kind.offsets}:
        raise ExportError(
            f"Cannot export {name_some(list(refused))}: {target.kernels} has no fast kernel for the "
            f"offsets of {' and '.join(sorted(set(refused.values())))}. This would work: "
            'halka.quantize(model, data, weights="q4_0", target="gguf").'
        )
    model = make_plain(model)
    replace_modules(model, {x: _plain_store(x) for x in model.modules() if isinstance(x, BlockStore)})
    return in_float32(model)


def _plain_store(store: BlockStore) -> WeightStore:
    """The same codes and scales."""
    matrix, (rows, columns) = store.matrix, store.shape
    if matrix.grid.zero_point is not None:
        # A block type's zero is its middle code. Signed codes are packed with that very offset, so the bytes
        # stand for the same values with no zero points.
        matrix = replace(matrix, grid=Grid(replace(matrix.grid.format, symmetric=True), matrix.grid.scale))
    return WeightStore(matrix, nn.Linear(columns, rows, bias=False, device="meta"))


def _keep_cache(onnx_model: ir.Model, config: Any) -> None:
    branch_on_first_step(onnx_model)
    take_any_empty_cache(onnx_model.graph, config)


DIALECT = Dialect(
    TARGET,
    "ONNX",
    _lower,
    _lower_layers,
    _OPSETS,
    lambda onnx_model, _, file: write(onnx_model, file),
    partial(OnnxFile, spin=False),
    operators_after_optimization,
    slow_paths,
    round_inputs,
    _keep_cache,
)
