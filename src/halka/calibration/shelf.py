"""Batches kept on disk, so that memory does not grow with them."""

import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Self

import torch

from halka.calibration.batches import Batch
from halka.errors import DataError

_ABSENT = torch.empty(0)
_MOST_BYTES = 2**32


class Shelf:
    """A list of batches in a temporary folder."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="halka-")
        self._outlines: list[Batch] = []  # each with empty tensors in place of its own
        self._bytes = 0

    def add(self, batch: Batch) -> None:
        # Copies, because saving a view would write all that it is a view of.
        tensors = [tensor.detach().to("cpu", copy=True) for tensor in batch.flat()]
        try:
            torch.save(tensors, self._path(len(self)))
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"Cannot keep the data in {Path(self._folder.name).parent}. "
                "Is the disk full? TMPDIR names another place."
            ) from error
        self._outlines.append(batch.map(lambda _: _ABSENT))
        self._bytes += sum(tensor.nbytes for tensor in tensors)

    @property
    def full(self) -> bool:
        """Whether it is time to stop adding what is only kept to save work."""
        return self._bytes >= _MOST_BYTES

    def _path(self, index: int) -> Path:
        return Path(self._folder.name, f"{index}.pt")

    def __len__(self) -> int:
        return len(self._outlines)

    def __getitem__(self, index: int) -> Batch:
        return self._outlines[index].refilled(torch.load(self._path(index), weights_only=True))

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def close(self) -> None:
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Recording:
    """A stream that can be read again, as far as `shelf` had room. `start` was taken from it before."""

    def __init__(self, start: Shelf, rest: Iterator[Batch], shelf: Shelf) -> None:
        self._start, self._rest, self._shelf = start, rest, shelf

    def __iter__(self) -> Iterator[Batch]:
        yield from chain(self._start, self._shelf)
        for batch in self._rest:
            if not self._shelf.full:
                self._shelf.add(batch)
            yield batch
