"""Rounding activations in one pass."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from halka.kernels.compiler import kernel, threads
from halka.kernels.isa import Isa
from halka.kernels.paths import threads_for
from halka.numerics import Format

_ROW = 4096  # values, where all have one scale


def has_kernel(format: Format, scale: Tensor | None, zero_point: Tensor | None) -> bool:
    """Static ranges for the whole tensor, and dynamic symmetric ones for each token or group."""
    if format.kind != "int" or format.bits > 8 or format.rounding != "nearest":
        return False
    if scale is None:
        return format.symmetric and format.granularity != "tensor" and format.scale_dtype == "fp32"
    return (
        scale.dtype == torch.float32
        and scale.is_cpu
        and all(x is None or x.numel() == 1 for x in (scale, zero_point))
    )


def rounder(
    isa: Isa,
    format: Format,
    zero_point: int | None,
    total: int,
    columns: int,
    gained: bool,
    pitch: int = 0,
    zero: int = 0,
) -> Callable[[int, int, int, int], int]:
    """A function of the addresses of x, the gain, the result and the scales, which says if it met a NaN.

    `zero_point` is None for dynamic ranges. With a `pitch` the result is bytes, and `zero` is zero's.
    """
    low, high = (end - (zero_point or 0) for end in format.code_range)
    compiled = kernel("rows.round_rows", isa, zero_point is None, gained, pitch > 0)
    sizes = {"total": total, "columns": columns, "pitch": pitch, "low": low, "high": high, "zero": zero}
    return compiled.bind(
        -(-total // columns), threads_for(total, threads()), "x", "gain", "out", "scales", **sizes
    )


@lru_cache(256)
def _cached(
    isa: Isa, format: Format, zero_point: int | None, total: int, columns: int, _: int
) -> Callable[..., int]:
    return rounder(isa, format, zero_point, total, columns, False)


def fake_quantize(
    x: Tensor, format: Format, scale: Tensor | None, zero_point: Tensor | None, isa: Isa
) -> Tensor | None:
    """`x` is float32. None if this takes the reference."""
    if not has_kernel(format, scale, zero_point) or not x.ndim or not x.numel():
        return None
    count, columns = (
        threads(),
        _ROW if scale is not None else min(format.group_size or x.shape[-1], x.shape[-1]),
    )
    if scale is None and x.shape[-1] % columns:
        return None
    if scale is None or x.ndim < 4 or not x.movedim(1, -1).is_contiguous():
        x = x.contiguous()
    result, zero = (
        torch.empty_like(x),
        None if scale is None else 0 if zero_point is None else int(zero_point),
    )
    run = _cached(isa, format, zero, x.numel(), columns, count)
    return (
        None if run(x.data_ptr(), 0, result.data_ptr(), 0 if scale is None else scale.data_ptr()) else result
    )
