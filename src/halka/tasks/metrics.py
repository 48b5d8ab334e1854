"""The quality of a model, alone or beside a reference, accumulated batch by batch."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.calibration import Batch, to_batch
from halka.errors import DataError, HalkaError, ModelError, brief
from halka.graph import bind
from halka.tasks.paired import Paired, neighbours_kept, spearman

Outputs = dict[str, Tensor]
Predictor = Callable[[Batch], Outputs]
Metric = Callable[[Callable[..., Any], Any], float]

# Log-probabilities over a large vocabulary are taken this many values at a time.
_CHUNK = 1 << 22
_UNFIT_LABELS = "Accuracy was not measured: the labels are not one of the model's classes for each sample."


@dataclass
class Quality:
    """`scores` are against labels, `agreement` is against the reference; shares are in percent."""

    samples: int
    scores: dict[str, float] = field(default_factory=dict)
    reference_scores: dict[str, float] = field(default_factory=dict)
    agreement: dict[str, float] = field(default_factory=dict)
    accuracy_drop_interval: tuple[float, float] | None = None


class Tally:
    """Running sums for one model and, if its outputs are given too, a reference.

    `kind` is the task's. `pair_scores` scores the embeddings that arrive as a0, b0, a1, b1, ...
    """

    def __init__(self, kind: str, pair_scores: Any = None) -> None:
        self.kind = kind
        self.pair_scores = None if pair_scores is None else torch.as_tensor(pair_scores)
        self.samples = 0
        self.notes: set[str] = set()
        self._means: dict[tuple[str, int], list[float]] = defaultdict(lambda: [0.0, 0])
        self.paired = Paired()
        self._vectors: list[Tensor] = []
        self._answers: Counter[int] = Counter()  # the reference's
        self._one_hot = kind == "generic"  # whether each row of labels so far names a single class
        self._unpaired: dict[int, Tensor] = {}
        self._similarities: dict[int, list[Tensor]] = defaultdict(list)

    def add(self, batch: Batch, outputs: Outputs, reference: Outputs | None = None) -> None:
        sides = [self._tensors(side) for side in (outputs, reference) if side is not None]
        firsts = [side[0] for side in sides]
        if firsts[0].shape != firsts[-1].shape:
            shapes = " and ".join(str(list(first.shape)) for first in firsts)
            raise ModelError(f"The two models cannot be compared: their outputs have shapes {shapes}.")
        mask = None if batch.mask is None else batch.mask.cpu()
        label = label_of(batch)
        self.samples += batch.size
        if self.kind == "causal-lm":
            self._add_tokens(firsts, batch.inputs.get("input_ids") if label is None else label, mask)
        elif self.kind == "embedding":
            self._add_embeddings(firsts)
        elif self.kind == "multi-label" or (self.kind == "generic" and _is_multi_hot(label, firsts[0])):
            if len(sides) == 2:
                self._add_decisions(firsts, label)
                self._add_differences(sides[0], sides[1], mask)
            if label is not None:
                self.notes.add(_UNFIT_LABELS)
        else:
            ids = None if label is None else class_ids(label, len(firsts[0]))
            classes = firsts[0].ndim == 2 and firsts[0].shape[1] > 1
            if classes and (self.kind != "generic" or label is None or ids is not None):
                self._add_classes(firsts, ids)
            if label is not None and not (classes and ids is not None and ids.max() < firsts[0].shape[1]):
                self.notes.add(_UNFIT_LABELS)
                ids = None
            # Without class labels, a plain model's [batch, width] may as well be features as logits.
            if len(sides) == 2 and (not classes or (self.kind == "generic" and ids is None)):
                self._add_differences(sides[0], sides[1], mask)

    def result(self) -> Quality:
        means = {key: total / count for key, (total, count) in self._means.items() if count}
        if _UNFIT_LABELS in self.notes:
            means = {key: mean for key, mean in means.items() if key[0] != "correct"}
        if ("decisions", 0) in means:  # the labels have shown by now which of the two the answers are
            unused = ["decisions"] if self._one_hot else ["top1", "kl"]
            means = {key: mean for key, mean in means.items() if key[0] not in unused}
        quality = Quality(self.samples)
        for side, scores in enumerate((quality.scores, quality.reference_scores)):
            if ("correct", side) in means:
                scores["accuracy"] = 100 * means["correct", side]
            if ("loss", side) in means:
                scores["perplexity"] = math.exp(min(means["loss", side], 700))
            if self.pair_scores is not None and side in self._similarities:
                scores["spearman"] = 100 * spearman(torch.cat(self._similarities[side]), self.pair_scores)
        for name, scale in (("top1", 100), ("top_token", 100), ("decisions", 100), ("kl", 1), ("cosine", 1)):
            if (name, 0) in means:
                quality.agreement[name] = scale * means[name, 0]
        errors = {
            index: math.sqrt(means["error", index] / max(means["energy", index], 1e-30))
            for name, index in means
            if name == "error"
        }
        if errors:
            quality.agreement["relative_error"] = max(errors.values())
            self.paired.rename(f"error {max(errors, key=errors.__getitem__)}", "match")
        if sum(each.shape[1] for each in self._vectors) > 2:
            self.paired.add("neighbours", neighbours_kept(*torch.cat(self._vectors, 1)))
            quality.agreement["neighbours"] = self.paired.value("neighbours")
        if self.pair_scores is not None and 1 in self._similarities:
            self.paired.add("spearman", *(torch.cat(self._similarities[n]) for n in (0, 1)), self.pair_scores)
        if ("correct", 1) in means:
            quality.accuracy_drop_interval = self.paired.interval("accuracy")
        return quality

    @property
    def has_one_answer(self) -> bool:
        """Whether the reference gives nearly every sample the same class."""
        return max(self._answers.values(), default=0) > 0.9 * self._answers.total()

    def _mean(self, name: str, values: Tensor, index: int = 0) -> None:
        entry = self._means[name, index]
        entry[0] += values.double().sum().item()
        entry[1] += values.numel()

    def _tensors(self, outputs: Outputs) -> list[Tensor]:
        if not outputs:
            raise ModelError("The model returns no tensor, so its quality cannot be measured.")
        tensors = scored_first(outputs)
        if any(tensor.isnan().any() or tensor.isposinf().any() for tensor in tensors):
            self.notes.add("Some outputs on the evaluation data are NaN or infinite.")
        return list(map(finite, tensors))

    def _add_classes(self, logits: list[Tensor], ids: Tensor | None) -> None:
        """logits: [batch, classes] for each model. A negative id marks a sample with no label."""
        if len(logits) == 2:
            self._answers.update(logits[1].argmax(-1).tolist())
            self.paired.add("top1", self._add_distributions("top1", *logits))
        if ids is None:
            return
        correct = [(side.argmax(-1) == ids)[ids >= 0] for side in logits]
        for side, hits in enumerate(correct):
            self._mean("correct", hits, side)
        self.paired.add("accuracy", correct[-1].int() - correct[0].int())

    def _add_decisions(self, scores: list[Tensor], label: Tensor | None) -> None:
        """scores: [batch, labels] for each model. A label holds above a logit of 0, or a probability of ½."""
        self._one_hot &= label is not None and bool((label.sum(-1) == 1).all())
        if self._one_hot:
            self._add_classes(scores, None)
        threshold = 0.5 if self.kind == "generic" and _are_probabilities(scores[1]) else 0.0
        self._mean("decisions", same := (scores[0] > threshold) == (scores[1] > threshold))
        self.paired.add("decisions", same.sum(-1), torch.ones_like(same).sum(-1))

    def _add_tokens(self, logits: list[Tensor], ids: Tensor | None, mask: Tensor | None) -> None:
        """logits: [batch, tokens, vocabulary] for each model; position t predicts ids[t + 1]."""
        shape = logits[0].shape[:2]
        real = mask if mask is not None and mask.shape == shape else torch.ones(shape, dtype=torch.bool)
        targets = torch.full(shape, -100)
        if ids is not None and ids.shape == shape:
            targets[:, :-1] = ids.cpu().masked_fill(~real, -100)[:, 1:]
        # By sample: the rise in loss, the targets, and the tokens that are the same.
        sums = torch.zeros(shape[0], 3, dtype=torch.float64)
        for rows in real.flatten().nonzero()[:, 0].split(max(1, _CHUNK // logits[0].shape[-1])):
            chunks = [side.flatten(0, 1)[rows] for side in logits]
            wanted = targets.flatten()[rows]
            losses = [F.cross_entropy(chunk, wanted, reduction="none") for chunk in chunks]
            for side, loss in enumerate(losses):
                self._mean("loss", loss[wanted >= 0], side)
            if len(chunks) == 2:
                parts = losses[0] - losses[1], wanted >= 0, self._add_distributions("top_token", *chunks)
                sums.index_add_(0, rows // shape[1], torch.stack(parts, 1).double())
        self.paired.add("perplexity", sums[:, 0], sums[:, 1])
        self.paired.add("top_token", sums[:, 2], real.sum(1))

    def _add_distributions(self, name: str, logits: Tensor, reference: Tensor) -> Tensor:
        """Returns where the answers are the same."""
        self._mean(name, same := logits.argmax(-1) == reference.argmax(-1))
        log_q, log_p = logits.log_softmax(-1), reference.log_softmax(-1)
        self._mean("kl", (log_p.exp() * (log_p - log_q)).sum(-1).clamp_min(0))
        return same

    def _add_embeddings(self, vectors: list[Tensor]) -> None:
        """vectors: [batch, width] for each model. A pair may straddle two batches."""
        if len(vectors) == 2:
            self._mean("cosine", F.cosine_similarity(vectors[0], vectors[1], dim=-1))
            self._vectors.append(torch.stack(vectors))
        if self.pair_scores is None:
            return
        for side, rows in enumerate(vectors):
            rows = torch.cat([self._unpaired.get(side, rows[:0]), rows])
            end = len(rows) // 2 * 2
            self._similarities[side].append(F.cosine_similarity(rows[0:end:2], rows[1:end:2], dim=-1))
            self._unpaired[side] = rows[end:]

    def _add_differences(self, outputs: list[Tensor], references: list[Tensor], mask: Tensor | None) -> None:
        for index, (output, reference) in enumerate(zip(outputs, references, strict=False)):
            if output.shape != reference.shape:
                continue
            squares = torch.stack(torch.atleast_1d(output - reference, reference)).square()
            if mask is not None and mask.ndim == 2 and output.ndim > 2 and output.shape[:2] == mask.shape:
                output, reference, squares[:, ~mask] = output[mask], reference[mask], 0
            self.paired.add(f"error {index}", *squares[..., None].flatten(2).sum(2))
            self._mean("error", (output - reference).square(), index)
            self._mean("energy", reference.square(), index)
            if index == 0 and output.ndim > 1 and output[:1].numel() > 1:
                self._mean("cosine", F.cosine_similarity(output.flatten(1), reference.flatten(1)))


def _is_multi_hot(label: Tensor | None, scores: Tensor) -> bool:
    fits = label is not None and label.shape == scores.shape and scores.ndim == 2 and scores.shape[1] > 1
    return fits and label is not None and bool(((label == 0) | (label == 1)).all())


def _are_probabilities(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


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


def user_score(
    metric: Metric,
    eval_data: Any,
    predictor: Predictor,
    model: nn.Module,
    like: Any,
    forward: Callable[..., Any] | None = None,
) -> float:
    """Run `metric(predict, eval_data)`.

    `predict` takes one batch, or `model`'s own arguments. It runs `predictor`, and returns the outputs
    in the form of `like`, one of `model`'s outputs.
    """

    def predict(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            batch = to_batch(model, bind(model, args, kwargs))
        else:
            batch = to_batch(model, args[0], forward) if len(args) == 1 else to_batch(model, args)
        return _restore(predictor(batch), like)

    try:
        return float(metric(predict, eval_data))
    except HalkaError:
        raise
    except Exception as error:
        raise DataError(
            f"metric(predict, eval_data) must return one number, but it failed ({brief(error)})."
        ) from error


def _restore(outputs: Outputs, like: Any) -> Any:
    """`like`, with each of its tensors replaced by the next of `outputs`."""
    tensors = iter(outputs.values())

    def rebuilt(value: Any) -> Any:
        if isinstance(value, Tensor):
            return next(tensors)
        if isinstance(value, Mapping):
            items = {name: rebuilt(item) for name, item in value.items()}
            return type(value)(**items) if dataclasses.is_dataclass(value) else items
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(
                value, **{f.name: rebuilt(getattr(value, f.name)) for f in dataclasses.fields(value)}
            )
        if isinstance(value, list | tuple):
            return (
                value._make(map(rebuilt, value))
                if hasattr(value, "_make")
                else type(value)(map(rebuilt, value))
            )
        return value

    return rebuilt(like)


DROP_UNITS = {"accuracy": " points", "spearman": " points", "perplexity": "%", "metric": ""}
