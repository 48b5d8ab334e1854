"""Equalization of outlier channels (SmoothQuant: Xiao et al., 2023), its strength set by measurement."""

import torch
from torch import Tensor

from halka.numerics import Format, fit_grid, grid_for_range

_STRENGTHS = (0.35, 0.5, 0.65, 0.8)
_WORTH_A_MULTIPLY = 0.85
_MOST_OUTPUTS = 384


def equalizing_gain(
    weight: Tensor,
    sample: Tensor,
    low: Tensor,
    high: Tensor,
    weights: Format,
    activations: Format,
    static: bool,
) -> Tensor | None:
    """A gain for each input channel, such that (x × gain) (weight ÷ gain)ᵀ quantizes best.

    weight: [outputs, channels]. sample: [rows, channels] of inputs. low, high: [channels], the inputs'
    extremes. Returns [channels], or None where no gain clearly beats leaving the inputs alone.
    """
    input_peak = _floored(torch.maximum(high, -low))
    weight_peak = _floored(weight.abs().amax(0))
    weight = weight[:: -(-len(weight) // _MOST_OUTPUTS)]
    exact = sample @ weight.T

    def error(gain: Tensor) -> float:
        x, w = sample * gain, weight / gain
        if static:
            grid = grid_for_range((low * gain).min().view(1, 1), (high * gain).max().view(1, 1), activations)
        else:
            grid = fit_grid(x, activations)
        rounded = grid.fake_quantize(x) @ fit_grid(w, weights).fake_quantize(w).T
        return float((rounded - exact).square().mean())

    gains = [weight_peak ** (1 - strength) / input_peak**strength for strength in _STRENGTHS]
    gains = [gain / gain.median() for gain in gains]
    errors = [error(gain) for gain in gains]
    best = min(errors)
    return gains[errors.index(best)] if best < _WORTH_A_MULTIPLY * error(torch.ones_like(low)) else None


def _floored(peak: Tensor) -> Tensor:
    """A channel that was quiet in calibration may not be so later, so it is never amplified much."""
    live = peak[peak > 0]
    return peak.clamp(min=0.1 * float(live.median())) if len(live) else torch.ones_like(peak)
