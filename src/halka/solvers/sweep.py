"""The column sweep (GPTQ: Frantar et al., 2023)."""

from collections.abc import Callable

import torch
from torch import Tensor

_BLOCK = 128
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.005, 0.3
# Fewer rows than this for each column say too little about how the columns vary together.
_FEWEST_ROWS_PER_COLUMN = 1 / 8


class IllConditioned(Exception):
    """The statistics cannot support a sweep."""


def sweep(weight: Tensor, hessian: Tensor, rows: int, project: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Fix the columns one by one, and let those still free make up for each one's error.

    weight: [outputs, columns]. hessian: [groups, columns, columns], the mean of x xᵀ over `rows`
    inputs; the outputs are split evenly among the groups. `project(j, values)` returns the allowed
    values nearest to column j's, both [outputs, 1]. Columns with the largest inputs go first, while
    the most freedom is left. Returns the projected weight.
    """
    groups, columns, _ = hessian.shape
    if rows < columns * _FEWEST_ROWS_PER_COLUMN:
        raise IllConditioned(f"too few calibration rows ({rows}) for {columns} inputs")
    order = hessian.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True, stable=True)
    # An estimate from few rows has directions that only look unused, so it is trusted less.
    factor = _inverse_factor(hessian, order, damping=_DAMPING + _DAMPING_FOR_FEW_ROWS * columns / rows)
    work = weight.float().reshape(groups, -1, columns).transpose(1, 2)[:, order].contiguous()
    indices = order.tolist()
    for start in range(0, columns, _BLOCK):
        stop = min(start + _BLOCK, columns)
        errors = torch.empty_like(work[:, start:stop])
        for j in range(start, stop):
            done = j - start
            values = torch.baddbmm(
                work[:, j : j + 1], factor[:, None, start:j, j], errors[:, :done], alpha=-1
            )[:, 0]
            work[:, j] = project(indices[j], values.reshape(-1, 1)).view(groups, -1)
            errors[:, done] = (values - work[:, j]) / factor[:, j, j, None]
        work[:, stop:].baddbmm_(factor[:, start:stop, stop:].transpose(1, 2), errors, alpha=-1)
    return work[:, order.argsort()].transpose(1, 2).reshape(weight.shape)


def _inverse_factor(hessian: Tensor, order: Tensor, damping: float) -> Tensor:
    """Upper triangular U with UᵀU = H⁻¹, for H in `order`.

    Factoring H in reverse order gives U's inverse directly, which saves inverting H itself.
    """
    reverse = order.flip(0)
    flipped = hessian[:, reverse[:, None], reverse]
    diagonal = flipped.diagonal(dim1=1, dim2=2)
    energy = diagonal.clone()
    # Damping by the typical energy too keeps a column that was quiet in calibration from absorbing the
    # others' error as if that were free. A few huge columns must not set what is typical.
    typical = energy.clamp(max=energy.quantile(0.99, dim=1, keepdim=True)).mean(1, keepdim=True)
    typical = torch.where(typical > 0, typical, 1.0)
    for boost in (1, 10, 100):
        diagonal.copy_(energy + damping * boost * (energy + typical))
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed.any() and lower.isfinite().all():
            identity = torch.eye(len(order), device=hessian.device)
            return torch.linalg.solve_triangular(lower.flip(1, 2), identity, upper=True)
    raise IllConditioned("the inputs' statistics are singular even with heavy damping")
