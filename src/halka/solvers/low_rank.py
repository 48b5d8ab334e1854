"""Low-rank approximation, weighted by the data on one side and by the outputs' importance on the other."""

from typing import NamedTuple

import torch
from torch import Tensor

_DAMPING = 0.05  # of the mean importance: a direction that happened not to matter still may


class Subspace(NamedTuple):
    """Outputs y are best kept, at any rank r, as y @ down[:r].T @ up[:, :r].T."""

    down: Tensor  # [directions, outputs]
    up: Tensor  # [outputs, directions]
    errors: Tensor  # [directions + 1]: what is lost at each rank


def principal_subspace(spread: Tensor, importance: Tensor) -> Subspace:
    """spread: [outputs, any], whose product with its transpose is the outputs' covariance.

    importance: [outputs], or [outputs, outputs]: the quadratic form that says what an error in them costs.
    """
    if importance.ndim == 1:
        root = (importance / importance.mean()).sqrt()
        directions, values, _ = torch.linalg.svd(spread * root[:, None], full_matrices=False)
        down, up = directions.T * root, directions / root[:, None]
    else:
        identity = torch.eye(len(importance), device=importance.device)
        root = torch.linalg.cholesky(importance / importance.diagonal().mean() + _DAMPING * identity).T
        directions, values, _ = torch.linalg.svd(root @ spread, full_matrices=False)
        down, up = directions.T @ root, torch.linalg.solve_triangular(root, directions, upper=True)
    lost = values.square().flip(0).cumsum(0).flip(0)
    return Subspace(down, up, torch.cat([lost, lost.new_zeros(1)]))
