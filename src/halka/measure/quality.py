"""Running a model and its reference over evaluation data."""

from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict
from torch import nn
from torch.utils.data import DataLoader

from halka.backends.runner import LibraryRunner, Runner
from halka.calibration import Batch, Forward
from halka.calibration.cache import BatchCache
from halka.calibration.calling import Outputs, Predictor, module_predictor, run_module
from halka.calibration.shards import bytes_of, digest
from halka.deadline import check_deadline
from halka.errors import DataError
from halka.graph import tensors_of
from halka.layers import manifest_of
from halka.measure.changes import ChangedSample, Changes
from halka.measure.floor import Miss, floor_misses
from halka.measure.results import Estimate
from halka.progress import stage, track
from halka.tasks import Dataset, Task
from halka.tasks.expected_drop import Belief, Mean
from halka.tasks.intervals import Interval, jackknife
from halka.tasks.metrics import USERS_METRIC, Metric, Quality
from halka.tasks.preparing import EvalData
from halka.tasks.tally import Tally, class_ids, label_of
from halka.tasks.user_metric import UserMetric, user_score

_METRIC_GROUPS = 10

Sizes = defaultdict[tuple[str, int], set[int]]  # that batches have, by input and dimension


def _checksum(batch: Batch) -> int:
    """Those of batches add up to the same however the rows are shuffled."""
    return sum(int(bytes_of(x).numpy().sum(dtype=np.int64)) for x in batch.flat())


def add_sizes(sizes: Sizes, batch: Batch) -> None:
    for name, x in batch.tensors.items():
        for dim, size in enumerate(x.shape):
            sizes[name, dim].add(size)


def check_evaluation(task: Task, data: EvalData, sizes: Sizes) -> tuple[int, int]:
    """Count the samples, and sum their bytes. A fault in them then shows before the model is compressed."""
    shapes, samples, total = set(), 0, 0
    for batch in track(data.batches(), "Checking the evaluation data", data.length):
        shape = tuple((name, tensor.ndim, tensor.dtype) for name, tensor in batch.tensors.items())
        if shape not in shapes:
            shapes.add(shape)
            task.predictor(task.model)(batch)
        label, samples = label_of(batch), samples + batch.size
        total += _checksum(batch)
        add_sizes(sizes, batch)
        ids = None if label is None else class_ids(label, batch.size)
        if ids is not None and task.labels and 1 < len(task.labels) <= ids.max():
            raise DataError(
                f"The evaluation data has the label {int(ids.max())}, but the model's classes are numbered "
                f"0 to {len(task.labels) - 1}."
            )
    if not shapes:
        raise DataError("The evaluation data has no batches.")
    return samples, total


class Remembered:
    """A predictor that answers each batch once, for as long as `cache` has room."""

    def __init__(self, predictor: Predictor, cache: BatchCache) -> None:
        self._predictor, self._cache = predictor, cache
        self._places: dict[tuple[object, ...], int] = {}

    def __call__(self, batch: Batch) -> Outputs:
        check_deadline()
        tensors = batch.tensors.values()
        plain = repr([value for value in batch.inputs.values() if not tensors_of([value])])
        key = digest(tensors), plain, *(x.shape for x in tensors)
        if key in self._places:
            return self._cache[self._places[key]].inputs
        outputs = {name: y.cpu() for name, y in self._predictor(batch).items()}
        if not self._cache.full:
            self._cache.add(Batch(outputs))
            self._places[key] = len(self._cache) - 1
        return outputs


