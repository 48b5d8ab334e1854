"""Sharing out work whose statistics would not all fit in memory at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

HESSIAN_BYTES = 768 * 2**20  # held at once; a larger model takes several passes over the data


def in_chunks(items: Iterable[T], size: Callable[[T], int], limit: int = HESSIAN_BYTES) -> Iterator[list[T]]:
    """Runs of `items` whose sizes stay within `limit`. One that exceeds it alone is a run of its own."""
    chunk: list[T] = []
    held = 0
    for item in items:
        if chunk and held + size(item) > limit:
            yield chunk
            chunk, held = [], 0
        chunk.append(item)
        held += size(item)
    if chunk:
        yield chunk
