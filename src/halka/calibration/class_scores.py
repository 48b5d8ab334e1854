"""An error in class scores, in the Fisher form of KL divergence: only the classes in contention count."""

import torch
from torch import Tensor

_MOST_SURE = 0.8
_HALVINGS = 12
_LEAST_PROBABILITY = 1e-3  # about what int8 rounds to zero


def are_scores(output: Tensor) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def are_probabilities(y: Tensor) -> bool:
    """Whether it is [rows, classes] after a softmax, which may have been rounded."""
    y = y.detach().float()
    return are_scores(y) and bool((y >= 0).all() and ((y.sum(1) - 1).abs() < 0.05).all())


def as_logits(probabilities: Tensor) -> Tensor:
    return (probabilities.clamp(min=0) + _LEAST_PROBABILITY).log()


def by_token(scores: Tensor) -> Tensor:
    """A tagger's [batch, tokens, classes] as a row for each token."""
    return scores.flatten(0, 1) if scores.ndim == 3 else scores


def contenders(scores: Tensor) -> Tensor:
    """[samples, classes] -> probabilities, each row at a temperature that leaves some doubt.

    A model is sure of most calibration samples, which are often those it was trained on. At its own
    temperature, the few others would be all that counts.
    """
    scores = scores.detach().float()
    low, high = (torch.full_like(scores[:, :1], end) for end in (-_HALVINGS, 0.0))
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        sure = (scores * middle.exp()).softmax(1).amax(1, keepdim=True) > _MOST_SURE
        low, high = low.where(sure, middle), middle.where(sure, high)
    return (scores * high.exp()).softmax(1).nan_to_num(0)


def variance_under(p: Tensor, values: Tensor) -> float:
    """Summed over the rows. For a change of the scores, it is twice the KL divergence, to second order."""
    values = values.detach().float().where(p > 0, 0)
    return float((p * (values - (p * values).sum(1, keepdim=True)).square()).sum(dtype=torch.float64))


def direction_under(p: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A random one whose product with any values has, on average, the square `variance_under` them."""
    home = "cpu" if generator is None else generator.device
    noise = torch.randn(p.shape, generator=generator, device=home).to(p.device).mul_(p.sqrt())
    return noise.addcmul_(p, noise.sum(1, keepdim=True), value=-1)


def class_error(found: Tensor, exact: Tensor) -> float:
    """The root of the error's variance among the contenders, as a share of their scores' own."""
    p = contenders(exact)
    error = variance_under(p, found - exact) / max(variance_under(p, exact), 1e-30)
    return error**0.5 if error >= 0 else torch.inf
