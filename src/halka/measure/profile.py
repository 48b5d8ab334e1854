"""A profile: the timing tables of another device, as a file, and the latencies that they predict."""

import math
import os
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from torch import nn

from halka.backends.backend import Backend
from halka.backends.timing import EMPTY_CALL, Product, Tables
from halka.calibration import Batch
from halka.errors import HalkaError
from halka.files import staged_file
from halka.layers import make_plain, working_copy
from halka.measure.machine import timings_here
from halka.measure.results import Device, Latency
from halka.measure.workload import workload
from halka.stored import read_stored

FORMAT, VERSION = "halka-profile", 1

Size = Annotated[int, Field(gt=0)]


class Entry(BaseModel):
    """One layer's time. docs/formats.md explains each field."""

    compute: Literal["static", "dynamic", "float", "gather", "nothing"]
    inputs: Size
    outputs: Size
    positions: tuple[Size, ...]
    kernel: tuple[Size, ...] = ()
    stride: tuple[Size, ...] = ()
    dilation: tuple[Size, ...] = ()
    groups: Size = 1
    weights: str = ""
    structure: str = ""
    zeros: float = 0.0
    ms: Annotated[float, Field(gt=0, allow_inf_nan=False)]

    @property
    def product(self) -> Product:
        return Product(**self.model_dump(exclude={"ms"}))


class Profile(BaseModel):
    format: str
    version: int
    target: str
    device: Device
    entries: list[Entry] = Field(min_length=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        with staged_file(path) as scratch:
            scratch.write_text(self.model_dump_json(indent=1, exclude_defaults=True) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        return read_stored(cls, Path(path).expanduser(), FORMAT, VERSION)


class Forecast:
    """A file is timed here, and that time is scaled by how its layers compare on the two machines.

    Both sides of that ratio come from the same entries, so the error of going from an entry to a layer of
    another shape cancels.

    Attributes:
        there: the device's time for any layer.
    """

    def __init__(self, profile: Profile, runtime: Backend, threads: int) -> None:
        if profile.target != runtime.target.name:
            raise HalkaError(
                f"The profile is for the target {profile.target}, not {runtime.target.name}. Give --target "
                f"{profile.target}, or make one with: halka bench --target {runtime.target.name} "
                "--save-profile FILE"
            )
        self.profile, self._timings = profile, timings_here(runtime, threads)
        self._entries = [(self._timings.as_run(each.product), each) for each in profile.entries]
        self._nearest = cache(self._find)
        self.there = Tables(lambda product: self._scaled(product, self._nearest(product).ms))
        self._here = Tables(
            lambda product: self._scaled(product, self._timings.entry(self._nearest(product).product))
        )

    def latency(self, measured: Latency, model: nn.Module, batch: Batch) -> Latency:
        ratio = self.ratio(model, batch)
        times = {name: ratio * ms for name, ms in measured.model_dump(exclude={"predicted"}).items()}
        return Latency(**times, predicted=True)

    def ratio(self, model: nn.Module, batch: Batch) -> float:
        """How many times as long the model takes there."""
        work = workload(make_plain(working_copy(model, temporary=True)), batch).values()
        calls = [(EMPTY_CALL, 1), *((each.product, each.calls) for each in work if each.product)]
        self._timings.expect(self._nearest(product).product for product, _ in calls)
        there, here = (sum(tables.ms(x) * count for x, count in calls) for tables in (self.there, self._here))
        self._timings.save()
        return there / here

    def _scaled(self, product: Product, ms: float) -> float:
        ours, known = (self._timings.as_run(x) for x in (product, self._nearest(product).product))
        return ms * ours.work / known.work

    def _find(self, product: Product) -> Entry:
        ours = self._timings.as_run(product)
        return min(self._entries, key=lambda pair: _distance(ours, pair[0]))[1]


def _distance(a: Product, b: Product) -> tuple[float, ...]:
    """The kind of layer counts first, then its arithmetic, then its shape."""

    def kind(x: Product) -> tuple[bool, ...]:
        return x == EMPTY_CALL, x.compute == "gather", bool(x.kernel), x.groups == x.inputs > 1

    def sizes(x: Product) -> tuple[int, ...]:
        return x.rows, x.inputs, x.outputs, math.prod(x.kernel)

    return (
        sum(ours != theirs for ours, theirs in zip(kind(a), kind(b), strict=True)),
        a.compute != b.compute,
        (a.structure, a.zeros) != (b.structure, b.zeros),
        a.weights != b.weights,
        sum(abs(math.log(ours / theirs)) for ours, theirs in zip(sizes(a), sizes(b), strict=True)),
    )
