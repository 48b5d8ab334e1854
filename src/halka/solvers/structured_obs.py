"""Removing whole inputs of layers, the cheapest first (structured OBS, as in ZipLM: Kurtic et al., 2023)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halka.solvers.damping import cholesky

_ROUNDS = 96


class Reader(NamedTuple):
    """A layer that reads the units."""

    weight: Tensor  # [groups, outputs, columns], each output scaled by the root of its importance
    hessian: Tensor  # [groups, columns, columns], damped
    units: Tensor  # [n], those that it reads
    columns: Tensor  # [n, width], the columns of each


def removal_order(
    readers: Sequence[Reader], count: int, most: int, order: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The first `most` of `count` units to remove, and the squared error after 0 to `most` removals.

    Each removal is followed by the best update of the remaining weights, so of two units that say the same,
    only one looks cheap. With `order`, that order is followed and only its errors are computed.
    """
    states = [(reader.weight.clone(), torch.cholesky_inverse(cholesky(reader.hessian))) for reader in readers]
    device = readers[0].weight.device
    alive = torch.ones(count, dtype=torch.bool, device=device)
    removed: list[int] = []
    errors = [0.0]
    while len(removed) < most:
        size = min(most - len(removed), -(-count // _ROUNDS))
        if order is None:
            costs = torch.zeros(count, device=device)
            for reader, state in zip(readers, states, strict=True):
                present = alive[reader.units]
                costs.index_add_(0, reader.units[present], _costs(*state, reader.columns[present]))
            chosen = costs.nan_to_num(0).masked_fill(~alive, torch.inf).topk(size, largest=False).indices
        else:
            chosen = order[len(removed) : len(removed) + size]
        alive[chosen] = False
        added = sum(
            _remove(*state, reader.columns[torch.isin(reader.units, chosen)].flatten())
            for reader, state in zip(readers, states, strict=True)
        )
        removed += chosen.tolist()
        errors += [errors[-1] + added * (index + 1) / size for index in range(size)]
    return torch.tensor(removed, dtype=torch.long, device=device), torch.tensor(errors)


def _costs(weight: Tensor, inverse: Tensor, columns: Tensor) -> Tensor:
    """For each unit, the trace of W (H⁻¹)⁻¹ Wᵀ over its columns."""
    if columns.shape[1] == 1:
        return (weight.square().sum(1) / inverse.diagonal(dim1=1, dim2=2)).sum(0)[columns[:, 0]]
    parts = weight.transpose(1, 2)[:, columns]  # [groups, units, width, outputs]
    blocks = inverse[:, columns[:, :, None], columns[:, None, :]]
    solved = torch.linalg.solve_ex(blocks, parts @ parts.transpose(2, 3))[0]
    return solved.diagonal(dim1=2, dim2=3).sum((0, 2))


def _remove(weight: Tensor, inverse: Tensor, columns: Tensor) -> float:
    """Zero the columns and update the rest, in place. Returns the error that this adds."""
    if not len(columns):
        return 0.0
    rows = inverse[:, columns]
    lower = cholesky(rows[:, :, columns])
    rows = torch.linalg.solve_triangular(lower, rows, upper=False)
    lost = torch.linalg.solve_triangular(lower, weight[:, :, columns].transpose(1, 2), upper=False)
    weight.baddbmm_(lost.transpose(1, 2), rows, alpha=-1)
    inverse.baddbmm_(rows.transpose(1, 2), rows, alpha=-1)
    return float(lost.square().sum())


def without_columns(weight: Tensor, hessian: Tensor, columns: Tensor) -> Tensor:
    """The weight [groups, outputs, columns] with those columns zero, and the rest refitted."""
    kept = torch.ones(weight.shape[2], dtype=torch.bool, device=weight.device).index_fill_(0, columns, False)
    rows, result = hessian[:, kept], torch.zeros_like(weight)
    solution = torch.cholesky_solve(rows @ weight.transpose(1, 2), cholesky(rows[:, :, kept]))
    result[:, :, kept] = solution.transpose(1, 2)
    return result
