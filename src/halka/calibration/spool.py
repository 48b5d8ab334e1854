"""Calibration data, read once and replayed from disk, so that memory does not grow with it."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from halka.calibration.batches import Batch, Forward, iter_batches
from halka.errors import DataError, RecipeError
from halka.graph import tensors_of
from halka.progress import track

# The default allowance: about 450 photographs or 130,000 tokens. More no longer changes the result.
_MOST_VALUES = 2**26
_VALUES_PER_TOKEN = 512
_MOST_BATCHES = 2048


class Spool:
    """The first batches of `data`, up to `samples` rows, or to the default allowance."""

    def __init__(
        self, model: nn.Module, data: Any, forward: Forward | None = None, samples: float | None = None
    ) -> None:
        if samples is not None and not samples >= 1:
            raise RecipeError(f"samples must be at least 1, not {samples}.")
        self._folder = tempfile.TemporaryDirectory(prefix="halka-")
        self._outlines: list[Batch] = []  # each with empty tensors in place of its own
        self._padded: list[bool] = []
        self.samples = 0
        self.cut_short = False  # by the default allowance
        values = 0
        total = len(data) if hasattr(data, "__len__") and not isinstance(data, Tensor | dict) else None
        try:
            for batch in track(iter_batches(model, data, forward), "Reading data", total):
                if samples is None and (values >= _MOST_VALUES or len(self) >= _MOST_BATCHES):
                    self.cut_short = True
                    break
                self._add(batch)
                values += max(map(_work_in, batch.tensors.values()), default=0)
                if samples is not None and self.samples >= samples:
                    break
            if not self._outlines:
                raise DataError("The data has no batches. If it is a generator, it may have been used up.")
        except BaseException:
            self.close()
            raise

    def _add(self, batch: Batch) -> None:
        tensors: list[Tensor] = []

        def take(tensor: Tensor) -> Tensor:
            # A copy, because saving a view would write all that it is a view of.
            tensors.append(tensor.detach().to("cpu", copy=True))
            return _ABSENT

        outline = batch.map(take)
        try:
            torch.save(tensors, self._path(len(self)))
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"Cannot keep the calibration data in {os.path.dirname(self._folder.name)}. "
                "Is the disk full? TMPDIR names another place."
            ) from error
        self._outlines.append(outline)
        self._padded.append(batch.mask is not None)
        self.samples += batch.size

    def _path(self, index: int) -> Path:
        return Path(self._folder.name, f"{index}.pt")

    def __len__(self) -> int:
        return len(self._outlines)

    def __getitem__(self, index: int) -> Batch:
        outline = self._outlines[index]
        tensors = iter(torch.load(self._path(index), weights_only=True))
        return outline.map(lambda _: next(tensors))

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def mask(self, index: int) -> Tensor | None:
        """The padding mask of one batch."""
        return self[index].mask if self._padded[index] else None

    def distinct_calls(self, device: torch.device, most: int = 4) -> list[dict[str, Any]]:
        """A few calls that between them show each argument and dimension that differs among the batches."""
        calls: list[dict[str, Any]] = []
        first, seen = None, set[tuple]()
        for batch in self:
            facts: set[tuple] = {(key, repr(x)) for key, x in batch.inputs.items() if not tensors_of([x])}
            facts |= {(name, *each) for name, x in batch.tensors.items() for each in enumerate(x.shape)}
            first = facts if first is None else first
            differing = {fact[:2] for fact in facts ^ first}
            has_ones = any(fact[2:] == (1,) for fact in facts - first)
            if not calls or differing - seen or (differing and len(calls) < most and not has_ones):
                seen |= differing
                calls.append(batch.map(lambda x: x.to(device)).inputs)
        return calls

    def close(self) -> None:
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_ABSENT = torch.empty(0)


def _work_in(tensor: Tensor) -> int:
    return tensor.numel() * (_VALUES_PER_TOKEN if tensor.dtype in (torch.int64, torch.int32) else 1)
