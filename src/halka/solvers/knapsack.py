"""The multiple-choice knapsack, with several resources and with costs that depend on several choices."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from halka.deadline import check_deadline, seconds_left

_MOST_SECONDS = 20  # after which the best found so far is taken


@dataclass
class Knapsack:
    """Each item takes one of its options, and the totals are sums of tables.

    A table is [options of its first item, options of its second, ..., resources], and nowhere negative. An
    infinite entry rules its combination out.
    """

    sizes: list[int] = field(default_factory=list)  # each item's number of options
    tables: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)  # by their items, ascending

    def item(self, options: int) -> int:
        self.sizes.append(options)
        return len(self.sizes) - 1

    def add(self, items: Sequence[int], table: np.ndarray) -> None:
        """An item may be named twice, and then only the entries where both agree can come about."""
        key = tuple(sorted(set(items)))
        axes = [key.index(item) for item in items]
        table = np.einsum(table, [*axes, len(key)], list(range(len(key) + 1)))
        self.tables[key] = self.tables.get(key, 0) + table

    def totals(self, choice: Sequence[int]) -> np.ndarray:
        return np.sum([table[tuple(choice[i] for i in key)] for key, table in self.tables.items()], axis=0)

    def solve(self, prices: np.ndarray, limits: np.ndarray, gap: float = 1e-3) -> list[int] | None:
        """The choice with the least `totals @ prices` among those with `totals <= limits`, if there is one.

        It is an integer program. Each entry of a table has a variable, and those along each option of an item
        sum to that option's own. The result is proved to be within `gap` of the optimum, as a share of it.
        """
        from scipy import optimize, sparse  # slow to import

        starts = np.cumsum([0, *self.sizes])
        whole = int(starts[-1])
        rows = [np.repeat(np.arange(len(self.sizes)), self.sizes)]
        columns, signs, uses = [np.arange(whole)], [np.ones(whole)], [np.zeros((whole, len(prices)))]
        height, width = len(self.sizes), whole
        floor = np.sum([table.reshape(-1, len(prices)).min(0) for table in self.tables.values()], axis=0)
        room = limits - floor
        if (room < 0).any():
            return None
        for key, table in self.tables.items():
            extra = table - table.reshape(-1, len(prices)).min(0)
            possible = ((extra <= room) & np.isfinite(extra)).all(-1)
            entries = np.argwhere(possible)
            for axis, item in enumerate(key):
                options = np.arange(self.sizes[item])
                rows += [height + entries[:, axis], height + options]
                columns += [width + np.arange(len(entries)), starts[item] + options]
                signs += [np.ones(len(entries)), -np.ones(len(options))]
                height += len(options)
            uses.append(extra[possible].reshape(-1, len(prices)))
            width += len(entries)
        use, limited = np.concatenate(uses), np.isfinite(room) & (room > 0)
        links = sparse.coo_array(
            (np.concatenate(signs), (np.concatenate(rows), np.concatenate(columns))), (height, width)
        )
        sums = (np.arange(height) < len(self.sizes)).astype(float)
        constraints = [optimize.LinearConstraint(links.tocsr(), sums, sums)]
        if limited.any():  # scaled up, since the solver's tolerances are absolute
            constraints.append(optimize.LinearConstraint(1e3 * (use[:, limited] / room[limited]).T, ub=1e3))
        cost = use @ prices
        found = optimize.milp(
            cost / (np.median(cost[cost > 0]) if cost.any() else 1),
            integrality=np.arange(width) < whole,
            bounds=optimize.Bounds(0, 1),
            constraints=constraints,
            options={"mip_rel_gap": gap, "time_limit": min(_MOST_SECONDS, max(seconds_left(), 0.1))},
        )
        if found.x is None:
            check_deadline()
            return None
        return [
            int(found.x[start : start + size].argmax())
            for start, size in zip(starts, self.sizes, strict=False)
        ]
