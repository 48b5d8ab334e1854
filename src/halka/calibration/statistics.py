"""Streaming statistics of a layer's inputs. Each holds the same memory however much it has seen."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from halka.layers import CONVS, windows_of
from halka.solvers import Channels

_ROWS_PER_COLUMN, _FEWEST_ROWS = 12, 16384
_BAND = 192  # rows of a Hessian that are summed together
_SAMPLE_ROWS = 192  # for each half
T = TypeVar("T")

HESSIAN_BYTES = 768 * 2**20  # held at once; a larger model takes several passes over the data


class _Half:
    def __init__(self, like: Tensor) -> None:
        self.low, self.high = (like.new_zeros(like.shape[1], dtype=torch.float32) for _ in range(2))
        self.rows = self.low.new_zeros(_SAMPLE_ROWS, like.shape[1])
        self.keys = torch.full((_SAMPLE_ROWS,), -1.0)  # the rows with the highest random keys are kept

    def update(self, rows: Tensor, generator: torch.Generator) -> None:
        torch.minimum(self.low, rows.amin(0).float(), out=self.low)
        torch.maximum(self.high, rows.amax(0).float(), out=self.high)
        keys, entering = torch.rand(len(rows), generator=generator).topk(min(len(rows), _SAMPLE_ROWS))
        lowest, leaving = self.keys.topk(len(keys), largest=False)
        better = keys > lowest
        self.keys[leaving[better]] = keys[better]
        self.rows[leaving[better]] = rows[entering[better]].float()


class ChannelStatistics:
    """Each channel's extremes, and a uniform sample of the rows.

    They are kept for two halves of the data, so that what is fitted to one can be tested on the other.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self._halves: list[_Half] = []
        self._generator = generator

    @property
    def halves(self) -> list[Channels]:
        return [Channels(half.rows[half.keys >= 0], half.low, half.high) for half in self._halves]

    def update(self, rows: Tensor) -> None:
        """rows: [rows, channels], with those of one sample next to each other."""
        self._halves = self._halves or [_Half(rows), _Half(rows)]
        for half, part in zip(self._halves, rows.chunk(2), strict=False):
            half.update(part, self._generator)
        self._halves.reverse()  # or of single texts, one half would get all the first tokens


class Mean:
    """Of a layer's inputs, where their Hessian is not needed."""

    def __init__(self) -> None:
        self.rows, self._sum = 0, torch.zeros(())

    def update(self, x: Tensor) -> None:
        """x: [groups, rows, columns]."""
        self.rows, self._sum = self.rows + x.shape[1], self._sum + x.sum(1)

    def merge(self, other: "Mean") -> None:
        self.rows, self._sum = self.rows + other.rows, self._sum + other._sum

    @property
    def mean_x(self) -> Tensor:
        """[groups, columns, 1]"""
        return self._sum[..., None] / self.rows


