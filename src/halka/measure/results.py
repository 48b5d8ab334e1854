"""What `compress` measured. These are the fields of report.json."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from halka.layers import LayerSummary, TrainingSummary
from halka.measure.details import Details
from halka.spec import Budget
from halka.tasks.metrics import Quality

FORMAT = "halka-report"
VERSION = 1


class Latency(BaseModel):
    """Milliseconds for one call: the median, the lowest and the highest of the rounds' medians."""

    median_ms: float
    low_ms: float
    high_ms: float
    predicted: bool = False  # for the device of a profile, and not measured there


class Throughput(BaseModel):
    """Tokens a second."""

    prompt: float
    generation: float


class Measurement(BaseModel):
    """One exported file, with its external data. What was not measured is None."""

    bytes: int
    gzip_bytes: int | None = None
    latency: Latency | None = None  # for GGUF, of one generated token
    latency_here: Latency | None = None  # as measured, if `latency` is predicted
    working_memory_bytes: int | None = None  # the model's part of the peak
    peak_memory_bytes: int | None = None  # of the whole process
    tokens_per_second: Throughput | None = None
    multiplications: int | None = None  # for one sample, where they stand for the latency

    @property
    def ms(self) -> float:
        return self.latency.median_ms if self.latency else math.nan


class Machine(BaseModel):
    cpu: str
    cores: int
    system: str
    versions: dict[str, str]


class Device(BaseModel):
    """Where a profile was made."""

    machine: Machine
    runtime: str
    threads: int


class Timing(BaseModel):
    """What the files were timed on: each input's shape, and the runtime's threads."""

    inputs: dict[str, list[int]]
    threads: int
    runtime: str | None = None  # its name and version
    predicted_for: Device | None = None


class Totals(BaseModel):
    """A whole model's figures. `sparsity` is the mean of its layers', weighted by their parameters."""

    parameters: int
    flops: int | None
    sparsity: float

    @classmethod
    def of(cls, layers: Sequence[LayerSummary]) -> "Totals":
        parameters = sum(layer.parameters for layer in layers)
        counted = [layer.flops for layer in layers if layer.flops is not None]
        zeros = sum(layer.sparsity * layer.parameters for layer in layers)
        return cls(
            parameters=parameters,
            flops=sum(counted) if counted else None,
            sparsity=zeros / max(1, parameters),
        )


class GroupSummary(BaseModel):
    """Channels, neurons or heads that can only be cut together, in every layer that has them."""

    kind: str
    units: int
    kept: int | None = None  # after pruning, where that is known
    writers: list[str]
    readers: list[str]
    frozen: str | None = None  # why it cannot be cut


class Estimate(BaseModel):
    """A figure from the evaluation data, with its paired interval where one can be had."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: str  # a key of the quality's `scores` or `agreement`
    value: float
    interval: tuple[float, float] | None = None
    confidence: float = 0.95


class CandidateSummary(BaseModel):
    """One file that a search built and measured."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: str
    summary: str  # what was done to the model, in a few words
    bytes: int
    latency: Latency | None = None  # None if the search does not go by speed
    original_latency: Latency | None = None  # in the same rounds
    multiplications: tuple[int, int] | None = None  # the original's and its own, in place of those
    lead: float | None = None  # how many times as fast as the best before it, in those rounds too
    working_memory_bytes: int | None = None  # measured if the budget limits or minds it
    hungry: bool = False  # whether it is smaller than int8's file, and needs more memory
    predicted_bytes: int
    predicted_speedup: float | None = None
    predicted_error: float  # of the outputs, as a share of their spread; for block types, the root of KL
    quality: Quality | None = None  # None if it was not evaluated
    drop: Estimate | None = None
    agreement: Estimate | None = None
    expected_drop: float | None = None  # in accuracy, on new data
    long_texts: Estimate | None = None  # the agreement on texts of the timed length, if it merges tokens
    misses: list[str] = []  # why it is outside the budget

    @property
    def speedup(self) -> float:
        if self.multiplications:
            return self.multiplications[0] / self.multiplications[1]
        if self.latency is None or self.original_latency is None:
            return math.nan
        return self.original_latency.median_ms / self.latency.median_ms


class SearchSummary(BaseModel):
    budget: Budget
    rungs: list[CandidateSummary]  # in the order in which they were tried
    chosen: int  # the position of the one that the report is about
    met: bool  # if not, the chosen one is the nearest
    ended: Literal["finished", "time", "interrupted"]
    seconds: dict[str, float]  # by what they were spent on
    statements: list[str]  # what the result does and does not show, in plain words


class Floor(BaseModel):
    """How the file stands to the floor on quality. docs/recipes.md gives its figures."""

    misses: list[str]  # empty if it holds
    default_misses: list[str] = []  # those of the target's usual recipe, if the run backed off from that
    given_up: str | None = None


class GgufSummary(BaseModel):
    verified: bool  # whether llama.cpp ran the file
    runtime_kl: float | None  # of llama.cpp's predictions, from those of the same weights in PyTorch
    bits_per_weight: float  # of the whole file
    types: dict[str, int]  # the matrices' bytes in each
    max_size: int | None = None
    estimated_kl: float | None = None  # from the calibration text, to second order
    plain: Measurement | None = None  # beside a mix of types: the same model by the recipe q4_0
    plain_estimated_kl: float | None = None


class Results(BaseModel):
    """The original beside the compressed model, both as files in the target runtime."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    format: str = FORMAT
    version: int = VERSION
    model: str
    task: str
    target: str
    recipe: dict[str, Any]
    compress_seconds: float
    calibration_samples: int
    original: Measurement
    compressed: Measurement
    pytorch_latency: Latency | None = None
    timing: Timing
    quality: Quality | None
    held_out: bool
    floor: Floor | None = None  # None without quality, and where a budget sets its own limit on it
    export_error: float | None = None
    operators: dict[str, int] = {}
    layers: list[LayerSummary]
    left_in_float: dict[str, str]
    frozen: dict[str, str] = {}
    original_totals: Totals | None = None  # this and `groups` are the original's, if the recipe prunes
    groups: list[GroupSummary] | None = None
    training: list[TrainingSummary] = []
    search: SearchSummary | None = None
    gguf: GgufSummary | None = None
    details: Details | None = None
    notes: list[str]
    files: list[str]
    machine: Machine

    @property
    def size_ratio(self) -> float:
        """How many times smaller the compressed file is."""
        return self.original.bytes / self.compressed.bytes

    @property
    def speedup(self) -> float:
        """How many times faster the compressed file runs than the float file, in the same runtime.

        NaN if either was not timed. For a microcontroller it is an estimate, by multiplications.
        """
        if self.original.multiplications and self.compressed.multiplications:
            return self.original.multiplications / self.compressed.multiplications
        return self.original.ms / self.compressed.ms

    @property
    def totals(self) -> Totals:
        """The compressed model's parameters, FLOPs and sparsity."""
        return Totals.of(self.layers)
