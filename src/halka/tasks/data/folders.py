"""The files of one kind in a folder and below it."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from halka.errors import DataError
from halka.tasks.data.cells import listing
from halka.tasks.data.options import MAX_FOLDER_FILES, ReadOptions
from halka.tasks.data.samples import Samples, spread

_NO_CLASS = {"images", "imgs", "img"}  # as in n01443537/images/1.jpg
_NO_DATA = re.compile(r"\..*|(readme|licen[cs]e|copying|citation)([-_.]\w+)?\.(md|txt|rst)", re.IGNORECASE)


def list_files(folder: Path, suffixes: Collection[str], what: str) -> tuple[list[Path], list[str]]:
    """The files in the order of their paths, and a note about the others."""
    names, notes = _of_one_kind(folder, suffixes, what)
    return [Path(name) for name in names], notes


def sample_folder(
    folder: Path, suffixes: Collection[str], what: str, options: ReadOptions, labelled: bool
) -> Samples:
    """Paths, each labelled with the name of the folder that holds it."""
    names, notes = _of_one_kind(folder, suffixes, what)
    paths = [Path(names[index]) for index in spread(len(names), options.limit, options.seed)]
    parents = map(Path, set(map(os.path.dirname, names)))
    classes = {parent: _class_of(parent.relative_to(folder)) for parent in parents}
    folders = sorted(set(classes.values()) - {""})
    labels = [(classes[path.parent], str(path.parent)) for path in paths] if labelled and folders else None
    places = [path.relative_to(folder).as_posix() for path in paths]
    return Samples(paths, len(names), notes, labels, folders, places)


def _class_of(parent: Path) -> str:
    return next((part for part in reversed(parent.parts) if part.lower() not in _NO_CLASS), "")


def walk(folder: Path) -> list[str]:
    """All files in the order of their paths, but for hidden ones and those that describe the data."""

    def refuse(error: OSError) -> None:
        raise error

    found: list[str] = []
    visited = set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(root)
        if real in visited:  # a link that leads back up
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [os.path.join(root, name) for name in sorted(names) if not _NO_DATA.fullmatch(name)]
        if len(found) > MAX_FOLDER_FILES:
            raise DataError(f"{folder} holds more than the limit of {MAX_FOLDER_FILES:,} files.")
    return found


def _of_one_kind(folder: Path, suffixes: Collection[str], what: str) -> tuple[list[str], list[str]]:
    found: list[str] = []
    stray: list[str] = []
    for path in walk(folder):
        if os.path.splitext(path)[1].lower() in suffixes:
            found.append(path)
        else:
            stray.append(os.path.basename(path))
    if not found:
        others = f" It has {listing(stray, 4)}; to read a table or an array, give that file." if stray else ""
        raise DataError(f"{folder} holds no {what} ({' '.join(sorted(suffixes))}).{others}")
    return found, [f"Skipped {len(stray):,} files that are not {what}: {listing(stray, 3)}."] if stray else []
