"""A weight's stored codes, in the forms from which its layouts are packed."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from halka.kernels.parts import Parts, values_of
from halka.numerics import CompressedTensor
from halka.numerics.blocks import Blocks

_MOST_INTEGER_COLUMNS = 2**31 // (255 * 128)  # whose sum fits 32 bits


class Levels(NamedTuple):
    """A weight is its level less its group's `zero`, times the group's scale, plus any `offset`."""

    levels: Tensor  # int8 [rows, columns]; or codes to look up; or 16-bit floats
    scale: Tensor | None = None
    zero: Tensor | None = None
    offset: Tensor | None = None
    lookup: Tensor | None = None
    group: int | None = None

    def parameters(self) -> list[Tensor]:
        """Those of the scale, zero and offset that it has, in float32."""
        return [x.float() for x in (self.scale, self.zero, self.offset) if x is not None]


class Decoded:
    """Each form is made when it is first asked for. They are large, so this is not to outlive a call."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    @cached_property
    def matrix(self) -> CompressedTensor | Blocks:
        return self.parts.matrix()

    @cached_property
    def values(self) -> Tensor:
        """float32 [rows, columns]"""
        return values_of(self.matrix)

    @cached_property
    def levels(self) -> Levels | None:
        matrix = self.matrix
        if isinstance(matrix, Blocks):
            kind, scales = matrix.kind, matrix.scales()
            if kind.offsets:
                return Levels(
                    matrix.codes.to(torch.int8), scales[..., 0], None, scales[..., 1], None, kind.group
                )
            matrix = matrix.plain()
        grid, format = matrix.grid, matrix.grid.format
        if format.name in ("fp16", "bf16"):
            return Levels(self.values.to(torch.float16 if format.name == "fp16" else torch.bfloat16))
        if format.bits > 8 or grid.scale is None:
            return None
        group = format.group_size if grid.scale.shape[1] > 1 else None
        if matrix.data.dtype == torch.int8 and matrix.mask is None:  # unpacking would take 8 bytes a weight
            return Levels(matrix.data, grid.scale, group=group)
        codes = matrix.codes()
        if (table := grid.table()) is not None:
            if len(table) <= 16:
                return Levels(codes.to(torch.int8), grid.scale, lookup=table, group=group)
            values = table[codes.long()]
            return (
                Levels(values.half(), grid.scale, group=group)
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
        return Levels(
            (codes - middle).to(torch.int8),
            grid.scale,
            zero if format.bits <= 4 or zero.any() else None,
            group=group,
        )

    @cached_property
    def integers(self) -> Tensor | None:
        """int8 [rows, taps, inputs], for a weight that integer products can take."""
        found = self.levels
        if found is None or found.scale is None or found.scale.shape[1] > 1:
            return None
        if found.lookup is not None or found.offset is not None or found.levels.is_floating_point():
            return None
        if math.prod(self.parts.shape[1:]) > _MOST_INTEGER_COLUMNS:
            return None
        codes = found.levels if found.zero is None else found.levels - found.zero.short()
        fits = -128 <= int(codes.min()) <= int(codes.max()) < 128
        return self.by_tap(codes.to(torch.int8)) if fits else None

    def by_tap(self, matrix: Tensor) -> Tensor:
        """[rows, columns] -> [rows, taps, inputs]"""
        return matrix.view(*self.parts.shape[:2], -1).transpose(1, 2)
