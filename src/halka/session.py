"""`Session`: the state of one run. A recipe and a search apply and evaluate through the same one."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from halka.backends.backend import Backend, ExportOptions, Extent
from halka.backends.onnx.original import checked_original
from halka.backends.runner import SHORTEST_WINDOW, LibraryRunner, Runner
from halka.calibration import Batch, Forward, to_batch
from halka.calibration.windows import windows_of
from halka.decoders import Decoder
from halka.errors import DataError, warn
from halka.graph import with_tensors
from halka.layers.store import drop_packed
from halka.lifting import is_as_lifted
from halka.measure.costs import resize_inputs
from halka.measure.floor import Miss
from halka.measure.profile import Forecast
from halka.measure.programs import PROMPT_TOKENS, WindowEvaluation
from halka.measure.quality import Evaluation, Outcome, OutputEvaluation, Sizes, add_sizes
from halka.measure.results import Latency, SearchSummary
from halka.memory import release_memory
from halka.progress import stage
from halka.spec import Recipe
from halka.steps import run_recipe
from halka.tasks import Task
from halka.tasks.preparing import Data
from halka.tasks.processors import TOKENS
from halka.tasks.user_metric import UserMetric
from halka.training import TrainingData

HELD_OUT = (
    "With no evaluation data, quality is measured on a held-out part of the data. If the model was trained "
    "on that data, its scores flatter: give separate data with --eval (eval_data= in Python)."
)

Phase = Callable[[str], AbstractContextManager[object]]  # wraps "exporting" and "evaluating"


class Candidate(BaseModel):
    """A compressed model's files, written and evaluated."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    bytes: int
    export_seconds: float
    export_error: float
    operators: dict[str, int]
    notes: list[str]
    facts: list[str] = []
    outcome: Outcome | None  # None without evaluation data

    @property
    def floor_misses(self) -> list[Miss]:
        return self.outcome.misses if self.outcome else []


@dataclass
class Solution:
    """The candidate that a run ends with."""

    model: nn.Module
    candidate: Candidate
    seconds: float
    search: SearchSummary | None = None
    default_misses: list[Miss] = field(default_factory=list)  # if it was backed off from the default recipe
    given_up: str | None = None


