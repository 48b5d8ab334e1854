"""halka compress"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer
from rich.console import Group
from rich.text import Text

from halka import processes
from halka.api.compress import Result, compress
from halka.cli.screen import INTERRUPTED, Answer
from halka.errors import BudgetError, HalkaError
from halka.report.folder import NEAREST, check_destination
from halka.report.terminal import render_report, shortfalls
from halka.spec import get_target
from halka.tasks import is_output_folder

_STATE = ".search"  # in the output folder
_WORK = "*/rung-*", "study-*/*.safetensors", "solve-*/*.safetensors"  # in the state
_BUDGETS = ("max_drop", "min_agreement", "max_size", "max_memory", "speedup")


def run(model: Any, out: Path | None, **options: Any) -> Answer:
    state = None
    if out is not None:
        check_destination(out)
        if any(options.get(name) is not None for name in _BUDGETS) or options.get("target") == "gguf":
            check_destination(out / NEAREST)
            if options.get("checkpoint") is None:
                state = options["checkpoint"] = out / _STATE
    try:
        result = _compressed(model, options)
    except HalkaError:
        _remove_if_empty(state)
        raise
    if processes.rank():  # the first process writes and prints for all
        raise typer.Exit
    report, search = result.report, result.report.search
    announced = get_target(report.target).zeros_notice  # on the screen since pruning began
    notes = [note for note in report.notes if note != announced]
    view = render_report(report.model_copy(update={"notes": notes}))
    missed = search is not None and not search.met
    if out is not None:
        result.save(folder := out / NEAREST if missed else out)  # a miss must not pass for a result
        view = Group(view, "", Text.assemble("Wrote ", (str(folder), "bold"), f": {', '.join(report.files)}"))
        if not missed and is_output_folder(out / NEAREST):
            shutil.rmtree(out / NEAREST)
        if state and (report.gguf or (search and search.ended == "finished")):
            shutil.rmtree(state, ignore_errors=True)
    told = [*report.notes, *shortfalls(report), *(search.statements if search else ())]
    status = INTERRUPTED if search and search.ended == "interrupted" else int(missed)
    error = search.statements[0] if search and missed else None
    return Answer(json.loads(report.to_json()), view, told, status, error)


def _compressed(model: Any, options: dict[str, Any]) -> Result:
    try:
        return compress(model, **options)
    except BudgetError as error:
        if error.nearest is None:
            raise
        return error.nearest


def _remove_if_empty(state: Path | None) -> None:
    """A refusal leaves no folder behind, unless there is work in it to go on from."""
    if state is not None and not any(found for pattern in _WORK for found in state.glob(pattern)):
        shutil.rmtree(state, ignore_errors=True)
        with suppress(OSError):
            state.parent.rmdir()
