"""All of a model's choices as one knapsack, whose resources are error, milliseconds, bytes and memory."""

from collections import Counter
from functools import reduce
from itertools import product

import numpy as np
from pydantic import BaseModel

from halka.numerics import Format
from halka.search.costs import Costs
from halka.search.cuts import AMOUNTS, SPARSE, Cuts
from halka.search.reductions import Reduction
from halka.search.rounding import Family, RoundingErrors, Site
from halka.solvers.knapsack import Knapsack
from halka.spec import Option
from halka.text import count_text

ERROR, MS, BYTES, MEMORY = range(4)
UNITS = np.eye(4)
_NEGLIGIBLE = 0.003  # of the error allowed: less is not worth a choice
_MOST_ENTRIES = 4000  # of a table over several layers' formats
_FASTER = 0.9  # of another option's time: more is not worth a choice
_MOST_WORSE = 2  # reductions in a row that gain nothing, before the deeper ones are given up
_SLIGHT = 1.02
_GAP = 0.01  # to the optimum. The tables are less exact than that, and closing it takes long
_UNTOUCHED = Option("fp32")


class Plan(BaseModel):
    """One candidate. Names are the original's."""

    widths: dict[str, int] = {}
    drop: list[str] = []
    formats: dict[str, Option]
    reduction: Reduction | None = None
    pad: list[str] = []
    totals: tuple[float, float, float, float]

    @property
    def prunes(self) -> bool:
        """Whether it does more than round."""
        return bool(self.widths or self.drop or self.zeros or self.factors or self.reduction)

    @property
    def factors(self) -> dict[str, Option]:
        return {name: option for name, option in self.formats.items() if option.rank}

    @property
    def zeros(self) -> dict[str, dict[str, float]]:
        """By structure and layer."""
        found: dict[str, dict[str, float]] = {}
        for name, option in self.formats.items():
            if option.zeros:
                found.setdefault(option.structure, {})[name] = option.zeros
        return found

    def same_as(self, other: "Plan") -> bool:
        return self.model_dump(exclude={"totals"}) == other.model_dump(exclude={"totals"})

    def __str__(self) -> str:
        bits = sorted({Format(option.weights).bits for option in self.formats.values()})
        parts = [f"{bits[0]}–{bits[-1]} bits" if len(bits) > 1 else f"{bits[0]} bits"]
        for count, noun, what in (
            (len(self.widths), "group", "cut"),
            (len(self.drop), "block", "dropped"),
            (len(self.factors), "layer", "factored"),
            (sum(map(len, self.zeros.values())), "layer", "sparse"),
        ):
            parts += [f"{count_text(count, noun)} {what}"] * (count > 0)
        return ", ".join(parts + ([self.reduction.summary] if self.reduction else []))


