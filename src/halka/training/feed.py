"""The user's data as an endless, seeded stream of training batches, and a held-back part."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from halka.calibration import Batch, Forward, check_same_data, iter_batches
from halka.calibration.cache import BatchCache
from halka.calibration.shards import digest
from halka.errors import DataError
from halka.progress import stage
from halka.training.rows import Batcher, Sample

_WINDOW_BYTES, _WINDOW_SAMPLES = 2**28, 2**15  # read, shuffled and sorted together
_HOLD_ONE_IN, _MOST_HELD = 10, 512


class Feed:
    """Later passes replay the first from disk, unless the data gives new inputs each time it is read.

    Attributes:
        held: the batches that are never trained on. Nor is any copy of their samples.
        example: the first batch, as it was given.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        forward: Forward | None,
        batch_size: int | None,
        seed: int,
        turn: int,
        cache: BatchCache,
    ) -> None:
        """Each `turn` with one seed holds back the same samples, and gives the rest in another order."""
        self._model, self._data, self._forward, self._size = model, data, forward, batch_size
        self._random, self._cache = random.Random(seed), cache
        with self._seeded():
            source = iter_batches(model, data, forward)
            if (example := next(source, None)) is None:
                raise DataError("The data has no batches. If it is a generator, it may have been used up.")
            # Student and teacher both go through `forward`, even if only one of them is captured.
            self.example = replace(example.map(torch.Tensor.clone), direct=False)
        self.batcher = Batcher(model, self.example)
        self._source = chain([self.example], source)
        with stage("Reading data"):
            window = self._read(self._source)
        held = self._hold_back(window)
        self._held_keys = {sample.key for sample in held}
        self.held = self.batcher.batches(held, batch_size, self._random)
        self._seen = set(self._held_keys)
        self._random.seed(f"{seed} {turn}")
        self._first = self._batches(window, self._seen)
        if not self._first:
            raise DataError(
                "Training needs at least two different "
                f"{'samples' if self.batcher.separable else 'batches'}, since some are held back."
            )
        check_same_data([*self.held, *self._first[:8]])

    @property
    def fingerprint(self) -> str:
        """Of the data that was read first, labels included. Ask before training, which uses it up."""
        return digest(x for batch in (*self.held, *self._first) for x in batch.flat())

    def _hold_back(self, window: list[Sample]) -> list[Sample]:
        rows = 1 if self.batcher.separable else self.example.size
        return self._random.sample(window, max(1, min(len(window) // _HOLD_ONE_IN, _MOST_HELD // rows)))

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """A loader that shuffles or augments draws the same in every run, and in every process."""
        states, seed = (random.getstate(), np.random.get_state()), self._random.getrandbits(31)
        with torch.random.fork_rng(devices=[]):
            for reseed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                reseed(seed)
            try:
                yield
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])

    def _read(self, source: Iterator[Batch]) -> list[Sample]:
        window: list[Sample] = []
        size = 0
        with self._seeded():
            while size < _WINDOW_BYTES and len(window) < _WINDOW_SAMPLES and (batch := next(source, None)):
                window += self.batcher.split(replace(batch, direct=False))
                size += sum(x.nbytes for x in batch.flat())
        return window

    def _batches(self, window: list[Sample], seen: set[str]) -> list[Batch]:
        keys = [sample.key for sample in window]
        seen.update(keys)
        kept = (sample for sample, key in zip(window, keys, strict=True) if key not in self._held_keys)
        return self.batcher.batches(kept, self._size, self._random)

    def _pass(self, source: Iterator[Batch], seen: set[str]) -> Iterator[Batch]:
        while window := self._read(source):
            yield from self._batches(window, seen)

    def __iter__(self) -> Iterator[tuple[Batch, int | None]]:
        """Each batch, with a number that it has again whenever it comes again."""
        complete = True
        for batch in chain(_drained(self._first), self._pass(self._source, self._seen)):
            complete = not self._cache.full
            if complete:
                self._cache.add(batch)
            yield batch, len(self._cache) - 1 if complete else None
        while True:
            with self._seeded():
                source = iter_batches(self._model, self._data, self._forward)
                head = [batch.map(torch.Tensor.clone) for batch in islice(source, 4)]
            keys = {sample.key for batch in head for sample in self.batcher.split(batch)}
            if not head or (complete and keys <= self._seen):
                break
            batches = self._pass(chain(head, source), set())
            if (first := next(batches, None)) is None:
                break
            yield from ((batch, None) for batch in chain([first], batches))
        while True:
            for number in self._random.sample(range(len(self._cache)), len(self._cache)):
                yield self._cache[number], number


def _drained(batches: list[Batch]) -> Iterator[Batch]:
    while batches:
        yield batches.pop()
