"""Each sample's part in the figures that compare a model with its reference, kept for their intervals."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halka.tasks.intervals import Interval, drop_interval, jackknife, share_interval

_NEIGHBOURS, _ROWS_AT_ONCE = 10, 512

# How a figure follows from the ratio of its samples' summed parts to their summed weights.
_FROM_RATIO: dict[str, Callable[[float], float]] = {
    "perplexity": lambda loss: 100 * float(np.expm1(min(loss, 700))),
    "match": lambda error: 100 * (1 - error**0.5),
}


class Paired:
    """A score's name stands for its drop; an agreement's for itself."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, *columns: Tensor) -> None:
        """columns: [samples] each. A part, and a weight unless it is 1; for "spearman", see `_spearman`."""
        self._parts[name].append(torch.stack([column.double() for column in columns], 1))

    def rename(self, old: str, new: str) -> None:
        self._parts[new] = self._parts[old]

    def value(self, name: str) -> float:
        return _figure(name, torch.cat(self._parts[name]))

    def interval(self, name: str, confidence: float = 0.95) -> Interval | None:
        rows = torch.cat(self._parts[name])
        if name == "accuracy":
            return drop_interval(int((rows > 0).sum()), int((rows < 0).sum()), len(rows), confidence)
        if name == "top1":
            return share_interval(int(rows.sum()), len(rows), confidence)
        counted = float(rows[:, -1].sum())
        answers = {"top_token": counted, "decisions": counted, "neighbours": len(rows) * _NEIGHBOURS}
        step = 100 / answers[name] if answers.get(name) else 0
        return jackknife(lambda kept: _figure(name, rows[kept]), len(rows), confidence, step)


def _figure(name: str, rows: Tensor) -> float:
    if name == "spearman":
        return _spearman(*rows.T)
    ratio = float(rows[:, 0].sum()) / max(float(rows[:, 1].sum()) if rows.shape[1] > 1 else len(rows), 1e-30)
    return _FROM_RATIO[name](ratio) if name in _FROM_RATIO else 100 * ratio


def _spearman(ours: Tensor, reference: Tensor, scores: Tensor) -> float:
    return 100 * (spearman(reference, scores) - spearman(ours, scores))


def spearman(a: Tensor, b: Tensor) -> float:
    """Rank correlation of two vectors; ties share their mean rank. 0 if either is constant."""
    return F.cosine_similarity(_centred_ranks(a), _centred_ranks(b), dim=0).item()


def _centred_ranks(values: Tensor) -> Tensor:
    _, group, counts = values.unique(return_inverse=True, return_counts=True)
    ranks = (counts.cumsum(0) - counts.double() / 2)[group]
    return ranks - ranks.mean()


def neighbours_kept(ours: Tensor, reference: Tensor) -> Tensor:
    """[samples, width] each -> for each sample, the share of its nearest neighbours that are still so.

    It has ten, or one for every ten samples. One that ties with the last of them counts as well.
    """
    ours, reference = F.normalize(ours.flatten(1)), F.normalize(reference.flatten(1))
    count, shares = max(1, min(_NEIGHBOURS, len(ours) // 10)), []
    for rows in torch.arange(len(ours)).split(_ROWS_AT_ONCE):
        now, before = ((x[rows] @ x.T).scatter(1, rows[:, None], -2) for x in (ours, reference))
        farthest = before.topk(count).values[:, -1:]
        shares.append((before.gather(1, now.topk(count).indices) >= farthest - 1e-6).double().mean(1))
    return torch.cat(shares)
