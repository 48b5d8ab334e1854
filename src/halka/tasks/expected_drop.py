"""The drop in accuracy that changed answers must be expected to cause, which takes no label for each.

With its scores at the temperature that fits the labels (Guo et al., 2017), the original says how likely its
own answer is to be right, and how likely the one that replaces it. That difference varies far less than
labels do.

That takes every change for noise. A model that sees a crop of the image also knows things that the original
does not, so for such a one the two models' scores are stacked (Wolpert, 1992).
"""

from typing import NamedTuple

import torch
from torch import Tensor

_TOP = 32  # classes that are kept of each row
_SHARPNESSES = torch.logspace(-2, 2, 81)
_NEAR = (0.89, 0.93, 0.96, 1, 1.04, 1.08, 1.12)  # factors of the best of those
_SHARES = (0, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35)  # at a half, the new model would be as good as the original


class Mean(NamedTuple):
    value: float
    variance: float  # of the value


class Belief(NamedTuple):
    """How scores become the probabilities of the labels."""

    sharpness: float  # 1 ÷ the temperature
    share: float = 0  # of the new scores, in a blend with the original's


class ChangedAnswers:
    def __init__(self) -> None:
        self._scores: list[Tensor] = []  # [2, samples, top]: the original's highest in order, and the new
        self._answers: list[Tensor] = []  # [samples, top]: true at the new answer
        self._labels: list[Tensor] = []

    def add(self, scores: Tensor, reference: Tensor, ids: Tensor | None) -> None:
        top = reference.topk(min(_TOP, reference.shape[1]))
        both = torch.stack([top.values, scores.gather(1, top.indices)])
        self._scores.append(both - both[..., :1])
        self._answers.append(top.indices == scores.argmax(1, keepdim=True))
        self._labels.append(top.indices == (-1 if ids is None else ids[:, None]))

    def fit(self, stacked: bool = False) -> Belief | None:
        """The likeliest with the original's scores alone, or else with a blend. None without labels."""
        if not self._scores or not (labels := torch.cat(self._labels)).any():
            return None
        scores = torch.cat(self._scores, 1)

        def likelihood(belief: Belief) -> float:
            return float(_log_probabilities(scores, belief)[labels].sum().nan_to_num(-torch.inf))

        tried = _SHARPNESSES / scores[0, :, 1].abs().median().clamp(min=1e-12)
        alone = max(map(Belief, tried.tolist()), key=likelihood)
        blends = (Belief(alone.sharpness * x, share) for x in _NEAR for share in _SHARES)
        return max(blends, key=likelihood) if stacked else alone

    def drop(self, belief: Belief) -> Mean:
        """In points. A few samples that show no change do not settle that there is none."""
        p = _log_probabilities(torch.cat(self._scores, 1), belief).exp()
        lost = 100 * (p[:, 0] - (p * torch.cat(self._answers)).sum(1)).double()
        variance = float((lost - lost.mean()).square().sum() + 50**2) / len(lost) ** 2
        return Mean(max(float(lost.mean()), 0), variance)


def _log_probabilities(scores: Tensor, belief: Belief) -> Tensor:
    blend = scores[0].lerp(scores[1], belief.share) if belief.share else scores[0]
    return (blend * belief.sharpness).log_softmax(1)


def weighed(*estimates: Mean) -> Mean:
    """Each by the inverse of its variance."""
    weights = [1 / max(each.variance, 1e-12) for each in estimates]
    total = sum(weight * each.value for weight, each in zip(weights, estimates, strict=True))
    return Mean(total / sum(weights), 1 / sum(weights))
