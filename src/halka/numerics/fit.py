"""Choosing the range of each block of a tensor that is at hand."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from halka.errors import HalkaError
from halka.numerics.codebooks import fit_codebook, is_fitted
from halka.numerics.format import Format
from halka.numerics.grid import Grid, grid_for_range
from halka.numerics.methods import Calibration, parse_calibration
from halka.numerics.observer import RangeObserver

_CHUNK = 1 << 17  # values: a chunk and its temporaries stay in cache

# bits: the shares of a block's range to try, in percent. A coarser grid gains from clipping more.
_SHRINK: dict[int, Sequence[float]] = {
    1: range(100, 19, -5),
    2: range(100, 19, -5),
    3: range(100, 35, -4),
    4: range(100, 51, -3),
    5: range(100, 66, -3),
    6: range(100, 81, -2),
}
_SHRINK_FINE = (100, 99.5, 99, 97.5, 95, 90)


def fit_grid(
    x: Tensor, format: Format, calibration: Calibration = "minmax", importance: Tensor | None = None
) -> Grid:
    """Fit the scales (and zero points, or codebook) of `format` to `x` [..., columns].

    Args:
        calibration: "minmax", "percentile", "percentile:99.9" and "mse" choose each block's range.
            "entropy" chooses one clip for the tensor. A fixed `(low, high)` serves every block.
        importance: [columns], the weight of each column's squared error in "mse" and in k-means.
    """
    method, numbers = parse_calibration(calibration)
    if not format.scaled:
        return Grid(format)
    columns = x.shape[-1] if x.dim() else 1
    matrix = x.detach().reshape(math.prod(x.shape[:-1]), columns)
    if importance is not None:
        if importance.shape != (columns,):
            raise HalkaError(
                f"importance needs shape [{columns}], one for each column, not {list(importance.shape)}."
            )
        importance = importance.detach().to(matrix.device, torch.float32)

    low, high = _ranges(matrix, format, method, numbers)
    codebook = _codebook(matrix, format, low, high, importance) if is_fitted(format) else None
    if method == "mse" and matrix.numel():
        shrink = _best_shrink(matrix, format, low, high, codebook, importance)
        low, high = low * shrink, high * shrink
    return grid_for_range(low, high, format, codebook)


def _per_block(reduce: Callable[[Tensor], Tensor], matrix: Tensor, format: Format) -> Tensor:
    """Apply `reduce`, which removes the last axis, to each block. The result is shaped like the scale."""
    if format.granularity == "tensor":
        return reduce(matrix.reshape(1, 1, -1))
    columns, size = matrix.shape[1], format.group_size
    if size is None or size >= columns:
        return reduce(matrix[:, None])
    whole = columns - columns % size
    result = reduce(matrix[:, :whole].unflatten(1, (-1, size)))
    return result if whole == columns else torch.cat([result, reduce(matrix[:, None, whole:])], dim=1)


def _row_chunks(matrix: Tensor) -> Iterator[slice]:
    step = max(1, _CHUNK // max(1, matrix.shape[1]))
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _ranges(matrix: Tensor, format: Format, method: str, numbers: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    if not matrix.numel():
        zeros = _per_block(lambda blocks: blocks.sum(-1), matrix, format)
        return zeros, zeros
    low = _per_block(lambda blocks: blocks.amin(-1), matrix, format).float()
    high = _per_block(lambda blocks: blocks.amax(-1), matrix, format).float()
    if method == "fixed":
        return torch.full_like(low, numbers[0]), torch.full_like(high, numbers[1])
    if method == "entropy":
        observer = RangeObserver()
        observer.update(matrix)
        clip = observer.range(format, "entropy")
        return low.clamp(*clip), high.clamp(*clip)
    if method == "percentile":

        def upper(values: Tensor) -> Tensor:
            return _per_block(lambda blocks: _upper_quantile(blocks, numbers[0]), values, format)

        top = upper(matrix.abs() if format.symmetric else matrix)
        bottom = -top if format.symmetric else -upper(-matrix)
        collapsed = (top == 0) & (bottom == 0)  # a block of almost only zeros keeps its few values
        return torch.where(collapsed, low, bottom), torch.where(collapsed, high, top)
    return low, high


def _upper_quantile(blocks: Tensor, share: float) -> Tensor:
    """As `torch.quantile` along the last axis, without its full sort or its limit on size."""
    depth = (1 - share) * (blocks.shape[-1] - 1)
    rank = math.floor(depth)
    top = blocks.topk(min(rank + 2, blocks.shape[-1])).values.float()
    return torch.lerp(top[..., rank], top[..., -1], depth - rank)


def _codebook(matrix: Tensor, format: Format, low: Tensor, high: Tensor, importance: Tensor | None) -> Tensor:
    # The scales of a codebook do not depend on its entries, and a table of ones decodes to them.
    ones = grid_for_range(low, high, format, matrix.new_ones(1, dtype=torch.float32))

    def normalized() -> Iterator[tuple[Tensor, Tensor]]:
        for rows in _row_chunks(matrix):
            scale = ones.rows(rows).decode(torch.zeros_like(matrix[rows], dtype=torch.int32))
            weight = scale.cpu().double().square()
            yield matrix[rows] / scale, weight if importance is None else weight * importance.cpu()

    return fit_codebook(normalized(), format.bits).to(matrix.device)


def _best_shrink(
    matrix: Tensor,
    format: Format,
    low: Tensor,
    high: Tensor,
    codebook: Tensor | None,
    importance: Tensor | None,
) -> Tensor:
    """For each block, the share of its range that gives the least squared error. Ties keep the wider."""
    if format.rounding == "stochastic":
        format = replace(format, rounding="nearest")
    shares = low.new_tensor([percent / 100 for percent in _SHRINK.get(format.bits, _SHRINK_FINE)])
    one_block = format.granularity == "tensor"

    def errors(rows: slice) -> Tensor:
        """[row blocks, groups, tries]"""
        chunk, blocks = matrix[rows].float(), slice(None) if one_block else rows
        found = []
        for share in shares:
            grid = grid_for_range(low[blocks] * share, high[blocks] * share, format, codebook)
            error = grid.fake_quantize(chunk).sub_(chunk).square_()
            weighted = error if importance is None else error.mul_(importance)
            found.append(_per_block(lambda values: values.sum(-1), weighted, format))
        return torch.stack(found, dim=-1)

    if one_block:
        return shares[torch.stack([errors(rows) for rows in _row_chunks(matrix)]).sum(0).argmin(-1)]
    return shares[torch.cat([errors(rows).argmin(-1) for rows in _row_chunks(matrix)])]
