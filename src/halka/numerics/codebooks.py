"""Non-uniform formats: ascending tables of values in [-1, 1], each with an exact zero."""

import functools
from collections.abc import Iterable

import torch
from torch import Generator, Tensor

from halka.errors import RecipeError
from halka.numerics.format import Format
from halka.numerics.rounding import uniform_like

# Quantiles of a normal distribution, from Dettmers et al. 2023, "QLoRA", appendix E.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_HALF_BINS = 1 << 14
_MAX_ITERATIONS = 200


def is_fitted(format: Format) -> bool:
    """Whether the format's table comes from the data."""
    return format.name.startswith("kmeans")


@functools.cache
def fixed_table(format: Format) -> tuple[float, ...]:
    if is_fitted(format):
        raise RecipeError(f"{format.name} needs a codebook, which fit_grid fits to a tensor.")
    if format.name == "nf4":
        return _NF4
    powers = [2.0**-exponent for exponent in range((1 << (format.bits - 1)) - 1)]
    return (*(-power for power in powers), 0.0, 0.0, *reversed(powers))


def find_codes(x: Tensor, table: Tensor, rounding: str, generator: Generator | None) -> Tensor:
    """The int32 index in `table` of each value."""
    x = x.contiguous()
    if rounding == "nearest":
        return _count_below(x, (table[:-1] + table[1:]) / 2)
    index = torch.bucketize(x, table[1:-1], right=True, out_int32=True)
    below, above = look_up(table, index), look_up(table, index + 1)
    if rounding == "truncate":
        return index + torch.where(x < 0, x > below, x >= above)
    return index + (uniform_like(x, generator) * (above - below) < x - below)


def _count_below(x: Tensor, bounds: Tensor) -> Tensor:
    """How many of the ascending `bounds` lie below each value."""
    if len(bounds) > 15 or x.numel() < 8192 or not x.is_cpu:
        return torch.bucketize(x, bounds, out_int32=True)
    # On a CPU, a few vectorized passes beat a binary search whose branches cannot be predicted.
    count, above = torch.zeros_like(x), torch.empty_like(x)
    for bound in bounds:
        count += torch.gt(x, bound, out=above)
    return count.int()


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.reshape(-1).int()).view(codes.shape)


def fit_codebook(chunks: Iterable[tuple[Tensor, Tensor]], bits: int) -> Tensor:
    """Weighted k-means in one dimension (Lloyd 1982), with one centre pinned to zero.

    `chunks` yields values in [-1, 1] with their weights. They are gathered in a fine histogram,
    so an iteration costs the same for a tensor of any size. Returns 2**bits float32 values.
    """
    points, mass = _gather(chunks)
    size = 1 << bits
    if len(points) < size:
        return torch.cat([points, points.new_zeros(size - len(points))]).sort().values.float()

    # The best density of centres is the cube root of that of the data (Panter and Dite 1951).
    spacing = torch.gradient(points)[0]
    share = (mass * spacing**2).pow(1 / 3).cumsum(0)
    ranks = torch.arange(size)
    start = torch.searchsorted(share, (ranks + 0.5) / size * share[-1])
    distinct = (start - ranks).cummax(0).values.clamp(max=len(points) - size) + ranks
    centres = points[distinct]
    pinned = centres.abs().argmin()
    centres[pinned] = 0

    for _ in range(_MAX_ITERATIONS):
        cell = find_codes(points, centres, "nearest", None)
        cell_mass = torch.bincount(cell, mass, size)
        moved = torch.where(cell_mass > 0, torch.bincount(cell, mass * points, size) / cell_mass, centres)
        moved[pinned] = 0
        if torch.equal(moved, centres):
            break
        centres = moved
    return centres.sort().values.float()


def _gather(chunks: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The mean and the weight of the nonzero values in each occupied bin, in float64 on the CPU."""
    bins = 2 * _HALF_BINS + 1
    mass, moment = torch.zeros(2, bins, dtype=torch.float64, device="cpu")
    for values, weights in chunks:
        values = values.reshape(-1).cpu().double().nan_to_num_().clamp_(-1, 1)
        weights = weights.reshape(-1).cpu().double() * (values != 0)
        index = ((values + 1) * _HALF_BINS).int()
        mass += torch.bincount(index, weights, bins)
        moment += torch.bincount(index, weights * values, bins)
    occupied = mass > 0
    return moment[occupied] / mass[occupied], mass[occupied]
