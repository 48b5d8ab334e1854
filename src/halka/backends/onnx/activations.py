"""Activation quantizers as ONNX nodes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from halka.backends.onnx.builder import Builder
from halka.layers import ActivationQuantizer
from halka.numerics import Format

_CASTS = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": ir.DataType.FLOAT}
_AXES_AS_INPUTS = 18  # the opset from which they are no attribute
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Codes:
    """Unsigned integers that stand for (codes − zero_point) × scale × dynamic_scale."""

    codes: ir.Value
    scale: np.float32
    zero_point: ir.Value
    dynamic_scale: ir.Value | None = None


def _unsigned(grid: Format) -> tuple[type[np.unsignedinteger], int]:
    """The type that holds the codes, and what is added to make them unsigned."""
    dtype: type[np.unsignedinteger] = np.uint8 if grid.bits <= 8 else np.uint16
    return dtype, np.iinfo(dtype).max // 2 + 1 if grid.symmetric else 0


def static_parameters(quantizer: ActivationQuantizer) -> tuple[np.float32, np.unsignedinteger]:
    assert quantizer.scale is not None
    dtype, offset = _unsigned(quantizer.format)
    return np.float32(quantizer.scale.item()), dtype(
        offset if quantizer.zero_point is None else quantizer.zero_point.item()
    )


def quantize(b: Builder, x: ir.Value, quantizer: ActivationQuantizer) -> Codes:
    """For an integer format. A dynamic asymmetric one must be per tensor."""
    grid = quantizer.format
    dtype, offset = _unsigned(grid)
    if quantizer.mode == "static":
        scale, zero = static_parameters(quantizer)
        result = Codes(b.op("QuantizeLinear", x, scale, zero), scale, b.constant(zero))
    else:
        step, shift = _dynamic_grid(b, x, grid)
        zero_point = b.constant(dtype(offset))
        if shift is not None:
            zero_point = b.cast(b.op("Squeeze", shift), ir.DataType.from_numpy(np.dtype(dtype)))
        result = Codes(
            b.op("QuantizeLinear", b.op("Div", x, step), 1.0, zero_point), np.float32(1), zero_point, step
        )
    low, high = (end + offset for end in grid.code_range)
    if (low, high) == (0, np.iinfo(dtype).max) or (quantizer.mode == "dynamic" and grid.symmetric):
        return result
    wide = result.codes if dtype is np.uint8 else b.cast(result.codes, ir.DataType.INT32)
    limit = np.uint8 if dtype is np.uint8 else np.int32
    clipped = b.op("Clip", wide, limit(low), limit(high))
    clipped = clipped if dtype is np.uint8 else b.cast(clipped, ir.DataType.UINT16)
    return Codes(clipped, result.scale, result.zero_point, result.dynamic_scale)


def _dynamic_grid(b: Builder, x: ir.Value, grid: Format) -> tuple[ir.Value, ir.Value | None]:
    """The scale, and the zero point as a float."""
    top = float(grid.code_range[1])
    low, high = (_reduced(b, kind, x, grid) for kind in ("ReduceMin", "ReduceMax"))
    depth = b.op("Neg", low)
    if grid.symmetric:
        return b.op("Max", b.op("Div", b.op("Max", high, depth), top), _TINY), None
    depth = b.op("Relu", depth)
    scale = b.op("Max", b.op("Div", b.op("Add", b.op("Relu", high), depth), top), _TINY)
    return scale, b.op("Round", b.op("Div", depth, scale))


def _reduced(b: Builder, kind: str, x: ir.Value, grid: Format) -> ir.Value:
    if grid.granularity != "token":
        return b.op(kind, x)
    return b.op(kind, x, [-1]) if b.graph.opset_imports[""] >= _AXES_AS_INPUTS else b.op(kind, x, axes=[-1])


def fake_quantize(b: Builder, x: ir.Value, quantizer: ActivationQuantizer) -> ir.Value:
    """Float in, float out."""
    grid = quantizer.format
    if grid.name in _CASTS:
        return b.cast(b.cast(x, _CASTS[grid.name]))
    if quantizer.mode == "static":
        codes = quantize(b, x, quantizer)
        return b.op("DequantizeLinear", codes.codes, codes.scale, codes.zero_point)
    scale, zero_point = _dynamic_grid(b, x, grid)
    steps = b.op("Round", b.op("Div", x, scale))
    if zero_point is not None:
        steps = b.op("Min", steps, b.op("Sub", float(grid.code_range[1]), zero_point))
    return b.op("Mul", steps, scale)
