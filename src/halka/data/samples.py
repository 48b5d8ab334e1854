"""Raw samples, and choosing some of them evenly."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class Samples:
    """What a reader found, before any preprocessing."""

    inputs: list[Any]
    total: int  # before sampling
    notes: list[str] = field(default_factory=list)
    labels: list[tuple[str, str]] | None = None  # for each input: its label as written, and where
    multi_hot: list[list[int]] | None = None  # in place of labels: for each input, 0 or 1 for each class
    class_names: list[str] = field(default_factory=list)  # by number, if the file has them
    folders: list[str] = field(default_factory=list)  # if labels are folder names: all, before sampling
    places: list[str] = field(default_factory=list)  # for each input, with no folder above the user's own


def spread(total: int, count: int, seed: int) -> list[int]:
    """Rising indices, one at random from each of `count` equal parts of `range(total)`.

    A file sorted by class thus gives each class its share, which a plain random draw does not.
    """
    if count >= total:
        return list(range(total))
    rng = random.Random(seed)
    return [rng.randrange(part * total // count, (part + 1) * total // count) for part in range(count)]


def whole_groups(sizes: Mapping[T, int], samples: int, seed: int) -> set[T]:
    """An even choice of groups that have about so many samples between them."""
    groups = list(sizes)
    count = max(1, samples * len(groups) // max(sum(sizes.values()), 1))
    return {groups[index] for index in spread(len(groups), count, seed)}


def sample(stream: Callable[[], Iterable[T]], count: int, seed: int) -> tuple[Iterator[T], int]:
    """`count` items of a stream, and its length. One pass counts and a second picks, so none is held."""
    total = sum(1 for _ in stream())
    chosen = set(spread(total, count, seed))
    return (item for index, item in enumerate(stream()) if index in chosen), total
