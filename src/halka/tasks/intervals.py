"""Confidence intervals for figures that compare two models on the same samples."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from scipy import special

Interval = tuple[float, float]

FEWEST_GROUPS = 5


def drop_interval(lost: int, gained: int, samples: int, confidence: float = 0.95) -> Interval:
    """Of the accuracy drop in points, from the answers that only one of two models got right.

    Tango's score interval for paired proportions. Wald's, even adjusted, is too short at its upper end when
    few answers change.
    """
    z = NormalDist().inv_cdf((1 + confidence) / 2)

    def plausible(drop: float) -> bool:
        linear = (2 * samples - lost + gained) * drop - lost - gained
        root = math.sqrt(max(0, linear**2 + 8 * samples * gained * drop * (1 - drop)))
        gains = (root - linear) / (4 * samples)  # their likeliest share, given that drop
        return (lost - gained - samples * drop) ** 2 <= z**2 * samples * (2 * gains + drop * (1 - drop))

    def end(outside: float) -> float:
        inside = (lost - gained) / samples
        for _ in range(30):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if plausible(middle) else (inside, middle)
        return 100 * outside

    return end(-1), end(1)


def share_interval(hits: int, samples: int, confidence: float = 0.95) -> Interval:
    """Of a share in percent: Clopper and Pearson's, which holds however near the share is to 100."""
    tail, misses = (1 - confidence) / 2, samples - hits
    low = special.betaincinv(hits, misses + 1, tail) if hits else 0
    high = special.betaincinv(hits + 1, misses, 1 - tail) if misses else 1
    return 100 * float(low), 100 * float(high)


def jackknife(
    statistic: Callable[[np.ndarray], float], units: int, confidence: float, step: float, groups: int = 50
) -> Interval | None:
    """Of any smooth figure, from how it moves as each group of units is left out. None for too few units.

    `statistic` takes the positions of the units to use. `step` is what one changed answer would do to a
    figure that counts them. So few may have changed that groups tie, and the spread is then too small.
    """
    groups, everything = min(groups, units), np.arange(units)
    if groups < FEWEST_GROUPS:
        return None
    member = np.random.default_rng(0).permutation(units) % groups
    values = np.array([statistic(everything[member != group]) for group in range(groups)])
    quantile = special.stdtrit(groups - 1, (1 + confidence) / 2)
    tied = np.diff(np.sort(values)).min() <= 1e-9 * step
    half = quantile * math.sqrt((groups - 1) * values.var()) + tied * quantile**2 * step
    whole = statistic(everything)
    return (float(whole - half), float(whole + half)) if math.isfinite(whole + half) else None
