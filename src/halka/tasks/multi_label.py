"""Classifiers that decide for each label whether it holds."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from halka.calibration import Batch
from halka.tasks.classification import (
    UNFIT_LABELS,
    Classification,
    ClassTally,
    ImageClassification,
    TextClassification,
)
from halka.tasks.display import Answer, Change
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import DIFFERENCES, Limit, Metric, Quality, counted, mean_percent, square_error
from halka.tasks.tally import Sides, label_of
from halka.tasks.task import has_head

DECISIONS = Metric(
    "decisions",
    "Same decision for a label",
    figure=mean_percent,
    answers=counted,
    floor=Limit(1, "{:.1f}% of the labels' decisions change, where the floor allows {:g}%", 2),
    error_for=square_error(0.03),
)


class DecisionTally(ClassTally):
    def count(self, batch: Batch, sides: Sides) -> None:
        self.add_decisions(batch, sides, threshold=0)

    def add_decisions(self, batch: Batch, sides: Sides, threshold: float) -> None:
        """A label holds where its score is above `threshold`."""
        if len(sides) == 2:
            self.add_mean(DECISIONS.name, same := (sides[0][0] > threshold) == (sides[1][0] > threshold))
            self.paired.add(DECISIONS, same.sum(-1), torch.ones_like(same).sum(-1))
            self.add_differences(batch, sides)
        if label_of(batch) is not None:
            self.notes.add(UNFIT_LABELS)

    def conclude(self, quality: Quality) -> None:
        super().conclude(quality)
        if (same := self.mean(DECISIONS.name)) is not None:
            quality.agreement[DECISIONS.name] = 100 * same


class MultiLabel(Classification):
    kind = "multi-label"
    metrics = (DECISIONS, *DIFFERENCES)
    tally_class = DecisionTally
    usage = ("answer = output > 0  # for each label, whether it holds",)

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        classifies = any(has_head(classes, each.head) for each in (ImageClassification, TextClassification))
        multiple = (found.config or {}).get("problem_type") == "multi_label_classification"
        return multiple and (classifies or not classes)

    @property
    def classes(self) -> None:
        return None

    def changes(self, batch: Batch, new: Tensor, old: Tensor, may_quote: bool) -> Iterator[Change]:
        """In each row, the label that moved most among those whose decision changed."""
        moved = (new.sigmoid() - old.sigmoid()).abs() * ((new > 0) != (old > 0))
        for row in moved.any(1).nonzero()[:, 0].tolist():
            at = int(moved[row].argmax())
            label = self.labels[at] if self.labels else f"label {at}"
            answers = {
                side: Answer(name=label if x > 0 else f"not {label}", probability=float(x.abs().sigmoid()))
                for side, x in (("original", old[row, at]), ("compressed", new[row, at]))
            }
            yield float(moved[row, at]), row, answers.copy

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()
