"""Compressed weights as constants of OpenVINO's own integer types.

It does not fold bitwise operators when it opens a file, so nothing is packed in any other way.
"""

import math

import onnx_ir as ir
import torch
from torch import Tensor

from halka.backends.onnx.weights import Weight
from halka.backends.openvino.target import packs
from halka.numerics import pack
from halka.numerics.floats import narrowest_exact

_SIGNED, _UNSIGNED = (ir.DataType.INT4, ir.DataType.INT8), (ir.DataType.UINT4, ir.DataType.UINT8)


class OpenVinoWeight(Weight):
    def dense(self, in_bytes: bool = False) -> ir.Value:
        """The integer kernels take only codes `in_bytes`, which are widened when the file is opened."""
        if not packs(self.format, self.columns) or self.store.transposed_groups:
            return super().dense()
        return self._decoded(self.store.shape, in_bytes)

    def matrix(self, index: ir.Value | None = None) -> ir.Value:
        b = self.b
        if not self.format.scaled:
            values = b.constant(narrowest_exact(self.store.matrix.dequantize()), f"{self.name}.data")
            return b.cast(values if index is None else b.op("Gather", values, index))
        size = self.format.group_size or self.columns
        if (
            index is None
            or self.format.kind != "int"
            or self.format.bits > 4
            or self.columns % math.lcm(size, 2)
        ):
            return super().matrix(index)
        assert self.store.scale is not None
        steps = b.op("Reshape", self._nibbles(index), [-1, self.columns // size, size])
        if self.store.zero_point is not None:
            steps = b.op("Sub", steps, b.op("Unsqueeze", b.cast(self._part("zero_point", index)), [2]))
        values = b.op("Mul", steps, b.op("Unsqueeze", b.cast(self._part("scale", index)), [2]))
        return b.op("Reshape", values, [-1, self.columns])

    def _nibbles(self, index: ir.Value) -> ir.Value:
        """Those rows' codes, as floats. A byte holds one from each half of a row.

        A table in the runtime's own 4-bit type is expanded to fp32 wherever the model computes in integers.
        """
        b, low = self.b, self.format.code_range[0]
        first, second = (self.store.matrix.codes() - low).to(torch.uint8).chunk(2, dim=1)
        pairs = b.cast(b.op("Gather", b.constant(16 * first + second, f"{self.name}.pairs"), index))
        high = b.op("Floor", b.op("Mul", pairs, 1 / 16))
        codes = b.op("Concat", high, b.op("Sub", pairs, b.op("Mul", high, 16.0)), axis=1)
        return b.op("Add", codes, float(low)) if low else codes

    def _decoded(self, shape: tuple[int, ...], in_bytes: bool) -> ir.Value:
        """(codes − zero point) × scale: the form that the runtime leaves to its kernels."""
        b, store, size = self.b, self.store, self.format.group_size
        assert store.scale is not None
        apart = (self.rows, self.columns // size, size) if size else shape
        each = (self.rows, -1, *[1] * (len(apart) - 2))
        values = b.cast(self._integers("codes", store.matrix.codes().view(apart), in_bytes))
        if store.zero_point is not None:
            zeros = store.zero_point.expand(self.rows, -1).reshape(each)
            values = b.op("Sub", values, b.cast(self._integers("zeros", zeros, in_bytes)))
        scale = b.constant(store.scale.expand(self.rows, -1).reshape(each), f"{self.name}.scale")
        values = b.op("Mul", values, b.cast(scale))
        return b.op("Reshape", values, shape) if size else values

    def _codes(self, index: ir.Value | None = None) -> ir.Value:
        codes = self._integers("codes", self.store.matrix.codes(), in_bytes=True)
        return codes if index is None else self.b.op("Gather", codes, index)

    def _integers(self, part: str, codes: Tensor, in_bytes: bool) -> ir.Value:
        """In the narrowest type that holds the format."""
        b, signed, name = self.b, self.format.code_range[0] < 0, f"{self.name}.{part}"
        if (width := stored_bits(self.format.bits)) > 4:
            return b.constant(codes.to(getattr(torch, f"{'' if signed else 'u'}int{width}")), name)
        narrow, wide = _SIGNED if signed else _UNSIGNED
        pairs = pack(codes.int().reshape(1, -1) & 15, 4).numpy().ravel()
        value = b.constant(ir.PackedTensor(pairs, narrow, shape=codes.shape), name)
        return b.cast(value, wide) if in_bytes else value


def stored_bits(bits: int) -> int:
    return max(4, 2 ** math.ceil(math.log2(bits)))
