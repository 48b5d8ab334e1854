"""halka compress"""

import json
from pathlib import Path
from typing import Any

import typer
from rich.console import Group
from rich.text import Text

from halka import processes
from halka.api.compress import compress
from halka.cli.screen import Answer
from halka.report.folder import check_destination
from halka.report.terminal import render_report, shortfalls
from halka.spec import get_target


def run(model: Any, out: Path | None, **options: Any) -> Answer:
    if out is not None:
        check_destination(out)
    result = compress(model, **options)
    if processes.rank():  # the first process writes and prints for all
        raise typer.Exit
    report = result.report
    announced = get_target(report.target).zeros_notice  # on the screen since pruning began
    notes = [note for note in report.notes if note != announced]
    view = render_report(report.model_copy(update={"notes": notes}))
    if out is not None:
        result.save(out)
        view = Group(view, "", Text.assemble("Wrote ", (str(out), "bold"), f": {', '.join(report.files)}"))
    return Answer(json.loads(report.to_json()), view, told=[*report.notes, *shortfalls(report)])
