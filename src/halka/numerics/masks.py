"""Patterns of zeros, and the masks that they allow."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.errors import RecipeError


@dataclass(frozen=True)
class Pattern:
    """Where a matrix [outputs, inputs] may have zeros: in whole blocks, or all but `keep` of each run."""

    rows: int = 1
    columns: int = 1
    keep: int | None = None  # of each run of `columns`
    taps: int = 1  # the columns that each input channel has

    @classmethod
    def parse(cls, name: str) -> "Pattern":
        """ "weights", "2:4" (keep 2 of each 4 inputs), or "1x4" (blocks of outputs × inputs)."""
        if name == "weights":
            return cls()
        if match := re.fullmatch(r"([1-9]\d*)([:x×])([1-9]\d*)", name):
            first, second = int(match[1]), int(match[3])
            if match[2] != ":":
                return cls(first, second)
            if first < second:
                return cls(1, second, first)
        raise RecipeError(f"'{name}' is no pattern of zeros, such as 'weights', '2:4' (N < M) or '1x4'.")

    def for_shape(self, shape: Sequence[int]) -> "Pattern":
        """For a weight of this shape. In a convolution, N:M runs along the channels, as in sparse kernels."""
        return replace(self, taps=math.prod(shape[2:])) if self.keep else self

    def spares(self, columns: int) -> bool:
        return self.keep is not None and columns < self.columns * self.taps

    def mask(self, scores: Tensor, amount: float = 0.0, by_row: bool = False) -> Tensor:
        """True for what stays, once the lowest of `scores` [outputs, inputs] (all ≥ 0) are dropped.

        `amount` is the share of blocks to drop, of the matrix or of each row; N:M needs none. Blocks and
        runs at the edges may be short, but N:M spares a matrix that has not one whole run.
        """
        rows, columns = scores.shape
        if self.spares(columns):
            return torch.ones_like(scores, dtype=torch.bool)
        if self.keep is not None:
            padded = F.pad(scores, (0, -columns % (self.columns * self.taps)), value=-1)
            runs = padded.unflatten(1, (-1, self.columns, self.taps))
            kept = torch.zeros_like(runs, dtype=torch.bool).scatter_(2, runs.topk(self.keep, 2).indices, True)
            return kept.flatten(1)[:, :columns]
        blocks = self.block_scores(scores)
        flat = blocks if by_row else blocks.reshape(1, -1)
        kept = _without_lowest(flat, round(amount * flat.shape[1])).view(blocks.shape)
        if blocks.shape == scores.shape:
            return kept
        return kept.repeat_interleave(self.rows, 0).repeat_interleave(self.columns, 1)[:rows, :columns]

    def partial_mask(self, scores: Tensor, amount: float, progress: float) -> Tensor:
        """`mask`, at a share of the way from dense to final."""
        if self.keep is None:
            return self.mask(scores, amount * progress)
        # N:M grows by dropping, of those that have to go, the cheapest first.
        staying = self.mask(scores)
        share = progress * (1 - float(staying.float().mean()))
        return Pattern().mask(scores.masked_fill(staying, torch.inf), share) if progress < 1 else staying

    def shares(self, scores: Sequence[Sequence[Tensor]], amount: float) -> list[float]:
        """For each set of matrices, the share of its blocks that are among the lowest `amount` of all."""
        blocks = [torch.cat([self.block_scores(each).flatten() for each in group]) for group in scores]
        kept = Pattern().mask(torch.cat(blocks)[None], amount)[0].split([len(x) for x in blocks])
        return [1 - int(each.sum()) / len(each) for each in kept]

    def block_scores(self, scores: Tensor) -> Tensor:
        """The mean score of each block."""
        size = (self.rows, self.columns)
        return scores if size == (1, 1) else F.avg_pool2d(scores[None], size, ceil_mode=True)[0]


def _without_lowest(scores: Tensor, count: int) -> Tensor:
    """Exactly `count` of each row are false, even where scores tie."""
    if count == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    threshold = scores.kthvalue(count, dim=1, keepdim=True).values
    below, tied = scores < threshold, scores == threshold
    missing = count - below.sum(1, keepdim=True)
    if (tied.sum(1, keepdim=True) > missing).any():
        tied &= tied.cumsum(1) <= missing
    return ~(below | tied)
