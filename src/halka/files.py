"""Atomic writes, so that a reader sees the earlier output or the finished new one; and the cache's place."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halka.errors import HalkaError


@contextmanager
def staged(folder: str | os.PathLike[str], last: str | None = None) -> Iterator[Path]:
    """Yield an empty scratch folder whose entries move into `folder` if the block succeeds.

    The scratch folder lies inside `folder`, so each move is a rename and needs no disk space. The
    entry named `last` moves last. Other files in `folder` stay; if a move fails or is interrupted,
    the entries already replaced are put back.
    """
    folder = Path(folder)
    created = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".halka-partial-", dir=folder) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new
            _publish(sorted(new.iterdir(), key=lambda entry: entry.name == last), folder, old)
    except OSError as error:
        raise HalkaError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    finally:
        if created and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def staged_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds, with any files written beside it."""
    path = Path(path)
    if path.is_dir():
        raise HalkaError(f"Cannot write the file {path}: it is a folder.")
    with staged(path.parent, last=path.name) as scratch:
        yield scratch / path.name


def cache_folder() -> Path:
    if named := os.environ.get("HALKA_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "halka")


def _publish(entries: list[Path], folder: Path, old: Path) -> None:
    for entry in entries:
        if entry.is_file():
            with entry.open("rb+") as file:
                os.fsync(file.fileno())
    started: list[str] = []
    try:
        for entry in entries:
            started.append(entry.name)
            # A lone file is replaced in one step; several need their predecessors kept for undoing.
            if (len(entries) > 1 or entry.is_dir()) and os.path.lexists(folder / entry.name):
                os.replace(folder / entry.name, old / entry.name)
            os.replace(entry, folder / entry.name)
    except BaseException:
        for entry, name in zip(entries, started, strict=False):
            if len(entries) > 1 and not entry.exists():
                shutil.move(folder / name, entry)
            if os.path.lexists(old / name):
                shutil.move(old / name, folder / name)
        raise
