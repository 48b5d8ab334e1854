"""The widths and resolutions of a network for a microcontroller, as a knapsack.

The arena is no sum over layers: it is the most that is alive at any one operator. So each operator's
activations are a resource of their own, and all have the same limit.
"""

from collections.abc import Callable, Sequence

import numpy as np

from halka.backends.inventory import Inventory
from halka.search.cuts import Widths
from halka.search.reductions import Reduction
from halka.search.space import BYTES, ERROR, MEMORY, MS, Plan
from halka.solvers.knapsack import Knapsack
from halka.spec import Option

_INT8 = Option("int8", "static")
_ROUNDING = 1e-4  # the error that stands for int8's
_TRIES, _GAP = 10, 0.005

Measure = Callable[[dict[str, int], Reduction | None], Inventory]


class _Variant:
    """At one resolution. Its resources are error, multiplications, bytes, and then each operator's memory.

    Attributes:
        rest: what the last file that was measured has of each cost beyond the tables.
    """

    def __init__(self, whole: Inventory, groups: Sequence[Widths], reduction: Reduction | None) -> None:
        self.reduction, self._groups, self.knapsack = reduction, groups, Knapsack()
        self._alive = [
            own
            for at, own in enumerate(whole.alive)
            if not any(_within(own, x) and (x != own or to < at) for to, x in enumerate(whole.alive))
        ]
        units = np.eye(MEMORY + len(self._alive))
        for group in groups:
            self.knapsack.add([self.knapsack.item(len(group.units))], np.outer(group.error, units[ERROR]))
        self._fixed = self.knapsack.item(1)
        self.knapsack.add([self._fixed], (_ROUNDING + (reduction.error if reduction else 0)) * units[[ERROR]])
        for name, costs in whole.layers.items():
            by_weight = costs.multiplications * units[MS] + costs.weight_bytes * units[BYTES]
            by_output = costs.output_bytes * units[BYTES] + costs.memory_bytes * units[MEMORY:].sum(0)
            for writers, outputs in self._parts(name, 0):
                self.knapsack.add([writers], np.outer(outputs, by_output))
                for readers, inputs in self._parts(name, 1):
                    self.knapsack.add(
                        [writers, readers], np.multiply.outer(np.outer(outputs, inputs), by_weight)
                    )
        for at, alive in enumerate(self._alive):
            for name, size in alive.items():
                for writers, outputs in self._parts(name, 0):
                    self.knapsack.add([writers], np.outer(outputs, size * units[MEMORY + at]))
        self.learn([0] * len(self.knapsack.sizes), whole)

    def _parts(self, layer: str, dim: int) -> list[tuple[int, np.ndarray]]:
        """The items that a dimension of its weight follows, each with the share that is left by option."""
        parts = [
            (item, share * np.divide(group.units, group.units[0]))
            for item, group in enumerate(self._groups)
            for name, axis, share in group.shares
            if (name, axis) == (layer, dim)
        ]
        return [*parts, (self._fixed, np.array([max(0, 1 - sum(shares[0] for _, shares in parts))]))]

    def widths(self, choice: list[int]) -> dict[str, int]:
        return {group.name: group.units[at] for group, at in zip(self._groups, choice, strict=False) if at}

    def totals(self, choice: list[int]) -> np.ndarray:
        totals = self.knapsack.totals(choice)
        return np.append(totals[:MEMORY], totals[MEMORY:].max()) + self.rest

    def learn(self, choice: list[int], found: Inventory) -> None:
        self.rest = np.zeros(4)
        self.rest[1:] = (found.multiplications, found.bytes, found.memory) - self.totals(choice)[1:]

    def solve(self, prices: np.ndarray, limits: np.ndarray) -> list[int] | None:
        count, room = len(self._alive), limits - self.rest + 1e-6
        prices, room = [
            np.append(x[:MEMORY], [x[MEMORY] / by] * count) for x, by in ((prices, count), (room, 1))
        ]
        return self.knapsack.solve(prices, room, _GAP)


def _within(some: dict[str, float], others: dict[str, float]) -> bool:
    """Whether the first can never be the more."""
    return all(size <= others.get(name, 0) for name, size in some.items())


class IntegerSpace:
    """`measure` gives a file's exact costs. A plan's time is its multiplications."""

    def __init__(
        self, measure: Measure, groups: Sequence[Widths] = (), reductions: Sequence[Reduction] = ()
    ) -> None:
        self._measure, self._layers = measure, measure({}, None).layers
        self._variants = [_Variant(measure({}, each), groups, each) for each in (None, *reductions)]

    def plain(self) -> Plan:
        return self._measured(self._variants[0], [0] * len(self._variants[0].knapsack.sizes))

    def solve(self, prices: np.ndarray, limits: np.ndarray) -> Plan | None:
        """The tables leave out the file's padding and the gaps in the arena, so each answer is measured.

        The best that truly fits is taken, once the tables, corrected by the last, propose nothing new.
        """
        tried, margins, misses = list[Plan](), np.zeros(len(limits)), 0
        for _ in range(_TRIES):
            choices = [(x, choice) for x in self._variants if (choice := x.solve(prices, limits - margins))]
            if not choices and not margins.any():
                break
            if not choices:
                margins /= 2
                continue
            plan = self._measured(*min(choices, key=lambda pair: pair[0].totals(pair[1]) @ prices))
            excess = np.maximum(np.subtract(plan.totals, limits + 1e-6), 0)
            if not excess.any() and any(map(plan.same_as, tried)):
                break
            tried.append(plan)
            margins, misses = (margins + misses * excess, misses + 1) if excess.any() else (0 * margins, 0)
        fitting = (plan for plan in tried if np.less_equal(plan.totals, limits + 1e-6).all())
        return min(fitting, key=lambda plan: float(plan.totals @ prices), default=None)

    def _measured(self, variant: _Variant, choice: list[int]) -> Plan:
        variant.learn(choice, self._measure(widths := variant.widths(choice), variant.reduction))
        formats, totals = dict.fromkeys(self._layers, _INT8), variant.totals(choice).tolist()
        return Plan(widths=widths, formats=formats, reduction=variant.reduction, totals=tuple(totals))
