"""One weight as the kernels can take it. Each layout is packed when a call first needs it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from halka.kernels import layouts
from halka.kernels.compiler import lock
from halka.kernels.isa import Isa
from halka.kernels.layouts import RUN, Encoding, Packed
from halka.kernels.parts import Parts, values_of
from halka.numerics import CompressedTensor
from halka.numerics.blocks import Blocks
from halka.spec.target import SAFE_INT8_LIMIT

_MOST_INTEGER_COLUMNS = 2**31 // (255 * 128)  # whose sum fits 32 bits
_SLABS = 96, 128, 192, 256
_WORDS_IN_A_ROW = 12  # of a slab. With fewer, loading and storing the row's sums is much of the work


class _Levels(NamedTuple):
    """A weight is its level less its group's `zero`, times the group's scale, plus any `offset`."""

    levels: Tensor  # int8 [rows, columns]; or codes to look up; or 16-bit floats
    scale: Tensor | None = None
    zero: Tensor | None = None
    offset: Tensor | None = None
    lookup: Tensor | None = None
    group: int | None = None


class Matrix:
    """It keeps what it has packed, and takes the layer's `Parts` again to pack more.

    Attributes:
        encoding: for the dense float kernels, if they can decode this weight.
        integer: whether its weights are bytes with one scale for each row. `wide` if some are beyond ±64.
        entries: the words that are not zero, as floats (False) and as integers (True).
    """

    def __init__(self, parts: Parts, isa: Isa) -> None:
        self.isa, self.rows, self.inputs, self.taps = isa, *parts.shape[:2], math.prod(parts.shape[2:])
        self._packed: dict[str, Packed] = {}
        matrix, self.wide = parts.matrix(), False
        found = self._levels(matrix)
        self.encoding = self._encoding(matrix, found)
        codes = self._codes(found)
        self.integer, self.entries = codes is not None, {False: int(values_of(matrix).count_nonzero())}
        self.zeros = torch.zeros(self.rows, dtype=torch.float32)
        self.rescaling = Packed()
        if codes is not None and found is not None and found.scale is not None:
            self.wide = max(-int(codes.min()), int(codes.max())) > SAFE_INT8_LIMIT
            self.entries[True] = int(layouts.words_of(codes).count_nonzero())
            scales = found.scale.float().expand(self.rows, 1).clone()
            self.rescaling = Packed(scales=scales, sums=codes.sum((1, 2), dtype=torch.int32))

    def words(self, integer: bool) -> int:
        """For each tap."""
        return -(-self.inputs // 4) if integer else self.inputs

    def slab(self, integer: bool) -> int:
        density = self.entries[integer] / (self.rows * self.taps * self.words(integer))
        return next((size for size in _SLABS if size * density >= _WORDS_IN_A_ROW), _SLABS[-1])

    def sparse(self, parts: Parts, integer: bool) -> Packed:
        def pack() -> Packed:
            words = self._words(parts) if integer else self._by_tap(values_of(parts.matrix()))
            return layouts.sparse_rows(words, self.slab(integer), self.isa)

        return self._once(f"sparse {integer}", pack)

    def dense(self, parts: Parts, integer: bool) -> Packed:
        def floats() -> Packed:
            found, encoding = self._levels(matrix := parts.matrix()), self.encoding
            assert encoding is not None
            found = _Levels(values_of(matrix)) if found is None or encoding.codes == "masked" else found
            given = (found.scale, found.zero, found.offset)
            parameters = [x.float().expand(self.rows, -1) for x in given if x is not None]
            levels = self._by_tap(found.levels).flatten(1)
            return layouts.float_tiles(
                levels, encoding, parameters, found.group or 2**31, found.lookup, self.isa
            )

        return self._once(
            f"dense {integer}",
            (lambda: layouts.integer_tiles(self._words(parts), self.isa)) if integer else floats,
        )

    def _once(self, name: str, pack: Callable[[], Packed]) -> Packed:
        with lock:
            if name not in self._packed:
                self._packed[name] = pack()
        return self._packed[name]

    def _by_tap(self, matrix: Tensor) -> Tensor:
        return matrix.view(self.rows, self.inputs, self.taps).transpose(1, 2)

    def _words(self, parts: Parts) -> Tensor:
        codes = self._codes(self._levels(parts.matrix()))
        assert codes is not None
        return layouts.words_of(codes)

    def _codes(self, found: _Levels | None) -> Tensor | None:
        """int8 [rows, taps, inputs], for a weight that integer products can take."""
        if (
            found is None
            or found.scale is None
            or found.scale.shape[1] > 1
            or found.levels.is_floating_point()
        ):
            return None
        if (
            found.lookup is not None
            or found.offset is not None
            or self.inputs * self.taps > _MOST_INTEGER_COLUMNS
        ):
            return None
        codes = found.levels if found.zero is None else found.levels - found.zero.short()
        return (
            self._by_tap(codes.to(torch.int8)) if -128 <= int(codes.min()) <= int(codes.max()) < 128 else None
        )

    def _levels(self, matrix: CompressedTensor | Blocks) -> _Levels | None:
        if isinstance(matrix, Blocks):
            kind, scales = matrix.kind, matrix.scales()
            if kind.offsets:
                return _Levels(
                    matrix.codes.to(torch.int8), scales[..., 0], None, scales[..., 1], None, kind.group
                )
            matrix = matrix.plain()
        grid, format = matrix.grid, matrix.grid.format
        if format.name in ("fp16", "bf16"):
            return _Levels(matrix.dequantize().to(torch.float16 if format.name == "fp16" else torch.bfloat16))
        if format.bits > 8 or grid.scale is None:
            return None
        group, codes = format.group_size if grid.scale.shape[1] > 1 else None, matrix.codes()
        if (table := grid.table()) is not None:
            if len(table) <= 16:
                return _Levels(codes.to(torch.int8), grid.scale, lookup=table, group=group)
            values = table[codes.long()]
            return (
                _Levels(values.half(), grid.scale, group=group)
                if torch.equal(values.half().float(), values)
                else None
            )
        zero = (
            torch.zeros_like(grid.scale, dtype=torch.int16)
            if grid.zero_point is None
            else grid.zero_point.short()
        )
        # Nibbles are unsigned. Bytes are signed, and centred so that a zero in the middle needs no shift.
        middle = (
            -8 * format.symmetric if format.bits <= 4 else 0 if format.symmetric else 1 << format.bits - 1
        )
        zero = zero - middle
        return _Levels(
            (codes - middle).to(torch.int8),
            grid.scale,
            zero if format.bits <= 4 or zero.any() else None,
            group=group,
        )

    def _encoding(self, matrix: CompressedTensor | Blocks, found: _Levels | None) -> Encoding | None:
        """A group must be whole runs, and the kernels take a convolution's columns in another order."""
        pruned = isinstance(matrix, CompressedTensor) and matrix.mask is not None
        if (
            found is None
            or (pruned and found.scale is None)
            or (found.group and (found.group % RUN or self.taps > 1))
        ):
            return Encoding("masked") if pruned else None
        if found.scale is None:
            return Encoding("fp16" if found.levels.dtype == torch.float16 else "bf16")
        given = [x.float() for x in (found.scale, found.zero, found.offset) if x is not None]
        narrow = len(given) > 1 and int(found.levels.min()) >= 0 and int(found.levels.max()) < 16
        return Encoding(
            "lookup"
            if found.lookup is not None
            else "fp16"
            if found.levels.is_floating_point()
            else "nibbles"
            if narrow
            else "bytes",
            True,
            "zero" if found.zero is not None else "offset" if found.offset is not None else None,
            bool(found.group) and all(torch.equal(x.half().float(), x) for x in given),
        )
