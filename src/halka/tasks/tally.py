"""The quality of a model, alone or beside a reference, accumulated batch by batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.calibration import Batch
from halka.calibration.calling import Outputs
from halka.calibration.waveforms import as_heard
from halka.errors import ModelError
from halka.tasks.expected_drop import ChangedAnswers
from halka.tasks.intervals import Interval
from halka.tasks.metrics import COSINE, KL, MATCH, RELATIVE_ERROR, Metric, Quality

Sides = list[list[Tensor]]  # the model's outputs, and the reference's if there is one. Scores come first


class Paired:
    """Each sample's part in the figures that compare a model with its reference, kept for their intervals."""

    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}
        self._rows: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, metric: Metric, *columns: Tensor) -> None:
        """columns: [samples] each, as the metric's `figure` reads them."""
        self._metrics[metric.name] = metric
        self._rows[metric.name].append(torch.stack([column.double() for column in columns], 1))

    def __contains__(self, name: str) -> bool:
        return name in self._metrics

    def value(self, name: str) -> float:
        """A score's drop, or an agreement."""
        figure = self._metrics[name].figure
        assert figure is not None
        return figure(torch.cat(self._rows[name]))

    def interval(self, name: str, confidence: float = 0.95) -> Interval | None:
        if name not in self._metrics:
            return None
        return self._metrics[name].interval(torch.cat(self._rows[name]), confidence)


class Tally:
    """A task's running sums. This one knows only how far the outputs are from the reference's.

    A subclass overrides `count`, and `conclude` for what needs all the samples.
    """

    def __init__(self, metrics: Sequence[Metric], side_data: Any = None) -> None:
        """`side_data` is the data set's, if it has any."""
        self.metrics, self.side_data = metrics, side_data
        self.samples, self.notes, self.paired = 0, set[str](), Paired()
        self.changed_answers = ChangedAnswers()
        self._sums: dict[tuple[str, int], list[float]] = defaultdict(lambda: [0.0, 0])
        self._squares: dict[int, list[Tensor]] = defaultdict(list)  # by output: [error or energy, samples]

    def add(self, batch: Batch, outputs: Outputs, reference: Outputs | None = None) -> None:
        sides = [self._tensors(side) for side in (outputs, reference) if side is not None]
        if sides[0][0].shape != sides[-1][0].shape:
            shapes = " and ".join(str(list(side[0].shape)) for side in sides)
            raise ModelError(f"The two models cannot be compared: their outputs have shapes {shapes}.")
        self.samples += batch.size
        self.count(batch, sides)

    def count(self, batch: Batch, sides: Sides) -> None:
        self.add_differences(batch, sides)

    def aside(self, batch: Batch) -> list[Any] | None:
        """The side data of the batch that is being counted, where there is some for each sample."""
        return None if self.side_data is None else self.side_data[self.samples - batch.size : self.samples]

    def result(self) -> Quality:
        """To be called once."""
        quality = Quality(self.samples)
        self.conclude(quality)
        for metric in (KL, COSINE):
            if (value := self.mean(metric.name)) is not None:
                quality.agreement[metric.name] = value
        if self._squares:
            rows = (torch.cat(each, 1).double() for each in self._squares.values())
            worst = max(rows, key=_relative_error)
            quality.agreement[RELATIVE_ERROR.name] = _relative_error(worst)
            self.paired.add(MATCH, *worst)
        for name in quality.reference_scores:
            if ends := self.paired.interval(name):
                quality.drop_intervals[name] = ends
        order = [metric.name for metric in self.metrics]
        quality.agreement = {name: quality.agreement[name] for name in order if name in quality.agreement}
        return quality

    def conclude(self, quality: Quality) -> None:
        """Fill in the task's own figures."""

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        """The score that a budget is about, and the agreements, of which the lowest counts.

        `quality` may be that of the first batch alone.
        """
        usable = [metric for metric in self.metrics if metric.error_for]
        agreements = [metric for metric in usable if metric.name in quality.agreement]
        agreements += [MATCH] if RELATIVE_ERROR.name in quality.agreement else []
        return next((metric for metric in usable if metric.name in quality.scores), None), agreements[:1]

    def add_mean(self, name: str, values: Tensor, side: int = 0) -> None:
        entry = self._sums[name, side]
        entry[0] += values.double().sum().item()
        entry[1] += values.numel()

    def mean(self, name: str, side: int = 0) -> float | None:
        total, count = self._sums[name, side]
        return total / count if count else None

    def conclude_score(self, quality: Quality, metric: Metric, found: Tensor) -> None:
        """Of a score that is a mean. found: [models, units], from 0 to 1."""
        for scores, own in zip((quality.scores, quality.reference_scores), found, strict=False):
            scores[metric.name] = 100 * float(own.mean())
        self.paired.add(metric, found[-1] - found[0])

    def add_divergence(self, logits: Tensor, reference: Tensor) -> None:
        log_q, log_p = logits.log_softmax(-1), reference.log_softmax(-1)
        self.add_mean(KL.name, (log_p.exp() * (log_p - log_q)).sum(-1).clamp_min(0))

    def add_differences(self, batch: Batch, sides: Sides) -> None:
        mask = None if batch.mask is None else batch.mask.cpu()
        for index, (output, reference) in enumerate(zip(*sides, strict=False) if len(sides) == 2 else ()):
            if output.shape != reference.shape or not output.numel():
                continue
            as_given, (output, reference) = output, as_heard(output, reference, batch.tensors.values())
            if output is not as_given:
                self.notes.add("An output is sound, so its error and cosine are those of its spectrogram.")
            squares = torch.stack(torch.atleast_1d(output - reference, reference)).square()
            if mask is not None and output.ndim > 2 and output.shape[:2] == mask.shape:
                output, reference, squares[:, ~mask] = output[mask], reference[mask], 0
            self._squares[index].append(squares[..., None].flatten(2).sum(2, dtype=torch.float64))
            if index == 0 and output.ndim > 1 and output[:1].numel() > 1:
                self.add_mean(COSINE.name, F.cosine_similarity(output.flatten(1), reference.flatten(1)))

    def _tensors(self, outputs: Outputs) -> list[Tensor]:
        if not outputs:
            raise ModelError("The model returns no tensor, so its quality cannot be measured.")
        tensors = scored_first(outputs)
        if any(tensor.isnan().any() or tensor.isposinf().any() for tensor in tensors):
            self.notes.add("Some outputs on the evaluation data are NaN or infinite.")
        return list(map(finite, tensors))


def _relative_error(squares: Tensor) -> float:
    error, energy = squares.sum(1).tolist()
    return math.sqrt(error / max(energy, 1e-30))


def scored_first(outputs: Outputs) -> list[Tensor]:
    return [outputs[name] for name in sorted(outputs, key=lambda name: name != "logits")]


def finite(output: Tensor) -> Tensor:
    """In float32 on the CPU, with values that can be squared."""
    return output.detach().cpu().float().nan_to_num(0.0, 1e15, -1e15)


def label_of(batch: Batch) -> Tensor | None:
    if isinstance(batch.label, list | tuple) and all(isinstance(item, int) for item in batch.label):
        return torch.tensor(batch.label)
    return batch.label.cpu() if isinstance(batch.label, Tensor) else None


def class_ids(label: Tensor, rows: int) -> Tensor | None:
    """The label as [rows] class indices, or None if it is something else."""
    return None if label.is_floating_point() or label.numel() != rows else label.flatten().long()
