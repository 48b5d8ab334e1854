"""The files of one kind in a folder and below it."""

import os
from collections.abc import Collection
from pathlib import Path

from halka.data.cells import listing
from halka.data.options import ReadOptions
from halka.data.samples import Samples, spread
from halka.data.splits import folder_of_split, walk
from halka.errors import DataError

_NO_CLASS = {"images", "imgs", "img"}  # as in n01443537/images/1.jpg


def list_files(
    folder: Path, suffixes: Collection[str], what: str, options: ReadOptions
) -> tuple[list[Path], list[str]]:
    """The files in the order of their paths, and a note about the others."""
    names, notes = _of_one_kind(folder, suffixes, what, options)
    return [Path(name) for name in names], notes


def sample_folder(
    folder: Path, suffixes: Collection[str], what: str, options: ReadOptions, labelled: bool
) -> Samples:
    """Paths, each labelled with the name of the folder that holds it."""
    names, notes = _of_one_kind(folder, suffixes, what, options)
    paths = [Path(names[index]) for index in spread(len(names), options.limit, options.seed)]
    parents = map(Path, set(map(os.path.dirname, names)))
    classes = {parent: _class_of(parent.relative_to(folder)) for parent in parents}
    folders = sorted(set(classes.values()) - {""})
    labels = [(classes[path.parent], str(path.parent)) for path in paths] if labelled and folders else None
    places = [path.relative_to(folder).as_posix() for path in paths]
    return Samples(paths, len(names), notes, labels, folders=folders, places=places)


def _class_of(parent: Path) -> str:
    return next((part for part in reversed(parent.parts) if part.lower() not in _NO_CLASS), "")


def _of_one_kind(
    folder: Path, suffixes: Collection[str], what: str, options: ReadOptions
) -> tuple[list[str], list[str]]:
    found: list[str] = []
    stray: list[str] = []
    for path in walk(split := folder_of_split(folder, options)):
        if os.path.splitext(path)[1].lower() in suffixes:
            found.append(path)
        else:
            stray.append(os.path.basename(path))
    if not found:
        others = f" It has {listing(stray, 4)}; to read a table or an array, give that file." if stray else ""
        raise DataError(f"{folder} holds no {what} ({' '.join(sorted(suffixes))}).{others}")
    skipped = [f"Skipped {len(stray):,} files that are not {what}: {listing(stray, 3)}."] * bool(stray)
    return found, [f"Read the subfolder {split.name!r}."] * (split != folder) + skipped
