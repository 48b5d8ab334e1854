"""The codebooks of GGUF's IQ2 and IQ3 types, which round 8 neighbouring weights together.

Their magnitudes are one or two points of a lattice, and their signs are stored apart, as in QuIP# (Tseng et
al., 2024).
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from halka.errors import require

VECTOR = 8
_SCORES_AT_ONCE = 2**17  # so that they stay in cache


@dataclass(frozen=True)
class Lattice:
    """Attributes:
    name: that of the `gguf` package's class, whose grid times `unit` gives the points.
    magnitudes: that a point's coordinates can have, ascending.
    width: a point's coordinates.
    index_bits: that tell the points apart.
    even: whether a vector has an even number of negative weights, so that its last sign is not stored.
    """

    name: str
    unit: float
    magnitudes: tuple[float, ...]
    width: int
    index_bits: int
    even: bool

    @property
    def bits_per_vector(self) -> int:
        return VECTOR // self.width * self.index_bits + VECTOR - self.even

    def nearest(self, steps: Tensor, costs: Tensor) -> Tensor:
        """steps: [vectors, 8]. costs: of a unit error in each, [8] or as `steps`. Returns the levels."""
        costs = (costs / costs.amax(-1, keepdim=True)).nan_to_num(1).add(1e-6).expand_as(steps)
        signs, pulls = torch.ones_like(steps).masked_fill_(steps < 0, -1), steps.abs().mul_(costs)
        if self.even:  # the sign that matters least gives way
            flips = torch.ones_like(steps).scatter_(1, _argmin(pulls)[:, None], signs.prod(1, keepdim=True))
            signs, pulls = signs * flips, pulls * flips
        points = points_of(self, steps.device)
        terms = torch.cat([points.square(), -2 * points], 1).T.contiguous()
        factors = torch.cat([x.reshape(-1, self.width) for x in (costs, pulls)], 1)
        rows = _SCORES_AT_ONCE // len(points) if steps.is_cpu else 2**16
        best = torch.cat([_argmin(part @ terms) for part in factors.split(rows)])
        return points[best].view_as(steps).mul_(signs)


@cache
def points_of(lattice: Lattice, device: torch.device) -> Tensor:
    """[2 ** index_bits, width]"""
    source = getattr(require("gguf.quants", "gguf"), lattice.name)
    source.init_grid()
    return torch.from_numpy(source.grid[0, 0] * lattice.unit).to(device)


def _argmin(scores: Tensor) -> Tensor:
    """Of each row. On a CPU, NumPy's takes a tenth of the time of PyTorch's."""
    return torch.from_numpy(scores.numpy().argmin(1)) if scores.is_cpu else scores.argmin(1)


_OF_IQ2 = 1.0, 3.125, 5.375
IQ2_XXS = Lattice("IQ2_XXS", 1 / 8, _OF_IQ2, 8, 8, even=True)
IQ2_XS = Lattice("IQ2_XS", 1 / 8, _OF_IQ2, 8, 9, even=True)
IQ2_S = Lattice("IQ2_S", 1 / 8, _OF_IQ2, 8, 10, even=False)
IQ3_XXS = Lattice("IQ3_XXS", 1 / 4, (1, 3, 5, 7, 9, 11, 13, 15.5), 4, 8, even=True)
IQ3_S = Lattice("IQ3_S", 1, (1, 3, 5, 7, 9, 11, 13, 15), 4, 9, even=False)
