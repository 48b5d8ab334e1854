"""Any other model. Its data's labels tell whether its outputs are class scores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import ClassVar

from torch import Tensor

from halka.calibration import Batch
from halka.data.labels import Classes
from halka.tasks.classification import ACCURACY, TOP1, are_scores, changed_classes
from halka.tasks.display import Change
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import (
    DIFFERENCES,
    KL,
    MATCH,
    RELATIVE_ERROR,
    Limit,
    Metric,
    Quality,
    counted,
    mean_percent,
    square_error,
)
from halka.tasks.multi_label import DECISIONS, DecisionTally
from halka.tasks.processors import Plain
from halka.tasks.tally import Sides, class_ids, label_of
from halka.tasks.task import Task

_ONE_ANSWER = 0.9  # of the samples

# As a line of text has dozens of answers, each may change less often than a classifier's one.
POSITIONS = Metric(
    "positions",
    "Same answer at a position",
    figure=mean_percent,
    answers=counted,
    floor=Limit(1, "{:.1f}% of the positions' answers change, where the floor allows {:g}%", 2),
    error_for=square_error(0.03),
)


class GenericTally(DecisionTally):
    def __init__(self, metrics: Sequence[Metric], side_data: Tensor | None = None) -> None:
        super().__init__(metrics, side_data)
        self._answers: Counter[int] = Counter()  # the reference's
        self._one_hot = True  # whether each row of multi-hot labels so far names a single class

    def count(self, batch: Batch, sides: Sides) -> None:
        logits, label = [side[0] for side in sides], label_of(batch)
        if label is not None and _is_multi_hot(label, logits[0]):
            self._one_hot &= bool((label.sum(-1) == 1).all())
            if self._one_hot:
                self.add_classes(logits, None)
            self.add_decisions(batch, sides, threshold=0.5 if _are_from_0_to_1(logits[-1]) else 0)
            return
        ids = self.ids_of(batch, logits[0])
        if are_scores(logits[0]) and (label is None or class_ids(label, len(logits[0])) is not None):
            self.add_classes(logits, ids)
        if ids is None:  # without class labels, [batch, width] may as well be features as logits
            self.add_differences(batch, sides)
        if len(sides) == 2 and _are_distributions(logits[1]):
            self._add_positions(*(each.argmax(-1) for each in logits))

    def _add_positions(self, ours: Tensor, reference: Tensor) -> None:
        """[samples, positions]. Where both give the commonest answer, as CTC's blank is, none counts."""
        usual = reference.flatten().mode().values
        telling = (ours != usual) | (reference != usual)
        self.add_mean(POSITIONS.name, (ours == reference)[telling])
        self.paired.add(POSITIONS, (telling & (ours == reference)).sum(1), telling.sum(1))

    def conclude(self, quality: Quality) -> None:
        super().conclude(quality)
        if (same := self.mean(POSITIONS.name)) is not None:
            quality.agreement[POSITIONS.name] = 100 * same

    def add_classes(self, logits: list[Tensor], ids: Tensor | None) -> None:
        super().add_classes(logits, ids)
        self._answers.update(logits[-1].argmax(-1).tolist())

    def result(self) -> Quality:
        quality = super().result()
        if DECISIONS.name in quality.agreement:  # the labels have shown which of the two the answers are
            for metric in (DECISIONS,) if self._one_hot else (TOP1, KL):
                quality.agreement.pop(metric.name, None)
        return quality

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        """Outputs whose top is nearly always the same may be no class scores, and then it says nothing."""
        score, agreements = super().budget_metrics(quality)
        one_answer = max(self._answers.values(), default=0) > _ONE_ANSWER * self._answers.total()
        return score, agreements + [MATCH] * (one_answer and RELATIVE_ERROR.name in quality.agreement)


class Generic(Task):
    kind = "generic"
    metrics: ClassVar[tuple[Metric, ...]] = (ACCURACY, TOP1, DECISIONS, POSITIONS, KL, *DIFFERENCES)
    tally_class = GenericTally
    tokens_at_once = 512  # it may answer with a whole vocabulary for each token

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        return True

    @property
    def classes(self) -> Classes | None:
        return Classes(self.labels) if isinstance(self.processor, Plain) else None

    @property
    def floor_metrics(self) -> Sequence[Metric]:
        """A library's model that has no classes, such as a backbone, has no top answer to keep."""
        return [each for each in self.metrics if self.config is None or each is not TOP1]

    def changes(self, batch: Batch, new: Tensor, old: Tensor, may_quote: bool) -> Iterator[Change]:
        label = label_of(batch)
        if are_scores(new) and label is not None and class_ids(label, len(new)) is not None:
            return changed_classes(self.labels, batch, new, old)
        return super().changes(batch, new, old, may_quote)


def _is_multi_hot(label: Tensor, scores: Tensor) -> bool:
    return label.shape == scores.shape and are_scores(scores) and bool(((label == 0) | (label == 1)).all())


def _are_distributions(scores: Tensor) -> bool:
    """[samples, positions, classes], after a softmax."""
    several = scores.ndim == 3 and min(scores.shape[1:]) > 1
    return several and _are_from_0_to_1(scores) and bool((scores.sum(-1) - 1).abs().max() < 0.01)


def _are_from_0_to_1(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())
