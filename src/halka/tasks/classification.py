"""Classifiers of images and of texts: one class for each sample."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

from torch import Tensor

from halka.calibration import Batch
from halka.calibration.class_scores import are_probabilities, are_scores, as_logits
from halka.data.labels import Classes
from halka.tasks.display import Change, Prediction, changed_answer
from halka.tasks.inputs import ModelInputs
from halka.tasks.intervals import drop_interval
from halka.tasks.metrics import (
    DIFFERENCES,
    KL,
    Limit,
    Metric,
    Quality,
    exact_share,
    linear_error,
    mean_percent,
    square_error,
)
from halka.tasks.tally import Sides, Tally, class_ids, label_of
from halka.tasks.task import Library, Served, Task, has_head

UNFIT_LABELS = "Accuracy was not measured: the labels are not one of the model's classes for each sample."
_TOP_CLASSES = 5

ACCURACY = Metric(
    "accuracy",
    "Accuracy",
    unit=" points",
    figure=mean_percent,
    exact_interval=lambda rows, confidence: drop_interval(
        int((rows > 0).sum()), int((rows < 0).sum()), len(rows), confidence
    ),
    floor=Limit(1, "accuracy falls by {:.2f} points, where the floor allows {:g}", 2),
    error_for=linear_error(0.007),
    of_classes=True,
)
# Changed answers are about as often right as wrong, so two in a hundred go with a point of accuracy.
TOP1 = Metric(
    "top1",
    "Same top answer",
    figure=mean_percent,
    exact_interval=exact_share,
    floor=Limit(2, "{:.1f}% of the answers change, where the floor allows {:g}%", 2),
    error_for=square_error(0.03),
    of_classes=True,
)


class ClassTally(Tally):
    def count(self, batch: Batch, sides: Sides) -> None:
        logits = [side[0] for side in sides]
        ids = self.ids_of(batch, logits[0])
        if are_scores(logits[0]):
            self.add_classes(logits, ids)
        else:
            self.add_differences(batch, sides)

    def ids_of(self, batch: Batch, logits: Tensor) -> Tensor | None:
        """The labels as classes, if they are the model's. A negative id marks a sample with no label."""
        if (label := label_of(batch)) is None:
            return None
        ids = class_ids(label, len(logits))
        if are_scores(logits) and ids is not None and ids.max() < logits.shape[1]:
            return ids
        self.notes.add(UNFIT_LABELS)
        return None

    def add_classes(self, logits: list[Tensor], ids: Tensor | None) -> None:
        """logits: [batch, classes] for each model. They may be probabilities."""
        logits = list(map(as_logits, logits)) if are_probabilities(logits[-1]) else logits
        if len(logits) == 2:
            self.add_mean(TOP1.name, same := logits[0].argmax(-1) == logits[1].argmax(-1))
            self.paired.add(TOP1, same)
            self.add_divergence(*logits)
            self.changed_answers.add(logits[0], logits[1], ids)
        if ids is not None:
            correct = [(side.argmax(-1) == ids)[ids >= 0] for side in logits]
            for side, hits in enumerate(correct):
                self.add_mean(ACCURACY.name, hits, side)
            self.paired.add(ACCURACY, correct[-1].int() - correct[0].int())

    def conclude(self, quality: Quality) -> None:
        if (same := self.mean(TOP1.name)) is not None:
            quality.agreement[TOP1.name] = 100 * same
        for side, scores in enumerate((quality.scores, quality.reference_scores)):
            if UNFIT_LABELS not in self.notes and (correct := self.mean(ACCURACY.name, side)) is not None:
                scores[ACCURACY.name] = 100 * correct
        if quality.reference_scores:
            quality.accuracy_drop_interval = self.paired.interval(ACCURACY.name)


class NamedClasses(Task):
    """One whose `labels` are those of its configuration, unless it was given some."""

    @classmethod
    def of(cls, found: ModelInputs) -> Self:
        task = super().of(found)
        task.labels = task.labels or class_names(found)
        return task


class Classification(NamedClasses):
    head: ClassVar[str]  # in the name of its transformers class
    metrics: ClassVar[tuple[Metric, ...]] = (ACCURACY, TOP1, KL, *DIFFERENCES)
    tally_class = ClassTally
    usage = ("answer = output.argmax(-1)  # the number of the class",)

    @property
    def library(self) -> Library | None:
        if self.modality == "image":
            return Library("ImageClassification", "image-classification", "'photo.jpg'")
        return Library("SequenceClassification", "text-classification")

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        regression = (found.config or {}).get("problem_type") == "regression"
        return has_head(classes, cls.head) and not regression and len(class_names(found)) > 1

    @property
    def classes(self) -> Classes | None:
        return Classes(self.labels)

    def changes(self, batch: Batch, new: Tensor, old: Tensor, may_quote: bool) -> Iterator[Change]:
        if not are_scores(new):
            return super().changes(batch, new, old, may_quote)
        return changed_classes(self.labels, batch, new, old)

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        for logits in self.first_output(model, given):
            shares = self.probabilities(logits)
            top = shares.topk(min(max(_TOP_CLASSES, int((shares > 0.5).sum())), len(logits)))
            classes = [
                {"label": (self.labels or [])[index], "index": index, "probability": probability}
                for probability, index in zip(top.values.tolist(), top.indices.tolist(), strict=True)
            ]
            yield {"classes": classes}, [f"{each['probability']:6.1%}  {each['label']}" for each in classes]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)


class ImageClassification(Classification):
    kind, head = "image-classification", "ForImageClassification"


class TextClassification(Classification):
    kind, head = "text-classification", "ForSequenceClassification"


def class_names(found: ModelInputs) -> list[str]:
    """Those of a transformers configuration."""
    names = (found.config or {}).get("id2label") or {}
    return [str(names[number]) for number in sorted(names, key=int)]


def changed_classes(labels: list[str] | None, batch: Batch, new: Tensor, old: Tensor) -> Iterator[Change]:
    names, label = dict(enumerate(labels or ())), label_of(batch)
    ids = None if label is None else class_ids(label, len(new))
    new, old = (as_logits(new), as_logits(old)) if are_probabilities(old) else (new, old)
    for row in (new.argmax(-1) != old.argmax(-1)).nonzero()[:, 0].tolist():
        truth = None if ids is None or ids[row] < 0 else int(ids[row])
        size, describe = changed_answer(new[row], old[row], truth, lambda n: names.get(n, f"class {n}"))
        yield size, row, describe
