"""The output folder: what may be written where, and writing it in one step."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from torch import nn

from halka.checkpoint import save_checkpoint
from halka.errors import HalkaError
from halka.files import staged
from halka.layers import ledger_of
from halka.report.html import write_html
from halka.report.schema import FILE_NAME, Report
from halka.spec import Recipe
from halka.spec.target import TARGETS
from halka.targets.runtime import MODEL_STEM
from halka.tasks import Task, describe, is_output_folder

GGUF_FILE = f"{MODEL_STEM}.gguf"
CHECKPOINT = f"{MODEL_STEM}.safetensors"
NEAREST = "nearest"  # the folder, inside an output, for a search that missed its budget
RECIPE = "recipe.yaml"
HTML_FILE = "report.html"
# The files to expect in an output before it has been made.
_USUAL = (
    *(MODEL_STEM + each.suffix for each in TARGETS.values()),
    RECIPE,
    FILE_NAME,
    HTML_FILE,
    "config.json",
)


def check_destination(folder: str | os.PathLike[str], names: Iterable[str] = _USUAL) -> None:
    """Refuse a folder that cannot be written, or where `names` would replace files that aren't halka's."""
    folder = Path(folder)
    if os.path.lexists(folder) and not folder.is_dir():
        raise HalkaError(f"Cannot write to {folder}: it is a file, and the output is a folder.")
    if not is_output_folder(folder) and (taken := [name for name in names if os.path.lexists(folder / name)]):
        raise HalkaError(
            f"{folder} already holds {', '.join(taken)}, which halka did not write and would overwrite. "
            "Choose another output folder."
        )
    with staged(folder):
        pass


def write_sources(task: Task, model: nn.Module, folder: Path) -> None:
    """What goes with an exported file: the preprocessing, the checkpoint and the recipe."""
    task.save_assets(folder)
    if not (folder / CHECKPOINT).exists():  # a search has written it, or it is the exported file
        save_checkpoint(model, folder / CHECKPOINT, describe(model))
    (folder / RECIPE).write_text(Recipe.load(ledger_of(model).recipe or {}).to_yaml(), encoding="utf-8")


def write_report(report: Report, folder: Path) -> Report:
    """The report comes last, and lists the folder's files."""
    report.files = sorted({FILE_NAME, HTML_FILE, *(entry.name for entry in folder.iterdir())})
    write_html(report, folder / HTML_FILE)
    report.save(folder / FILE_NAME)
    return report


def publish(source: Path, folder: str | os.PathLike[str]) -> None:
    """Copy a finished output into `folder`, in place of an earlier one. Other files there stay."""
    names = sorted(entry.name for entry in source.iterdir())
    check_destination(folder, names)
    earlier = _earlier_files(folder)
    with staged(folder, last=FILE_NAME) as scratch:
        shutil.copytree(source, scratch, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for entry in Path(folder).iterdir():
        if entry.name in earlier and entry.name not in names:  # another model's tokenizer, say
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()


def _earlier_files(folder: str | os.PathLike[str]) -> list[str]:
    try:
        return Report.load(Path(folder, FILE_NAME)).files
    except HalkaError:
        return []
