"""`RangeObserver`: the range of a stream of tensors, in constant memory."""

import math

import torch
from torch import Tensor

from halka.numerics.clipping import LOSSES, search_range
from halka.numerics.format import Format
from halka.numerics.methods import Calibration, parse_calibration

_HALF_BINS = 1 << 13
_CHUNK = 1 << 18


class RangeObserver:
    """Keeps the exact extremes of what it has seen, and a histogram.

    The histogram spans ± a power of two. When that doubles, whole bins merge, so the result does not
    depend on the order or the size of the batches. Exact zeros are counted apart: every grid holds
    them, so they say nothing about which is best.

    Attributes:
        count: the number of finite values seen.
        nonfinite: the number of infinities and NaNs, which are otherwise ignored.
    """

    def __init__(self) -> None:
        self.count = 0
        self.nonfinite = 0
        self._low, self._high = math.inf, -math.inf
        self._reach = 2.0**-100
        self._bins = torch.zeros(2 * _HALF_BINS, dtype=torch.int64, device="cpu")

    def update(self, x: Tensor) -> None:
        if x.numel():
            for chunk in x.detach().reshape(-1).split(_CHUNK if x.is_cpu else _CHUNK * 64):
                self._add(chunk.float())

    def merge(self, other: "RangeObserver") -> None:
        """Take in what `other` has seen."""
        self._widen(other._reach / 2)
        other._widen(self._reach / 2)
        self._bins += other._bins
        self.count, self.nonfinite = self.count + other.count, self.nonfinite + other.nonfinite
        self._low, self._high = min(self._low, other._low), max(self._high, other._high)

    def range(self, format: Format, calibration: Calibration = "minmax") -> tuple[float, float]:
        """The range for one grid over everything seen. It is (0, 0) if nothing was."""
        method, numbers = parse_calibration(calibration)
        if method == "fixed":
            return numbers[0], numbers[1]
        if not self.count:
            return 0.0, 0.0
        if method == "minmax" or self._low == self._high or not format.scaled:
            return self._low, self._high
        if method == "percentile":
            low, high = self._percentile(numbers[0], format.symmetric)
        else:
            occupied = self._bins.nonzero()[:, 0]
            ends = self._low / self._reach, self._high / self._reach
            centres = ((occupied + 0.5 - _HALF_BINS) / _HALF_BINS).float().clamp(*ends)
            low, high = search_range(centres, self._bins[occupied].double(), ends, format, LOSSES[method])
        low, high = (min(max(end * self._reach, self._low), self._high) for end in (low, high))
        return (low, high) if low or high else (self._low, self._high)

    def _add(self, values: Tensor) -> None:
        low, high = map(float, torch.aminmax(values))
        if not math.isfinite(high - low):
            finite = values[values.isfinite()]
            self.nonfinite += len(values) - len(finite)
            self.update(finite)
            return
        self.count += len(values)
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._widen(max(-low, high))
        index = (values * (_HALF_BINS / self._reach)).floor_().add_(_HALF_BINS).short()
        self._bins += torch.bincount(index, minlength=len(self._bins)).cpu()
        self._bins[_HALF_BINS] -= len(values) - int(values.bool().count_nonzero())

    def _widen(self, magnitude: float) -> None:
        if magnitude < self._reach:
            return
        reach = 2.0 ** math.frexp(magnitude)[1]
        merged = self._bins.view(-1, int(min(reach / self._reach, _HALF_BINS))).sum(1)
        margin = _HALF_BINS - len(merged) // 2
        self._bins, self._reach = torch.nn.functional.pad(merged, (margin, margin)), reach

    def _percentile(self, share: float, symmetric: bool) -> tuple[float, float]:
        """Each end, as a share of the reach: the outer edge of the bin where the tail ends."""
        tail = (1 - share) * self.count
        negative, positive = self._bins[:_HALF_BINS], self._bins[_HALF_BINS:].flip(0)  # outermost first

        def edge(bins: Tensor) -> float:
            return 1 - int((bins.cumsum(0).double() <= tail).sum()) / _HALF_BINS

        if symmetric:
            clip = edge(negative + positive)
            return -clip, clip
        return 0 - edge(negative), edge(positive)
