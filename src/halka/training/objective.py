"""What training minimizes: distance from a teacher, a task's loss, or their sum."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka import processes
from halka.calibration import Batch
from halka.calibration.class_scores import are_probabilities, as_logits
from halka.errors import DataError
from halka.graph import named_outputs
from halka.spec import FinetuneStep
from halka.training.augment import augmented, can_augment
from halka.training.distillation import Teacher
from halka.training.hidden import recorded
from halka.training.precision import computing_in

Loss = Callable[[Any, Any], Tensor]
Binary = Literal["logits", "probabilities"] | None

_FEWEST_FOR_STATISTICS = 8  # rows
_STATISTICS_UNTIL = 0.6  # of the run. On a pruned DS-CNN's and ResNet-8's held-back loss, 0 and 1 did worse
_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Select", "Permute", "Transpose", "ToCopy")


class Objective:
    """Each term is a mean over the batch's rows, so parts of a batch add up to the whole."""

    def __init__(
        self,
        model: nn.Module,
        step: FinetuneStep,
        teacher: Teacher | None,
        loss: Loss | None,
        held: Sequence[Batch],
    ) -> None:
        """`held` are batches by which it is told, once, what the labels mean."""
        self.model, self.teacher, self._weight = model, teacher, step.distill
        self._precision = step.precision
        name = getattr(model, "original_name", type(model).__name__)
        causal = name.endswith(("ForCausalLM", "LMHeadModel"))
        by_labels = partial(
            label_loss,
            causal=causal,
            binary=_binary(model, held) if step.loss == "labels" else None,
            of_probabilities=step.loss == "labels" and are_probabilities(main_output(held[0].run(model))),
        )
        self._augments = step.retrain and teacher is not None and can_augment(held[0])
        self._norms = [x for x in model.modules() if step.retrain and _can_learn_statistics(x)]
        self._loss = loss if step.loss == "custom" else by_labels if step.loss else None

    @property
    def statistics(self) -> dict[str, Tensor]:
        """Those of the BatchNorms, if training changes them."""
        named = ((path, x) for path, x in self.model.named_modules() if x in self._norms)
        return {name: x for path, norm in named for name, x in norm.named_buffers(path)}

    def for_step(self, batch: Batch, key: object, step: int, progress: float) -> Tensor:
        """When retraining, every other batch is made up, and BatchNorm at first normalizes by the batch.

        That bears higher rates, but is noisy. So the weights end by settling on fixed statistics.
        """
        made_up = self._augments and step % 2 == 1
        for norm in self._norms:
            norm.train(batch.size >= _FEWEST_FOR_STATISTICS and progress < _STATISTICS_UNTIL)
        try:
            return self(augmented(batch), by_teacher=True) if made_up else self(batch, key)
        finally:
            for norm in self._norms:
                norm.eval()

    def __call__(self, batch: Batch, key: object = None, by_teacher: bool = False) -> Tensor:
        """`key` is the same whenever the batch is."""
        with computing_in(self._precision, self.model):
            output, states = recorded(self.model, batch, self.teacher.pairs if self.teacher else ())
        terms = [self._weight * self.teacher.distance(output, states, batch, key)] if self.teacher else []
        if self._loss is not None and not by_teacher:
            main = main_output(output)
            label = batch.map(lambda x: x.to(main.device)).label
            takes_tensors = getattr(self._loss, "__module__", "").startswith("torch.")
            terms.append(self._loss(main if takes_tensors else output, label).float().mean())
        return torch.stack(terms).sum()


def _can_learn_statistics(module: nn.Module) -> bool:
    is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_norm and all(x.requires_grad for x in module.parameters()) and processes.count() == 1


def main_output(output: Any) -> Tensor:
    outputs = named_outputs(output)
    return outputs.get("logits", next(iter(outputs.values())))


def _binary(model: nn.Module, held: Sequence[Batch]) -> Binary:
    """What the outputs are, if each has a label of its own that is 0 or 1, in whatever type."""
    if getattr(getattr(model, "config", None), "problem_type", None) == "regression":
        return None
    labels = [batch.label for batch in held]
    if not all(isinstance(x, Tensor) and ((x == 0) | (x == 1) | (x == -100)).all() for x in labels):
        return None
    with torch.enable_grad():
        step = main_output(held[0].run(model)).grad_fn
    while step is not None and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    return (
        "probabilities" if step is not None and step.name().startswith(("Sigmoid", "Softmax")) else "logits"
    )


def label_loss(
    output: Any, label: Any, causal: bool, binary: Binary = None, of_probabilities: bool = False
) -> Tensor:
    """Cross-entropy for classes, of rows, tokens or pixels, and for labels of 0 and 1; else squared error."""
    if not isinstance(label, Tensor):
        raise DataError(
            "The batches have no labels to train on. Give teacher= to distill from the original model, "
            "or batches such as (inputs, labels)."
        )
    scores = main_output(output).float()
    if label.numel() == scores.numel():
        if label.is_floating_point() and not binary:
            return F.mse_loss(scores, label.float().view(scores.shape))
        label = label.float().view(scores.shape)
        counted = label != -100
        if (counted & ((label < 0) | (label > 1))).any():
            raise DataError(
                f"Labels with one score each must be 0 or 1, and these reach {float(label.max()):g}. For "
                "regression, give them as floats, or pass loss=torch.nn.functional.mse_loss."
            )
        entropy = F.binary_cross_entropy if binary == "probabilities" else F.binary_cross_entropy_with_logits
        return _mean_of_rows(entropy(scores, label.clamp(min=0), reduction="none"), counted)
    if label.is_floating_point():
        raise DataError(f"Float labels {list(label.shape)} do not fit the output {list(scores.shape)}.")
    label = label.long()  # beside bytes, -100 and the number of classes would wrap around
    if label.numel() == len(scores) and scores.ndim == 2:
        scores, label = as_logits(scores) if of_probabilities else scores, label.flatten()
    elif label.shape == scores.shape[:-1] and scores.ndim == 3:
        if causal or "CausalLM" in type(output).__name__:  # each input is the label of the one before it
            scores, label = scores[:, :-1], label[:, 1:]
        scores = scores.transpose(1, 2)
    counted = label != -100
    if label.shape != scores[:, 0].shape or (counted & ((label < 0) | (label >= scores.shape[1]))).any():
        raise DataError(
            f"The labels ({list(label.shape)}, from {int(label.min())} to {int(label.max())}) do not fit the "
            f"output {list(scores.shape)}. Give loss= to say how they compare."
        )
    return _mean_of_rows(F.cross_entropy(scores, label, reduction="none"), counted)


def _mean_of_rows(losses: Tensor, counted: Tensor) -> Tensor:
    losses, counted = (x.reshape(len(x), -1) for x in torch.atleast_1d(losses, counted))
    return (losses.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)).mean()