class Outcome(BaseModel):
    """One file's evaluation. The estimates are None where the data gives no such figure."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    quality: Quality
    notes: list[str]
    misses: list[Miss]  # of the floor
    changed: list[ChangedSample] = []
    drop: Estimate | None = None
    agreement: Estimate | None = None
    changes: tuple[Belief, Mean] | None = None  # the fit of `ChangedAnswers`, and their drop


class Evaluation(ABC):
    """Compares files with the original model. Making one checks the data.

    Attributes:
        samples: how many there are, unless only a user's metric can tell.
    """

    task: Task
    samples: int | None

    @property
    @abstractmethod
    def fingerprint(self) -> object:
        """Of the data."""

    @abstractmethod
    def budget_metrics(self, example: Batch) -> tuple[Metric | None, Metric | None]:
        """The score and the agreement that a budget on this data is about."""

    @abstractmethod
    def measure(self, runner: Runner, model: nn.Module, confidence: float | None = None) -> Outcome:
        """The file of `model`. With a `confidence`, also the estimates that a budget is about."""

    def outcome(
        self, tally: Tally, quality: Quality, confidence: float | None, resized: bool = False
    ) -> Outcome:
        misses = floor_misses(quality, tally.paired.interval, self.task.floor_metrics)
        outcome = Outcome(quality=quality, notes=sorted(tally.notes), misses=misses)
        if confidence is None:
            return outcome

        def estimate(metric: Metric) -> Estimate:
            value, interval = tally.paired.value(metric.name), tally.paired.interval(metric.name, confidence)
            return Estimate(name=metric.name, value=value, interval=interval, confidence=confidence)

        score, agreements = tally.budget_metrics(quality)
        outcome.drop = estimate(score) if score and score.name in quality.reference_scores else None
        if outcome.drop and score and score.of_classes and (fit := tally.changed_answers.fit(resized)):
            outcome.changes = fit, tally.changed_answers.drop(fit)
        measured = (estimate(metric) for metric in agreements if metric.name in tally.paired)
        outcome.agreement = min(measured, key=lambda each: each.value, default=None)
        return outcome


class OutputEvaluation(Evaluation):
    """Of files that give tensors. With a user's metric, making one scores the original."""

    def __init__(
        self,
        task: Task,
        data: EvalData,
        metric: UserMetric | None,
        example: Batch,
        forward: Forward | None,
        include_samples: bool = False,
        file: LibraryRunner | None = None,
    ) -> None:
        """`file` answers for the model that was lifted from it."""
        self._include_samples = include_samples
        self.task, self.data, self.metric, self.forward = task, data, metric, forward
        # A user's metric calls the model itself, even if its task would generate.
        self.original = module_predictor(task.model) if metric else task.predictor(task.model)
        if file is not None:
            self.original = file if metric else partial(task.drive, file)
        self.samples = None
        self.sizes = Sizes(set)
        if metric is None:
            self.samples, self._total = check_evaluation(task, data, self.sizes)
        else:
            self.like = run_module(task.model, example)
            self._total = self._predicted = 0

            def counting(batch: Batch) -> Outputs:
                self._total, self._predicted = self._total + _checksum(batch), self._predicted + batch.size
                add_sizes(self.sizes, batch)
                return self.original(batch)

            with stage("Scoring the original"):
                self.original_score = self._score(counting, data.source)

    def remember(self, cache: BatchCache) -> None:
        """Keep the original's answers, for when several files are to be measured.

        They are found now, so that the first file's evaluation shows how long the next one's will take.
        """
        self.original = Remembered(self.original, cache)
        for batch in track(
            () if self.metric else self.data.batches(), "Running the original", self.data.length
        ):
            if cache.full:
                break
            self.original(batch)

    @property
    def fingerprint(self) -> object:
        """Of the data, in whatever order it comes."""
        if self.metric is not None:
            code = getattr(self.metric, "__code__", None)
            numbers = code and (code.co_code, [x for x in code.co_consts if isinstance(x, int | float)])
            return f"{self.original_score:.5g}", self._total, numbers
        return self.samples, self._total

    def budget_metrics(self, example: Batch) -> tuple[Metric | None, Metric | None]:
        batch = example if self.metric else next(iter(self.data.batches()))
        tally, outputs = self._tally(), self.original(batch)
        tally.add(batch, outputs, outputs)
        score, agreements = tally.budget_metrics(tally.result())
        return USERS_METRIC if self.metric else score, next(iter(agreements), None)

    def measure(self, runner: Runner, model: nn.Module, confidence: float | None = None) -> Outcome:
        assert isinstance(runner, LibraryRunner)
        predictor: Predictor = runner if self.metric else partial(self.task.drive, runner)
        tally, resized = self._tally(), any("resized" in edit for edit in manifest_of(model).edits)
        changes = Changes(self.task, self._include_samples, () if self.metric else self.data.places)

        def compare(batch: Batch) -> Outputs:
            outputs, reference = predictor(batch), self.original(batch)
            tally.add(batch, outputs, reference)
            changes.add(batch, outputs, reference)
            return outputs

        if self.metric is None:
            for batch in track(self.data.batches(), "Evaluating", self.data.length):
                compare(batch)
            outcome = self.outcome(tally, tally.result(), confidence, resized)
        else:
            # Only the metric knows how to read its data, so agreement is taken on what it predicts.
            with BatchCache() as cache:
                predictor = runner if confidence is None else Remembered(runner, cache)
                with stage("Evaluating"):
                    score = self._score(compare, self.data.source)
                outcome = self.outcome(tally, tally.result(), confidence)
                self._add_score(outcome, score, predictor, confidence)
        outcome.changed = changes.result()
        outcome.notes += [runner.held.note] if runner.held else []
        return outcome

    def _tally(self) -> Tally:
        return self.task.tally(None if self.metric else self.data.side_data)

    def _add_score(
        self, outcome: Outcome, score: float, predictor: Predictor, confidence: float | None
    ) -> None:
        name, quality = USERS_METRIC.name, outcome.quality
        quality.scores[name], quality.reference_scores[name] = score, self.original_score
        if confidence is not None:
            drop, interval = self.original_score - score, self.metric_interval(predictor, confidence)
            outcome.drop = Estimate(name=name, value=drop, interval=interval, confidence=confidence)
            outcome.changes = None

    def metric_interval(self, predictor: Predictor, confidence: float) -> Interval | None:
        """From the metric on lists of some of the data's batches. None if it takes no such list."""
        source = self.data.source
        if not isinstance(source, list | tuple | DataLoader | Dataset):
            return None
        batches = list(source)

        def drop(kept: np.ndarray) -> float:
            part = [batches[index] for index in kept]
            return self._score(self.original, part) - self._score(predictor, part)

        step = abs(self.original_score) / max(self._predicted, 1)
        with suppress(DataError):
            return jackknife(drop, len(batches), confidence, step, _METRIC_GROUPS)
        return None

    def _score(self, predictor: Predictor, source: Any) -> float:
        assert self.metric is not None
        return user_score(self.metric, source, predictor, self.task.model, self.like, self.forward)
