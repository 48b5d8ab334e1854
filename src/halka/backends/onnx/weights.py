"""Packed weights in an ONNX graph: stored as they are, with the nodes that decode them.

The runtime folds those nodes when it opens the file, except in an embedding, which decodes only the
rows that it looks up.
"""

import math

import numpy as np
import onnx_ir as ir
import torch

from halka.backends.onnx.builder import MICROSOFT, Builder
from halka.backends.onnx.target import gathers_packed
from halka.layers import WeightStore
from halka.numerics import pack
from halka.numerics.floats import narrowest_exact

_INT32, _INT8, _UINT8 = ir.DataType.INT32, ir.DataType.INT8, ir.DataType.UINT8


class Weight:
    """One store's nodes. `shared` says that several layers use it, so it has to keep one layout."""

    def __init__(self, b: Builder, store: WeightStore, name: str, shared: bool) -> None:
        self.b, self.store, self.name, self.shared = b, store, name, shared
        self.format = store.format
        self.rows, self.columns = store.matrix_shape
        self.kernel_bits = 4 if self.format.bits <= 4 else 8  # MatMulNBits takes other widths widened

    def _part(self, part: str, index: ir.Value | None = None) -> ir.Value:
        """A tensor of the store; with `index`, those rows of it."""
        tensor = getattr(self.store, part)
        value = self.b.constant(tensor, f"{self.name}.{part}")
        return value if index is None or len(tensor) != self.rows else self.b.op("Gather", value, index)

    def dense(self) -> ir.Value:
        """float32, in the layer's own layout."""
        b, shape, groups = self.b, self.store.shape, self.store.transposed_groups
        matrix = self.matrix()
        if groups:
            matrix = b.op("Reshape", matrix, [groups, shape[1], shape[0] // groups, -1])
            matrix = b.op("Transpose", matrix, perm=[0, 2, 1, 3])
        return matrix if len(shape) == 2 else b.op("Reshape", matrix, shape)

    def matrix(self, index: ir.Value | None = None) -> ir.Value:
        """float32 [rows, columns]; with `index` [n], those rows."""
        b, table = self.b, self.store.grid.table()
        if not self.format.scaled:
            values = b.constant(self._narrowest_floats(), f"{self.name}.data")
            if self.store.mask is not None:
                values = self._scattered(b.cast(values), np.float32(0))
            return b.cast(values if index is None else b.op("Gather", values, index))
        if index is not None and gathers_packed(self.format, self.columns) and self.store.mask is None:
            return self._gathered(index)
        codes = self._codes(index)
        steps = b.cast(codes) if table is None else b.op("Gather", table, b.cast(codes, _INT32))
        if self.store.zero_point is not None:
            steps = b.op("Sub", steps, self._per_column("zero_point", index))
        return b.op("Mul", steps, self._per_column("scale", index))

    def _gathered(self, index: ir.Value) -> ir.Value:
        b, sizes = self.b, {"block_size": self.format.group_size, "gather_axis": 0, "quantize_axis": 1}
        parts = self._part("data"), index, b.cast(self._part("scale")), self._packed_zeros()
        return b.op("GatherBlockQuantized", *parts, domain=MICROSOFT, bits=4, **sizes)

    def _packed_zeros(self) -> ir.Value | None:
        zeros = self.store.zero_point
        if zeros is None:
            return None
        return self.b.constant(pack(zeros.int(), self.kernel_bits), f"{self.name}.zeros")

    def _narrowest_floats(self) -> torch.Tensor:
        if self.store.data.is_floating_point():
            return self.store.data
        values = self.store.matrix.dequantize()
        values = values if self.store.mask is None else values[self.store.matrix.kept()][None]
        return narrowest_exact(values)

    def _per_column(self, part: str, index: ir.Value | None) -> ir.Value:
        b, value = self.b, self.b.cast(self._part(part, index))
        if getattr(self.store, part).shape[1] == 1:
            return value
        return b.op(
            "Gather", value, b.op("Div", b.op("Range", 0, self.columns, 1), self.format.group_size), axis=1
        )

    def _codes(self, index: ir.Value | None = None) -> ir.Value:
        """Integers [rows, columns]."""
        b, store = self.b, self.store
        if store.mask is None:
            return self._unpacked(self._part("data", index), self.columns)
        zero = int(store.grid.encode(torch.zeros(store.matrix_shape))[0, 0])
        zeros = (
            np.int32(zero)
            if store.zero_point is None
            else b.cast(self._per_column("zero_point", None), _INT32)
        )
        codes = self._scattered(
            b.cast(self._unpacked(self._part("data"), int(store.matrix.kept().sum())), _INT32), zeros
        )
        return codes if index is None else b.op("Gather", codes, index)

    def _scattered(self, values: ir.Value, zeros: ir.Value | np.generic) -> ir.Value:
        """[1, kept] -> [rows, columns]. A running count of the mask's bits gives each weight's place."""
        b, mask = self.b, self.store.mask
        assert mask is not None
        bits = self._bit_fields(self._part("mask"), mask.shape[1], 1, self.columns)
        counted = b.op("CumSum", b.op("Reshape", b.cast(bits, _INT32), [-1]), 0)
        places = b.op("Reshape", counted, [self.rows, self.columns])
        padded = b.op("Pad", b.op("Reshape", values, [-1]), [1, 0])
        return b.op("Where", b.cast(bits, ir.DataType.BOOL), b.op("Gather", padded, places), zeros)

    def _unpacked(self, data: ir.Value, columns: int) -> ir.Value:
        bits = self.format.bits
        if bits == 8 or self.store.data.dtype != torch.uint8:
            return data
        codes = self._bit_fields(data, self.store.data.shape[1], bits, columns)
        if self.format.code_range[0] >= 0:
            return codes
        kind, signed = (_INT8, np.int8) if bits < 8 else (_INT32, np.int32)
        return self.b.op("Sub", self.b.cast(codes, kind), signed(2 ** (bits - 1)))

    def _bit_fields(self, data: ir.Value, length: int, bits: int, columns: int) -> ir.Value:
        """uint8 [rows, length] -> unsigned [rows, columns].

        In bytes if it can be, since the runtime holds every step's result until it has folded them all.
        """
        b = self.b
        # A run of `width` bytes holds `count` whole fields, and a field lies within two bytes of it.
        width, count = math.lcm(bits, 8) // 8, math.lcm(bits, 8) // bits
        runs = -(-columns // count)
        data = b.op("Reshape", self._padded(data, runs * width - length), [0, runs, width])
        word = np.uint8 if bits < 8 else np.uint32
        data = data if bits < 8 else b.cast(data, ir.DataType.UINT32)
        first, shift = np.divmod(np.arange(count) * bits, 8)
        low = b.op("Gather", data, first, axis=2) if width > 1 else data
        fields = b.op("BitShift", low, shift.astype(word), direction="RIGHT")
        if width > 1:
            high = b.op("Gather", data, np.minimum(first + 1, width - 1), axis=2)
            high = b.op("BitShift", high, np.minimum(8 - shift, bits).astype(word), direction="LEFT")
            fields = b.op("BitwiseOr", fields, high)
        fields = b.op("BitwiseAnd", fields, word(2**bits - 1))
        fields = b.op("Reshape", fields, [0, runs * count])
        return fields if runs * count == columns else b.op("Slice", fields, [0], [columns], [1])

    def _padded(self, matrix: ir.Value, missing: int) -> ir.Value:
        return self.b.op("Pad", matrix, [0, 0, 0, missing]) if missing else matrix

    def integers(self, unsigned: bool, transposed: bool) -> tuple[ir.Value, np.ndarray]:
        """Bytes for an integer kernel, [columns, rows] or in the layer's layout, and their zero points."""
        b, zero_point = self.b, self.store.zero_point
        shift = 128 if unsigned and zero_point is None else 0
        assert self.store.scale is not None
        zeros = np.full(len(self.store.scale), shift) if zero_point is None else zero_point.flatten().numpy()
        zeros = zeros.astype(np.uint8 if unsigned else np.int8)
        if self.format.bits == 8 and not self.shared and self.store.mask is None:
            codes = (self.store.matrix.codes() + shift).to(torch.uint8 if unsigned else torch.int8)
            return b.constant(
                codes.T if transposed else codes.view(self.store.shape), f"{self.name}.codes"
            ), zeros
        value = b.op("Add", b.cast(self._codes(), _INT32), np.int32(shift)) if shift else self._codes()
        value = b.cast(value, _UINT8 if unsigned else _INT8)
        return b.op("Transpose", value) if transposed else b.op("Reshape", value, self.store.shape), zeros

    def blocks(self) -> tuple[ir.Value, ir.Value, ir.Value | None]:
        """The codes, scales and zero points of MatMulNBits."""
        b, size = self.b, self.format.group_size or 0
        count = -(-self.columns // size)
        if self.kernel_bits == 8:
            data = b.cast(self._codes(), _UINT8)
            if self.format.symmetric:  # flipping the top bit of two's complement adds 128
                data = b.op("BitwiseXor", data, np.uint8(128))
            data = self._padded(data, count * size - self.columns)
        elif self.format.bits == 4 and self.store.mask is None:
            data = self._padded(self._part("data"), count * size // 2 - self.store.data.shape[1])
        else:
            nibbles = b.op("Add", b.cast(self._codes(), _INT32), np.int32(8 if self.format.symmetric else 0))
            pairs = b.op("Reshape", self._padded(nibbles, count * size - self.columns), [-1, 2])
            data = b.cast(b.op("MatMul", pairs, np.array([1, 16], np.int32)), _UINT8)
        data = b.op("Reshape", data, [self.rows, count, size * self.kernel_bits // 8])
        return data, b.cast(self._part("scale")), self._packed_zeros()
