"""Progress bars with time left. They are silent unless the caller has entered `showing()`."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar

from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.segment import Segment
from rich.text import Text

from halka.deadline import check_deadline
from halka.errors import printable, warn

T = TypeVar("T")
_REFRESHES = 4  # a second
_LONGEST_SILENCE = 30  # seconds, in a log

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


class Screen(Console):
    """A console on which a user's text stays text: escape codes in it are spelled out, and not obeyed."""

    def __init__(self, stderr: bool = False) -> None:
        notebook = _in_notebook()  # which shows stderr as if it were an error
        super().__init__(stderr=stderr and not notebook, highlight=False, force_jupyter=False)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        return super().render(_spelled_out(renderable), options)


def _spelled_out(renderable: RenderableType) -> RenderableType:
    if isinstance(renderable, Text) and (spelled := printable(renderable.plain)) != renderable.plain:
        return Text(spelled, renderable.style, overflow="fold", end=renderable.end)
    return printable(renderable) if isinstance(renderable, str) else renderable


class _NotebookProgress(Progress):
    """Bars as one output of a cell, which is written over. Rich's own need ipywidgets."""

    def start(self) -> None:
        self._output, self._drawn = sys.modules["IPython.display"].display({}, raw=True, display_id=True), 0.0

    def stop(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        if time.monotonic() - self._drawn > 1 / _REFRESHES:
            self.refresh()

    def refresh(self) -> None:
        with self.console.capture() as bars:
            self.console.print(self.get_renderable())
        self._output.update({"text/plain": bars.get()}, raw=True)
        self._drawn = time.monotonic()


@contextmanager
def showing(console: Console) -> Iterator[None]:
    """Draw the bars of `track` and `stage` on `console`; where it is no terminal, print a line for each."""
    kind = _NotebookProgress if _in_notebook() else Progress
    console = Console(quiet=True) if os.environ.get("RANK", "0") != "0" else console  # one process speaks
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with kind(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=_REFRESHES,
        disable=not (console.is_terminal or _in_notebook()),
    ) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def showing_on_stderr() -> AbstractContextManager[None]:
    """As `showing`, unless that has been entered."""
    return nullcontext() if _display.get() else showing(Screen(stderr=True))


@contextmanager
def showing_in_notebooks() -> Iterator[None]:
    """Someone watches a cell run, where a script's output is its own."""
    with showing_on_stderr() if _in_notebook() else nullcontext():
        yield


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def announce(message: str) -> None:
    """Say something that should not wait for the end of a long run."""
    if _display.get() is None:
        warn(message)
    say(f"Note: {message}")


def say(message: str) -> None:
    """Show a line above the bars, if they are being shown."""
    if (display := _display.get()) is not None:
        display.console.print(message, markup=False, highlight=False)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate over `items` under a bar."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with stage(description, total) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def stage(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a bar while the block runs. Calling the yielded function advances it by one."""
    with meter(description, total) as show:
        done = count(1)
        yield lambda: show(next(done), "")


@contextmanager
def meter(description: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """As `stage`, with a function that takes how much is done, and a remark to show.

    Where there is no terminal, a line is printed at each tenth of the way, if it has a remark or took long.
    """
    check_deadline()
    display = _display.get()
    if display is None:
        yield lambda done, remark: check_deadline()
        return
    if display.disable:
        display.console.print(f"{description}...", markup=False, highlight=False)
    task, tenths, spoke = display.add_task(description, total=total), 0, time.monotonic()

    def show(done: int, remark: str) -> None:
        nonlocal tenths, spoke
        check_deadline()
        display.update(task, completed=done, description=f"{description}: {remark}" if remark else None)
        is_news = remark or time.monotonic() - spoke > _LONGEST_SILENCE
        if display.disable and is_news and total and 10 * done // total > tenths:
            tenths, spoke = 10 * done // total, time.monotonic()
            display.console.print(f"  {10 * tenths}%: {remark or description}", markup=False, highlight=False)

    try:
        yield show
    finally:
        display.remove_task(task)
