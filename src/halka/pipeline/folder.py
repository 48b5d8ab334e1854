"""Writing what goes with an exported file in its folder."""

from pathlib import Path

from torch import nn

from halka.checkpoint import CHECKPOINT, save_checkpoint
from halka.errors import printable, without_paths
from halka.layers import manifest_of
from halka.pipeline.output import CHECKSUMS, PAGE, RECIPE, write_checksums
from halka.report import Report
from halka.report.html import write_html
from halka.report.report import REPORT
from halka.spec import Recipe
from halka.tasks import Task, describe


def write_sources(task: Task, model: nn.Module, folder: Path) -> None:
    """The preprocessing, the checkpoint and the recipe."""
    task.save_assets(folder)
    if not (folder / CHECKPOINT).exists():  # a search has written it, or it is the exported file
        save_checkpoint(model, folder / CHECKPOINT, describe(model))
    (folder / RECIPE).write_text(Recipe.load(manifest_of(model).recipe or {}).to_yaml(), encoding="utf-8")


def write_report(report: Report, folder: Path) -> Report:
    """The report lists the folder's files, so it comes last but for the manifest."""
    for notes in (report.notes, report.details.notes if report.details else []):
        notes[:] = (printable(without_paths(note)) for note in notes)  # they quote other libraries' errors
    for reasons in (report.frozen, report.left_in_float):
        reasons |= {name: without_paths(why) for name, why in reasons.items()}
    for group in report.groups or ():
        group.frozen = group.frozen and without_paths(group.frozen)
    report.files = sorted({REPORT, PAGE, CHECKSUMS, *(entry.name for entry in folder.iterdir())})
    write_html(report, folder / PAGE)
    report.save(folder / REPORT)
    write_checksums(folder, report.target, missed_budget=bool(report.search and not report.search.met))
    return report
