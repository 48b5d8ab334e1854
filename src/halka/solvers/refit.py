"""Least-squares refits: of a whole weight, and of the part that a mask leaves."""

from collections.abc import Callable

import torch
from torch import Tensor

from halka.solvers.damping import cholesky, damped

_RAMP, _SETTLE = 14, 6  # rounds in which a mask grows, and in which it holds
_PENALTY = 0.5
_POLISH = 12


def regress(prior: Tensor, hessian: Tensor, cross: Tensor, damping: Tensor) -> Tensor:
    """The W that best maps x to y, pulled toward `prior` [outputs, columns] by `damping` [groups, columns].

    hessian: [groups, columns, columns], the mean of x xᵀ.
    cross: [groups, outputs ÷ groups, columns], the mean of y xᵀ.
    """
    pull = cross + prior.reshape(cross.shape) * damping[:, None]
    solution = torch.cholesky_solve(pull.transpose(1, 2), cholesky(damped(hessian, damping)))
    return solution.transpose(1, 2).reshape(prior.shape)


def agreed(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two halves' regressions [outputs, columns], less what is only the noise of their samples.

    Each column is shrunk by the share of it that the halves have in common (a Wiener filter).
    """
    total = first + second
    norms = (first - second).square().sum(1, keepdim=True).reciprocal().nan_to_num(0, 0, 0)
    common, whole = 4 * (first * second * norms).sum(0), (total.square() * norms).sum(0)
    return total * (common / whole).nan_to_num(0, 0, 0).clamp(0, 1)


def refit_masked(weight: Tensor, hessian: Tensor, mask: Tensor, start: Tensor | None = None) -> Tensor:
    """The matrix inside `mask` whose outputs are nearest to those of `weight`, by conjugate gradients.

    weight, mask: [outputs, columns]. hessian: [groups, columns, columns], damped.
    """
    target, inside = (x.reshape(len(hessian), -1, weight.shape[1]) for x in (weight, mask))
    scale = inside / hessian.diagonal(dim1=1, dim2=2)[:, None]
    current = (target if start is None else start.reshape(target.shape)) * inside
    residual = (target - current) @ hessian
    direction = residual * scale
    size = (residual * direction).sum(2, keepdim=True)
    for _ in range(_POLISH if start is not None else 2 * _POLISH):
        bent = direction @ hessian
        step = (size / (direction * bent).sum(2, keepdim=True)).nan_to_num(0, 0, 0)
        current = current + step * direction
        residual = residual - step * bent
        previous, size = size, (residual.square() * scale).sum(2, keepdim=True)
        direction = residual * scale + (size / previous).nan_to_num(0, 0, 0) * direction
    return current.reshape(weight.shape)


def search_mask(
    weight: Tensor, hessian: Tensor, choose: Callable[[Tensor, float], Tensor]
) -> tuple[Tensor, Tensor]:
    """Alternate between refitting the weights and choosing the mask (ADMM pruning: Boža, 2024).

    weight: [outputs, columns]. hessian: [groups, columns, columns], damped. `choose(costs, progress)`
    returns the mask at that share of the way from dense to final. Returns the mask, and weights in it.
    """
    norms = hessian.diagonal(dim1=1, dim2=2).sqrt()[:, None]
    unit = hessian / norms / norms.transpose(1, 2)
    target = weight.reshape(len(hessian), -1, weight.shape[1]) * norms
    unit.diagonal(dim1=1, dim2=2).add_(_PENALTY)
    inverse = torch.cholesky_inverse(cholesky(unit))
    free, debt = target, torch.zeros_like(target)
    for turn in range(1, _RAMP + _SETTLE + 1):
        wanted = free + debt
        if turn <= _RAMP + _SETTLE // 2:
            mask = choose(wanted.square().reshape(weight.shape), 1 - (1 - min(1, turn / _RAMP)) ** 3)
        sparse = wanted * mask.view(target.shape)
        debt = wanted - sparse
        free = target + _PENALTY * (sparse - debt - target) @ inverse
    return mask, (sparse / norms).reshape(weight.shape)
