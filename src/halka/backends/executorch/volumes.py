"""Convolution and pooling in three dimensions, spelled with those in two. ExecuTorch has no others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Sizes = int | Sequence[int]


class VolumesAsImages(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelled, kwargs = _SPELLED.get(getattr(func, "__name__", "").partition(".")[0]), dict(kwargs or {})
        if spelled is None:
            return func(*args, **kwargs)
        x, *others = args or [kwargs.pop("input")]
        y = _in_float(spelled(_in_float(x if x.ndim == 5 else x[None]), *others, **kwargs))
        return y if x.ndim == 5 else y[0]


def _in_float(x: Tensor) -> Tensor:
    """Next to a quantizer, the delegate would take a step for an integer one, but not a maximum."""
    return torch.maximum(x, x)


def _split(sizes: Any) -> tuple[Any, list[Any]]:
    """That of the depth, and those of the height and the width."""
    each = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    depth, *sides = each * (3 // len(each))
    return depth, sides


def _on_each_slice(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Run a function of images on [batch, channels, depth, height, width]."""
    y = function(x.transpose(1, 2).flatten(0, 1))
    return y.unflatten(0, (-1, x.shape[2])).transpose(1, 2)


def _padded(x: Tensor, before: Any, after: Any) -> Tensor:
    return F.pad(x, (0, 0, 0, 0, before, after)) if before or after else x


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The slices that a kernel spans become channels."""
    (step, strides), (gap, dilations), taps = _split(stride), _split(dilation), weight.shape[2]
    span = gap * (taps - 1)
    if isinstance(padding, str):
        x, sides = _padded(x, span // 2, span - span // 2) if padding == "same" else x, padding
    else:
        margin, sides = _split(padding)  # type: ignore[assignment]
        x = _padded(x, margin, margin)
    starts = x.shape[2] - span
    x = torch.stack([x[:, :, tap * gap : tap * gap + starts : step] for tap in range(taps)], 2).flatten(1, 2)
    return _on_each_slice(
        x, lambda y: F.conv2d(y, weight.flatten(1, 2), bias, strides, sides, dilations, groups)
    )


def _transposed_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Each slice of the kernel gives channels of its own, which are then shifted in depth and added."""
    (step, strides), (gap, dilations), taps = _split(stride), _split(dilation), weight.shape[2]
    (margin, margins), (extra, extras) = _split(padding), _split(output_padding)
    how = None, strides, margins, extras, groups, dilations
    y = _on_each_slice(x, lambda each: F.conv_transpose2d(each, weight.flatten(1, 2), *how))
    spread = F.pad(y[:, :, :, None], (0, 0, 0, 0, 0, step - 1)).flatten(2, 3)
    shifted = [
        _padded(spread[:, tap::taps], tap * gap, (taps - 1 - tap) * gap + extra) for tap in range(taps)
    ]
    total = sum(shifted[1:], shifted[0])
    total = total[:, :, margin : total.shape[2] - (step - 1) - margin]
    return total if bias is None else total + bias[:, None, None, None]


def _pool(pool: Callable[..., Tensor], x: Tensor, sizes: dict[str, Any], **options: Any) -> Tensor:
    """Over each slice, and then along the depth."""
    parts = {name: _split(each) for name, each in sizes.items()}
    y = _on_each_slice(x, partial(pool, **{name: sides for name, (_, sides) in parts.items()}, **options))
    along = {name: [depth, _UNPOOLED.get(name, 1)] for name, (depth, _) in parts.items()}
    return pool(y.flatten(3), **along, **options).unflatten(3, y.shape[3:])


def _max_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # with it, the function has another name
) -> Tensor:
    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return _pool(F.max_pool2d, x, sizes | {"dilation": dilation}, ceil_mode=ceil_mode)


def _average_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    if divisor_override:
        return _pool(F.avg_pool2d, x, sizes, **options, divisor_override=1) / divisor_override
    return _pool(F.avg_pool2d, x, sizes, **options)


def _adaptive_average_pool(x: Tensor, output_size: Any) -> Tensor:
    return _pool(F.adaptive_avg_pool2d, x, {"output_size": output_size})


_UNPOOLED = {"padding": 0, "output_size": None}
_SPELLED: dict[str, Callable[..., Tensor]] = {
    "conv3d": _conv,
    "conv_transpose3d": _transposed_conv,
    "max_pool3d": _max_pool,
    "avg_pool3d": _average_pool,
    "adaptive_avg_pool3d": _adaptive_average_pool,
}
