"""GPTQ on GGUF's block types, with each group's scale chosen as GPTQ reaches it.

Errors are also carried from row to row, by a Hessian of the layer's outputs (YAQA: Tseng et al., 2025).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.numerics.blocks import Blocks, BlockType
from halka.numerics.lattices import VECTOR
from halka.solvers.block_scales import candidates, shared_units, to_fp16, to_multiples
from halka.solvers.damping import ridge
from halka.solvers.gptq import fix_columns, fix_spans, inverse_factor

_TRIES, _LATTICE_TRIES = 32, 7
_TRIED_AT_ONCE = 2**17  # weights
_BANDS, _FEWEST_ROWS = 8, 32  # errors pass from one band of rows to the next, not within it
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.6, 1.0  # less fits the calibration text better, and other text worse
_MOST_ROWS = 1024  # on a CPU, so that all tries of a group stay in cache


class HessianFactor(NamedTuple):
    """The cost of errors in a vector, and the order in which to fix its entries."""

    order: Tensor
    factor: Tensor  # [1, n, n], as `inverse_factor` gives it

    @property
    def costs(self) -> Tensor:
        """[n]: that of a unit error in each entry, once the later ones have made up for it."""
        return self.factor[0].diagonal().pow(-2)[self.order.argsort()]

    def whiten(self, cross: Tensor) -> Tensor:
        """Means of y xᵀ, [outputs, n] -> the regression of y on uncorrelated inputs of one size."""
        return cross[:, self.order] @ self.factor[0].T

    def unwhiten(self, weight: Tensor) -> Tensor:
        """A weight on those inputs -> the same on the real ones."""
        return (weight @ self.factor[0])[:, self.order.argsort()]


def input_factor(hessian: Tensor, rows: int, kind: BlockType | None = None) -> HessianFactor:
    """hessian: [n, n], from so many rows. The largest inputs go first, as far as groups can stay together.

    A `kind` with a lattice keeps its vectors together too.
    """
    energy = hessian.diagonal()
    order = torch.arange(len(energy), device=energy.device)[None]
    for size in (32, 16, VECTOR, 1) if kind and kind.lattice else (32, 16, 1):
        parts = order.unflatten(1, (-1, size))
        ranks = energy[parts].sum(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
        order = parts.take_along_dim(ranks, 1).flatten(0, 1)
    order = order.flatten()
    return HessianFactor(
        order, inverse_factor(hessian[None], order, ridge(hessian[None], rows, _INPUT_DAMPING))
    )


def output_factor(hessian: Tensor, rows: int) -> HessianFactor:
    order = hessian.diagonal().argsort(descending=True, stable=True)
    return HessianFactor(
        order, inverse_factor(hessian[None], order, ridge(hessian[None], rows, _OUTPUT_DAMPING))
    )


def solve_blocks(
    weight: Tensor, kind: BlockType, inputs: HessianFactor | None, outputs: HessianFactor | None = None
) -> Blocks:
    """`weight` [rows, columns] on the type's grid. Without metrics it is rounded, at searched scales.

    Rows are filled up with zeros to whole blocks.
    """
    bands: list[Blocks] = []
    weight, most = _padded(weight, kind), _MOST_ROWS if weight.is_cpu else len(weight)

    def solve(band: Tensor) -> Blocks:
        bands.append(round_blocks(band, kind) if inputs is None else _gptq(band, kind, inputs))
        return bands[-1]

    def settle(start: int, part: Tensor, corner: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(corner.mT, part - solve(part[0]).values(), upper=False)

    if outputs is None:
        for band in weight.split(most):
            solve(band)
        return _joined(bands)
    width = min(most, max(_FEWEST_ROWS, -(-len(weight) // _BANDS)))
    fix_spans(weight[outputs.order][None], outputs.factor, width, settle)
    return _joined(bands).rows(outputs.order.argsort())


def _padded(x: Tensor, kind: BlockType) -> Tensor:
    return F.pad(x, (0, missing)) if (missing := -x.shape[-1] % kind.block) else x


def _joined(bands: list[Blocks]) -> Blocks:
    multiples = [band.multiples for band in bands if band.multiples is not None]
    codes, units = torch.cat([band.codes for band in bands]), torch.cat([band.units for band in bands])
    return Blocks(bands[0].kind, codes, units, torch.cat(multiples) if multiples else None)


def _gptq(weight: Tensor, kind: BlockType, inputs: HessianFactor) -> Blocks:
    """GPTQ runs on each group once for each scale that is tried, and each row keeps its best outcome."""
    (rows, columns), size = weight.shape, kind.group
    tries = _tries(kind)
    units = shared_units(weight, kind) if kind.multiples else None
    work, firsts = weight.T[inputs.order][None], inputs.order[::size].tolist()
    chosen = weight.new_zeros(1 + kind.offsets, rows, columns // size)
    each_row = torch.arange(rows, device=weight.device)

    def settle(start: int, part: Tensor, corner: Tensor) -> Tensor:
        first = firsts[start // size]
        shared = None if units is None else units[:, None, :, first // kind.block]
        scales = _stored(candidates(part[0], kind, tries), shared, kind).flatten(1)
        trials, grid = part.repeat(1, 1, tries), _Grid(kind, scales)
        losses = trials.new_zeros(tries * rows)

        def fix_few(at: int, few: Tensor, factor: Tensor) -> Tensor:
            if kind.lattice:
                errors = _fix_vector(
                    few, factor, grid, inputs.order[start + at : start + at + VECTOR].argsort()
                )
            else:
                errors = fix_columns(few, factor, lambda _, values: grid.nearest(values))
            losses.add_(errors[0].square().sum(0))
            return errors

        fix_spans(trials, corner, VECTOR, fix_few)  # one product for several columns beats one for each
        best = losses.view(tries, rows).min(0).indices * rows + each_row
        chosen[..., first // size] = scales[:, best]
        errors = torch.linalg.solve_triangular(corner.mT, part - trials[..., best], upper=False)
        part.copy_(trials[..., best])
        return errors

    fix_spans(work, inputs.factor, size, settle)
    return _encoded(_padded(work[0, inputs.order.argsort()].T, kind), chosen, units, kind)


def _fix_vector(work: Tensor, factor: Tensor, grid: "_Grid", order: Tensor) -> Tensor:
    """As `fix_columns`, for 8 columns that are rounded together. `order` puts them as the file has them."""
    whitening = torch.linalg.solve_triangular(factor[0].T, torch.eye(VECTOR, device=work.device), upper=False)
    before = work[0].clone()
    work[0, order] = grid.nearest(before[order], whitening.square().sum(0)[order, None])
    return (whitening @ (before - work[0]))[None]


def round_blocks(weight: Tensor, kind: BlockType, costs: Tensor | None = None) -> Blocks:
    """Plain rounding at each group's best scale. costs: of a unit error in each column, or each weight."""
    prices = _padded(torch.ones_like(weight) if costs is None else costs.expand_as(weight), kind)
    weight, prices = _padded(weight, kind), prices.reshape(-1, kind.group).T.contiguous()
    values = weight.reshape(-1, kind.group).T.contiguous()
    units = shared_units(weight, kind) if kind.multiples else None
    shared = (
        None if units is None else units.repeat_interleave(kind.block // kind.group, 2).flatten(1)[:, None]
    )
    scales = _stored(candidates(values, kind, _tries(kind)), shared, kind)
    losses, x, costs = [], values[:, None], prices[:, None]
    for some in scales.split(max(1, _TRIED_AT_ONCE // values.numel()), 1):
        losses.append(_Grid(kind, some).nearest(x, costs).sub_(x).square_().mul_(costs).sum(0))
    chosen = scales.take_along_dim(torch.cat(losses).min(0).indices[None, None], 1)
    if kind.lattice:
        weight = _Grid(kind, chosen[:, 0]).nearest(values, prices).T.reshape(weight.shape)
    return _encoded(weight, chosen.view(len(chosen), len(weight), -1), units, kind)


def _tries(kind: BlockType) -> int:
    return _LATTICE_TRIES if kind.lattice else 4 if kind.bits == 8 else _TRIES


def _stored(scales: Tensor, units: Tensor | None, kind: BlockType) -> Tensor:
    """The nearest that the type can store."""
    if units is not None:
        return to_multiples(scales, units, kind).mul_(units)
    return to_fp16(scales.bfloat16().float() if kind.bfloat16_scales else scales)


class _Grid:
    """A block type at `scales` [1 or 2, ...]. A scale of zero leaves a single point."""

    def __init__(self, kind: BlockType, scales: Tensor) -> None:
        self.kind, self.scale, self.offset = kind, scales[0], scales[1] if kind.offsets else None
        self.inverse = self.scale.reciprocal().nan_to_num_(0, 0, 0)

    def levels(self, x: Tensor) -> Tensor:
        return self.kind.round_(
            x * self.inverse if self.offset is None else (x - self.offset).mul_(self.inverse)
        )

    def nearest(self, x: Tensor, costs: Tensor | None = None) -> Tensor:
        """A lattice takes whole vectors along the first axis, and minds the `costs` of their errors."""
        if lattice := self.kind.lattice:
            steps = x * self.inverse
            costs = x.new_ones(()) if costs is None else costs
            vectors, prices = (each.expand_as(steps).movedim(0, -1) for each in (steps, costs))
            levels = lattice.nearest(vectors.reshape(-1, VECTOR), prices.reshape(-1, VECTOR))
            return levels.view(vectors.shape).movedim(-1, 0) * self.scale
        values = self.levels(x).mul_(self.scale)
        return values if self.offset is None else values.add_(self.offset)


def _encoded(weight: Tensor, scales: Tensor, units: Tensor | None, kind: BlockType) -> Blocks:
    """scales: [1 or 2, rows, groups]. units: [1 or 2, rows, blocks]."""
    levels = _Grid(kind, scales[..., None]).levels(weight.unflatten(1, (-1, kind.group)))
    codes = kind.codes(levels).flatten(1).contiguous()
    if units is None:
        return Blocks(kind, codes, scales.permute(1, 2, 0).half())
    multiples = to_multiples(scales, units.repeat_interleave(kind.block // kind.group, 2), kind)
    return Blocks(kind, codes, units.permute(1, 2, 0).half(), multiples.permute(1, 2, 0))
