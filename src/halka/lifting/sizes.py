"""Arithmetic on shapes, apart from tensors, so that `torch.export` can keep a free axis symbolic."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from halka.lifting.operators import reshaped, slices

MOST = 16  # numbers
DTYPES = {ir.DataType.INT64: torch.int64, ir.DataType.INT32: torch.int32}


class Sizes(NamedTuple):
    """A few whole numbers, some of which may be the tracer's symbols."""

    values: np.ndarray  # of Python objects
    dtype: torch.dtype = torch.int64

    @classmethod
    def of(cls, values: Any, dtype: torch.dtype = torch.int64) -> "Sizes":
        return cls(np.array(values, dtype=object), dtype)

    def tolist(self) -> Any:
        return self.values.tolist()

    def tensor(self) -> Tensor:
        return torch.tensor(self.tolist(), dtype=self.dtype).reshape(self.values.shape)


def _each(function: Callable[..., Any], dtype: torch.dtype | None = None) -> Callable[..., Sizes]:
    def run(*operands: Sizes) -> Sizes:
        values = np.frompyfunc(function, len(operands), 1)(*(each.values for each in operands))
        return Sizes.of(values, dtype or operands[-1].dtype)

    return run


def _moved(function: Callable[..., Any]) -> Callable[..., Sizes]:
    def run(x: Sizes, *more: Sizes | None, **attributes: Any) -> Sizes:
        return Sizes.of(function(x.values, *(each and each.tolist() for each in more), **attributes), x.dtype)

    return run


def _cast(x: Sizes, to: int, **_: Any) -> Sizes:
    if to not in DTYPES or x.dtype is torch.bool:
        raise NotImplementedError
    return Sizes(x.values, DTYPES[ir.DataType(to)])


def _filled(shape: Sizes, value: Any = None) -> Sizes:
    sizes = shape.tolist()
    if value is None or value.dtype not in DTYPES or [type(x) for x in sizes] != [int] or sizes[0] > MOST:
        raise NotImplementedError
    return Sizes.of([value.numpy().item()] * sizes[0], DTYPES[value.dtype])


def shape_of(x: Tensor | Sizes, start: int = 0, end: int | None = None) -> Sizes:
    return Sizes.of(list((x.values if isinstance(x, Sizes) else x).shape)[start:end])


# For nodes whose inputs are all `Sizes`.
ON_SIZES: dict[str, Callable[..., Sizes]] = {
    "Add": _each(lambda a, b: a + b),
    "Cast": _cast,
    "Concat": lambda *parts, axis: Sizes(np.concatenate([x.values for x in parts], axis), parts[0].dtype),
    "ConstantOfShape": _filled,
    "Div": _each(lambda a, b: a // b if a * b >= 0 else -(-a // b)),
    "Equal": _each(lambda a, b: bool(a == b), torch.bool),
    "Gather": _moved(lambda x, indices, axis=0: np.take(x, indices, axis)),
    "Identity": lambda x: x,
    "Mul": _each(lambda a, b: a * b),
    "Reshape": _moved(reshaped),
    "Slice": _moved(
        lambda x, starts, ends, axes=None, steps=None: x[slices(x.ndim, starts, ends, axes, steps)]
    ),
    "Squeeze": _moved(lambda x, axes=None: np.squeeze(x, axes and tuple(np.ravel(axes)))),
    "Sub": _each(lambda a, b: a - b),
    "Unsqueeze": _moved(lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes)))),
    "Where": _each(lambda chosen, a, b: a if chosen else b),
}
