"""The activation cache: tensors on disk, so that memory does not grow with the data."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.serialization import config

from halka.calibration.batches import Batch
from halka.graph import map_tensors
from halka.scratch import Scratch, writing_in

_ABSENT = torch.empty(0)
_MOST_BYTES = 2**32
_SMALL, _IN_MEMORY = 2**16, 2**24  # bytes: of a value for which a file is slow, and of all of those


class ActivationCache:
    """A tensor, or a list of them, for each key. Each reading gives a copy, on `device` or else on the CPU.

    Without a `folder` it is temporary, until `close`, and a few small values stay in memory. With `room`,
    values of any size do, on the device, until they take so many bytes.
    """

    def __init__(self, folder: Path | None = None, device: torch.device | None = None, room: int = 0) -> None:
        self._scratch, self._device = None, device or "cpu"
        if folder is None:
            self._scratch = Scratch()
            folder = self._scratch.path
        folder.mkdir(exist_ok=True)
        self._folder, self._room = folder, room or (_IN_MEMORY if self._scratch else 0)
        self._largest, self._home = (room, self._device) if room else (_SMALL, "cpu")
        self._small: dict[int | str, Tensor | list[Tensor]] = {}

    def __setitem__(self, key: int | str, value: Tensor | list[Tensor]) -> None:
        self._forget(key)
        if _bytes(value) < min(self._largest, self._room):
            self._small[key] = map_tensors(value, lambda _, x: x.detach().to(self._home, copy=True))
            self._room -= _bytes(value)
            return
        value = map_tensors(value, lambda _, x: _alone(x.cpu()))
        # The zip format's checksums would take four times as long as the writing.
        with writing_in(self._folder), config.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
            torch.save(value, self._folder / str(key))

    def __getitem__(self, key: int | str) -> Any:
        if key in self._small:
            return map_tensors(self._small[key], lambda _, x: x.to(self._device, copy=True))
        return map_tensors(
            torch.load(self._folder / str(key), weights_only=True), lambda _, x: x.to(self._device)
        )

    def __contains__(self, key: int | str) -> bool:
        return key in self._small or (self._folder / str(key)).exists()

    def __delitem__(self, key: int | str) -> None:
        if not self._forget(key):
            (self._folder / str(key)).unlink()

    def close(self) -> None:
        self._small.clear()
        if self._scratch:
            self._scratch.remove()

    def _forget(self, key: int | str) -> bool:
        """Whether it was in memory."""
        if found := key in self._small:
            self._room += _bytes(self._small.pop(key))
        return found


def _bytes(value: Tensor | list[Tensor]) -> int:
    return sum(x.numel() * x.element_size() for x in (value if isinstance(value, list) else [value]))


def _alone(x: Tensor) -> Tensor:
    """Saving a view would write all that it is a view of."""
    whole = x.layout == torch.strided and x.untyped_storage().nbytes() <= x.nbytes
    return x.detach() if whole else x.detach().clone()


class BatchCache:
    """A list of batches, whose tensors are in a temporary `ActivationCache`."""

    def __init__(self) -> None:
        self._tensors = ActivationCache()
        self._outlines: list[tuple[int, Batch]] = []  # a batch's key, and itself with empty tensors
        self._bytes = 0

    def add(self, batch: Batch) -> None:
        key, tensors = len(self), batch.flat()
        self._tensors[key] = tensors
        self._outlines.append((key, batch.map(lambda _: _ABSENT)))
        self._bytes += _bytes(tensors)

    @property
    def full(self) -> bool:
        """Whether it is time to stop adding what is only kept to save work."""
        return self._bytes >= _MOST_BYTES

    def __len__(self) -> int:
        return len(self._outlines)

    def __getitem__(self, index: int) -> Batch:
        key, outline = self._outlines[index]
        return outline.refilled(self._tensors[key])

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def close(self) -> None:
        self._tensors.close()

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
