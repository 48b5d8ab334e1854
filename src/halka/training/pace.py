"""A schedule that fills a given time, and can be followed again step for step."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

STRETCHES = 20


@dataclass
class Pace:
    """The schedule is cut into `count` equal stretches. `steps` are those of each that has been planned."""

    steps: list[int]
    count: int

    def plan(self, step: int, seconds_left: float, seconds_a_step: float) -> None:
        """If `step` begins a stretch, give that its share of the time that is left."""
        if step >= sum(self.steps) and len(self.steps) < self.count:
            self.steps.append(max(1, int(seconds_left / seconds_a_step / (self.count - len(self.steps)))))

    def progress(self, step: float) -> float:
        """From 0 to 1, after so many steps."""
        ends = list(accumulate(self.steps))
        if (index := bisect_left(ends, step)) == len(ends):
            return index / self.count
        return (index + 1 - (ends[index] - step) / self.steps[index]) / self.count
