"""Blocks as the bytes that a GGUF file holds."""

from typing import NamedTuple

import torch
from torch import Tensor

from halka.errors import HalkaError
from halka.numerics.blocks import Blocks, BlockType
from halka.numerics.lattice_bytes import lattice_from_bytes, lattice_to_bytes


class _Plane(NamedTuple):
    """`width` bits of each value of a part, from bit `shift` up. Values `stride` apart share a byte."""

    part: str
    shift: int = 0
    width: int = 8
    stride: int = 1


_UNITS, _MULTIPLES = _Plane("units"), _Plane("multiples")
_NIBBLES, _FIFTH_BITS = _Plane("codes", 0, 4, 16), _Plane("codes", 4, 1)
_LAYOUTS = {
    "q8_0": (_UNITS, _Plane("codes")),
    "q6_k": (_Plane("codes", 0, 4, 64), _Plane("codes", 4, 2, 32), _MULTIPLES, _UNITS),
    "q5_1": (_UNITS, _FIFTH_BITS, _NIBBLES),
    "q5_k": (_UNITS, _MULTIPLES, _Plane("codes", 4, 1, 32), _Plane("codes", 0, 4, 32)),
    "q5_0": (_UNITS, _FIFTH_BITS, _NIBBLES),
    "q4_1": (_UNITS, _NIBBLES),
    "q4_k": (_UNITS, _MULTIPLES, _Plane("codes", 0, 4, 32)),
    "q4_0": (_UNITS, _NIBBLES),
    "iq4_nl": (_UNITS, _NIBBLES),
    "iq4_xs": (_UNITS, _Plane("multiples", 4, 2), _Plane("multiples", 0, 4), _NIBBLES),
    "q3_k": (
        _Plane("codes", 2, 1, 32),
        _Plane("codes", 0, 2, 32),
        _Plane("multiples", 0, 4, 8),
        _Plane("multiples", 4, 2, 4),
        _UNITS,
    ),
    "q2_k": (_Plane("multiples", 0, 4), _Plane("codes", 0, 2, 32), _UNITS),
}


def to_bytes(blocks: Blocks) -> Tensor:
    """uint8 [rows, the bytes of a row]"""
    kind, units = blocks.kind, blocks.units.flatten(0, 1)
    if kind.lattice:
        return lattice_to_bytes(blocks)
    parts = {"codes": _signed(blocks.codes, kind.bits == 8).reshape(len(units), -1)}
    parts["units"] = _negated(units, kind).flatten().view(torch.uint8).view(len(units), -1)
    if kind.multiples and blocks.multiples is not None:
        unsigned = (blocks.multiples - kind.multiples[0]).byte().reshape(len(units), -1)
        parts["multiples"] = (
            _folded(unsigned) if _is_folded(kind) else _signed(unsigned, kind.multiples[0] == -128)
        )
    planes = []
    for part, shift, width, stride in _LAYOUTS[kind.name]:
        bits = ((parts[part] >> shift) & (1 << width) - 1).unflatten(1, (-1, 8 // width, stride))
        planes.append((bits << _places(width, bits)).sum(2, dtype=torch.uint8).flatten(1))
    return torch.cat(planes, 1).view(len(blocks.codes), -1)


def from_bytes(data: Tensor, kind: BlockType) -> Blocks:
    """The inverse of `to_bytes`."""
    if data.dtype != torch.uint8 or data.ndim != 2 or data.shape[1] % kind.block_bytes:
        raise HalkaError(f"Rows of {kind.name} are not {data.dtype} of shape {list(data.shape)}.")
    if kind.lattice:
        return lattice_from_bytes(data, kind)
    shape, count = (len(data), data.shape[1] // kind.block_bytes), 1 + kind.offsets
    lengths = {
        "codes": kind.block,
        "units": 2 * count,
        "multiples": 12 if _is_folded(kind) else count * 256 // kind.group,
    }
    layout, parts = _LAYOUTS[kind.name], dict[str, Tensor]()
    sizes = [lengths[plane.part] * plane.width // 8 for plane in layout]
    for (part, shift, width, stride), plane in zip(
        layout, data.reshape(-1, kind.block_bytes).split(sizes, 1), strict=True
    ):
        if width < 8:
            plane = (plane.unflatten(1, (-1, 1, stride)) >> _places(width, data)).flatten(1) & (
                1 << width
            ) - 1
        plane = plane << shift if shift else plane
        parts[part] = parts[part] | plane if part in parts else plane
    units = _negated(parts["units"].clone(memory_format=torch.contiguous_format).view(torch.float16), kind)
    codes = _signed(parts["codes"], kind.bits == 8).reshape(len(data), shape[1] * kind.block)
    blocks = Blocks(kind, codes, units.view(*shape, count))
    if kind.multiples:
        stored, groups = parts["multiples"], shape[1] * kind.block // kind.group
        unsigned = _unfolded(stored) if _is_folded(kind) else _signed(stored, kind.multiples[0] == -128)
        blocks.multiples = unsigned.reshape(len(data), groups, count).float() + kind.multiples[0]
    return blocks


def _places(width: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=like.device)[:, None]


def _signed(values: Tensor, whole_bytes: bool) -> Tensor:
    """Whole bytes are in two's complement; narrower fields count up from their lowest value."""
    return values ^ 128 if whole_bytes else values


def _negated(units: Tensor, kind: BlockType) -> Tensor:
    """K-quants subtract their offsets."""
    return units * units.new_tensor([1, -1]) if kind.offsets and kind.multiples else units


def _is_folded(kind: BlockType) -> bool:
    return kind.multiples == (0, 63)


def _folded(multiples: Tensor) -> Tensor:
    """Eight pairs of 6 bits in 12 bytes. The last four's top bits fill up the bytes of the first four."""
    early, late = multiples.view(-1, 2, 4, 2).transpose(2, 3).unbind(1)  # [blocks, scale or offset, 4]
    return torch.cat([(early | late >> 4 << 6).flatten(1), late[:, 0] & 15 | late[:, 1] << 4], 1)


def _unfolded(data: Tensor) -> Tensor:
    early = data[:, :8].reshape(-1, 2, 4)
    late = torch.stack([data[:, 8:] & 15, data[:, 8:] >> 4], 1) | early >> 6 << 4
    return torch.cat([early & 63, late], 2).transpose(1, 2)
