"""How answers are shown: one input's prediction, and the samples whose answers changed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

_VALUES_SHOWN = 6
_LEAST_MOVE = 1e-5  # less is float rounding

Prediction = tuple[dict[str, Any], list[str]]  # one input's fields for --json, and its lines for people
# How much a row changed, the row, and the fields of its ChangedSample. Few are ever described.
Change = tuple[float, int, Callable[[], dict[str, Any]]]


class Answer(BaseModel):
    """A class, a token or a generated text."""

    name: str
    probability: float | None = None
    correct: bool | None = None


def changed_answer(
    new: Tensor, old: Tensor, truth: int | None, name: Callable[[int], str]
) -> tuple[float, Callable[[], dict[str, Any]]]:
    """From two vectors of logits: how much probability moved, and a function that gives the fields."""
    after, before = new.softmax(-1), old.softmax(-1)

    def answer(logits: Tensor, shares: Tensor) -> Answer:
        top = int(logits.argmax())
        return Answer(
            name=name(top), probability=float(shares[top]), correct=None if truth is None else top == truth
        )

    return float((after - before).abs().sum()), lambda: {
        "label": None if truth is None else name(truth),
        "original": answer(old, before),
        "compressed": answer(new, after),
    }


def moves(mask: Tensor | None, new: Tensor, old: Tensor) -> Iterator[Change]:
    if mask is not None and new.ndim > 2 and new.shape[:2] == mask.shape:
        real = mask.cpu().view(*mask.shape, *[1] * (new.ndim - 2))
        new, old = new * real, old * real
    new, old = (x.reshape(len(x), -1).double() for x in (new, old))
    # One number for each sample may lie near zero by chance, so its error is against the batch's size.
    size = old.norm(dim=1) if old.shape[1] > 1 else old.square().mean().sqrt()
    for row, moved in enumerate(((new - old).norm(dim=1) / size.clamp(min=1e-12)).tolist()):
        if moved > _LEAST_MOVE:
            yield moved, row, {"moved": moved}.copy


def preview(name: str, tensor: Tensor) -> str:
    values = [f"{value:.4g}" for value in tensor.flatten()[:_VALUES_SHOWN].to(torch.float64).tolist()]
    return (
        f"{name} {list(tensor.shape)}: {' '.join(values)}{' ...' if tensor.numel() > _VALUES_SHOWN else ''}"
    )
