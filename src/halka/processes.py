"""Working as one of several processes, started by `torchrun` or `accelerate launch`.

All processes make the same calls on the same model and data. Alone, everything here does nothing.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from halka.errors import require

T = TypeVar("T")


def _together() -> bool:
    if os.environ.get("HALKA_DISTRIBUTED") == "0" or not dist.is_available():
        return False
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        require("accelerate", "distributed").PartialState(cpu=not torch.accelerator.is_available())
    return dist.is_initialized()


def count() -> int:
    return dist.get_world_size() if _together() else 1


def rank() -> int:
    return dist.get_rank() if _together() else 0


def gathered(value: T) -> list[T]:
    """Each process's `value`, in order of rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def sum_(tensors: list[Tensor]) -> None:
    """Replace each tensor by its sum over the processes."""
    if count() > 1:
        for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            pending.wait()


@contextmanager
def in_turn() -> Iterator[None]:
    """Run the block in one process at a time."""
    for _ in range(rank() + 1):
        gathered(None)
    yield
    for _ in range(rank(), count()):
        gathered(None)