class SearchSpace:
    """The choices that are worth having if the error may be about `allowed`, and cannot be over `most`."""

    def __init__(
        self,
        costs: Costs,
        rounding: RoundingErrors,
        cuts: Cuts,
        allowed: float,
        most: float,
        size_matters: bool,
    ) -> None:
        self._costs, self._knapsack = costs, Knapsack()
        sack, small = self._knapsack, _NEGLIGIBLE * allowed
        self._blocks = {sack.item(2): block for block in cuts.blocks if block.error <= most}
        for item, block in self._blocks.items():
            sack.add([item], _error_table([0, block.error]))
        self._groups = {}
        for group in cuts.groups:
            if (count := int(np.searchsorted(group.error, most, "right"))) > 1:
                self._groups[item := sack.item(count)] = group
                layers = [name for name, _, _ in group.shares]
                self._add([item], _error_table(group.error[:count]), layers)
        factors = {id(family): _factored(family, costs, cuts, most) for family in rounding.families}
        costs.expect(
            {name for group in self._groups.values() for name, _, _ in group.shares},
            [(family.layers[0], each) for family in rounding.families for each in factors[id(family)]],
        )
        self._times: dict[str, tuple[list[int], np.ndarray]] = {}  # each layer's items, and its table of time
        self._formats: dict[str, tuple[int, list[Option]]] = {}
        for family in rounding.families:
            sites = [site for site in rounding.sites if set(site.layers) & set(family.layers)]
            worth = self._worth_having(family, sites, small, most, size_matters)
            error = {self._costs.options[family.role][index]: family.weights[index] for index in worth}
            error |= self._sparse(family, cuts, list(error), most, size_matters)
            error |= self._lighter(family, factors[id(family)], size_matters)
            item = sack.item(len(error))
            self._formats |= dict.fromkeys(family.layers, (item, list(error)))
            self._add([item], _error_table(list(error.values())), family.layers)
        for site in rounding.sites:
            self._add_site(site)
        self._fixed = sack.item(1)
        sack.add([self._fixed], costs.call_ms * UNITS[[MS]])
        for name in costs.layers:
            self._add_layer(name, *self._formats.get(name, (self._fixed, [_UNTOUCHED])))
        self._reduced = [(each, self._with(each)) for each in cuts.reductions if each.error <= most]
        costs.save()

    def solve(self, prices: np.ndarray, limits: np.ndarray) -> Plan | None:
        """Fewer tokens or pixels change every layer's time, so each such choice has a knapsack of its own."""
        best, least, worse = None, np.inf, Counter[object]()
        for reduction, knapsack in [(None, self._knapsack), *self._reduced]:
            kind = reduction and reduction.kind
            if worse[kind] < _MOST_WORSE and (choice := knapsack.solve(prices, limits, _GAP)) is not None:
                worse[kind] += 1
                if (cost := knapsack.totals(choice) @ prices) < least:
                    choice = self._unless_slight(choice, knapsack, limits)
                    best, least, worse[kind] = self._plan(choice, knapsack, reduction), cost, 0
        return best

    def _unless_slight(self, choice: list[int], knapsack: Knapsack, limits: np.ndarray) -> list[int]:
        """Without its cuts, if they gain next to nothing: any cut needs a refit, which takes long."""
        uncut = [0 if item in self._groups or item in self._blocks else at for item, at in enumerate(choice)]
        most = np.minimum(limits, _SLIGHT * knapsack.totals(choice))
        return uncut if (knapsack.totals(uncut) <= most).all() else choice

    def _with(self, reduction: Reduction) -> Knapsack:
        knapsack = Knapsack(self._knapsack.sizes, dict(self._knapsack.tables))
        shares, ms = self._costs.reduced(reduction.edit)
        knapsack.add([self._fixed], reduction.error * UNITS[[ERROR]] + ms * UNITS[[MS]])
        for name, share in shares.items():
            items, table = self._times[name]
            self._add(items, np.multiply.outer((share - 1) * table, UNITS[MS]), [name], knapsack)
        return knapsack

    def plain(self) -> Plan:
        """The int8 recipe."""
        return self._plan([0] * len(self._knapsack.sizes), self._knapsack, None)

    def _plan(self, choice: list[int], knapsack: Knapsack, reduction: Reduction | None) -> Plan:
        dropped = [block for item, block in self._blocks.items() if choice[item]]

        def stays(layers: list[str]) -> bool:
            return not any(all(map(block.holds, layers)) for block in dropped)

        return Plan(
            widths={
                group.name: group.units[choice[item]]
                for item, group in self._groups.items()
                if choice[item] and stays([name for name, _, _ in group.shares])
            },
            drop=[block.name for block in dropped],
            formats={n: options[choice[item]] for n, (item, options) in self._formats.items() if stays([n])},
            reduction=reduction,
            totals=tuple(knapsack.totals(choice).tolist()),
        )

    def _worth_having(
        self, family: Family, sites: list[Site], small: float, most: float, size_matters: bool
    ) -> list[int]:
        """Positions among the role's options: the first, and those that could beat it in some way."""
        options = self._costs.options[family.role]
        ms = self._ms(family, options)
        rounding = sum(site.static for site in sites)

        def worth(option: Option, error: float, time: float) -> bool:
            narrow = option.is_narrow
            if option.activations == options[0].activations and narrow:
                return size_matters or family.role == "embedding" or time < _FASTER * ms[0]
            exacter = rounding + family.weights[0] - error > small
            return time < _FASTER * ms[0] or (exacter and (size_matters or not narrow))

        facts = enumerate(zip(options, family.weights, ms, strict=True))
        return [index for index, each in facts if not index or (each[1] <= most and worth(*each))]

    def _sparse(
        self, family: Family, cuts: Cuts, dense: list[Option], most: float, size_matters: bool
    ) -> dict[Option, float]:
        """The options with zeros that could beat the `dense` ones, and their error."""
        found, rounding = {}, dict(zip(self._costs.options[family.role], family.weights, strict=True))
        measured = all(name in cuts.zeros for name in family.layers)
        for structure, formats in SPARSE[family.role].items() if measured else ():
            curve = np.sum([cuts.zeros[name][structure] for name in family.layers], axis=0)
            for base, (amount, error) in product(formats, zip(AMOUNTS, curve.tolist(), strict=True)):
                option, rival = (
                    base._replace(structure=structure, zeros=amount),
                    base if base in dense else dense[0],
                )
                if error + rounding[base] <= most:
                    ours, theirs = self._ms(family, [option, rival])
                    if size_matters or ours < _FASTER * theirs:
                        found[option] = error + rounding[base]
        return found

    def _lighter(
        self, family: Family, factors: dict[Option, float], size_matters: bool
    ) -> dict[Option, float]:
        """Those of the `factors` that could beat the first option."""
        if size_matters or not factors:
            return factors
        usual, *times = self._ms(family, [self._costs.options[family.role][0], *factors])
        return {x: factors[x] for x, ms in zip(factors, times, strict=True) if ms < _FASTER * usual}

    def _ms(self, family: Family, options: list[Option]) -> np.ndarray:
        whole = np.ones(1)
        return np.sum([self._costs.ms(name, whole, whole, options)[0, 0] for name in family.layers], axis=0)

    def _add(
        self, items: list[int], table: np.ndarray, layers: list[str], to: Knapsack | None = None
    ) -> None:
        """A cost that goes away with a block that holds all of `layers`."""
        for item, block in self._blocks.items():
            if all(map(block.holds, layers)):
                items, table = [item, *items], np.stack([table, np.zeros_like(table)])
        (to or self._knapsack).add(items, table)

    def _add_site(self, site: Site) -> None:
        users = dict(self._formats[name] for name in site.layers)
        by_kind = {"static": site.static, "dynamic": min(site.dynamic, site.static), None: 0.0}
        columns = [np.array([by_kind[each.activations] for each in options]) for options in users.values()]
        if np.prod([len(column) for column in columns], dtype=float) <= _MOST_ENTRIES:
            self._add(list(users), _error_table(reduce(np.maximum.outer, columns)), site.layers)
        else:
            for item, column in zip(users, columns, strict=True):
                self._add([item], _error_table(column / len(users)), site.layers)

    def _add_layer(self, name: str, item: int, options: list[Option]) -> None:
        """A dimension that several groups share is charged to the one that has most of it."""
        items, widths = [], []
        for dim in (1, 0):
            parts = {
                each: share
                for each, group in self._groups.items()
                for layer, axis, share in group.shares
                if (layer, axis) == (name, dim if self._costs.layers[name].role != "embedding" else 1 - dim)
            }
            if parts:
                items.append(main := max(parts, key=parts.__getitem__))
                units = np.array(self._groups[main].units[: self._knapsack.sizes[main]])
                widths.append(1 - parts[main] * (1 - units / units[0]))
            else:
                items.append(self._knapsack.item(1))
                widths.append(np.ones(1))
        kinds = self._costs.ms, self._costs.bytes, self._costs.memory
        ms, size, memory = (cost(name, widths[0], widths[1], options) for cost in kinds)
        table = np.stack([np.zeros_like(ms), ms, size, memory], -1)
        self._times[name] = [*items, item], ms
        # Zeros or factors and a cut would take the same slack twice, and were measured apart. Without such
        # entries, the program also grows by just one for each of those options.
        sparse = [option != option.dense for option in options]
        table[1:, :, sparse] = table[:, 1:, sparse] = np.inf
        self._add([*items, item], table, [name])


def _factored(family: Family, costs: Costs, cuts: Cuts, most: float) -> dict[Option, float]:
    """The options with factors, and their error. Two factors are rounded where one weight was."""
    sizes = [[each[:2] for each in cuts.factors.get(name, ())] for name in family.layers]
    if not sizes[0] or any(each != sizes[0] for each in sizes):
        return {}
    rounding = dict(zip(costs.options[family.role], family.weights, strict=True))
    usual, *others = rounding
    narrow = [x for x in others if x.weights == "int4" and x.activations == usual.activations][:1]
    errors = np.sum([[each.error for each in cuts.factors[name]] for name in family.layers], axis=0)
    found = {
        option._replace(rank=rank, rows=rows): error + 2 * rounding[option]
        for option in (usual, *narrow * (family.role == "embedding"))
        for (rank, rows), error in zip(sizes[0], errors.tolist(), strict=True)
    }
    return {option: error for option, error in found.items() if error <= most}


def _error_table(values: "list[float] | np.ndarray") -> np.ndarray:
    return np.multiply.outer(values, UNITS[ERROR])
