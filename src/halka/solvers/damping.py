"""How far a Hessian that was estimated from few rows is trusted."""

import torch
from torch import Tensor


def ridge(hessian: Tensor, rows: int, strength: float) -> Tensor:
    """What to add to the diagonal of `hessian` [groups, columns, columns]: [groups, columns].

    An estimate from few rows has directions that only look unused, so the term grows as rows get scarce.
    It includes the typical column's energy, so that a column which was quiet in calibration cannot absorb
    the others' error as if that were free. A few huge columns do not set what is typical.
    """
    energy = hessian.diagonal(dim1=1, dim2=2).clamp(min=0)
    typical = energy.clamp(max=energy.quantile(0.99, dim=1, keepdim=True)).mean(1, keepdim=True)
    return strength * (1 / 60 + energy.shape[1] / rows) * (energy + torch.where(typical > 0, typical, 1.0))


def damped(hessian: Tensor, diagonal: Tensor) -> Tensor:
    result = hessian.clone()
    result.diagonal(dim1=1, dim2=2).add_(diagonal)
    return result


class IllConditioned(Exception):
    """The statistics cannot support a solver."""


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor of a damped Hessian, with more damping if rounding made it indefinite."""
    for extra in (0, 0.01, 1):
        boosted = damped(matrix, extra * matrix.diagonal(dim1=1, dim2=2)) if extra else matrix
        lower, failed = torch.linalg.cholesky_ex(boosted)
        if not failed.any() and lower.diagonal(dim1=1, dim2=2).isfinite().all():
            return lower
    raise IllConditioned("the inputs' statistics are singular even with heavy damping")
