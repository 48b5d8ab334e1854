"""Progress bars with time left. They are silent unless the caller has entered `showing()`."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from halka.errors import warn

T = TypeVar("T")

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def showing(console: Console) -> Iterator[None]:
    """Draw the bars of `track` and `stage` on `console`; where it is no terminal, print a line for each."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def announce(message: str) -> None:
    """Say something that should not wait for the end of a long run."""
    if (display := _display.get()) is not None:
        display.console.print(f"Note: {message}", markup=False, highlight=False)
    else:
        warn(message)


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
    display = _display.get()
    if display is None:
        yield lambda: None
        return
    if display.disable:
        display.console.print(f"{description}...", markup=False, highlight=False)
    task = display.add_task(description, total=total)
    try:
        yield lambda: display.advance(task)
    finally:
        display.remove_task(task)
