"""The drop in accuracy that changed answers must be expected to cause, which takes no label for each.

With its scores at the temperature that fits the labels (Guo et al., 2017), the original says how likely its
own answer is to be right, and how likely the one that replaces it. That difference varies far less than
labels do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_TOP = 32  # classes that are kept of each row
_SHARPNESSES = torch.logspace(-2, 2, 81)


class Mean(NamedTuple):
    value: float
    variance: float  # of the value


class ChangedAnswers:
    def __init__(self) -> None:
        self._scores: list[Tensor] = []  # the original's highest, in order
        self._answers: list[Tensor] = []  # [samples, top]: true at the new answer
        self._labels: list[Tensor] = []

    def add(self, scores: Tensor, reference: Tensor, ids: Tensor | None) -> None:
        top = reference.topk(min(_TOP, reference.shape[1]))
        self._scores.append(top.values - top.values[:, :1])
        self._answers.append(top.indices == scores.argmax(1, keepdim=True))
        self._labels.append(top.indices == (-1 if ids is None else ids[:, None]))

    def sharpness(self) -> float | None:
        """1 ÷ the temperature. None without labels."""
        if not self._scores or not (labels := torch.cat(self._labels)).any():
            return None
        scores = torch.cat(self._scores)
        tried = _SHARPNESSES / scores[:, 1].abs().median().clamp(min=1e-12)
        likelihoods = torch.stack([(scores * each).log_softmax(1)[labels].sum() for each in tried])
        return float(tried[likelihoods.argmax()])

    def drop(self, sharpness: float) -> Mean:
        """In points. A few samples that show no change do not settle that there is none."""
        p = (torch.cat(self._scores) * sharpness).softmax(1)
        lost = 100 * (p[:, 0] - (p * torch.cat(self._answers)).sum(1)).double()
        return Mean(float(lost.mean()), float((lost - lost.mean()).square().sum() + 50**2) / len(lost) ** 2)


def weighed(*estimates: Mean) -> Mean:
    """Each by the inverse of its variance."""
    weights = [1 / max(each.variance, 1e-12) for each in estimates]
    total = sum(weight * each.value for weight, each in zip(weights, estimates, strict=True))
    return Mean(total / sum(weights), 1 / sum(weights))
