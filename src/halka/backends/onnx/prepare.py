"""The copy of a model that a file is written from."""

from dataclasses import replace

from torch import nn

from halka.backends.onnx.support import check_model
from halka.backends.tracing import in_float32
from halka.errors import ExportError
from halka.layers import BlockStore, WeightStore, make_plain, name_some, replace_modules, working_copy
from halka.numerics import Grid


def exportable_copy(model: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, with plain layers and plain stores. Refuses what a file cannot hold."""
    check_model(model)
    stores = {name: store for name, store in model.named_modules() if isinstance(store, BlockStore)}
    if refused := {name.removesuffix(".store"): x.kind.name for name, x in stores.items() if x.kind.offsets}:
        raise ExportError(
            f"Cannot export {name_some(list(refused))}: ONNX Runtime has no fast kernel for the offsets of "
            f"{' and '.join(sorted(set(refused.values())))}. This would work: "
            'halka.quantize(model, data, weights="q4_0", target="gguf").'
        )
    model = make_plain(working_copy(model, temporary=True))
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
