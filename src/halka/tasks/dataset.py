"""Batches of model inputs, made from raw samples when they are asked for."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from halka.data.samples import spread, whole_groups
from halka.errors import DataError, printable

Batch = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Yields the same batches on every pass: the model's inputs and, with labels, the key "labels"."""

    items: list[Any] = field(repr=False)
    collate: Callable[[list[Any]], Batch] = field(repr=False)
    batch_size: int
    total: int  # samples in the file
    notes: list[str]
    targets: list[Any] | None = field(default=None, repr=False)  # for each item: classes, or a pair's score
    paired: bool = False  # each item is two samples
    self_labelled: bool = False  # `collate` makes the labels
    length: Callable[[Any], int] | None = field(default=None, repr=False)  # batches hold like lengths
    places: list[str] = field(default_factory=list, repr=False)  # for each item, in the user's files
    aside: Callable[[Any], Any] | None = field(default=None, repr=False)  # what a tally needs of an item
    labelled_aside: bool = False  # whether that holds labels
    group: Callable[[Any], Hashable] | None = field(default=None, repr=False)  # of items that stay together
    excerpt: Callable[[Any], Any] | None = field(default=None, repr=False)  # of an item, to calibrate on

    @property
    def samples(self) -> int:
        return len(self.items) * self._width

    @property
    def scored(self) -> bool:
        """Whether it has labels in any form."""
        return self.self_labelled or self.labelled_aside or self.targets is not None

    @property
    def side_data(self) -> Any:
        """What a tally needs beside the batches, in their order: each `aside`, or each pair's score."""
        order = (index for batch in self._batches() for index in batch)
        if self.aside:
            return [self.aside(self.items[index]) for index in order]
        return (
            torch.tensor([self.targets[index] for index in order]) if self.paired and self.targets else None
        )

    @property
    def places_in_order(self) -> list[str]:
        """One for each sample, in the order in which they come; or none."""
        order = (index for batch in self._batches() for index in batch) if self.places else ()
        return [printable(self.places[index]) for index in order for _ in range(self._width)]

    def __len__(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[Batch]:
        for indices in self._batches():
            batch = self.collate([self.items[index] for index in indices])
            if self.targets is not None and not self.paired:
                batch["labels"] = torch.tensor([self.targets[index] for index in indices])
            yield batch

    def split(self, n: int, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """The rest, and `n` samples held out evenly. Pairs and groups stay together."""
        count = max(1, n // self._width)
        if n < 1 or count >= len(self.items):
            raise DataError(f"Cannot hold out {n} of {self.samples} samples. Give more data, or --eval.")
        held = self._of_whole_groups(count, seed)
        held = held if 0 < len(held) < len(self.items) else spread(len(self.items), count, seed)
        return self._subset(sorted(set(range(len(self.items))) - set(held))), self._subset(held)

    def excerpts(self) -> "Dataset":
        return replace(self, items=list(map(self.excerpt, self.items))) if self.excerpt else self

    def drawn(self, n: int, seed: int) -> "Dataset":
        """`n` samples at random. A text's chance goes with the square of its length: long ones teach more."""
        rng, length = random.Random(seed), self.length or (lambda _: 1)
        keys = [rng.expovariate(1) / max(length(item), 1) ** 2 for item in self.items]
        return self._subset(sorted(range(len(keys)), key=keys.__getitem__)[: max(1, n // self._width)])

    @property
    def _width(self) -> int:
        return 2 if self.paired else 1

    def _of_whole_groups(self, count: int, seed: int) -> list[int]:
        groups = list(map(self.group, self.items)) if self.group else []
        chosen = whole_groups(Counter(groups), count, seed)
        return [index for index, group in enumerate(groups) if group in chosen]

    def _subset(self, indices: list[int]) -> "Dataset":
        targets = None if self.targets is None else [self.targets[index] for index in indices]
        items, places = ([each[i] for i in indices] if each else [] for each in (self.items, self.places))
        return replace(self, items=items, targets=targets, notes=list(self.notes), places=places)

    def _batches(self) -> list[list[int]]:
        order = list(range(len(self.items)))
        if (length := self.length) is not None:
            order.sort(key=lambda index: length(self.items[index]))
        size = max(1, self.batch_size // self._width)
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        if length is not None:
            random.Random(0).shuffle(batches)  # whoever takes only the first few sees all lengths
        return batches
