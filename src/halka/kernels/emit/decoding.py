"""Turning one tile of packed weights into floats, a run of columns at a time. `layouts.py` packs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from halka.kernels.emit.code import F16, F32, I8, I16, I32, I64, Code, Value, Variable, vector
from halka.kernels.emit.instructions import PERMUTES, expand
from halka.kernels.layouts import RUN, Encoding

ARGUMENTS = "codes", "starts", "parameters", "lookup", "columns", "group"
# Nibbles are masked where they lie, which saves a shift and leaves each place this many times too large.
NIBBLE_FACTORS = (*(16.0**place for place in range(RUN - 1)), 1.0)
_BITS = {"nibbles": 4, "lookup": 4, "bytes": 8, "fp16": 16, "bf16": 16}


class Group(NamedTuple):
    """Its columns, and for each vector of the tile any scales and offsets."""

    start: Value
    stop: Value
    scales: list[Value]
    offsets: list[Value]


class Tile:
    def __init__(self, code: Code, encoding: Encoding, number: Value) -> None:
        self.code, self.encoding, self.number = code, encoding, number
        self.parts = range(0, code.isa.tile, code.lanes)
        if encoding.codes == "masked":
            self._next = Variable(code.given.codes + 4 * code.load(I64, code.given.starts + 8 * number))

    @contextmanager
    def groups(self) -> Iterator[Group]:
        """A loop over them."""
        code, given, encoding = self.code, self.code.given, self.encoding
        groups, width = (given.columns + given.group - 1) // given.group, code.isa.tile
        (kind, size), count = (
            (F16, 2) if encoding.halves else (F32, 4),
            encoding.scaled + bool(encoding.shift),
        )
        with code.loop(0, groups) as group:
            base = given.parameters + (self.number * groups + group) * (count * width * size)
            scales, shifts = (
                [
                    code.load(vector(kind, code.lanes), base + (n * width + at) * size).to(F32)
                    for at in self.parts
                    if n < count
                ]
                for n in (0, 1)
            )
            if encoding.shift == "zero":
                shifts = [zero * scale * -1 for zero, scale in zip(shifts, scales, strict=True)]
            yield Group(
                group * given.group, ((group + 1) * given.group).at_most(given.columns), scales, shifts
            )

    def run(self, first: Value, masked_in_place: bool = False) -> Iterator[list[Value]]:
        """The levels of each column from `first` on. Runs must be taken in order."""
        code, given, kind, width = self.code, self.code.given, self.encoding.codes, self.code.isa.tile
        column = self.number * given.columns + first
        if kind == "masked":
            yield from (
                [self._expanded(column, place * len(self.parts) + n) for n in range(len(self.parts))]
                for place in range(RUN)
            )
            return
        address = given.codes + column * (width * _BITS[kind] // 8)
        words = [code.load(code.integers, address + 4 * at) for at in self.parts if _BITS[kind] == 4]
        for place in range(RUN):
            if kind == "lookup":
                yield [self._looked_up(word >> 4 * place) for word in words]
            elif kind == "nibbles" and masked_in_place and place < RUN - 1:
                yield [(word & 15 << 4 * place).to(F32) for word in words]
            elif kind == "nibbles":
                yield [(word >> 4 * place & 15).to(F32) for word in words]
            else:
                yield [self._wide(address + (place * width + at) * _BITS[kind] // 8) for at in self.parts]

    def _looked_up(self, places: Value) -> Value:
        code, permute = self.code, PERMUTES[self.code.isa.permute]
        found = [
            permute(code.load(code.floats, code.given.lookup + 4 * at), places)
            for at in range(0, 16, code.lanes)
        ]
        bit = code.lanes.bit_length() - 1
        while len(found) > 1:
            upper = (places << 31 - bit).compare("<", 0)
            found, bit = [upper.choose(b, a) for a, b in zip(found[::2], found[1::2], strict=True)], bit + 1
        return found[0]

    def _wide(self, address: Value) -> Value:
        code = self.code
        if self.encoding.codes == "bf16":
            return (code.load(vector(I16, code.lanes), address).to(I32, False) << 16).view(code.floats)
        if self.encoding.codes == "fp16":
            return code.load(vector(F16, code.lanes), address).to(F32)
        return code.load(vector(I8, code.lanes), address).to(I32).to(F32)

    def _expanded(self, column: Value, later: int) -> Value:
        code, (kind, size) = self.code, (I16, 2) if self.code.lanes > 8 else (I8, 1)
        bits = code.load(kind, code.given.parameters + column * (len(self.parts) * size) + later * size)
        values = expand(self._next.value, bits)
        self._next.value += 4 * bits.to(I64, False).intrinsic("ctpop")
        return values