class HessianAccumulator:
    """The weighted means, and second moments about them, of a layer's inputs x and wanted outputs y.

    Each update's products of x are taken in `dtype`, and summed in x's own.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.rows, self._weight, self._dtype = 0, 0.0, dtype
        self._sums: dict[str, Tensor] = {}

    def update(self, x: Tensor, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        """x: [groups, rows, columns]. y: [groups, rows, outputs ÷ groups]. weights: [rows]."""
        if not self._sums:
            groups, _, columns = x.shape
            # Moments are taken about the first mean, which keeps a large mean from drowning them.
            self._sums = {"origin": x.mean(1, keepdim=True), "xx": x.new_zeros(groups, columns, columns)}
        x = x - self._sums["origin"]
        weighted = x if weights is None else x * weights[:, None]
        self.rows += x.shape[1]
        self._weight += x.shape[1] if weights is None else float(weights.sum())
        left, right = weighted.mT, x
        if narrow := self._dtype != torch.float32:
            left, right = (each.to(self._dtype).mT.contiguous() for each in (weighted, x))
        for start in range(0, x.shape[2], _BAND):  # it is symmetric, so `hessian` fills in the lower half
            sums, band = self._sums["xx"][:, start : start + _BAND, start:], left[:, start : start + _BAND]
            if narrow:
                sums += band @ right[:, start:].mT
            else:
                sums.baddbmm_(band, right[..., start:])
        terms = {"x": weighted.sum(1, keepdim=True)}
        if y is not None:
            total = y.sum(1) if weights is None else weights @ y
            terms |= {"y": total[..., None], "yx": y.transpose(1, 2) @ weighted}
        self._sums |= {name: self._sums.get(name, 0) + term for name, term in terms.items()}

    def merge(self, other: "HessianAccumulator") -> None:
        if self._sums and other._sums:
            theirs = dict(other._sums)
            shift = theirs.pop("origin") - self._sums["origin"]
            moved = theirs["x"] + other._weight * shift
            theirs["xx"] = theirs["xx"] + shift.mT @ theirs["x"] + moved.mT @ shift
            theirs["x"] = moved
            if "y" in theirs:
                theirs["yx"] = theirs["yx"] + theirs["y"] @ shift
            self._sums |= {name: self._sums[name] + total for name, total in theirs.items()}
        self._sums = self._sums or other._sums
        self.rows, self._weight = self.rows + other.rows, self._weight + other._weight

    @property
    def mean_x(self) -> Tensor:
        """[groups, columns, 1]"""
        return (self._sums["x"] / self._weight + self._sums["origin"]).transpose(1, 2)

    @property
    def mean_y(self) -> Tensor:
        """[groups, outputs ÷ groups, 1]"""
        return self._sums["y"] / self._weight

    def hessian(self, centred: bool) -> Tensor:
        """The mean of x xᵀ; `centred` for a layer whose bias can take care of the means."""
        shift = self._sums["x"] / self._weight
        moment = self._sums["xx"] / self._weight
        for end in range(_BAND, moment.shape[2], _BAND):
            moment[:, end:, end - _BAND : end] = moment[:, end - _BAND : end, end:].mT
        moment.baddbmm_(shift.transpose(1, 2), shift, alpha=-1)
        return moment if centred else moment.baddbmm_(self.mean_x, self.mean_x.transpose(1, 2))

    def cross(self, centred: bool) -> Tensor:
        """The mean of y xᵀ."""
        moment = self._sums["yx"] / self._weight - self.mean_y @ (self._sums["x"] / self._weight)
        return moment if centred else moment + self.mean_y @ self.mean_x.transpose(1, 2)


def hessian_bytes(layer: nn.Module) -> int:
    return 4 * getattr(layer, "groups", 1) * layer.get_parameter("weight")[0].numel() ** 2


def rows_wanted(layer: nn.Module) -> int:
    """Beyond this many input vectors, a layer's Hessian gains little from more."""
    return max(_FEWEST_ROWS, _ROWS_PER_COLUMN * layer.get_parameter("weight")[0].numel())


def sample_rows(
    layer: nn.Module, x: Tensor, share: float, generator: torch.Generator
) -> tuple[Tensor, Tensor | slice]:
    """A random `share` of the vectors that the layer's weight multiplies, and which of all they are.

    The first is [groups, rows, columns]. For a convolution the vectors are patches of its input.
    """
    if isinstance(layer, CONVS):
        windows, groups = windows_of(layer, x), layer.groups
        places = windows.shape[: len(layer.kernel_size) + 1]
    else:
        windows, groups = x.reshape(-1, x.shape[-1]), 1
        places = windows.shape[:1]
    total = places.numel()
    chosen: Tensor | slice = slice(None)
    if share < 1:
        chosen = (
            torch.randperm(total, generator=generator)[: max(1, round(total * share))]
            .sort()
            .values.to(x.device)
        )
        windows, total = windows[torch.unravel_index(chosen, places)], len(chosen)
    return windows.reshape(total, groups, -1).transpose(0, 1).float(), chosen


def in_chunks(items: Iterable[T], size: Callable[[T], int], limit: int = HESSIAN_BYTES) -> Iterator[list[T]]:
    """Runs of `items` whose sizes stay within `limit`. One that exceeds it alone is a run of its own."""
    chunk: list[T] = []
    held = 0
    for item in items:
        if chunk and held + size(item) > limit:
            yield chunk
            chunk, held = [], 0
        chunk.append(item)
        held += size(item)
    if chunk:
        yield chunk
