"""Which candidate comes next. Nothing here has seen the evaluation data."""

import math
from collections.abc import Callable

import numpy as np

from halka.report.schema import Rung
from halka.search.cuts import Cuts
from halka.search.menu import BYTES, DAMAGE, MEMORY, MS, UNITS, Menu, Plan
from halka.spec import Budget

# Roughly the damage that costs one unit of each score. It sets where the rungs are close, and no limit.
_FOR_A_UNIT = {"accuracy": 0.015, "spearman": 0.06, "perplexity": 0.003, "metric": 0.015}
_ERROR_FOR_A_PERCENT = {"match": 0.01, "neighbours": 0.015}  # of agreement; for the others it is 0.03
_LEAST_DAMAGE, _MOST_DAMAGE = 1e-6, 1.0
_WEIGHTS = {"speed": (1, 0.005, 0), "size": (0.15, 1, 0)}  # of each cost, by what is preferred
_WORTH_OF_SPEED = 5e-4  # the damage that int8's whole latency is worth, where accuracy is what is wanted
# The most that a rung may multiply the damage, and divide the cost: far below what is expected, and near it.
_FAR, _NEAR = (5.0, 1.6), (2.0, 1.2)
_LEAST_GAIN = 1.04
_SIZE_MARGIN, _SPEED_MARGIN, _MEMORY_MARGIN = 0.004, 0.05, 0.03


def expected_damage(budget: Budget, score: str | None, agreement: str | None, original: float) -> float:
    """About what the budget allows. `original` is the original's score, if that is a user's metric."""
    guesses = []
    if budget.max_drop is not None and score:
        percent = 100 / max(abs(original), 1e-30) if score == "metric" else 1
        guesses.append(_FOR_A_UNIT[score] * max(budget.max_drop * percent, 0.02))
    if budget.min_agreement is not None and agreement:
        guesses.append((_ERROR_FOR_A_PERCENT.get(agreement, 0.03) * (100 - budget.min_agreement)) ** 2)
    return min(max(min(guesses, default=_FOR_A_UNIT["accuracy"]), _LEAST_DAMAGE), _MOST_DAMAGE)


