"""Timing tables: how long a runtime takes for one layer on this machine. They are cached on disk."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from statistics import median
from typing import NamedTuple

from halka.deadline import check_deadline
from halka.errors import HalkaError
from halka.files import cache_folder, staged_file

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 0.02, 5, 200
_FEW_ZEROS, _MANY_ZEROS = 0.65, 0.92
BY_ROW = "-by-row"  # after the name of narrow weights that have one scale for each row, and no groups


class Product(NamedTuple):
    """A linear layer, or with a `kernel` a convolution, as it is called."""

    compute: str  # "static" or "dynamic" integers, "float", or an embedding's "gather"
    inputs: int
    outputs: int
    positions: tuple[int, ...]  # the rows; or the batch and the input's sides
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    weights: str = ""  # their format's name
    structure: str = ""  # of the zeros
    zeros: float = 0.0

    @property
    def padding(self) -> list[int]:
        return [(size - 1) * gap // 2 for size, gap in zip(self.kernel, self.dilation, strict=True)]

    @property
    def rows(self) -> int:
        """The places at which it gives its outputs."""
        return max(1, math.prod(self.positions) // math.prod(self.stride))

    @property
    def work(self) -> int:
        """Its multiplications."""
        return self.rows * self.outputs * max(1, self.inputs // self.groups) * math.prod(self.kernel)

    @property
    def entries(self) -> list["Product"]:
        """Those that its time is read from."""
        sparse = [self._replace(zeros=each) for each in (_FEW_ZEROS, _MANY_ZEROS)]
        return [self._replace(structure="", zeros=0.0), *(sparse if self.zeros else ())]


EMPTY_CALL = Product("nothing", 1, 1, ())
# Times the first of the products, and as many of the next as it likes to.
Measure = Callable[[list[Product]], list[float]]


def each_alone(measure: Callable[[Product], float]) -> Measure:
    return lambda products: [measure(products[0])]


class Tables:
    def __init__(self, entry: Callable[[Product], float]) -> None:
        self.entry = entry

    def ms(self, product: Product) -> float:
        dense, *sparse = map(self.entry, product.entries)
        if not sparse:
            return dense
        # A sparse kernel's time is a line in the density, and it is taken only where it beats the dense one.
        few, many = sparse
        slope = max(few - many, 0) / (_MANY_ZEROS - _FEW_ZEROS)
        return min(dense, many + slope * max(_MANY_ZEROS - product.zeros, 0))

    def expect(self, products: Iterable[Product]) -> None:
        """Say what may be asked for next."""

    def save(self) -> None:
        """Keep what was measured."""


class Timings(Tables):
    """This machine's, measured as they are needed."""

    def __init__(self, identity: object, as_run: Callable[[Product], Product], measure: Measure) -> None:
        """`identity` is all that the times depend on. `as_run` makes products equal that take equal time."""
        super().__init__(self._entry)
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self._path, self.as_run, self._measure = cache_folder() / f"timings-{key}.json", as_run, measure
        self._known: dict[str, float] = {}
        self._expected: list[Product] = []
        with suppress(OSError, ValueError, AttributeError, TypeError):
            self._known = {k: float(ms) for k, ms in json.loads(self._path.read_bytes()).items() if ms > 0}

    def _entry(self, product: Product) -> float:
        product = self.as_run(product)
        if (key := json.dumps(product)) not in self._known:
            check_deadline()
            pending = {json.dumps(each): each for each in (product, *self._expected)}
            keys = [each for each in pending if each not in self._known]
            self._known |= zip(keys, self._measure([pending[each] for each in keys]), strict=False)
        return self._known[key]

    def expect(self, products: Iterable[Product]) -> None:
        self._expected = list(dict.fromkeys(map(self.as_run, products)))

    def forget(self) -> None:
        self._known.clear()

    def save(self) -> None:
        # A cache that can't be written is none.
        with suppress(HalkaError), staged_file(self._path) as scratch:
            scratch.write_text(json.dumps(self._known), encoding="utf-8")


def median_ms(call: Callable[[], object]) -> float:
    """After two calls to warm up."""
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or (sum(times[2:]) < _SECONDS and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * median(times[2:])
