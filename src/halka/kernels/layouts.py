"""Weights in the orders in which the kernels read them. Every index is made from a weight's own zeros."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.kernels.isa import Isa

RUN = 8  # columns that are decoded together
BAND = 64  # rows of a sparse matrix that are dealt out together
_LONGEST_SHIFTED = 256  # of a group. Over more, its sum and its offset's would cancel too many digits
COUNT_BITS = 9
MOST_ROWS = 1 << 31 - COUNT_BITS


class Encoding(NamedTuple):
    """Attributes:
    codes: unsigned "nibbles", which always have a shift; signed "bytes"; nibbles to
        "lookup"; "fp16" or "bf16"; or "masked" float32.
    shift: what a group has beside its scale: the "zero" level, or an "offset" to add.
    halves: whether those are fp16.
    """

    codes: Literal["nibbles", "bytes", "lookup", "fp16", "bf16", "masked"]
    scaled: bool = False
    shift: Literal["zero", "offset"] | None = None
    halves: bool = False


class Packed:
    """A kernel's arguments, and the tensors that those point into."""

    def __init__(self, **parts: Tensor | int) -> None:
        self.parts = {name: x.contiguous() if isinstance(x, Tensor) else x for name, x in parts.items()}
        self.arguments = {
            name: x.data_ptr() if isinstance(x, Tensor) else x for name, x in self.parts.items()
        }


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """To multiples of `rows` in the first axis, and `columns` in the last."""
    return F.pad(x, (0, -x.shape[-1] % columns, *[0, 0] * (x.ndim - 2), 0, -len(x) % rows))


def _tiled(matrix: Tensor, isa: Isa) -> Tensor:
    """[rows, ...] -> [tiles, ..., a tile's rows]"""
    return _padded(matrix, isa.tile, 1).unflatten(0, (-1, isa.tile)).movedim(1, -1)


def words_of(codes: Tensor) -> Tensor:
    """int8 [rows, taps, inputs] -> int32 [rows, taps, words]"""
    return _padded(codes, 1, 4).flatten().view(torch.int32).view(*codes.shape[:-1], -1)


def integer_tiles(words: Tensor, isa: Isa) -> Packed:
    return Packed(codes=_tiled(words.flatten(1), isa), columns=4 * words[0].numel())


def _in_use(levels: Tensor, zeros: Tensor, group: int) -> Tensor:
    """The groups that are not all zeros. The others have a scale of 1, at which the rounding errors of sums
    that should cancel would swamp small weights."""
    group = min(group, levels.shape[1])
    used = levels != zeros.short().repeat_interleave(group, 1)[:, : levels.shape[1]]
    return _padded(used, 1, group).unflatten(1, (-1, group)).any(2)


def float_tiles(
    levels: Tensor, encoding: Encoding, parameters: list[Tensor], group: int, lookup: Tensor | None, isa: Isa
) -> Packed:
    """levels: [rows, columns]. parameters: scales and any shifts, [rows, groups]."""
    if encoding.shift == "zero":
        parameters = [parameters[0] * _in_use(levels, parameters[1], group), parameters[1]]
    levels = _padded(levels, 1, RUN)
    group = min(group, levels.shape[1])
    if encoding.shift and group > _LONGEST_SHIFTED:
        short = _LONGEST_SHIFTED if group == levels.shape[1] else math.gcd(group, _LONGEST_SHIFTED)
        parameters, group = (
            [x[:, torch.arange(0, levels.shape[1], short) // group] for x in parameters],
            short,
        )
    sizes = {"columns": levels.shape[1], "group": group}
    if encoding.codes == "masked":
        tiles = _tiled(levels, isa)
        kept = tiles != 0
        bits = (kept.unflatten(2, (-1, isa.lanes)).int() << torch.arange(isa.lanes, dtype=torch.int32)).sum(3)
        counts = kept.flatten(1).sum(1)
        masks = bits.to(torch.int16 if isa.lanes > 8 else torch.uint8)
        return Packed(
            codes=F.pad(tiles[kept], (0, isa.lanes)),
            starts=counts.cumsum(0) - counts,
            parameters=masks,
            **sizes,
        )
    if encoding.codes in ("nibbles", "lookup"):
        levels = words_of(levels[:, ::2] & 15 | levels[:, 1::2] << 4)
    more = {} if lookup is None else {"lookup": F.pad(lookup.float(), (0, 16 - len(lookup)))}
    if parameters:
        more["parameters"] = _tiled(
            torch.stack(parameters, 2).to(torch.float16 if encoding.halves else torch.float32), isa
        )
    return Packed(codes=_tiled(levels, isa), **more, **sizes)


def sparse_rows(words: Tensor, slab: int, isa: Isa) -> Packed:
    """words: [rows, taps, words], of which those that are not zero are kept.

    For each `slab` of words and each band, `rows` lists those that have any there, with their counts.
    They are sorted by count, so the processor foresees where each loop ends. `starts` has each list's first.
    """
    count, flat = len(words), _padded(_padded(words, 1, isa.lanes).flatten(1), BAND, slab)
    parts = flat.view(-1, BAND, flat.shape[1] // slab, slab).permute(
        2, 0, 1, 3
    )  # [slabs, bands, rows, words]
    counts, order = (parts != 0).sum(3).sort(dim=2, stable=True)
    parts = parts.take_along_dim(order[..., None], 2)
    numbers = order + torch.arange(0, count, BAND)[:, None]
    sizes = torch.stack([(counts > 0).sum(2), counts.sum(2)], 2).flatten(0, 1)
    kept = parts != 0
    return Packed(
        values=parts[kept],
        places=torch.arange(slab).byte().expand(kept.shape)[kept],
        rows=(numbers << COUNT_BITS | counts)[counts > 0].int(),
        starts=F.pad(sizes.cumsum(0), (0, 0, 1, 0)),
        slab=slab,
    )
