"""Spreading a cut over layers greedily, for a cost that is any function of all of them."""

from collections.abc import Callable, Sequence
from heapq import heapify, heapreplace

import numpy as np


def allocate(
    levels: Sequence[np.ndarray],
    error: Sequence[np.ndarray],
    cost: Callable[[np.ndarray], float],
    budget: float,
) -> np.ndarray:
    """One level for each item, such that `cost(levels)` is within `budget`, or else all at their last.

    Each item's levels ascend from 0, with the error at each. The step with the least error for the cost
    that it saves goes first. Savings are asked for anew each time, since a layer that has lost inputs saves
    less by losing outputs. Steps that turn out not to be needed are taken back.
    """
    at = np.zeros(len(levels), dtype=int)
    chosen = np.array([each[0] for each in levels], dtype=float)

    def cost_with(item: int, index: int) -> float:
        trial = chosen.copy()
        trial[item] = levels[item][index]
        return cost(trial)

    def price(item: int, now: float) -> float:
        """Error for each cost saved, over the best stretch ahead. Overshooting saves nothing."""
        start = at[item]
        if start + 1 == len(levels[item]):
            return np.inf
        saved = now - cost_with(item, start + 1)
        slope = np.min(
            (error[item][start + 1 :] - error[item][start]) / (levels[item][start + 1 :] - chosen[item])
        )
        step = levels[item][start + 1] - chosen[item]
        return slope * step / min(saved, now - budget) if saved > 0 else np.inf

    # A price only rises as others are cut, so it is enough to look again at the lowest.
    now = cost(chosen)
    queue = [(price(item, now), item) for item in range(len(levels))] if now > budget else []
    heapify(queue)
    while now > budget and queue and queue[0][0] < np.inf:
        item = queue[0][1]
        heapreplace(queue, lowest := (price(item, now), item))
        if queue[0] == lowest and lowest[0] < np.inf:
            at[item] += 1
            chosen[item] = levels[item][at[item]]
            if (now := cost(chosen)) > budget:
                heapreplace(queue, (price(item, now), item))
    while spare := [item for item in np.flatnonzero(at).tolist() if cost_with(item, at[item] - 1) <= budget]:
        item = max(spare, key=lambda item: error[item][at[item]] - error[item][at[item] - 1])
        at[item] -= 1
        chosen[item] = levels[item][at[item]]
    return chosen


def through_measurements(estimate: np.ndarray, at: Sequence[int], measured: Sequence[float]) -> np.ndarray:
    """A rising curve with the shape of `estimate` that passes through the values measured at some indices."""
    tiny = 1e-20
    ratios = np.log(np.maximum(measured, tiny) / np.maximum(estimate[list(at)], tiny))
    return np.maximum.accumulate(estimate * np.exp(np.interp(np.arange(len(estimate)), at, ratios)))
