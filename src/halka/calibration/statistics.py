"""Streaming statistics of a layer's inputs. Each holds the same memory however much it has seen."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.layers import CONVS
from halka.solvers import Channels

_SAMPLE_ROWS = 192  # for each half


class _Half:
    def __init__(self, like: Tensor) -> None:
        self.low, self.high = (like.new_zeros(like.shape[1], dtype=torch.float32) for _ in range(2))
        self.rows = self.low.new_zeros(_SAMPLE_ROWS, like.shape[1])
        self.keys = torch.full((_SAMPLE_ROWS,), -1.0)  # the rows with the highest random keys are kept

    def update(self, rows: Tensor, generator: torch.Generator) -> None:
        torch.minimum(self.low, rows.amin(0).float(), out=self.low)
        torch.maximum(self.high, rows.amax(0).float(), out=self.high)
        keys, entering = torch.rand(len(rows), generator=generator).topk(min(len(rows), _SAMPLE_ROWS))
        lowest, leaving = self.keys.topk(len(keys), largest=False)
        better = keys > lowest
        self.keys[leaving[better]] = keys[better]
        self.rows[leaving[better]] = rows[entering[better]].float()


class ChannelStatistics:
    """Each channel's extremes, and a uniform sample of the rows.

    They are kept for two halves of the data, so that what is fitted to one can be tested on the other.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self._halves: list[_Half] = []
        self._generator = generator

    @property
    def halves(self) -> list[Channels]:
        return [Channels(half.rows[half.keys >= 0], half.low, half.high) for half in self._halves]

    def update(self, rows: Tensor) -> None:
        """rows: [rows, channels], with those of one sample next to each other."""
        self._halves = self._halves or [_Half(rows), _Half(rows)]
        for half, part in zip(self._halves, rows.chunk(2), strict=False):
            half.update(part, self._generator)
        if len(rows) == 1:
            self._halves.reverse()


class Moments:
    """The mean of a layer's inputs, and the mean and Hessian of those inputs as its kernel gets them."""

    def __init__(self, groups: int, columns: int, device: torch.device, hessian: bool) -> None:
        self.rows = 0
        self.exact_mean = torch.zeros(groups, columns, device=device)
        self.mean = torch.zeros(groups, columns, device=device)
        self.hessian = torch.zeros(groups, columns, columns, device=device) if hessian else None

    def update(self, exact: Tensor, rounded: Tensor) -> None:
        """exact, rounded: [groups, rows, columns]."""
        count = exact.shape[1]
        self.rows += count
        share = count / self.rows
        self.exact_mean.lerp_(exact.mean(1), share)
        self.mean.lerp_(rounded.mean(1), share)
        if self.hessian is not None:
            self.hessian.baddbmm_(rounded.transpose(1, 2), rounded, beta=1 - share, alpha=1 / self.rows)


def input_rows(layer: nn.Module, x: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """A random `share` of the vectors that the layer's weight multiplies: [groups, rows, columns].

    For a convolution these are patches of its input.
    """
    if isinstance(layer, CONVS):
        windows, groups = _windows(layer, x), layer.groups
        places = windows.shape[: len(layer.kernel_size) + 1]
    else:
        windows, groups = x.reshape(-1, x.shape[-1]), 1
        places = windows.shape[:1]
    total = places.numel()
    if share < 1:
        chosen = torch.randperm(total, generator=generator)[: max(1, round(total * share))].sort().values
        windows, total = windows[torch.unravel_index(chosen.to(x.device), places)], len(chosen)
    return windows.reshape(total, groups, -1).transpose(0, 1).float()


def _windows(conv: Any, x: Tensor) -> Tensor:
    """A view of shape [batch, *positions, channels, *kernel]."""
    rank = len(conv.kernel_size)
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x if x.ndim == rank + 2 else x[None], conv._reversed_padding_repeated_twice, mode)
    for dim, (size, stride, gap) in enumerate(zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)):
        x = x.unfold(dim + 2, (size - 1) * gap + 1, stride)[..., ::gap]
    return x.movedim(1, rank + 1)
