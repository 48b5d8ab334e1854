"""A time by which long work gives up. Every progress bar looks at it, so no loop has to."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
_started: ContextVar[float | None] = ContextVar("started", default=None)


class OutOfTime(BaseException):
    """No `Exception`, or the code that falls back on a failure would take it for one."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the block once it has taken this long, or an outer block has had its time."""
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()


def check_deadline() -> None:
    if seconds_left() < 0:
        raise OutOfTime


@contextmanager
def counting_from_now() -> Iterator[None]:
    """Make the time limits of the calls in the block count from here, imports included."""
    token = _started.set(time.monotonic())
    try:
        yield
    finally:
        _started.reset(token)


def start_time() -> float:
    return _started.get() or time.monotonic()
