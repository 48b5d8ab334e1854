"""The order in which candidates meet the evaluation data. It is what keeps a confidence bound honest.

Rungs are tested from the mildest up, and the walk stops at the first failure. A rung beyond the budget can
then only be taken if the first such rung passes, so the whole walk errs no more often than one test does.
That test uses one end of a two-sided interval, and so half of the allowed risk. The other half is shared out
among all the second chances that could follow a failure: a milder rung, or a distilled one, which is either
the failed rung or one half-way back.
"""

from typing import Protocol, TypeVar

MOST_RUNGS, MOST_FALLBACKS = 12, 3


class Tested(Protocol):
    @property
    def passed(self) -> bool: ...


T = TypeVar("T", bound=Tested)


class Trials(Protocol[T]):
    """Each builds a candidate and tests it at that confidence. None if there is none, or no time for one."""

    def first(self, confidence: float) -> T | None: ...
    def above(self, rung: T, confidence: float, distill: bool) -> T | None: ...
    def below(self, rung: T, confidence: float) -> T | None: ...
    def distilled(self, rung: T, confidence: float) -> T | None: ...


def walk(trials: Trials[T], confidence: float | None) -> None:
    """With no `confidence`, rungs are judged by their figures alone, and the intervals are for the reader."""
    level = confidence or 0.95
    strict = 1 - (1 - level) / (2 * MOST_RUNGS + MOST_FALLBACKS) if confidence else level
    if (first := trials.first(level)) is None:
        return
    rung = first
    for _ in range(MOST_FALLBACKS):
        if rung.passed or (lower := trials.below(rung, strict)) is None:
            break
        rung = lower
    if rung is not first and rung.passed and confidence:
        return
    rung, height = _climb(trials, rung if rung.passed else first, level, False, MOST_RUNGS - 1)
    if (trained := trials.distilled(rung, strict)) is not None:
        _climb(trials, trained, strict, True, height)


def _climb(trials: Trials[T], rung: T, confidence: float, distill: bool, most: int) -> tuple[T, int]:
    """The rung that failed or was the last, and how many more there could have been."""
    while most and rung.passed and (higher := trials.above(rung, confidence, distill)) is not None:
        rung, most = higher, most - 1
    return rung, most
