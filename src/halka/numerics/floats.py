"""Floating-point formats of any width, simulated in float32."""

import functools
import math

import torch
from torch import Generator, Tensor

from halka.errors import RecipeError, warn
from halka.numerics.format import Format, as_format
from halka.numerics.names import FLOATS, FloatLayout
from halka.numerics.rounding import round_

# A format that PyTorch has everywhere, and the integer type that holds its bit patterns.
NATIVE = {
    "fp16": (torch.float16, torch.int16),
    "bf16": (torch.bfloat16, torch.int16),
    "fp32": (torch.float32, torch.int32),
}


def round_float(
    x: Tensor, format: Format | str, *, saturate: bool = False, generator: Generator | None = None
) -> Tensor:
    """Round `x`, read as float32, to a float format with no scale. The result is float32.

    A value too large for the format is reported with a warning, and becomes what the format makes
    of it: infinity, NaN (fp8_e4m3), or the largest value (fp6, fp4). With `saturate`, or when
    truncating, it always becomes the largest value.
    """
    format = as_format(format)
    if format.kind != "float":
        raise RecipeError(f"{format.name} is not a float format, such as fp16 or e4m3. Use quantize_tensor.")
    layout, x = FLOATS[format.name], x.detach().float()
    report_overflow(x, format)
    if format.rounding == "truncate":
        x = torch.where(x.isinf(), x, x.clamp(-layout.largest, layout.largest))
    if saturate or layout.specials == "none":
        return round_saturating(x, format, generator)
    rounded = _round_mantissa(x, layout, format.rounding, generator)
    beyond = rounded * (math.inf if layout.specials == "ieee" else math.nan)
    return torch.where(rounded.abs() > layout.largest, beyond, rounded)


def count_overflow(x: Tensor, format: Format | str) -> int:
    """How many finite values an unscaled cast rounds past a float format's largest. 0 for other kinds."""
    format = as_format(format)
    if format.kind != "float":
        return 0
    layout, x = FLOATS[format.name], x.detach().float()
    large = x[x.abs() > layout.largest]
    rounded = _round_mantissa(large[large.isfinite()], layout, "nearest", None)
    return int((rounded.abs() > layout.largest).sum())


def report_overflow(x: Tensor, format: Format) -> None:
    if count := count_overflow(x, format):
        largest = float(x[x.isfinite()].abs().max())
        warn(
            f"{count} of {x.numel()} values overflow {format.name}: the largest is {largest:g}, "
            f"and the format ends at {FLOATS[format.name].largest:g}."
        )


def round_saturating(x: Tensor, format: Format, generator: Generator | None) -> Tensor:
    """Round float32 `x` to the format's finite values."""
    layout = FLOATS[format.name]
    x = x.clamp(-layout.largest, layout.largest)
    if format.name in NATIVE and format.rounding == "nearest":
        return x.to(NATIVE[format.name][0]).float()
    return _round_mantissa(x, layout, format.rounding, generator)


def to_patterns(values: Tensor, format: Format) -> Tensor:
    """The bit patterns of float32 `values`, which the format holds exactly."""
    if format.name in NATIVE:
        dtype, same_width = NATIVE[format.name]
        patterns = values.to(dtype).view(same_width)
        return patterns.to(torch.int64 if format.bits == 32 else torch.int32) & format.code_range[1]
    layout = FLOATS[format.name]
    binade = _binade(values, layout)
    # A normal number's leading one carries into the exponent field, which a subnormal leaves at zero.
    significand = (values.abs() / binade * 2.0**layout.mantissa).int()
    field = (binade.view(torch.int32) >> 23) - 128 + layout.bias
    magnitude = ((field << layout.mantissa) + significand).masked_fill_(
        values.isnan(), format.code_range[1] >> 1
    )
    return magnitude | (values.signbit().int() << (layout.bits - 1))


def from_patterns(codes: Tensor, format: Format) -> Tensor:
    """The float32 values of a format wider than 8 bits, all of which follow IEEE 754."""
    if format.name in NATIVE:
        dtype, same_width = NATIVE[format.name]
        return codes.to(same_width, copy=True).view(dtype).float()
    layout, codes = FLOATS[format.name], codes.int()
    magnitude = codes & (format.code_range[1] >> 1)
    # With the fields moved to float32's places, only the exponent's bias is left to correct.
    values = (magnitude << (23 - layout.mantissa)).view(torch.float32) * 2.0 ** (127 - layout.bias)
    values.masked_fill_(magnitude > layout.largest_code, math.inf)
    values.masked_fill_(magnitude > layout.largest_code + 1, math.nan)
    return torch.where(codes == magnitude, values, -values)


@functools.cache
def float_table(name: str) -> tuple[float, ...]:
    """The value of every pattern of a narrow float, with 0 for those that are not finite."""
    layout = FLOATS[name]
    return tuple(
        sign * layout.magnitude(code) if code <= layout.largest_code else 0.0
        for sign in (1, -1)
        for code in range(1 << (layout.bits - 1))
    )


def _binade(x: Tensor, layout: FloatLayout) -> Tensor:
    """The power of two at or below each magnitude. Subnormals share that of the smallest normal."""
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    return power.clamp_(2.0 ** (1 - layout.bias), 2.0**127)


def _round_mantissa(x: Tensor, layout: FloatLayout, rounding: str, generator: Generator | None) -> Tensor:
    """Round as if the exponent had no upper bound. Scaling by powers of two is exact."""
    binade, steps = _binade(x, layout), 2.0**layout.mantissa
    return round_((x / binade).mul_(steps), rounding, generator).div_(steps).mul_(binade)


def narrowest_exact(values: Tensor) -> Tensor:
    """float32 `values` in 16 bits, if that changes none of them."""
    narrow = (values.to(dtype) for dtype in (torch.float16, torch.bfloat16))
    return next((x for x in narrow if torch.equal(x.float(), values)), values)
