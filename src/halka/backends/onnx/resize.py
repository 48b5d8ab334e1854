"""Nearest-neighbour resizing that picks PyTorch's pixels at every size.

PyTorch multiplies an index by in / out, and ONNX divides it by out / in. Where the exact result is a whole
number, their float32 roundings may fall on different sides of it.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from halka.graph.guards import sizes_together


class ExactNearest(torch.overrides.TorchFunctionMode):
    """Traces a resize as lookups, unless the runtime's own, which is faster, gives the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if func is F.interpolate:
            given = inspect.signature(func).bind(*args, **(kwargs or {})).arguments
            x, mode = given["input"], given.get("mode", "nearest")
            factors = None if given.get("recompute_scale_factor") else given.get("scale_factor")
        elif "upsample_nearest" in name and name.endswith(".vec"):  # in a captured graph
            x, mode, factors = args[0], "nearest-exact" if "exact" in name else "nearest", args[2]
        else:
            return y
        if not mode.startswith("nearest"):
            return y
        dims, offset = range(2, x.ndim), 0.5 * (mode == "nearest-exact")
        each = factors if isinstance(factors, list | tuple) else [factors] * len(dims)
        sides = [(x.shape[dim], y.shape[dim], factor) for dim, factor in zip(dims, each, strict=True)]
        if not offset and all(all(_agreements(*side)) for side in sides):
            return y
        for dim, (old, new, factor) in reversed(list(zip(dims, sides, strict=True))):
            x = x.index_select(dim, _sources(old, new, factor, offset))
        return x


def _sources(old: Any, new: Any, factor: float | None, offset: float) -> Tensor:
    def number(size: Any) -> Tensor:
        return torch.scalar_tensor(size, dtype=torch.int64)

    step = 1 / factor if factor else number(old).float() / number(new).float()
    return torch.minimum(((torch.arange(new).float() + offset) * step).long(), number(old - 1))


def _agreements(old: Any, new: Any, factor: float | None) -> Iterator[bool]:
    """For each size that a side may have, whether both pick the same pixels."""
    sizes = [x.node.expr if isinstance(x, torch.SymInt) else sympy.Integer(x) for x in (old, new)]
    if len(sympy.Tuple(*sizes).free_symbols) > 1 or not isinstance(factor, int | float | None):
        yield False
        return
    for before, after in sizes_together(sizes):
        index = np.arange(after, dtype=np.float32)
        ours = index * (np.float32(1 / factor) if factor else np.float32(before) / np.float32(after))
        theirs = index / (np.float32(factor) if factor else np.float32(after) / np.float32(before))
        yield np.array_equal(np.floor(ours), np.floor(theirs))
