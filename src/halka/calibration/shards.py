"""Sharing calibration out among processes: each runs some of the batches, and the statistics are summed."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from halka import processes
from halka.calibration.batches import Batch
from halka.calibration.cache import BatchCache
from halka.errors import DataError
from halka.graph import map_tensors

T = TypeVar("T")


@dataclass
class _Share(Generic[T]):
    numbers: Sequence[int]
    fetch: Callable[[int], T]
    generator: torch.Generator | None

    def __len__(self) -> int:
        return len(self.numbers[processes.rank() :: processes.count()])

    def __iter__(self) -> Iterator[T]:
        generator = self.generator or torch.Generator()
        seed = int(torch.randint(2**31, (), generator=generator))
        for number in self.numbers[processes.rank() :: processes.count()]:
            generator.manual_seed(seed + 1 + number)
            yield self.fetch(number)
        generator.manual_seed(seed)


def own_numbers(numbers: Sequence[int], generator: torch.Generator | None = None) -> _Share[int]:
    """This process's share. `generator` is reseeded for each, so that it draws the same in any process."""
    return _Share(numbers, int, generator)


def own_batches(batches: BatchCache, generator: torch.Generator | None = None) -> _Share[Batch]:
    """As `own_numbers`, for all the batches."""
    return _Share(range(len(batches)), batches.__getitem__, generator)


def sum_up(statistics: Iterable[Any], device: torch.device | None = None) -> None:
    """Give each of these what its twins in the other processes have seen. All get the same bits."""
    for own in statistics if processes.count() > 1 else ():
        twins = [_moved(twin, device) for twin in processes.gathered(_moved(own, None))]
        for other in twins[1:]:
            twins[0].merge(other)
        vars(own).update(vars(twins[0]))


def _moved(statistic: Any, device: torch.device | None) -> Any:
    moved = copy.copy(statistic)
    vars(moved).update(map_tensors(vars(statistic), lambda _, x: x.to(device or "cpu")))
    return moved


def bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().cpu().flatten().contiguous()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a lone value may have any stride


def digest(tensors: Iterable[Tensor]) -> str:
    """A fingerprint of the values."""
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(bytes_of(tensor).numpy().data)
    return found.hexdigest()


def check_same_data(batches: Iterable[Batch]) -> None:
    if processes.count() > 1:
        own = digest(tensor for batch in batches for tensor in batch.tensors.values())
        if len(set(processes.gathered(own))) > 1:
            raise DataError(
                "The processes got different data. Give each the whole of it, in the same order and with no "
                "DistributedSampler: halka shares it out. HALKA_DISTRIBUTED=0 lets each process work alone."
            )
