"""A block type for each matrix, within limits: a knapsack over the types' errors, times and bytes."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from halka.quantization.decoder.footprint import Footprint, Types
from halka.solvers.knapsack import Knapsack

FLOAT = "fp16"
ERROR, MS, BYTES, MEMORY = range(4)
_MOST_KL = 1e3  # for an estimate that is infinite or not a number


class Mix(NamedTuple):
    """`types` may have `FLOAT`. `totals` are of error, milliseconds, bytes and memory."""

    types: Types
    pad: tuple[str, ...]
    totals: np.ndarray


class Allocator:
    def __init__(
        self,
        footprints: Sequence[Footprint],
        matrices: Collection[str],
        kinds: Collection[str],
        errors: Callable[[str, str], float],
        times: Callable[[Footprint, str, str], float] | None = None,
        beside: Sequence[float] = (0, 0, 0, 0),
    ) -> None:
        """Each of `matrices` takes one of `kinds`; others stay in float. `beside` adds to the totals."""
        self._footprints, self._matrices, self._kinds = footprints, list(matrices), kinds
        self._errors, self._times, self._beside = errors, times, np.array(beside, dtype=float)
        self._knapsack = cache(self._build)

    @property
    def least_bytes(self) -> int:
        """It takes no errors to know this."""
        return int(self._beside[BYTES]) + min(each.total(self._smallest(each)) for each in self._footprints)

    def totals(self, types: Types) -> np.ndarray:
        """Without padding."""
        footprint = self._footprints[0]
        rows = [self._row(footprint, name, types.get(name, FLOAT)) for name in footprint.shapes]
        return np.sum(rows, 0) + self._beside + [0, 0, footprint.other_bytes, footprint.other_bytes]

    def solve(self, prices: np.ndarray, limits: np.ndarray) -> Mix | None:
        """The mix with the least `totals @ prices` among those with `totals <= limits`.

        Padding costs bytes, so it is tried only where most weights have had to take their smallest size.
        """
        found, plain = [self._solve(0, prices, limits)], self._footprints[0]
        if found[0] is not None:
            sizes = {name: plain.bytes_of(name, kind) for name, kind in self._smallest(plain).items()}
            chosen = {name: kind for name, kind in found[0].types.items() if kind != FLOAT}
            least = [name for name, kind in chosen.items() if plain.bytes_of(name, kind) == sizes[name]]
            narrow = {name for name in sizes if plain.shapes[name][1] % 256}
            if 2 * sum(sizes[name] for name in narrow.intersection(least)) <= sum(
                map(sizes.__getitem__, narrow)
            ):
                return found[0]
        found += [self._solve(position, prices, limits) for position in range(1, len(self._footprints))]
        return min(
            (mix for mix in found if mix is not None), key=lambda mix: mix.totals @ prices, default=None
        )

    def _solve(self, position: int, prices: np.ndarray, limits: np.ndarray) -> Mix | None:
        footprint = self._footprints[position]
        if self._beside[BYTES] + footprint.total(self._smallest(footprint)) > limits[BYTES]:
            return None
        knapsack, options = self._knapsack(position)
        for slack in (0, 1e-4, 1e-2):  # the solver keeps to a limit only within its tolerance
            choice = knapsack.solve(prices, limits * (1 - slack * np.eye(4)[BYTES]))
            if choice is not None and (totals := knapsack.totals(choice))[BYTES] <= limits[BYTES]:
                chosen = {name: kinds[at] for (name, kinds), at in zip(options.items(), choice, strict=False)}
                types = {name: chosen[footprint.leaders.get(name, name)] for name in self._matrices}
                return Mix(types, footprint.pad, totals)
        return None

    def _build(self, position: int) -> tuple[Knapsack, dict[str, list[str]]]:
        footprint, knapsack = self._footprints[position], Knapsack()
        options = {x: self._options(footprint, x) for x in self._matrices if x not in footprint.leaders}
        items = {name: knapsack.item(len(kinds)) for name, kinds in options.items()}
        rest = self._beside + np.array([0, 0, footprint.other_bytes, footprint.other_bytes])
        for name in footprint.shapes:
            if (leader := footprint.leaders.get(name, name)) in options:
                knapsack.add(
                    [items[leader]], np.array([self._row(footprint, name, x) for x in options[leader]])
                )
            else:
                rest = rest + self._row(footprint, name, FLOAT)
        knapsack.add([knapsack.item(1)], rest[None])
        return knapsack, options

    def _options(self, footprint: Footprint, matrix: str) -> list[str]:
        return [kind for kind in (*footprint.kinds(matrix), FLOAT) if kind in self._kinds]

    def _smallest(self, footprint: Footprint) -> Types:
        def least(name: str) -> str:
            kinds = (kind for kind in self._options(footprint, name) if kind != FLOAT)
            return min(kinds, key=lambda kind: footprint.bytes_of(footprint.leaders.get(name, name), kind))

        return {name: least(name) for name in self._matrices}

    def _row(self, footprint: Footprint, matrix: str, kind: str) -> list[float]:
        size = footprint.bytes_of(matrix, None if kind == FLOAT else kind)
        error = 0 if kind == FLOAT else self._errors(matrix, kind)
        ms = self._times(footprint, matrix, kind) if self._times else 0
        return [error if math.isfinite(error) else _MOST_KL, ms, size, size]
