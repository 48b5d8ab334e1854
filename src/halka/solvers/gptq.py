"""GPTQ (Frantar et al., 2023) and SparseGPT (Frantar and Alistarh, 2023), on one core."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.numerics import CompressedTensor, Grid, Pattern
from halka.numerics.compressed import saves_bytes
from halka.solvers.damping import IllConditioned, cholesky, ridge

_BLOCK = 128
_DAMPING = 0.3
# Fewer rows than this for each column say too little about how the columns vary together.
_FEWEST_ROWS_PER_COLUMN = 1 / 8


def gptq(
    weight: Tensor,
    hessian: Tensor,
    rows: int,
    project: Callable[[int, Tensor], Tensor],
    plan: Callable[[int, Tensor], None] | None = None,
    span: int = 1,
) -> Tensor:
    """Fix the columns one by one, and let those still free make up for each one's error.

    weight: [outputs, columns]. hessian: [groups, columns, columns], the mean of x xᵀ over `rows`
    inputs; the outputs are split evenly among the groups. `project(j, values)` returns the allowed
    values nearest to column j's, both [outputs, 1]. Returns the projected weight.

    `plan(j, costs)` is told, at every `span`th column, what zeroing each weight of the next `span`
    would cost now. Without it, the columns with the largest inputs go first, while the most freedom is left.
    """
    groups, columns, _ = hessian.shape
    order = torch.arange(columns, device=weight.device)
    if plan is None:
        order = hessian.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True, stable=True)
    factor = inverse_factor(hessian, order, ridge(hessian, rows, _DAMPING))
    work = weight.float().reshape(groups, -1, columns).transpose(1, 2)[:, order].contiguous()
    indices = order.tolist()

    def settle(start: int, part: Tensor, corner: Tensor) -> Tensor:
        def nearest(j: int, values: Tensor) -> Tensor:
            return project(indices[start + j], values.reshape(-1, 1)).view(values.shape)

        shifted = None if plan is None else lambda j, costs: plan(start + j, costs)
        return fix_columns(part, corner, nearest, shifted, span)

    fix_spans(work, factor, max(1, _BLOCK // span) * span, settle)
    return work[:, order.argsort()].transpose(1, 2).reshape(weight.shape)


def fix_spans(
    work: Tensor, factor: Tensor, width: int, settle: Callable[[int, Tensor, Tensor], Tensor]
) -> None:
    """Fix `width` columns of `work` [groups, columns, outputs] at a time, and move the later ones to suit.

    `settle(start, part, corner)` gets those columns and their part of `factor`. It fixes them in place, and
    returns their errors as `fix_columns` does.
    """
    for start in range(0, work.shape[1], width):
        span, rest = slice(start, start + width), slice(start + width, None)
        errors = settle(start, work[:, span], factor[:, span, span])
        work[:, rest].baddbmm_(factor[:, span, rest].mT, errors, alpha=-1)


def fix_columns(
    work: Tensor,
    factor: Tensor,
    project: Callable[[int, Tensor], Tensor],
    plan: Callable[[int, Tensor], None] | None = None,
    span: int = 1,
) -> Tensor:
    """Fix each column of `work` in turn, in place. Returns the errors, whose squares sum to the loss."""
    errors, pivots, lower = torch.empty_like(work), factor.diagonal(dim1=1, dim2=2)[..., None], factor.mT
    for j, (column, error, pivot) in enumerate(
        zip(*(x.split(1, 1) for x in (work, errors, pivots)), strict=True)
    ):
        if plan is not None and j % span == 0:
            ahead = torch.baddbmm(work[:, j : j + span], lower[:, j : j + span, :j], errors[:, :j], alpha=-1)
            plan(j, (ahead / pivots[:, j : j + span]).square().mT.flatten(0, 1))
        values = torch.baddbmm(column, lower[:, j : j + 1, :j], errors.narrow(1, 0, j), alpha=-1)
        torch.sub(values, column.copy_(project(j, values)), out=error).div_(pivot)
    return errors


def inverse_factor(hessian: Tensor, order: Tensor, damping: Tensor) -> Tensor:
    """Upper triangular U with UᵀU = H⁻¹, for the damped H in `order`.

    Factoring H in reverse order gives U's inverse directly, which saves inverting H itself.
    """
    reverse = order.flip(0)
    matrix = hessian[:, reverse[:, None], reverse]  # one name for each step, so that the last one's is freed
    matrix.diagonal(dim1=1, dim2=2).add_(damping[:, reverse])
    matrix = cholesky(matrix)
    matrix = matrix.flip(1, 2)
    inverse = torch.eye(len(order), device=hessian.device).repeat(len(matrix), 1, 1)
    return torch.linalg.solve_triangular(matrix, inverse, upper=True, out=inverse)


def round_to_grid(
    weight: Tensor,
    grid: Grid,
    hessian: Tensor | None = None,
    rows: int = 0,
    generator: torch.Generator | None = None,
) -> CompressedTensor:
    """The weight on `grid`: by GPTQ if there is a Hessian, else by round-to-nearest.

    Zeros are pruned weights. GPTQ holds them at zero while it rounds the rest, and they are left
    out of the result where that is smaller.
    """
    kept = weight != 0
    generator = generator if generator is not None and generator.device == weight.device else None
    if hessian is None:
        codes = grid.encode(weight, generator)
    elif rows < weight.shape[1] * _FEWEST_ROWS_PER_COLUMN:
        raise IllConditioned(f"too few calibration rows ({rows}) for {weight.shape[1]} inputs")
    else:
        held = None if kept.all() else kept.T.contiguous()

        def project(j: int, values: Tensor) -> Tensor:
            return grid.column(j).fake_quantize(
                values if held is None else values * held[j, :, None], generator
            )

        codes = grid.to_nearest().encode(gptq(weight, hessian, rows, project))
    return CompressedTensor.from_codes(codes, grid, mask=kept if saves_bytes(kept, grid.format) else None)


def sparsegpt_mask(
    weight: Tensor, hessian: Tensor, rows: int, pattern: Pattern, amount: float, importance: Tensor
) -> Tensor:
    """The mask that SparseGPT chooses as it goes. importance: [outputs], the cost of each one's error."""
    mask = torch.ones_like(weight, dtype=torch.bool)
    span = pattern.columns * (pattern.taps if pattern.keep else max(1, _BLOCK // pattern.columns))

    def plan(j: int, costs: Tensor) -> None:
        costs = costs * importance[:, None] * (weight[:, j : j + span] != 0)
        # The short last run of a wider matrix is not spared.
        whole = F.pad(costs, (0, span - costs.shape[1]), value=-1) if j and pattern.keep else costs
        mask[:, j : j + span] = pattern.mask(whole, amount)[:, : costs.shape[1]]

    gptq(weight, hessian, rows, lambda j, values: values * mask[:, j, None], plan, span)
    return mask
