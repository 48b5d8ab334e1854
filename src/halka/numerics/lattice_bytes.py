"""The bytes of the IQ2 and IQ3 types: a block's fp16 unit, then runs of fields, the lowest bit first."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from halka.numerics.blocks import Blocks, BlockType
from halka.numerics.lattices import VECTOR, Lattice, points_of


class _Field(NamedTuple):
    """`width` bits of each value of a part, from bit `shift` up."""

    part: str
    width: int
    shift: int = 0


class _Section(NamedTuple):
    """Its fields take turns, so many times in a block, each with its next share of the values."""

    fields: tuple[_Field, ...]
    turns: int = 1


_INDEX, _SCALE = _Field("index", 8), _Field("scale", 4)
_SIGNS, _SEVEN_SIGNS = _Field("signs", 8), _Field("signs", 7)
_LAYOUTS = {
    "iq2_xxs": [_Section((_INDEX, _SEVEN_SIGNS, _SCALE), 8)],
    "iq2_xs": [_Section((_Field("index", 9), _SEVEN_SIGNS), 32), _Section((_SCALE,))],
    "iq2_s": [_Section((_INDEX, _SIGNS, _Field("index", 2, 8), _SCALE))],
    "iq3_xxs": [_Section((_INDEX,)), _Section((_SEVEN_SIGNS, _SCALE), 8)],
    "iq3_s": [_Section((_INDEX, _Field("index", 1, 8), _SIGNS, _SCALE))],
}


def lattice_to_bytes(blocks: Blocks) -> Tensor:
    kind, lattice = blocks.kind, blocks.kind.lattice
    assert lattice is not None and blocks.multiples is not None
    levels = kind.levels(blocks.codes).view(-1, kind.block)
    keys = _keys(lattice, levels.abs().view(len(levels), -1, lattice.width))
    parts = {
        "index": _index_by_key(lattice, levels.device)[keys],
        "signs": _numbers((levels < 0).view(len(levels), -1, VECTOR)),
        "scale": blocks.multiples.reshape(len(levels), -1).short() // 2,
    }
    stream = []
    for fields, turns in _LAYOUTS[kind.name]:
        runs = [_bits(parts[x.part] >> x.shift, x.width).view(len(levels), turns, -1) for x in fields]
        stream.append(torch.cat(runs, 2).flatten(1))
    body = _numbers(torch.cat(stream, 1).unflatten(1, (-1, 8))).byte()
    units = blocks.units.flatten().contiguous().view(torch.uint8).view(-1, 2)
    return torch.cat([units, body], 1).view(len(blocks.codes), -1)


def lattice_from_bytes(data: Tensor, kind: BlockType) -> Blocks:
    lattice, blocks, count = (
        kind.lattice,
        data.reshape(-1, kind.block_bytes),
        data.shape[1] // kind.block_bytes,
    )
    assert lattice is not None
    values = {"index": 256 // lattice.width, "signs": 256 // VECTOR, "scale": 256 // kind.group}
    stream, parts = _bits(blocks[:, 2:], 8).flatten(1), dict[str, Tensor]()
    for fields, turns in _LAYOUTS[kind.name]:
        sizes = [values[x.part] * x.width // turns for x in fields]
        section, stream = stream[:, : sum(sizes) * turns], stream[:, sum(sizes) * turns :]
        for field, run in zip(fields, section.unflatten(1, (turns, -1)).split(sizes, 2), strict=True):
            found = _numbers(run.reshape(len(blocks), values[field.part], field.width)) << field.shift
            parts[field.part] = found | parts.get(field.part, 0)
    negative = _bits(parts["signs"], VECTOR)
    if lattice.even:
        negative[..., -1] = negative.sum(2) % 2
    magnitudes = points_of(lattice, data.device)[parts["index"].int()].view(negative.shape)
    codes = kind.codes(magnitudes.where(negative == 0, -magnitudes)).view(len(data), count * kind.block)
    units = blocks[:, :2].clone(memory_format=torch.contiguous_format).view(torch.float16)
    multiples = (2 * parts["scale"] + 1).float().view(len(data), count * values["scale"], 1)
    return Blocks(kind, codes, units.view(len(data), count, 1), multiples)


def _bits(numbers: Tensor, width: int) -> Tensor:
    """[...] -> uint8 [..., width]"""
    return (numbers[..., None] >> torch.arange(width, dtype=numbers.dtype, device=numbers.device) & 1).byte()


def _numbers(bits: Tensor) -> Tensor:
    """The inverse of `_bits`, in int16."""
    places = torch.arange(bits.shape[-1], dtype=torch.int16, device=bits.device)
    return (bits.short() << places).sum(-1, dtype=torch.int16)


def _keys(lattice: Lattice, points: Tensor) -> Tensor:
    """[..., width] -> [...]: the ranks of a point's magnitudes, as the digits of one number."""
    ranks = torch.bucketize(points, points.new_tensor(lattice.magnitudes))
    return (ranks * len(lattice.magnitudes) ** torch.arange(lattice.width, device=points.device)).sum(-1)


@cache
def _index_by_key(lattice: Lattice, device: torch.device) -> Tensor:
    points = points_of(lattice, device)
    table = torch.zeros(len(lattice.magnitudes) ** lattice.width, dtype=torch.int16, device=device)
    table[_keys(lattice, points)] = torch.arange(len(points), dtype=torch.int16, device=device)
    return table
