"""halka compress"""

import json
from pathlib import Path
from typing import Any

import typer
from rich.console import Group
from rich.text import Text

from halka import processes
from halka.api.compress import compress
from halka.backends.table import get_target
from halka.cli.screen import INTERRUPTED, Answer
from halka.errors import BudgetError
from halka.pipeline.output import NEAREST, STATE
from halka.report.terminal import render_report
from halka.report.wording import floor_missed, shortfalls
from halka.text import size_text


def run(model: Any, out: Path | None, **options: Any) -> Answer:
    try:
        report = compress(model, out=out, **options).report
    except BudgetError as error:
        if error.nearest is None:
            raise
        report = error.nearest.report
    if processes.rank():  # the first process prints for all
        raise typer.Exit
    search, announced = report.search, get_target(report.target).zeros_notice  # shown since pruning began
    notes = [note for note in report.notes if note != announced]
    view = render_report(report.model_copy(update={"notes": notes}))
    missed = search is not None and not search.met
    if out is not None:
        folder = str(out / NEAREST if missed else out)
        view = Group(
            view,
            "",
            Text.assemble("Wrote ", (folder, "bold"), f": {', '.join(report.files)}"),
            *_kept_work(out),
        )
    told = [*report.notes, *floor_missed(report), *shortfalls(report), *(search.statements if search else ())]
    status = INTERRUPTED if search and search.ended == "interrupted" else int(missed)
    failure = search.statements[0] if search and missed else None
    return Answer(json.loads(report.to_json()), view, told, status, failure)


def _kept_work(out: Path) -> list[Text]:
    """It is hidden, and several times the model's size, so it would be shipped unseen."""
    state = out / STATE
    if not (size := sum(file.stat().st_size for file in state.rglob("*") if file.is_file())):
        return []
    return [
        Text.assemble(
            (str(state), "bold"),
            f" has {size_text(size)} of work to go on from. Delete it before you ship the folder.",
        )
    ]
