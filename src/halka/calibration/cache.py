"""Batches kept on disk, so that memory does not grow with them."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Self

import torch

from halka.calibration.batches import Batch
from halka.scratch import Scratch, writing_in

_ABSENT = torch.empty(0)
_MOST_BYTES = 2**32


class BatchCache:
    """A list of batches in a temporary folder."""

    def __init__(self) -> None:
        self._folder = Scratch()
        self._outlines: list[tuple[Path, Batch]] = []  # a batch's file, and itself with empty tensors
        self._bytes = 0

    def add(self, batch: Batch) -> None:
        # Copies, because saving a view would write all that it is a view of.
        tensors = [tensor.detach().to("cpu", copy=True) for tensor in batch.flat()]
        with writing_in(self._folder.parent):
            torch.save(tensors, path := self._folder.path / f"{len(self)}.pt")
        self._outlines.append((path, batch.map(lambda _: _ABSENT)))
        self._bytes += sum(tensor.nbytes for tensor in tensors)

    @property
    def full(self) -> bool:
        """Whether it is time to stop adding what is only kept to save work."""
        return self._bytes >= _MOST_BYTES

    def __len__(self) -> int:
        return len(self._outlines)

    def __getitem__(self, index: int) -> Batch:
        path, outline = self._outlines[index]
        return outline.refilled(torch.load(path, weights_only=True))

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def close(self) -> None:
        self._folder.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Recording:
    """A stream that can be read again, as far as `cache` had room. `start` was taken from it before."""

    def __init__(self, start: BatchCache, rest: Iterator[Batch], cache: BatchCache) -> None:
        self._start, self._rest, self._cache = start, rest, cache

    def __iter__(self) -> Iterator[Batch]:
        yield from chain(self._start, self._cache)
        for batch in self._rest:
            if not self._cache.full:
                self._cache.add(batch)
            yield batch
