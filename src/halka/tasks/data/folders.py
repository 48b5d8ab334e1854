"""The files of one kind in a folder and below it."""

import os
from collections.abc import Collection
from pathlib import Path

from halka.errors import DataError
from halka.tasks.data.cells import listing
from halka.tasks.data.options import MAX_FOLDER_FILES, ReadOptions
from halka.tasks.data.samples import Samples, spread

_NO_CLASS = {"images", "imgs", "img"}  # as in n01443537/images/1.jpg


def list_files(folder: Path, suffixes: Collection[str], what: str) -> tuple[list[Path], list[str]]:
    """The files in the order of their paths, and a note about the others."""
    names, notes = _walk(folder, suffixes, what)
    return [Path(name) for name in names], notes


def sample_folder(
    folder: Path, suffixes: Collection[str], what: str, options: ReadOptions, labelled: bool
) -> Samples:
    """Paths, each labelled with the name of the folder that holds it."""
    names, notes = _walk(folder, suffixes, what)
    paths = [Path(names[index]) for index in spread(len(names), options.limit, options.seed)]
    parents = map(Path, set(map(os.path.dirname, names)))
    classes = {parent: _class_of(parent.relative_to(folder)) for parent in parents}
    folders = sorted(set(classes.values()) - {""})
    labels = [(classes[path.parent], str(path.parent)) for path in paths] if labelled and folders else None
    return Samples(paths, len(names), notes, labels, folders)


def _class_of(parent: Path) -> str:
    return next((part for part in reversed(parent.parts) if part.lower() not in _NO_CLASS), "")


def _walk(folder: Path, suffixes: Collection[str], what: str) -> tuple[list[str], list[str]]:
    def refuse(error: OSError) -> None:
        raise error

    found: list[str] = []
    stray: list[str] = []
    visited = set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(root)
        if real in visited:  # a link that leads back up
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(name for name in names if not name.startswith(".")):
            if os.path.splitext(name)[1].lower() in suffixes:
                found.append(os.path.join(root, name))
            else:
                stray.append(name)
        if len(found) + len(stray) > MAX_FOLDER_FILES:
            raise DataError(f"{folder} holds more than the limit of {MAX_FOLDER_FILES:,} files.")
    if not found:
        others = f" It has {listing(stray, 4)}; to read a table or an array, give that file." if stray else ""
        raise DataError(f"{folder} holds no {what} ({' '.join(sorted(suffixes))}).{others}")
    return found, [f"Skipped {len(stray):,} files that are not {what}: {listing(stray, 3)}."] if stray else []
