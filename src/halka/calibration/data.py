"""Calibration data, read once and replayed from disk, so that memory does not grow with it."""

import copy
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration.batches import Forward, iter_batches, raw_batches
from halka.calibration.cache import BatchCache
from halka.errors import DataError, RecipeError
from halka.graph import tensors_of
from halka.progress import track

# The default allowance: about 450 photographs or 130,000 tokens. More no longer changes the result.
_MOST_VALUES = 2**26
_VALUES_PER_TOKEN = 512
_MOST_BATCHES = 2048
_ENOUGH_CALLS = 4


class CalibrationData(BatchCache):
    """The first batches of `data`, up to `samples` rows, or to the default allowance."""

    def __init__(
        self, model: nn.Module, data: Any, forward: Forward | None = None, samples: float | None = None
    ) -> None:
        if samples is not None and not samples >= 1:
            raise RecipeError(f"samples must be at least 1, not {samples}.")
        super().__init__()
        self._padded: list[bool] = []
        self._sizes: list[int] = []
        self.samples = 0
        self.cut_short = False  # by the default allowance
        values = 0
        try:
            total = length_hint(raw_batches(data)) or None  # a loader of a stream has a __len__ that raises
            for batch in track(iter_batches(model, data, forward), "Reading data", total):
                if samples is None and (values >= _MOST_VALUES or len(self) >= _MOST_BATCHES):
                    self.cut_short = True
                    break
                self.add(batch)
                self._padded.append(batch.mask is not None)
                self._sizes.append(batch.size)
                self.samples += batch.size
                values += max(map(work_in, batch.tensors.values()), default=0)
                if samples is not None and self.samples >= samples:
                    break
            if not self:
                raise DataError("The data has no batches. If it is a generator, it may have been used up.")
        except BaseException:
            self.close()
            raise

    def head(self, samples: int | None) -> "CalibrationData":
        """The first batches that hold so many samples, on the same files. It is not to be closed."""
        if samples is None or samples >= self.samples:
            return self
        part = self._subset(range(1 + bisect_left(list(accumulate(self._sizes)), samples)))
        part.cut_short = False
        return part

    def of_one_length(self) -> "CalibrationData":
        """As `head`, for batches that hold lists of tensors: those whose lists have the commonest length."""
        lengths = [
            tuple(len(x) for x in outline.inputs.values() if isinstance(x, list | tuple) and tensors_of(x))
            for _, outline in self._outlines
        ]
        [(usual, count)] = Counter(lengths).most_common(1)
        alike = [index for index, each in enumerate(lengths) if each == usual or len(each) != len(usual)]
        return self if count == len(self) else self._subset(alike)

    def _subset(self, indices: Sequence[int]) -> "CalibrationData":
        part = copy.copy(self)
        part._outlines = [self._outlines[index] for index in indices]
        part._sizes, part._padded = [self._sizes[i] for i in indices], [self._padded[i] for i in indices]
        part.samples = sum(part._sizes)
        return part

    def mask(self, index: int) -> Tensor | None:
        """The padding mask of one batch."""
        return self[index].mask if self._padded[index] else None

    def distinct_calls(self, device: torch.device) -> list[dict[str, Any]]:
        """A few calls that between them show each argument and dimension that differs among the batches."""
        calls: list[dict[str, Any]] = []
        first, seen = None, set[tuple]()
        for batch in self:
            facts: set[tuple] = {(key, repr(x)) for key, x in batch.inputs.items() if not tensors_of([x])}
            facts |= {(name, *each) for name, x in batch.tensors.items() for each in enumerate(x.shape)}
            first = facts if first is None else first
            differing = {fact[:2] for fact in facts ^ first}
            has_ones = any(fact[2:] == (1,) for fact in facts - first)
            if not calls or differing - seen or (differing and len(calls) < _ENOUGH_CALLS and not has_ones):
                seen |= differing
                calls.append(batch.map(lambda x: x.to(device)).inputs)
        return calls


def work_in(tensor: Tensor) -> int:
    """A rough measure of what an input costs a model, in float values."""
    return tensor.numel() * (_VALUES_PER_TOKEN if tensor.dtype in (torch.int64, torch.int32) else 1)
