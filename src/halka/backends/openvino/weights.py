"""Compressed weights as constants of OpenVINO's own integer types.

It does not fold bitwise operators when it opens a file, so nothing is packed in any other way.
"""

import math

import onnx_ir as ir
import torch
from torch import Tensor

from halka.backends.onnx.weights import Weight
from halka.backends.openvino.target import looks_up_packed, packs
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
        if index is None or not looks_up_packed(self.format, self.columns):
            return super().matrix(index)
        size = self.format.group_size or self.columns
        assert self.store.scale is not None
        steps = b.op("Reshape", self._looked_up(index), [-1, self.columns // size, size])
        if self.store.zero_point is not None:
            steps = b.op("Sub", steps, b.op("Unsqueeze", b.cast(self._part("zero_point", index)), [2]))
        values = b.op("Mul", steps, b.op("Unsqueeze", b.cast(self._part("scale", index)), [2]))
        return b.op("Reshape", values, [-1, self.columns])

    def _looked_up(self, index: ir.Value) -> ir.Value:
        """Those rows' codes, as floats. They are stored in planes of 4, 2 and 1 of their bits.

        A table in the runtime's own 4-bit type is expanded to fp32 wherever the model computes in integers.
        """
        b, low, done = self.b, self.format.code_range[0], 0
        codes, total = (self.store.matrix.codes() - low).to(torch.uint8), b.constant(torch.tensor(float(low)))
        for width in (width for width in (4, 2, 1) if self.format.bits & width):
            digits = b.op(
                "Reshape", self._digits((codes >> done) % 2**width, width, index), [-1, self.columns]
            )
            total, done = b.op("Add", b.op("Mul", digits, float(2**done)), total), done + width
        return total

    def _digits(self, digits: Tensor, width: int, index: ir.Value) -> ir.Value:
        """A byte holds one from each equal part of a row. No step needs more precision than bf16 has."""
        b, places = self.b, 2 ** torch.arange(0, 8, width, dtype=torch.uint8)[:, None]
        table = (digits.view(self.rows, len(places), -1) * places).sum(1, keepdim=True, dtype=torch.uint8)
        rows = b.cast(b.op("Gather", b.constant(table, f"{self.name}.plane{width}"), index))
        shifted, higher = (b.op("Floor", b.op("Mul", rows, 1 / (places.float() * x))) for x in (1, 2**width))
        return b.op("Sub", shifted, b.op("Mul", higher, float(2**width)))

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
