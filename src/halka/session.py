"""What a compression starts from, and what it ends with."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch import nn

from halka.backends.backend import Backend, ExportInfo, Extent, Runner
from halka.calibration import Batch, Forward, to_batch
from halka.errors import DataError, warn
from halka.graph import with_tensors
from halka.measure.changes import ChangedSample
from halka.measure.costs import resize_inputs
from halka.measure.floor import Miss
from halka.measure.profile import Forecast
from halka.measure.quality import Evaluation, Sizes, add_sizes
from halka.measure.results import Latency, SearchSummary
from halka.progress import stage
from halka.tasks import Task
from halka.tasks.metrics import Metric, Quality
from halka.tasks.preparing import Data

HELD_OUT = (
    "With no evaluation data, quality is measured on a held-out part of the data. If the model was trained "
    "on that data, its scores flatter: give separate data with --eval (eval_data= in Python)."
)


@dataclass
class Candidate:
    """A compressed model whose file has been written and evaluated."""

    model: nn.Module
    export_error: float
    operators: dict[str, int]
    quality: Quality | None
    changed: list[ChangedSample]
    notes: list[str]
    seconds: float
    search: SearchSummary | None = None
    misses: list[Miss] = field(default_factory=list)  # of the floor on quality
    int8_misses: list[Miss] = field(default_factory=list)  # if it was backed off from int8
    given_up: str | None = None


@dataclass
class Session:
    """The original with its data and its own exported file. Making one checks that all of them work."""

    task: Task
    data: Data
    runtime: Backend
    original_file: Path
    metric: Metric | None
    forward: Forward | None
    threads: int
    batch_size: int
    seq_len: int | None
    standard: bool  # whether to time the task's standard input, and not one like the user's batches
    extent: Extent = field(default_factory=Extent)  # as far as the user gave it
    forecast: Forecast | None = None  # if latencies are for another device
    include_samples: bool = False  # whether the report may show the user's data

    def __post_init__(self) -> None:
        self.example, source = self._example(), self.data.evaluation
        self.held_out = bool(source and source.held_out)
        self.evaluation = (
            Evaluation(self.task, source, self.metric, self.example, self.forward, self.include_samples)
            if source
            else None
        )
        if self.held_out:
            warn(HELD_OUT)
        if self.runtime.bounded:
            self.extent = self.extent._replace(seen=dict(self._sizes()))

    def latency(self, measured: Latency, model: nn.Module) -> Latency:
        """On the device that the model is for."""
        return self.forecast.latency(measured, model, self.timed) if self.forecast else measured

    def export(self, model: nn.Module, file: Path) -> ExportInfo:
        return self.runtime.export(model, file, self.example, self.task.model, self.extent)

    def open(self, file: Path) -> Runner:
        return self.runtime.open(file, self.threads, self.task.model)

    def export_original(self) -> None:
        started = time.perf_counter()
        with stage("Exporting the original"):
            self.export(self.task.model, self.original_file)
        self.export_seconds = time.perf_counter() - started

    @cached_property
    def timed(self) -> Batch:
        return self.batch_for(self.open(self.original_file), self.batch_size)

    def batch_for(self, runner: Runner, batch_size: int) -> Batch:
        """An input to time a file with."""
        task, example = self.task, self.example
        if task.modality != "array" and (self.standard or self.seq_len):
            inputs = task.example(batch_size, self.seq_len)
            if inputs is not None and inputs.keys() == example.inputs.keys():
                return to_batch(task.model, inputs)
        resized = resize_inputs(example.tensors, runner.shapes(example), batch_size)
        return Batch(with_tensors(example.inputs, resized))

    def _sizes(self) -> Sizes:
        sizes = self.evaluation.sizes if self.evaluation else Sizes(set)
        for batch in self.data.calibration or [self.example]:
            add_sizes(sizes, batch)
        return sizes

    def _example(self) -> Batch:
        """A batch to export with: a real one where there is data."""
        if self.data.calibration is not None:
            return next(iter(self.data.calibration))
        if self.data.evaluation is not None:
            with suppress(DataError):  # only a user's metric may know how to read it
                for batch in self.data.evaluation.batches():
                    return batch
        if (inputs := self.task.example(2, self.seq_len)) is not None:
            return to_batch(self.task.model, inputs)
        raise DataError(
            "halka cannot tell what inputs this model takes, and needs some to export it. "
            "Give at least one batch with --data (data= in Python)."
        )
