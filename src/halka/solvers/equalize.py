"""The scales that equalize outlier channels: SmoothQuant's for activations, AWQ's for groups of weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halka.numerics import Format, fit_grid, grid_for_range

_STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8)
_WORTH_THE_CHANGE = 0.85
_MOST_OUTPUTS = 256
_PEAK_NORM = 6  # a group's norm of this order stands in for its peak
_ROUNDS = 16
_LARGEST_SCALE = 32


class Channels(NamedTuple):
    """What some of a layer's inputs looked like."""

    sample: Tensor  # [rows, channels]
    low: Tensor  # [channels], over all rows and not just the sample
    high: Tensor


def smoothquant_scales(
    weight: Tensor, halves: Sequence[Channels], weights: Format, activations: Format, static: bool
) -> Tensor | None:
    """A gain for each input channel, such that (x × gain) (weight ÷ gain)ᵀ quantizes best.

    This is SmoothQuant (Xiao et al., 2023), with its strength set by measurement.
    weight: [outputs, channels]. Each strength is fitted to one half of the inputs and scored on the other,
    because gains that widen every channel to its own extreme clip all the more on new data.
    Returns [channels], or None where no gain clearly beats leaving the inputs alone.
    """
    if len(halves) < 2 or not all(len(half.sample) for half in halves):
        return None
    weight_peak = _floored(weight.abs().amax(0))
    weight = weight[:: -(-len(weight) // _MOST_OUTPUTS)]

    def gain_for(strength: float | None, seen: Sequence[Channels]) -> Tensor:
        if strength is None:
            return torch.ones_like(weight_peak)
        input_peak = _floored(torch.stack([torch.maximum(part.high, -part.low) for part in seen]).amax(0))
        gain = weight_peak ** (1 - strength) / input_peak**strength
        return gain / gain.median()

    def error(strength: float | None, fitted: Channels, tested: Channels) -> float:
        gain = gain_for(strength, [fitted])
        x, w = tested.sample * gain, weight / gain
        if static:
            grid = grid_for_range((fitted.low * gain).min(), (fitted.high * gain).max(), activations)
        else:
            grid = fit_grid(x, activations)
        rounded = grid.fake_quantize(x) @ fit_grid(w, weights).fake_quantize(w).T
        return float((rounded - x @ w.T).square().mean())

    errors = {
        strength: error(strength, *halves) + error(strength, *halves[::-1])
        for strength in (None, *_STRENGTHS)
    }
    best = min(_STRENGTHS, key=errors.__getitem__)
    return gain_for(best, halves) if errors[best] < _WORTH_THE_CHANGE * errors[None] else None


def _floored(peak: Tensor) -> Tensor:
    """A channel that was quiet in calibration may not be so later, so it is never amplified much."""
    live = peak[peak > 0]
    return peak.clamp(min=0.1 * float(live.median())) if len(live) else torch.ones_like(peak)


def awq_scales(layers: Sequence[tuple[Tensor, Tensor]], group: int, shared: Tensor) -> Tensor:
    """A factor for each column of weights that are rounded in groups, to be taken out of their common input.

    As in AWQ (Lin et al., 2024), a column that is scaled up is rounded more finely and coarsens its group.
    A group's loss is its squared peak times the sum of its columns' costs. That is convex in the factors'
    logarithms, and least when each column has the same share in both, so no strength is searched for.

    layers: each one's weight [rows, columns], with rows scaled to cost alike, and the costs [columns] of an
    error. shared: [columns], equal numbers for the columns that must get one factor.
    Returns one for each number.
    """
    sizes = [weight.abs().unflatten(1, (-1, group)) for weight, _ in layers]
    peaks = [size.amax(2, keepdim=True) for size in sizes]
    powers = [
        (size / peak).nan_to_num_(0).pow_(_PEAK_NORM) + 1e-12 for size, peak in zip(sizes, peaks, strict=True)
    ]
    scales = layers[0][1].new_ones(int(shared.max()) + 1)
    for _ in range(_ROUNDS):
        now = scales[shared].view(-1, group)
        wanted, taken = torch.zeros_like(scales), torch.zeros_like(scales)
        for power, peak, (_, costs) in zip(powers, peaks, layers, strict=True):
            parts, prices = power * now**_PEAK_NORM, costs.view(-1, group) / now.square()
            totals = parts.sum(2, keepdim=True)
            steps = peak.square() * totals ** (2 / _PEAK_NORM)
            wanted.index_add_(0, shared, (steps.sum(0) * prices).flatten())
            taken.index_add_(
                0, shared, ((parts * (steps / totals)).sum(0) * prices.sum(1, keepdim=True)).flatten()
            )
        scales = scales * (wanted / taken).nan_to_num(1, 1, 1) ** (1 / (_PEAK_NORM + 2))
        scales = scales.clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)
    return scales
