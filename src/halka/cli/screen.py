"""What reaches the screen: the result on stdout; progress, notes and errors on stderr; nothing else."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple

import typer
from rich.console import RenderableType
from rich.text import Text

from halka.deadline import counting_from_now
from halka.errors import HalkaError, HalkaWarning
from halka.progress import Screen, showing
from halka.scratch import long_work

_QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
INTERRUPTED = 130


class Answer(NamedTuple):
    """A command's result for --json and for people, and the warnings that the latter already tells."""

    data: Any
    view: RenderableType
    told: Sequence[str] = ()
    status: int = 0
    error: str | None = None


def present(command: Callable[[], Answer], as_json: bool) -> None:
    """Run a command and print its answer, or its refusal."""
    errors = Screen(stderr=True)
    notes: list[str] = []
    try:
        with (
            _quiet(notes),
            _stdout_to_stderr(),
            showing(errors),
            counting_from_now(),
            long_work(),
        ):
            answer = command()
    except (HalkaError, OSError) as error:  # a file that is not allowed is no fault in the code either
        errors.print(Text.assemble(("Error: ", "bold red"), str(error)), soft_wrap=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        errors.print("Interrupted.")
        raise typer.Exit(INTERRUPTED) from None
    if as_json:
        # JSON has no NaN or Infinity, so they become strings, as in report.json.
        print(json.dumps(json.loads(json.dumps(answer.data), parse_constant=str), indent=2))
    else:
        if hasattr(sys.stdout, "reconfigure"):  # a narrow encoding may lack × and ─
            sys.stdout.reconfigure(errors="replace")
        Screen().print(answer.view)
    for note in dict.fromkeys(notes):
        if as_json or note not in answer.told:
            errors.print(Text.assemble(("Note: ", "yellow"), note))
    if answer.error:
        errors.print(Text.assemble(("Error: ", "bold red"), answer.error), soft_wrap=True)
    if answer.status:
        raise typer.Exit(answer.status)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """A user's own model may print, and so does SciPy's HiGHS, from C++, straight to the descriptor."""
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _quiet(notes: list[str]) -> Iterator[None]:
    """Silence other libraries' warnings and logs, and gather halka's own warnings in `notes`."""

    def gather(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, HalkaWarning):
            notes.append(str(message))

    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", HalkaWarning)
            warnings.showwarning = gather
            yield
    finally:
        logging.disable(level)