@dataclass(kw_only=True)
class Session:
    """The original with its data. Making one checks that they work together.

    Attributes:
        scratch: a folder that lasts as long as the run.
        state: a folder that outlasts it, from which it resumes.
        started: by `time.monotonic`, where a time limit counts from.
        samples: to calibrate on, if the user said.
        standard: whether to time the task's standard input, and not one like the user's batches.
        forecast: if latencies are for another device.
        include_samples: whether the report may show the user's data.
    """

    task: Task
    data: Data
    backend: Backend
    scratch: Path
    state: Path | None
    started: float
    threads: int
    device: torch.device | None
    seed: int
    layers: Any
    skip: Any
    samples: int | None
    metric: UserMetric | None
    forward: Forward | None
    batch_size: int
    seq_len: int | None
    standard: bool
    extent: Extent
    forecast: Forecast | None
    include_samples: bool
    export_seconds: float = field(default=0, init=False)  # of the original, once that is exported

    def __post_init__(self) -> None:
        self.target, self.example = self.backend.target, self._example()
        model = self.task.model
        self.source_file = (
            checked_original(model, self.example, self.threads) if is_as_lifted(model) else None
        )
        self.evaluation = self._evaluation()
        self.held_out = bool(self.evaluation and self.data.evaluation and self.data.evaluation.held_out)
        if self.held_out:
            warn(HELD_OUT)
        extent = self.extent._replace(seen=dict(self._sizes())) if self.backend.bounded else self.extent
        self.options = replace(ExportOptions.of(self.task, self.threads, extent), device=self.device)

    def apply(self, recipe: Recipe, model: nn.Module | None = None, **more: Any) -> nn.Module:
        """To the original, or to a model that was made from it. `more` is for `run_recipe`."""
        usual: dict[str, Any] = {
            "target": self.backend,
            "forward": self.forward,
            "device": self.device,
            "seed": self.seed,
            "example": self.example,
            "training_data": TrainingData(self.data.training, checkpoint=self.state),
            "state": (self.state or self.scratch) if self.target.blockwise else None,
        }
        return run_recipe(
            self.task.model if model is None else model, self.data.calibration, recipe, **usual | more
        )

    def evaluate(
        self, model: nn.Module, folder: Path, confidence: float | None = None, phase: Phase = nullcontext
    ) -> Candidate:
        """Export into `folder`, and compare the files with the original."""
        release_memory()
        started = time.perf_counter()
        with phase("exporting"), stage("Exporting"):
            exported = self.backend.export(self.task, model, folder, self.example, self.options)
        seconds = time.perf_counter() - started
        runner, outcome = self.open(folder), None
        drop_packed(model)
        release_memory()
        if self.evaluation:
            with phase("evaluating"):
                outcome = self.evaluation.measure(runner, model, confidence)
            runner.close()
        return Candidate(
            bytes=runner.bytes,
            export_seconds=seconds,
            export_error=exported.error,
            operators=exported.operators,
            notes=[*exported.notes, *(outcome.notes if outcome else ())],
            facts=list(exported.facts),
            outcome=outcome,
        )

    def open(self, folder: Path) -> Runner:
        return self.backend.open(folder, self.threads, self.task.model)

    def export_original(self) -> None:
        """A model that cannot be exported is thus refused at once."""
        started = time.perf_counter()
        with stage("Exporting the original"):
            self.open_original = self.reference(self.task.model, "original")
        self.export_seconds = time.perf_counter() - started

    def reference(self, model: nn.Module, name: str) -> Callable[[], Runner]:
        """A function that opens the file of a model which is only measured. An open file holds memory."""
        return self.backend.export_reference(
            self.task, model, self.scratch / name, self.example, self.options
        )

    def latency(self, measured: Latency, model: nn.Module) -> Latency:
        """On the device that the model is for."""
        return self.forecast.latency(measured, model, self.timed) if self.forecast else measured

    @cached_property
    def timed(self) -> Batch:
        return self.batch_for(self.open_original(), self.batch_size)

    def batch_for(self, runner: Runner, batch_size: int) -> Batch:
        """An input to time a file with."""
        task, example = self.task, self.example
        if not isinstance(runner, LibraryRunner):
            tokens = min(PROMPT_TOKENS, self.backend.longest(Decoder(task.model)))
            return Batch({TOKENS: torch.zeros(1, tokens, dtype=torch.long)})
        if task.modality != "array" and (self.standard or self.seq_len):
            inputs = task.example(task.fixed_rows or batch_size, self.seq_len)
            if inputs is not None and inputs.keys() == example.inputs.keys():
                return to_batch(task.model, inputs)
        resized = resize_inputs(example.tensors, runner.shapes(example), batch_size)
        return Batch(with_tensors(example.inputs, resized))

    def _evaluation(self) -> Evaluation | None:
        if (source := self.data.evaluation) is None:
            return None
        if not self.backend.program:
            return OutputEvaluation(
                self.task,
                source,
                self.metric,
                self.example,
                self.forward,
                self.include_samples,
                self.source_file,
            )
        original = Decoder(self.task.model, self.device)
        windows = windows_of(source.batches(), original, self.backend.longest(original))
        if source.held_out and sum(map(len, windows)) < SHORTEST_WINDOW:  # the end of a short text
            return None
        return WindowEvaluation(self.task, original, windows, installed=not self.backend.missing)

    def _sizes(self) -> Sizes:
        sizes = self.evaluation.sizes if isinstance(self.evaluation, OutputEvaluation) else Sizes(set)
        for batch in self.data.calibration or [self.example]:
            add_sizes(sizes, batch)
        if self.task.modality == "audio" and self.standard and (timed := self.task.example()):
            add_sizes(sizes, Batch(timed))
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
