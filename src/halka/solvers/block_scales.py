"""The scales and offsets that are tried for a group of weights."""

from functools import cache

import torch
from torch import Tensor

from halka.numerics.blocks import BlockType

_FP16 = torch.finfo(torch.float16)
# At 4 bits: how far a grid may overshoot its group's peak, and clip it; the same for each end of a range.
_OVERSHOOT, _CLIP, _TRIM = 0.1, 0.2, 0.1
_FLIPPED = 0.3  # the share of tries that put the peak on the grid's shorter side
# A group's spread in levels, at the scale that is most often the best for GPT-2's weights.
_LATTICE_SPREADS = {"iq2_xxs": 3.45, "iq2_xs": 3.5, "iq2_s": 3.55, "iq3_xxs": 8.7, "iq3_s": 8.2}
_LATTICE_STEP = 1.08


def candidates(values: Tensor, kind: BlockType, tries: int) -> Tensor:
    """values: [group, groups] -> [1 or 2, tries, groups]: scales, then any offsets. The first clips nothing.

    They stretch and shrink the grid around the group's extremes. How near the weights then come to its points
    is partly luck, and the best of a few dozen draws is well ahead of the average.
    """
    if kind.lattice:
        return (_spread(values) * _lattice_shares(kind, tries).to(values.device))[None]
    low, high = values.amin(0), values.amax(0)
    shares = _shares(kind, tries).to(values.device)
    if not kind.offsets:
        return (torch.where(high > -low, high, low) * shares)[None]
    low = low.clamp(max=0) if kind.multiples else low
    return torch.stack([(high - low) * shares[0], torch.addcmul(low, high - low, shares[1])])


def _spread(values: Tensor) -> Tensor:
    """[groups]: the fourth-power mean. A lattice has few large points, so a group's peak says too little."""
    return values.square().square_().mean(0).sqrt_().sqrt_()


def _lattice_shares(kind: BlockType, tries: int) -> Tensor:
    """[tries, 1], the scale as a share of the group's spread: the likeliest, then to each side in turn."""
    steps = torch.tensor([(n + 1) // 2 * (-1) ** n for n in range(tries)], device="cpu")
    return (_LATTICE_STEP**steps / _LATTICE_SPREADS[kind.name])[:, None]


@cache
def _shares(kind: BlockType, tries: int) -> Tensor:
    """[tries, 1], the scale as a share of the group's peak; or [2, tries, 1], as shares of its range."""
    (lowest, highest), coarseness = kind.ends, 2 ** (0.7 * (4 - kind.bits))
    # Multiples of irrational numbers cover a range evenly, however many are taken.
    irrational = torch.tensor([0.618034, 0.754878, 0.569840], device="cpu").double()
    spread = (torch.arange(tries, device="cpu")[:, None] * irrational % 1).float()
    if kind.offsets:
        trims = _TRIM * coarseness * ((spread[:, 1:].T + 0.3) % 1 - 0.3)
        return torch.stack([(1 - trims.sum(0)) / highest, trims[0]])[..., None]
    down, up = _OVERSHOOT * coarseness, _CLIP * coarseness
    stretch = 1 + (spread[:, 0] * (down + up) + down) % (down + up) - down
    ends = torch.where(spread[:, 1] > 1 - _FLIPPED, highest, lowest)
    return (1 / (stretch * ends))[:, None]


def shared_units(weight: Tensor, kind: BlockType) -> Tensor:
    """[1 or 2, rows, blocks]: the fp16 units of which a K-quant's scales and offsets are multiples."""
    assert kind.multiples is not None
    plain = candidates(weight.reshape(-1, kind.group).T, kind, 1)
    largest = plain.view(len(plain), len(weight), -1, kind.block // kind.group).abs().amax(3)
    units = to_fp16(largest / kind.multiples[1])
    units[1:].neg_()
    return units


def to_fp16(x: Tensor) -> Tensor:
    return x.clamp(_FP16.min, _FP16.max).half().float()


def to_multiples(scales: Tensor, units: Tensor, kind: BlockType) -> Tensor:
    assert kind.multiples is not None
    exact = (scales / units).nan_to_num_(0, 0, 0)
    whole = exact.div_(2).floor_().mul_(2).add_(1) if kind.lattice else exact.round_()
    return whole.clamp_(*kind.multiples)
