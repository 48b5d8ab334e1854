"""What a .pte file takes and gives. The runtime knows no names or ranges, so the file says them itself."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

import torch
from pydantic import BaseModel
from torch import nn

from halka.backends.backend import Extent
from halka.backends.verify import outputs_of
from halka.graph import Axis, Shapes, accepts, resize, same_outputs, size_of, tensors_of, with_tensors
from halka.graph.axes import Member
from halka.graph.calls import Inputs
from halka.layers.quantizer import activation_quantizers

METHOD = "halka_interface"  # returns an `Interface` as JSON
_ROWS, _LENGTH = 8, 128  # the most, unless the user or the data say otherwise


class Input(BaseModel):
    dtype: str
    most: list[int]  # its largest shape
    free: list[int]  # the dimensions that may be smaller
    batch: int | None  # the dimension whose rows do not affect each other


class Interface(BaseModel):
    version: Literal[1] = 1
    inputs: dict[str, Input]
    outputs: dict[str, int | None]  # each with its dimension of rows
    layers: list[list[str]] = []  # for each call of the delegate, whose products it computes, in order
    one_token: dict[str, int] = {}  # the layers that compute a single token of each row, and their widths

    @classmethod
    def of(
        cls, example: Inputs, outputs: Mapping[str, int | None], batch: Iterable[Member] = ()
    ) -> "Interface":
        """The sizes are known only after tracing."""
        dims = dict(batch)
        inputs = {
            name: Input(dtype=str(x.dtype).removeprefix("torch."), most=[], free=[], batch=dims.get(name))
            for name, x in tensors_of(example).items()
        }
        return cls(inputs=inputs, outputs=dict(outputs))


def bounded(model: nn.Module, shapes: Shapes, extent: Extent) -> tuple[Shapes, dict[Member, int], Interface]:
    """The shapes to trace, the most that each free dimension takes, and the names of inputs and outputs.

    The runtime sets memory aside for the largest sizes, so none is free without a bound.
    """
    found = ((axis, _rows_of_outputs(model, shapes, axis)) for axis in shapes.axes if axis.members[0][1] < 2)
    batch, rows = next(((axis, rows) for axis, rows in found if rows), (None, {}))
    shapes = replace(shapes, axes=tuple(sorted(shapes.axes, key=lambda axis: axis is not batch)))
    most = {axis: _most(model, shapes, axis, extent, axis is batch) for axis in shapes.axes}
    example = shapes.only(axis for axis in shapes.axes if most[axis]).example
    for axis, size in most.items():
        if size and size < size_of(example, axis):
            example = resize(example, axis.members, size)
    axes = tuple(axis for axis, size in most.items() if size > 1)
    outputs = rows or dict.fromkeys(outputs_of(model, example))
    interface = Interface.of(example, outputs, batch.members if batch else ())
    given = example
    for axis in axes:  # what an axis goes back to, if it cannot stay free
        size = (extent.rows or 1) if axis is batch else size_of(shapes.given or shapes.example, axis)
        given = resize(given, axis.members, min(size, most[axis]))
    return (
        Shapes(example, axes, given),
        {each: most[axis] for axis in axes for each in axis.members},
        interface,
    )


def _most(model: nn.Module, shapes: Shapes, axis: Axis, extent: Extent, is_batch: bool) -> int:
    """0 if it keeps the example's size."""
    given, (name, dim) = size_of(shapes.given or shapes.example, axis), axis.members[0]
    seen = {given, *(size for member in axis.members for size in extent.seen.get(member, ()))}
    if is_batch:
        return extent.rows or max(given, _ROWS)
    if dim > 1 and tensors_of(shapes.example)[name].ndim > 3:  # the side of an image
        return max(seen) if len(seen) > 1 else 0
    wanted = max(*seen, extent.length or _LENGTH) if extent.seen or not extent.length else extent.length
    sizes = range(min(given, wanted), wanted + 1)
    narrow = (
        resize(shapes.example, shapes.axes[0].members, 1) if axis is not shapes.axes[0] else shapes.example
    )

    def refused(size: int) -> bool:
        return not accepts(model, resize(narrow, axis.members, size))

    return sizes[max(bisect_left(sizes, True, key=refused) - 1, 0)] if refused(wanted) else wanted


def _rows_of_outputs(model: nn.Module, shapes: Shapes, axis: Axis) -> dict[str, int | None]:
    """For each output, any dimension that follows `axis`. Nothing, unless the axis is a batch.

    It is one if its last row gives the same without the rows before it.
    """
    size, last = size_of(shapes.example, axis), tensors_of(shapes.example)
    for name, dim in axis.members:
        last[name] = last[name].index_select(dim, torch.full((size + 1,), size - 1))
    if not accepts(model, repeated := with_tensors(shapes.example, last)):
        return {}
    # Without their rounding, since it would tip differently in another batch.
    rounding = activation_quantizers(model)
    whole, alone = (outputs_of(model, inputs, rounding) for inputs in (shapes.example, repeated))
    dims: dict[str, int | None] = dict.fromkeys(whole)
    for name, y in whole.items():
        pairs = enumerate(zip(y.shape, alone[name].shape, strict=False))
        if len(found := [dim for dim, pair in pairs if pair == (size, size + 1)]) == 1:
            if not same_outputs(y.select(found[0], -1), alone[name].select(found[0], 0)):
                return {}
            dims[name] = found[0]
    return dims if any(dim is not None for dim in dims.values()) else {}
