"""Fixed-sequence testing: the order of candidates that keeps a confidence bound honest.

Candidates are tested from the mildest up, and the search stops at the first failure. One beyond the budget
can then only be taken if the first such one passes, so the sequence errs no more often than one test does.
That test uses one end of a two-sided interval, and so half of the allowed risk. The other half is shared out
among all the second chances that could follow a failure: a milder candidate, or a distilled one, which is
either the failed candidate or one half-way back.
"""

from typing import Protocol, TypeVar

MOST_CANDIDATES, MOST_FALLBACKS, MOST_HALVINGS = 12, 3, 2


class Tested(Protocol):
    @property
    def passed(self) -> bool: ...
    @property
    def unlucky(self) -> bool:
        """Whether its failure is likely the sample's. Never so under a confidence bound."""


T = TypeVar("T", bound=Tested)


class Moves(Protocol[T]):
    """Each builds a candidate and tests it at that confidence. None if there is none, or no time for one."""

    def first(self, confidence: float) -> T | None: ...
    def above(self, candidate: T, confidence: float, distill: bool) -> T | None: ...
    def below(self, candidate: T, confidence: float) -> T | None: ...
    def between(self, lower: T, higher: T, confidence: float) -> T | None: ...
    def distilled(self, candidate: T, confidence: float) -> T | None: ...


def fixed_sequence(trials: Moves[T], confidence: float | None) -> None:
    """With no `confidence`, figures alone decide, and the gap below the first failure is halved too."""
    level = confidence or 0.95
    strict = 1 - (1 - level) / (2 * MOST_CANDIDATES + MOST_FALLBACKS) if confidence else level
    if (first := trials.first(level)) is None:
        return
    candidate = first
    for _ in range(MOST_FALLBACKS):
        if candidate.passed or (lower := trials.below(candidate, strict)) is None:
            break
        candidate = lower
    if candidate is not first and candidate.passed and confidence:
        return
    passed, candidate, height = _climb(
        trials, candidate if candidate.passed else first, level, False, MOST_CANDIDATES - 1
    )
    for _ in range(0 if confidence or candidate.passed else MOST_HALVINGS):
        if passed is None or (middle := trials.between(passed, candidate, level)) is None:
            break
        passed, candidate = (middle, candidate) if middle.passed else (passed, middle)
    if (trained := trials.distilled(candidate, strict)) is not None:
        _climb(trials, trained, strict, True, height)


def _climb(
    trials: Moves[T], candidate: T, confidence: float, distill: bool, most: int
) -> tuple[T | None, T, int]:
    """The last that passed, the one after it or else that one again, and how many more could have come."""
    lower, top = None, candidate
    while (
        most
        and (top.passed or top.unlucky)
        and (higher := trials.above(top, confidence, distill)) is not None
    ):
        if top.passed or higher.passed:
            lower, candidate = higher if higher.passed else top, higher
        top, most = higher, most - 1
    return lower, candidate, most
