"""GGUF's block types: which values each one can hold."""

from dataclasses import dataclass, fields
from functools import cache

import torch
from torch import Tensor

from halka.numerics import lattices
from halka.numerics.codebooks import find_codes, look_up
from halka.numerics.compressed import CompressedTensor
from halka.numerics.format import Format
from halka.numerics.grid import Grid

_CURVED = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockType:
    """A weight is its group's scale times its code's level, plus the group's offset if the type has those.

    Attributes:
        bits: of a code. A file holds fewer of a type that has a `lattice`.
        zero: a level is its code less this, unless the type looks it up in a `table`.
        group: the neighbours in a row that share a scale.
        multiples: None where scales and offsets are stored in fp16. Otherwise they are whole multiples,
            within this range, of fp16 units that 256 weights share. With a lattice they are odd.
        lattice: where not all levels can stand beside each other, those that can.
        bfloat16_scales: whether scales are kept to the values that bfloat16 holds too.
    """

    name: str
    bits: int
    zero: int = 0
    group: int = 32
    offsets: bool = False
    table: tuple[float, ...] = ()
    multiples: tuple[int, int] | None = None
    lattice: lattices.Lattice | None = None
    bfloat16_scales: bool = False

    @property
    def block(self) -> int:
        """A row's length must be a multiple of this."""
        return self.group if self.multiples is None else 256

    @property
    def block_bytes(self) -> int:
        if self.lattice:
            return 2 + (self.lattice.bits_per_vector * 256 // lattices.VECTOR + 4 * 256 // self.group) // 8
        low, high = self.multiples or (0, 0)
        for_scales = 16 + (high - low).bit_length() * self.block // self.group
        return (self.block * self.bits + for_scales * (1 + self.offsets)) // 8

    def row_bytes(self, columns: int) -> int:
        """Of a row that is padded to whole blocks."""
        return -(-columns // self.block) * self.block_bytes

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest and highest level. llama.cpp's kernels negate bytes, so -128 is not used."""
        if self.table:
            return self.table[0], self.table[-1]
        return max(-self.zero, -127), (1 << self.bits) - 1 - self.zero

    def round_(self, steps: Tensor) -> Tensor:
        """The nearest levels. `steps` is overwritten. A lattice is not minded."""
        if self.lattice:
            return self.levels(self.codes(steps))
        if self.table:  # a table by half steps, since every midpoint falls on one
            return look_up(_nearest_curved(steps.device), steps.mul_(2).add_(256).clamp_(0, 511))
        return steps.round_().clamp_(*self.ends)

    def codes(self, levels: Tensor) -> Tensor:
        if self.table:
            return find_codes(levels, _table(self.table, levels.device), "nearest", None).byte()
        return (levels + self.zero).byte()

    def levels(self, codes: Tensor) -> Tensor:
        if self.table:
            return look_up(_table(self.table, codes.device), codes)
        return codes.float().sub_(self.zero)

    @property
    def format(self) -> Format:
        """The format that has the same values, but for offsets."""
        name = f"{'kmeans' if self.table else 'int'}{self.bits}"
        scales = "fp32" if self.multiples else "fp16"
        return Format(
            name, symmetric=bool(self.table) or self.bits == 8, group_size=self.group, scale_dtype=scales
        )


def _on(lattice: lattices.Lattice, group: int) -> BlockType:
    """A table has a power of two of levels, so IQ2's gets one on each side that no point has."""
    sizes = (*lattice.magnitudes, 8.0) if len(lattice.magnitudes) == 3 else lattice.magnitudes
    table = (*(-size for size in reversed(sizes)), *sizes)
    bits = len(sizes).bit_length()
    return BlockType(lattice.name.lower(), bits, group=group, table=table, multiples=(1, 31), lattice=lattice)


BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("q8_0", 8, zero=128),
        BlockType("q6_k", 6, zero=32, group=16, multiples=(-128, 127)),
        BlockType("q5_1", 5, offsets=True),
        BlockType("q5_k", 5, offsets=True, multiples=(0, 63)),
        BlockType("q5_0", 5, zero=16),
        BlockType("q4_1", 4, offsets=True),
        BlockType("q4_k", 4, offsets=True, multiples=(0, 63)),
        BlockType("q4_0", 4, zero=8),
        BlockType("iq4_nl", 4, table=_CURVED),
        BlockType("iq4_xs", 4, table=_CURVED, multiples=(-32, 31)),
        BlockType("q3_k", 3, zero=4, group=16, multiples=(-32, 31)),
        _on(lattices.IQ3_S, group=32),
        _on(lattices.IQ3_XXS, group=32),
        BlockType("q2_k", 2, group=16, offsets=True, multiples=(0, 15)),
        _on(lattices.IQ2_S, group=16),
        _on(lattices.IQ2_XS, group=16),
        _on(lattices.IQ2_XXS, group=32),
    )
}


@cache
def _table(levels: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=device)


@cache
def _nearest_curved(device: torch.device) -> Tensor:
    centres = (torch.arange(512, device=device) - 255.5) / 2
    table = _table(_CURVED, device)
    return look_up(table, find_codes(centres, table, "nearest", None))


@dataclass(eq=False)
class Blocks:
    """A matrix on a block type's grid.

    Attributes:
        codes: uint8 [rows, columns]. The last block of a row may lack some groups.
        units: fp16 [rows, blocks, 1], or [rows, blocks, 2] with the offsets' last.
        multiples: [rows, groups, 1 or 2], for the types that have them.
    """

    kind: BlockType
    codes: Tensor
    units: Tensor
    multiples: Tensor | None = None

    def scales(self) -> Tensor:
        """float32 [rows, groups, 1], or [rows, groups, 2] with the offsets last."""
        if self.multiples is None:
            return self.units.float()
        units = self.units.float().repeat_interleave(self.kind.block // self.kind.group, 1)
        return units[:, : self.multiples.shape[1]] * self.multiples

    def values(self) -> Tensor:
        """float32 [rows, columns]"""
        scales = self.scales()
        values = self.kind.levels(self.codes).unflatten(1, (-1, self.kind.group)).mul_(scales[..., :1])
        return (values.add_(scales[..., 1:]) if self.kind.offsets else values).flatten(1)

    def plain(self) -> CompressedTensor:
        """The same values in a `Format`. None has offsets, so with those it is fp32."""
        kind, format = self.kind, self.kind.format
        if kind.offsets:
            return CompressedTensor(self.values(), Grid(Format("fp32")), tuple(self.codes.shape))
        scale = self.scales()[..., 0] if kind.multiples else self.units[..., 0].contiguous()
        if kind.table:
            table = _table(kind.table, scale.device)
            return CompressedTensor.from_codes(self.codes, Grid(format, scale, None, table))
        if format.symmetric:
            return CompressedTensor.from_codes(self.codes.short() - kind.zero, Grid(format, scale))
        zero = torch.full_like(scale, kind.zero, dtype=torch.uint8)
        return CompressedTensor.from_codes(self.codes, Grid(format, scale, zero))

    def cropped(self, columns: int) -> "Blocks":
        """Without the zeros that filled up each row's last block."""
        if self.multiples is None or columns == self.codes.shape[1]:
            return self
        multiples = self.multiples[:, : columns // self.kind.group]
        return Blocks(self.kind, self.codes[:, :columns].contiguous(), self.units, multiples)

    def rows(self, index: Tensor | slice) -> "Blocks":
        parts = (getattr(self, field.name) for field in fields(self)[1:])
        return Blocks(self.kind, *(part if part is None else part[index] for part in parts))  # type: ignore[arg-type]
