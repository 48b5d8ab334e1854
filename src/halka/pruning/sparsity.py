"""Unstructured pruning: how many zeros each layer gets, and which."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from halka.layers import weight_matrix, weight_names
from halka.numerics import Pattern
from halka.progress import track
from halka.pruning.statistics import REFIT_DAMPING, LayerStatistics
from halka.solvers import (
    allocate,
    damped,
    refit_masked,
    ridge,
    search_mask,
    sparsegpt_mask,
    through_measurements,
)

_LEVELS = np.arange(0, 99) / 100


@dataclass(frozen=True)
class Sparsity:
    """What one layer is to get."""

    pattern: Pattern
    amount: float
    method: str

    def mask(self, weight: Tensor, generator: torch.Generator, energy: Tensor | None = None) -> Tensor:
        """By a score for each weight, with no refit. energy: [groups, columns], the inputs' mean squares."""
        if self.method == "random":
            scores = (torch.rand(weight.shape, generator=generator).to(weight.device) + 1) * (weight != 0)
        else:
            scores = weight.abs() if self.method == "l1" else weight.square()
        wanda = self.method == "wanda" and energy is not None
        if wanda and energy is not None:
            scores = scores * energy.repeat_interleave(len(weight) // len(energy), 0)
        return self.pattern.mask(scores, self.amount, by_row=wanda) & (weight != 0)

    def solve(
        self,
        original: Tensor,
        wanted: Tensor,
        hessian: Tensor,
        rows: int,
        importance: Tensor,
        generator: torch.Generator,
        energy: Tensor,
    ) -> Tensor:
        """A sparse matrix that acts most like `wanted`, and is zero wherever `original` was."""
        steady, alive, start = damped(hessian, ridge(hessian, rows, REFIT_DAMPING)), original != 0, None
        if self.method == "second-order":

            def choose(costs: Tensor, progress: float) -> Tensor:
                costs = costs * importance[:, None] * alive
                return self.pattern.partial_mask(costs, self.amount, progress) & alive

            mask, start = search_mask(wanted, steady, choose)
        elif self.method == "sweep":
            mask = (
                sparsegpt_mask(wanted * alive, hessian, rows, self.pattern, self.amount, importance) & alive
            )
        else:
            mask = self.mask(original, generator, energy)
        return refit_masked(wanted, steady, mask, start)


def by_global_magnitude(layers: Mapping[str, nn.Module], pattern: Pattern, amount: float) -> dict[str, float]:
    """Each layer's share of the smallest weights, or blocks, of all."""
    scores = [[weight_matrix(x, each).square() for each in weight_names(x)] for x in layers.values()]
    return dict(zip(layers, pattern.shares(scores, amount), strict=True))


def error_curves(
    stats: LayerStatistics, patterns: Mapping[str, Sequence[Pattern]], levels: np.ndarray, trials: list[int]
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """For each layer and each of its patterns, the squared error of the model's output at `levels` of zeros.

    It is measured at the positions `trials`. Between them, it follows the cost of the weights that go.
    """
    gathered = stats.each(patterns, hold_out=True)
    for name, statistics in track(gathered, "Measuring each layer's effect", len(patterns)):
        weight = weight_matrix(stats.layers[name])
        hessian, importance = statistics.hessian(stats.has_intercept(name)), stats.importance(name)
        energy = hessian.diagonal(dim1=1, dim2=2).clamp(min=0)
        costs = (
            weight.square() * importance[:, None] * energy.repeat_interleave(len(weight) // len(energy), 0)
        )
        steady, curves = damped(hessian, ridge(hessian, statistics.rows, REFIT_DAMPING)), []
        for pattern in patterns[name]:
            masks = (pattern.mask(costs, levels[index]) for index in trials)
            refits = (refit_masked(weight, steady, mask, weight) for mask in masks)
            measured = [stats.error({name: refit}, {name: statistics}) for refit in refits]
            curves.append(through_measurements(_estimate(pattern, costs, levels), trials, measured))
        yield name, curves


def _estimate(pattern: Pattern, costs: Tensor, levels: np.ndarray) -> np.ndarray:
    blocks = pattern.block_scores(costs).flatten()
    running = blocks[:: 1 + 2 * (len(blocks) // 200_000)].double().sort().values.cumsum(0).cpu().numpy()
    return np.interp(levels, np.linspace(0, 1, len(running) + 1), [0, *running])


def by_measured_effect(
    stats: LayerStatistics, names: list[str], pattern: Pattern, amount: float
) -> dict[str, float]:
    """Shares that come to `amount` of these layers' weights, and move the model's output least."""
    levels = np.unique([*_LEVELS, amount])
    trials = sorted({int(np.abs(levels - share).argmin()) or 1 for share in (amount**2, amount ** (1 / 3))})
    curves = dict(error_curves(stats, dict.fromkeys(names, (pattern,)), levels, trials))
    names = list(curves)  # without those that only the held-out batches reach
    sizes = np.array([stats.layers[name].get_parameter("weight").numel() for name in names], dtype=float)
    shares = allocate(
        [levels] * len(names),
        [curves[name][0] for name in names],
        lambda s: float(sizes @ (1 - s)),
        (1 - amount) * sizes.sum() + 1e-6,
    )
    # The levels are whole percents; this takes back what the last step overshot.
    return dict(
        zip(names, (shares * min(1, amount * sizes.sum() / max(sizes @ shares, 1))).tolist(), strict=True)
    )
