"""Choosing a clipping range from a histogram.

A histogram is `centres` [bins], ascending, and `counts` [bins], for its occupied bins only.
A loss takes one with the ranges to try, `low` and `high` [tries, 1], and returns [tries].
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from halka.numerics.codebooks import is_fitted
from halka.numerics.format import Format
from halka.numerics.grid import grid_for_range

Loss = Callable[[Tensor, Tensor, Tensor, Tensor, Format], Tensor]

_OCTAVES, _TRIES = 6, 97


def search_range(
    centres: Tensor, counts: Tensor, ends: tuple[float, float], format: Format, loss: Loss
) -> tuple[float, float]:
    """The range within `ends` of least loss. Ties keep the wider."""
    if format.bits > 8:  # such a grid is finer than the histogram, and has nothing to gain
        return ends
    if is_fitted(format):  # its table is not known yet, so a uniform grid stands in
        format = Format(f"int{max(format.bits, 2)}")
    format = replace(format, granularity="channel", group_size=None, rounding="nearest", scale_dtype="fp32")
    shares = torch.logspace(0, -_OCTAVES, _TRIES, base=2, dtype=torch.float32, device=centres.device)[:, None]

    def best(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        low, high = torch.broadcast_tensors(low, high)
        index = loss(centres, counts, low, high, format).argmin()
        return low[index], high[index]

    if format.symmetric:
        clips = shares * max(-ends[0], ends[1])
        low, high = best(-clips, clips)
    else:
        lows, highs = shares * min(ends[0], 0), shares * max(ends[1], 0)
        low, high = best(lows, highs)
        if ends[0] < 0 < ends[1]:
            for _ in range(2):
                low, high = best(lows, high)
                low, high = best(low, highs)
    return float(low), float(high)


def _squared_error(centres: Tensor, counts: Tensor, low: Tensor, high: Tensor, format: Format) -> Tensor:
    rounded = grid_for_range(low, high, format).fake_quantize(centres.expand(len(low), -1))
    return rounded.sub_(centres).square_() @ counts.float()


def _divergence(centres: Tensor, counts: Tensor, low: Tensor, high: Tensor, format: Format) -> Tensor:
    """KL divergence from the clipped histogram to the quantized one (Migacz 2017, for TensorRT).

    The clipped histogram has its tails piled on its outermost bins. The quantized one spreads each
    code's count evenly over that code's bins, and lacks the tails.
    """
    inside = (centres >= low) & (centres <= high)
    # A spike of equal values is resolved only by a tiny range, which would clip too much of the rest.
    # So the tails may hold a quarter of an average code's count at most.
    allowed = (~inside).float() @ counts.float() <= counts.sum() / (4 << format.bits)
    inside, low, high = inside[allowed], low[allowed], high[allowed]
    kept = counts * inside
    first = (centres < low).sum(1, keepdim=True).clamp_(max=len(centres) - 1)
    last = ((centres <= high).sum(1, keepdim=True) - 1).clamp_(min=0)
    nearest_inside = torch.arange(len(centres), device=centres.device).clamp(first, last)
    clipped = torch.zeros_like(kept).scatter_add_(1, nearest_inside, counts.expand_as(kept))

    codes = grid_for_range(low, high, format).encode(centres.expand_as(kept)).long() - format.code_range[0]
    per_code = kept.new_zeros(len(low), 1 << format.bits)
    mean = per_code.scatter_add(1, codes, kept) / per_code.scatter_add(1, codes, inside.double()).clamp_(
        min=1
    )
    divergence = torch.xlogy(clipped, clipped / mean.gather(1, codes).clamp_(min=1)).sum(1)
    return counts.new_full(allowed.shape, torch.inf).masked_scatter_(allowed, divergence)


LOSSES: dict[str, Loss] = {"mse": _squared_error, "entropy": _divergence}
