"""When long work gives up: at a time limit, which every progress bar looks at, or on a signal."""

import math
import os
import signal
import threading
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


@contextmanager
def interruptible() -> Iterator[None]:
    """In the block, being told to end (SIGTERM, a closed terminal) is the same as Ctrl-C.

    A signal that the program handles or ignores stays so.
    """
    endings = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    in_main = threading.current_thread() is threading.main_thread()
    taken = [each for each in endings if in_main and signal.getsignal(each) is signal.SIG_DFL]
    owner = os.getpid()

    def interrupt(number: int, frame: object) -> None:
        if os.getpid() == owner:
            raise KeyboardInterrupt
        signal.signal(number, signal.SIG_DFL)  # a fork, such as a pool's worker, just ends
        signal.raise_signal(number)

    for each in taken:
        signal.signal(each, interrupt)
    try:
        yield
    finally:
        for each in taken:
            if signal.getsignal(each) is interrupt:
                signal.signal(each, signal.SIG_DFL)
