"""ONNX's operators that slide a window, in PyTorch: convolutions, pools and resizing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Ints = Sequence[int]
# Where an image grows by a whole factor, these take each pixel from the one that it lies in.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (places, rounding)
    for places in ("half_pixel", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


def sides(before: Ints, after: Ints) -> list[int]:
    """As `F.pad` takes them."""
    return [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair]


def geometry(
    rank: int, strides: Ints = (), dilations: Ints = (), pads: Ints = (), **_: Any
) -> tuple[Ints, Ints, Ints]:
    """With ONNX's defaults."""
    return strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank


def padding(x: Tensor, kernel: Ints, auto_pad: str = "NOTSET", **settings: Any) -> tuple[Ints, Ints]:
    """Before and after each spatial axis."""
    strides, dilations, pads = geometry(len(kernel), **settings)
    if not auto_pad.startswith("SAME"):
        return pads[: len(kernel)], pads[len(kernel) :]
    axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
    return _halves([max(0, (k - 1) * d - (size - 1) % s) for size, k, s, d in axes], auto_pad == "SAME_UPPER")


def _halves(totals: Ints, more_after: bool) -> tuple[Ints, Ints]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if more_after else (more, less)


def cropping(
    x: Tensor, y: Tensor, auto_pad: str = "NOTSET", output_shape: Ints = (), **settings: Any
) -> list[int]:
    """The sides to take from `y`, a transposed convolution of `x` that had no padding."""
    rank = x.ndim - 2
    strides, _, pads = geometry(rank, **settings)
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    totals = [max(0, own - wanted) for own, wanted in zip(y.shape[2:], output_shape[-rank:], strict=False)]
    before, after = _halves(totals, auto_pad == "SAME_UPPER") if totals else (pads[:rank], pads[rank:])
    return [-size for size in sides(before, after)]


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **settings: Any
) -> Tensor:
    strides, dilations, _ = geometry(x.ndim - 2, **settings)
    padded = F.pad(x, sides(*padding(x, weight.shape[2:], **settings)))
    return getattr(F, f"conv{x.ndim - 2}d")(padded, weight, bias, strides, 0, dilations, group)


def _pool_padding(
    x: Tensor, kernel: Ints, ceil_mode: int, settings: dict[str, Any]
) -> tuple[list[int], Ints]:
    """The sides to pad first, and the padding that PyTorch's pool adds itself."""
    before, after = padding(x, kernel, **settings)
    if list(before) == list(after) and all(2 * size <= k for size, k in zip(before, kernel, strict=True)):
        return [], before
    if ceil_mode:
        raise NotImplementedError
    return sides(before, after), [0] * len(kernel)


def max_pool(x: Tensor, kernel_shape: Ints, ceil_mode: int = 0, **settings: Any) -> Tensor:
    strides, dilations, _ = geometry(len(kernel_shape), **settings)
    first, own = _pool_padding(x, kernel_shape, ceil_mode, settings)
    if not x.is_floating_point():
        raise NotImplementedError
    x = F.pad(x, first, value=-torch.inf) if first else x
    return getattr(F, f"max_pool{x.ndim - 2}d")(x, kernel_shape, strides, own, dilations, bool(ceil_mode))


def average_pool(
    x: Tensor, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **settings: Any
) -> Tensor:
    strides, dilations, _ = geometry(len(kernel_shape), **settings)
    first, own = _pool_padding(x, kernel_shape, ceil_mode, settings)
    too_small = any(size + 2 * p < k for size, p, k in zip(x.shape[2:], own, kernel_shape, strict=True))
    if first or too_small or max(dilations) > 1 or (ceil_mode and count_include_pad):
        raise NotImplementedError
    pool = getattr(F, f"avg_pool{x.ndim - 2}d")
    return pool(x, kernel_shape, strides, own, bool(ceil_mode), bool(count_include_pad))


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    places = coordinate_transformation_mode
    if not sizes and scales and all(float(scale).is_integer() for scale in scales):
        sizes = [size * int(scale) for size, scale in zip(x.shape, scales, strict=True)]
    plain = x.is_floating_point() and not antialias and keep_aspect_ratio_policy == "stretch"
    if not (plain and sizes and 3 <= x.ndim <= 5 and tuple(sizes[:2]) == x.shape[:2]):
        raise NotImplementedError
    whole = all(new % old == 0 for new, old in zip(sizes, x.shape, strict=True))
    if mode == "nearest" and whole and (places, nearest_mode) in _REPEATING:
        return F.interpolate(x, list(sizes[2:]))
    if (
        mode == "linear"
        and places in ("half_pixel", "pytorch_half_pixel", "align_corners")
        and min(sizes[2:]) > 1
    ):
        name = ("linear", "bilinear", "trilinear")[x.ndim - 3]
        return F.interpolate(x, list(sizes[2:]), mode=name, align_corners=places == "align_corners")
    raise NotImplementedError
