"""A search's time: how much is left, and where it went."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from halka.deadline import within

# The phases of a candidate, in order.
MEASURING = ("exporting", "timing", "evaluating", "checking")
BUILDING = ("pruning", "quantizing", *MEASURING)


class Clock:
    """Attributes:
    reserve: the seconds at the end that are kept for the report.
    spent: in all, by phase.
    last: how long each phase took the last time that it finished, or is guessed to take.
    """

    def __init__(self, started: float, limit: float | None) -> None:
        self.started, self.limit, self.reserve = started, limit or math.inf, 0.0
        self.spent: dict[str, float] = defaultdict(float)
        self.last: dict[str, float] = defaultdict(float)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def forecast(self, *phases: str) -> float:
        """The seconds for these phases to run once more."""
        return 1.15 * sum(self.last[name] for name in phases)

    def left(self, *phases: str) -> float:
        """After these phases."""
        return self.limit - self.reserve - self.elapsed - self.forecast(*phases)

    @contextmanager
    def phase(self, name: str, seconds: float) -> Iterator[None]:
        """Give the block so many seconds. Phases inside it are not counted twice."""
        before = self.elapsed - sum(self.spent.values())
        try:
            with within(seconds):
                yield
        finally:
            taken = self.elapsed - sum(self.spent.values()) - before
            self.spent[name] += taken
        self.last[name] = taken
