"""Running a model and its reference over evaluation data."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from halka.backends.pytorch.eager import run_module
from halka.calibration import Batch, Forward
from halka.calibration.cache import BatchCache
from halka.calibration.shards import bytes_of, digest
from halka.deadline import check_deadline
from halka.errors import DataError
from halka.graph import named_outputs, tensors_of
from halka.measure.changes import ChangedSample, Changes
from halka.measure.floor import Miss, floor_misses
from halka.measure.results import Estimate
from halka.progress import stage, track
from halka.tasks import Dataset, Task
from halka.tasks.intervals import Interval, jackknife
from halka.tasks.metrics import Metric, Outputs, Predictor, Quality, Tally, class_ids, label_of, user_score
from halka.tasks.preparing import EvalData

_METRIC_GROUPS = 10

Sizes = defaultdict[tuple[str, int], set[int]]  # that batches have, by input and dimension


def module_predictor(model: nn.Module) -> Predictor:
    return lambda batch: named_outputs(run_module(model, batch))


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
            run_module(task.model, batch)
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


@dataclass
class Outcome:
    """One file's evaluation. The estimates are None where the data gives no such figure."""

    quality: Quality
    notes: list[str]
    changed: list[ChangedSample]
    misses: list[Miss]  # of the floor
    drop: Estimate | None = None
    agreement: Estimate | None = None


class Evaluation:
    """Compares files with the original model. Making one checks the data, and scores the original.

    Attributes:
        samples: how many there are, unless only a user's metric can tell.
    """

    def __init__(
        self,
        task: Task,
        data: EvalData,
        metric: Metric | None,
        example: Batch,
        forward: Forward | None,
        include_samples: bool = False,
    ) -> None:
        self._include_samples = include_samples
        self.task, self.data, self.metric, self.forward = task, data, metric, forward
        self.original, self.samples = module_predictor(task.model), None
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
        """Keep the original's answers, for when several files are to be measured."""
        self.original = Remembered(self.original, cache)

    @property
    def fingerprint(self) -> object:
        """Of the data, in whatever order it comes."""
        if self.metric is not None:
            code = getattr(self.metric, "__code__", None)
            numbers = code and (code.co_code, [x for x in code.co_consts if isinstance(x, int | float)])
            return f"{self.original_score:.5g}", self._total, numbers
        return self.samples, self._total

    def figures(self, example: Batch) -> tuple[str | None, str | None]:
        """The names of the score and of the agreement that a budget on this data is about."""
        batch = example if self.metric else next(iter(self.data.batches()))
        tally, outputs = Tally(self.task.kind), self.original(batch)
        tally.add(batch, outputs, outputs)
        score, agreement = _main_figures(tally.result())
        score = "metric" if self.metric else "spearman" if self.data.pair_scores is not None else score
        return score, "neighbours" if self.task.kind == "embedding" else agreement

    def measure(self, predictor: Predictor, confidence: float | None = None) -> Outcome:
        """`predictor` beside the original; with a `confidence`, also the estimates that a budget is about."""
        tally = Tally(self.task.kind, self.data.pair_scores if self.metric is None else None)
        changes = Changes(self.task, self._include_samples, () if self.metric else self.data.places)

        def compare(batch: Batch) -> Outputs:
            outputs, reference = predictor(batch), self.original(batch)
            tally.add(batch, outputs, reference)
            changes.add(batch, outputs, reference)
            return outputs

        with BatchCache() as cache:
            if self.metric is None:
                for batch in track(self.data.batches(), "Evaluating", self.data.length):
                    compare(batch)
                quality = tally.result()
            else:
                # Only the metric knows how to read its data, so agreement is taken on what it predicts.
                predictor = predictor if confidence is None else Remembered(predictor, cache)
                with stage("Evaluating"):
                    score = self._score(compare, self.data.source)
                quality = tally.result()
                quality.scores["metric"], quality.reference_scores["metric"] = score, self.original_score
            misses = floor_misses(self._of_answers(quality), tally.paired.interval)
            outcome = Outcome(quality, sorted(tally.notes), changes.result(), misses)
            if confidence is not None:
                outcome.drop, outcome.agreement = (
                    self._estimate(name, quality, tally, predictor, confidence) if name else None
                    for name in _main_figures(quality)
                )
                if tally.has_one_answer and "relative_error" in quality.agreement and outcome.agreement:
                    # The outputs may be no class scores at all, and then their top says nothing.
                    match = self._estimate("match", quality, tally, predictor, confidence)
                    outcome.agreement = min(outcome.agreement, match, key=lambda each: each.value)
        return outcome

    def _of_answers(self, quality: Quality) -> Quality:
        """Without the top answers of a library's model that has no classes, such as a backbone."""
        if self.task.kind != "generic" or self.task.config is None:
            return quality
        return replace(quality, agreement={k: v for k, v in quality.agreement.items() if k != "top1"})

    def _estimate(
        self, name: str, quality: Quality, tally: Tally, predictor: Predictor, confidence: float
    ) -> Estimate:
        if name == "metric":
            value = self.original_score - quality.scores[name]
            interval = self.metric_interval(predictor, confidence)
        else:
            value, interval = tally.paired.value(name), tally.paired.interval(name, confidence)
        return Estimate(name=name, value=value, interval=interval, confidence=confidence)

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


def _main_figures(quality: Quality) -> tuple[str | None, str | None]:
    scores = (name for name in ("metric", "accuracy", "perplexity", "spearman") if name in quality.scores)
    shares = (name for name in ("top1", "top_token", "decisions", "neighbours") if name in quality.agreement)
    return next(scores, None), next(shares, "match" if "relative_error" in quality.agreement else None)
