"""Attention sinks: tokens with massive activations (Sun et al., 2024), and Hessians that allow for them."""

import torch
from torch import Tensor

from halka.calibration.statistics import HessianAccumulator

_MASSIVE = 8  # times the median norm


def find_sinks(*streams: Tensor) -> Tensor:
    """[tokens]: the first token, and those whose stream is far larger than the rest's.

    Models park attention on such tokens. In some layers they are a thousand times larger than the others and
    hardly matter; in some they are small and every later token depends on them.
    """
    norms = torch.stack([stream.detach().norm(dim=1) for stream in streams])
    sinks = (norms > _MASSIVE * norms.median(1, keepdim=True).values).any(0)
    sinks[0] = True
    return sinks


def excess_norm(stream: Tensor, sinks: Tensor) -> Tensor:
    """[tokens, 1]: how many times larger than usual each sink is, and 1 for the rest.

    The next norm divides by it, so what is written to a token counts for that much less.
    """
    norms = stream.detach().norm(dim=1)
    return torch.where(sinks, (norms / norms.median()).nan_to_num(1, 1).clamp(min=1), 1)[:, None]


class SinkHessian:
    """Of one input. Sinks are kept apart, so that each reader can count them by their `worth` to it."""

    def __init__(self, dtype: torch.dtype) -> None:
        """`dtype` is that of each window's products."""
        self._usual, self._sinks, self._dtype = HessianAccumulator(dtype), list[Tensor](), dtype
        self._crosses: dict[int, Tensor] = {}
        self._sink_misses: list[Tensor] = []

    @property
    def rows(self) -> int:
        return self._usual.rows

    def add(self, x: Tensor, sinks: Tensor, misses: Tensor | None = None) -> None:
        """One window. x: [tokens, inputs]. misses: [tokens, n], what a correction should add."""
        # Most windows have no sink but their first token, and a slice needs no copy.
        others: Tensor | slice = slice(1, None) if sinks[0] and not sinks[1:].any() else ~sinks
        usual, half = x[others], len(self._sinks) % 2
        if len(usual):
            self._usual.update(usual[None])
        self._sinks.append(x[sinks])
        if misses is not None:
            self._sink_misses.append(misses[sinks])
            if half not in self._crosses:
                self._crosses[half] = x.new_zeros(misses.shape[1], x.shape[1])
            self._crosses[half] += misses[others].to(self._dtype).T @ usual.to(self._dtype)

    def hessian(self, worth: float) -> Tensor:
        sinks = torch.cat(self._sinks)
        return self._usual.hessian(centred=False)[0].addmm_(sinks.T, sinks, alpha=worth / self.rows)

    def crosses(self, worth: float) -> list[Tensor]:
        """The even and the odd windows' parts of the mean of miss × xᵀ."""
        return [
            cross.addmm(
                torch.cat(self._sink_misses[half::2]).T, torch.cat(self._sinks[half::2]), alpha=worth
            ).div_(self.rows)
            for half, cross in self._crosses.items()
        ]
