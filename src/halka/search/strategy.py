"""Which candidate comes next. Under a confidence bound, nothing here has seen the evaluation data."""

import math

import numpy as np

from halka.measure.results import CandidateSummary
from halka.search.problem import Problem
from halka.search.space import BYTES, ERROR, MEMORY, MS, UNITS, Plan

LEAST_ERROR, MOST_ERROR = 1e-6, 1.0
_WEIGHTS = {"speed": (1, 0.005, 0), "size": (0.15, 1, 0)}  # of each cost, by what is preferred
_WORTH_OF_SPEED = 5e-4  # the error that int8's whole latency is worth, where accuracy is what is wanted
# The most that a candidate may multiply the error, and divide the cost: far below the expected, and near it.
_FAR, _NEAR = (5.0, 1.6), (2.0, 1.2)
_LEAST_GAIN, _LEAST_GROWTH = 1.04, 1.3  # in cost, and in error
_MILDER = 0.95  # of the error of a candidate that failed: with more, another would fail too
_TELLING, _AIM = 0.25, 0.9  # shares of the budget: the least that says more than chance, and the one to use
_SIZE_MARGIN, SPEED_MARGIN, _MEMORY_MARGIN = 0.004, 0.05, 0.03


class Strategy:
    """Attributes:
    plain: the default recipe's plan.
    strides: how many candidates one step is worth; more than 1 when time is short.
    """

    def __init__(self, problem: Problem, expected: float) -> None:
        """`expected` is about the error that the budget allows."""
        budget, self._exact, self._space = problem.budget, problem.exact, problem.space
        self._budget, self._expected, self._margins = budget, expected, not problem.exact_costs
        self.plain, self.strides = problem.space(expected, 0, cuts=False).plain(), 1.0
        self._float_ms, self._other_bytes = problem.float_ms or self.plain.totals[MS], 0.0
        self._memories: list[tuple[float, int]] = []  # of the files so far: by the tables, and measured
        self.most_memory: float | None = None  # that a file with narrow weights is to need, if it can be had
        self._cost = np.array(
            [0, *np.divide(_WEIGHTS[budget.prefer], np.maximum(self.plain.totals[1:], 1e-9))]
        )
        self._main = MS if budget.prefer == "speed" else BYTES
        self._accuracy = UNITS[ERROR] + _WORTH_OF_SPEED * self._cost * (not budget.limits_quality)

    def learn(self, plan: Plan, candidate: CandidateSummary) -> None:
        """Make the tables agree with the file that was built last."""
        if candidate.latency or candidate.multiplications:
            self._float_ms = candidate.speedup * plan.totals[MS]
        self._other_bytes = candidate.bytes - plan.totals[BYTES]
        if candidate.working_memory_bytes is not None:
            self._memories.append((plan.totals[MEMORY], candidate.working_memory_bytes))

    def predict(self, plan: Plan) -> tuple[int, float]:
        """Bytes, and the speed-up."""
        return round(plan.totals[BYTES] + self._other_bytes), self._float_ms / max(plan.totals[MS], 1e-9)

    def first(self, misses: int = 0) -> Plan | None:
        """The most accurate within the limits on cost. Each miss widens their margins."""
        limits = self._limits(math.inf, misses)
        plan = self._space(self._aim, MOST_ERROR, cuts=False).solve(self._accuracy, limits)
        if plan is None or plan.totals[ERROR] > max(self._expected / 8, self.plain.totals[ERROR]):
            most = plan.totals[ERROR] if plan else MOST_ERROR
            plan = self._space(self._aim, most, cuts=True).solve(self._accuracy, limits) or plan
        if plan and self._budget.limits_quality:  # the last of the accuracy can cost much, and buy nothing
            error = max(1.2 * plan.totals[ERROR], min(1.2 * self.plain.totals[ERROR], 3 * self._expected))
            plan = self._cheapest(error, misses, cuts=plan.prunes) or plan
        return plan

    def opening(self, misses: int = 0) -> Plan | None:
        """As `first`, where nothing was measured before it. It is well within any limit on quality."""
        plan = self._cheapest(self._expected / 2, misses, cuts=False) if self._budget.limits_quality else None
        space = self._space(self._aim, MOST_ERROR, cuts=False)
        return plan or space.solve(self._accuracy, self._limits(math.inf, misses))

    def closest(self) -> Plan | None:
        """When the limits on cost are out of reach: one that goes far toward them, and works."""
        limits, error = self._limits(math.inf), max(8 * self._expected, 2 * self.plain.totals[ERROR])
        prices = np.array([0, *(1 / np.maximum(limits[1:], 1e-9))])
        return self._space(error, error, cuts=True).solve(prices, np.array([error, *[math.inf] * 3]))

    def above(self, plan: Plan, used: float | None) -> Plan | None:
        """Faster or smaller, if anything is. `plan` was found to have `used` that share of the budget."""
        # Candidates are spaced by what they add to int8's error, which may be large yet change few answers.
        base = max(0, min(self.plain.totals[ERROR], plan.totals[ERROR]) - self._expected / 20)
        error, cost = plan.totals[ERROR] - base, plan.totals[self._main]
        far, near = (np.power(steps, self.strides).tolist() for steps in (_FAR, _NEAR))
        gain = (far if error < self._expected / 2 else near)[1]
        reach = max(min(far[0] * error, self._expected), near[0] * error, self._expected / 8)
        if used is not None and used > _TELLING:  # the loss is about in proportion to the error
            gain, reach = far[1], error * max(_AIM / used, _LEAST_GROWTH)
        reach = min(base + reach, MOST_ERROR)
        higher = self._cheapest(reach, 0, cuts=True)
        gained = cost / max(higher.totals[self._main], 1e-9) if higher else 1
        if _LEAST_GAIN <= gained <= gain:
            return higher
        limits = self._limits(math.inf)
        limits[self._main] = min(limits[self._main], cost / np.clip(gained, _LEAST_GAIN, gain))
        most = reach if gained > gain else min(8 * reach, MOST_ERROR)
        return self._space(reach, most, cuts=True).solve(self._accuracy, limits)

    def between(self, lower: Plan, higher: Plan) -> Plan | None:
        """Half-way in cost, if there is room; or in error, where the choices are too coarse for that."""
        low, high = (plan.totals[self._main] for plan in (higher, lower))
        if high < _LEAST_GAIN**2 * low:
            return None
        limits, most = self._limits(math.inf), higher.totals[ERROR]
        limits[self._main] = min(limits[self._main], math.sqrt(low * high))
        middle = self._space(most, most, cuts=True).solve(self._accuracy, limits)
        if middle and middle.totals[ERROR] < _MILDER * most:
            return middle
        middle = self._cheapest(min((lower.totals[ERROR] + most) / 2, _MILDER * most), 0, cuts=True)
        return middle if middle and _LEAST_GAIN * middle.totals[self._main] <= high else None

    def below(self, plan: Plan, share: float = 0.7) -> Plan | None:
        """With less than that share of the error, if anything within the limits on cost has."""
        error = min(plan.totals[ERROR], self._expected) / 4
        lower = self._cheapest(error, 0, cuts=False)
        if lower is None:
            space = self._space(error, plan.totals[ERROR] if plan.prunes else MOST_ERROR, cuts=plan.prunes)
            lower = space.solve(self._accuracy, self._limits(math.inf))
        return lower if lower and lower.totals[ERROR] < share * plan.totals[ERROR] else None

    @property
    def _aim(self) -> float:
        return min(self._expected, self.plain.totals[ERROR] * 4)

    def _cheapest(self, error: float, misses: int, cuts: bool) -> Plan | None:
        return self._space(error, error, cuts).solve(self._cost, self._limits(error, misses))

    def _limits(self, error: float, misses: int = 0) -> np.ndarray:
        speedup, size, caution = self._budget.speedup, self._budget.max_size, self._margins + misses
        memory, size_margin = self._budget.max_memory or self.most_memory, 0 if self._exact else _SIZE_MARGIN
        return np.array(
            [
                error,
                self._float_ms / speedup / (1 + caution * SPEED_MARGIN) if speedup else math.inf,
                size * (1 - caution * size_margin) - self._other_bytes if size else math.inf,
                self._memory_by_tables(memory * (1 - caution * _MEMORY_MARGIN)) if memory else math.inf,
            ]
        )

    def _memory_by_tables(self, measured: float) -> float:
        """On a line through the last file, since a part of the memory does not shrink with the model."""
        if not self._memories:
            return measured
        (first_x, first_y), (x, y) = self._memories[0], self._memories[-1]
        slope = max(y, 1) / max(x, 1)
        if abs(first_x - x) > 0.05 * x:
            slope = float(np.clip((first_y - y) / (first_x - x), slope / 4, 2 * slope))
        return x + (measured - y) / slope
