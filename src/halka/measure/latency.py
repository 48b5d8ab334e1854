"""Timing several models fairly: in turns, so that a busy spell on the machine slows them alike."""

import sys
import time
from collections.abc import Callable, Sequence
from statistics import median

from halka.measure.results import Latency
from halka.progress import track

ROUNDS = 9
_TURN_SECONDS = 0.1
_TURN_CALLS = 20
_IDLE_SECONDS = 0.02 if sys.platform == "win32" else 0.01  # Windows counts CPU time in steps of 16 ms
_IDLE_TRIES = 50


def time_calls(calls: Sequence[Callable[[], object]], rounds: int = ROUNDS) -> list[Latency]:
    """The latency of each call. Each round gives each call one turn, and another call goes first."""
    turns: list[list[float]] = [[] for _ in calls]
    for first in track(range(rounds), "Timing"):
        for offset in range(len(calls)):
            index = (first + offset) % len(calls)
            wait_until_idle()
            turns[index].append(1000 * _turn(calls[index]))
    return [Latency(median_ms=median(times), low_ms=min(times), high_ms=max(times)) for times in turns]


def _turn(call: Callable[[], object]) -> float:
    call()  # wakes the runtime's threads and fills the caches
    times: list[float] = []
    while sum(times) < _TURN_SECONDS and len(times) < _TURN_CALLS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def wait_until_idle() -> None:
    """Wait until this process stops using the CPU.

    After a call, a runtime's worker threads spin for a while, and would take cores from the next
    model. Switching that off instead would time a session that users don't run.
    """
    for _ in range(_IDLE_TRIES):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 10:
            return