class Ladder:
    """Attributes:
    strides: how many rungs one step is worth; more than 1 when time is short.
    """

    def __init__(
        self,
        budget: Budget,
        expected: float,
        menu: Callable[[Cuts, float, float], Menu],
        cuts: Callable[[], Cuts],
    ) -> None:
        """`menu` takes the cuts, the damage to aim at and the most. `cuts` is slow the first time."""
        self._budget, self._expected, self._menu, self._cuts = budget, expected, menu, cuts
        self.plain, self.strides = menu(Cuts(), expected, 0).plain(), 1.0
        self._float_ms, self._other_bytes = self.plain.totals[MS], 0.0
        self._memories: list[tuple[float, int]] = []  # of the files so far: by the tables, and measured
        self._cost = np.array(
            [0, *np.divide(_WEIGHTS[budget.prefer], np.maximum(self.plain.totals[1:], 1e-9))]
        )
        self._main = MS if budget.prefer == "speed" else BYTES
        self._accuracy = UNITS[DAMAGE] + _WORTH_OF_SPEED * self._cost * (not budget.limits_quality)

    def learn(self, plan: Plan, rung: Rung) -> None:
        """Make the tables agree with the file that was built last."""
        self._float_ms = rung.speedup * plan.totals[MS]
        self._other_bytes = rung.bytes - plan.totals[BYTES]
        if rung.working_memory_bytes is not None:
            self._memories.append((plan.totals[MEMORY], rung.working_memory_bytes))

    def predict(self, plan: Plan) -> tuple[int, float]:
        """Bytes, and the speed-up."""
        return round(plan.totals[BYTES] + self._other_bytes), self._float_ms / max(plan.totals[MS], 1e-9)

    def first(self, misses: int = 0) -> Plan | None:
        """The most accurate within the limits on cost. Each miss widens their margins."""
        limits = self._limits(math.inf, misses)
        plan = self._menu(Cuts(), self._aim, _MOST_DAMAGE).solve(self._accuracy, limits)
        if plan is None or plan.totals[DAMAGE] > max(self._expected / 8, self.plain.totals[DAMAGE]):
            most = plan.totals[DAMAGE] if plan else _MOST_DAMAGE
            plan = self._menu(self._cuts(), self._aim, most).solve(self._accuracy, limits) or plan
        if plan and self._budget.limits_quality:  # the last of the accuracy can cost much, and buy nothing
            damage = max(1.2 * plan.totals[DAMAGE], min(1.2 * self.plain.totals[DAMAGE], 3 * self._expected))
            plan = self._cheapest(damage, misses, self._cuts() if plan.prunes else Cuts()) or plan
        return plan

    def closest(self) -> Plan | None:
        """When the limits on cost are out of reach: one that goes far toward them, and works."""
        limits, damage = self._limits(math.inf), max(8 * self._expected, 2 * self.plain.totals[DAMAGE])
        prices = np.array([0, *(1 / np.maximum(limits[1:], 1e-9))])
        return self._menu(self._cuts(), damage, damage).solve(prices, np.array([damage, *[math.inf] * 3]))

    def above(self, plan: Plan) -> Plan | None:
        """A little faster or smaller, if anything is."""
        # Rungs are spaced by what they add to int8's damage, which may be large and yet change few answers.
        base = max(0, min(self.plain.totals[DAMAGE], plan.totals[DAMAGE]) - self._expected / 20)
        damage, cost = plan.totals[DAMAGE] - base, plan.totals[self._main]
        far, near = (np.power(steps, self.strides).tolist() for steps in (_FAR, _NEAR))
        gain = (far if damage < self._expected / 2 else near)[1]
        reach = max(min(far[0] * damage, self._expected), near[0] * damage, self._expected / 8)
        reach = min(base + reach, _MOST_DAMAGE)
        higher = self._cheapest(reach, 0, self._cuts())
        gained = cost / max(higher.totals[self._main], 1e-9) if higher else 1
        if _LEAST_GAIN <= gained <= gain:
            return higher
        limits = self._limits(math.inf)
        limits[self._main] = min(limits[self._main], cost / np.clip(gained, _LEAST_GAIN, gain))
        most = reach if gained > gain else min(8 * reach, _MOST_DAMAGE)
        return self._menu(self._cuts(), reach, most).solve(self._accuracy, limits)

    def between(self, lower: Plan, higher: Plan) -> Plan | None:
        """Half-way in cost, if there is room."""
        low, high = (plan.totals[self._main] for plan in (higher, lower))
        if high < _LEAST_GAIN**2 * low:
            return None
        limits, most = self._limits(math.inf), higher.totals[DAMAGE]
        limits[self._main] = min(limits[self._main], math.sqrt(low * high))
        return self._menu(self._cuts(), most, most).solve(self._accuracy, limits)

    def below(self, plan: Plan) -> Plan | None:
        """Much more accurate, if anything within the limits on cost is."""
        damage = min(plan.totals[DAMAGE], self._expected) / 4
        lower = self._cheapest(damage, 0, Cuts())
        lower = lower or self._menu(Cuts(), damage, _MOST_DAMAGE).solve(
            self._accuracy, self._limits(math.inf)
        )
        return lower if lower and lower.totals[DAMAGE] < 0.7 * plan.totals[DAMAGE] else None

    @property
    def _aim(self) -> float:
        return min(self._expected, self.plain.totals[DAMAGE] * 4)

    def _cheapest(self, damage: float, misses: int, cuts: Cuts) -> Plan | None:
        return self._menu(cuts, damage, damage).solve(self._cost, self._limits(damage, misses))

    def _limits(self, damage: float, misses: int = 0) -> np.ndarray:
        speedup, size, caution = self._budget.speedup, self._budget.max_size, 1 + misses
        memory = self._budget.max_memory
        return np.array(
            [
                damage,
                self._float_ms / speedup / (1 + caution * _SPEED_MARGIN) if speedup else math.inf,
                size * (1 - caution * _SIZE_MARGIN) - self._other_bytes if size else math.inf,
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
