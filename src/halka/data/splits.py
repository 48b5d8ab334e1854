"""A data set's folder: which of its files are the data, and which split of them is wanted."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from halka.data.cells import listing
from halka.data.options import MAX_FOLDER_FILES, ReadOptions
from halka.data.textfile import suffix
from halka.errors import DataError

_PARQUET = {".parquet", ".pq"}
_TABLES = _PARQUET | {".csv", ".tsv", ".tab", ".jsonl", ".ndjson"}
_OTHER_DATA = {".json", ".arrow", ".gz", ".zst", ".xz", ".bz2", ".zip", ".tar", ".xlsx"}
_FEW = 4  # so few text files beside such data are about it
# The words that name a split in a file's path, as the Hugging Face hub reads them.
_SPLITS = {
    "calibration": {"calibration", "calib"},
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SHARD = re.compile(r"[-_.]?\d+(-of-\d+.*)?$")
_ABOUT = "readme|licen[cs]e|copying|citation|changelog|contributing|datasheet|requirements"
_NO_DATA = re.compile(rf"\..*|({_ABOUT})([-_.][\w-]+)?\.(md|txt|rst)", re.IGNORECASE)

_walked: ContextVar[dict[Path, list[str]]] = ContextVar("walked")


@contextmanager
def walking_once() -> Iterator[None]:
    """Several questions are asked of a folder while it is read, and it may hold a million files."""
    token = _walked.set({})
    try:
        yield
    finally:
        _walked.reset(token)


def walk(folder: Path) -> list[str]:
    """All files in the order of their paths, but for hidden ones and those that describe the data."""
    known = _walked.get({})
    if folder not in known:
        known[folder] = _walk(folder)
    return known[folder]


def _walk(folder: Path) -> list[str]:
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


def folder_of_split(folder: Path, options: ReadOptions) -> Path:
    """The subfolder to read, if all subfolders are named for splits; or else `folder`."""
    inside = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    splits = {next((k for k, x in _SPLITS.items() if path.name.lower() in x), None): path for path in inside}
    return folder if None in splits else next((splits[x] for x in _wanted(options) if x in splits), folder)


def _wanted(options: ReadOptions) -> tuple[str, ...]:
    return ("validation", "test") if options.evaluating else ("calibration", "train")


def check_loose_texts(folder: Path, suffixes: Collection[str]) -> None:
    """Refuse a folder whose text files are whole splits, or lie beside what looks more like the data."""
    paths = [Path(name).relative_to(folder) for name in walk(folder)]
    texts = [path for path in paths if path.suffix.lower() in suffixes]
    near = [path for path in paths if path.parts[:-1] in ((), ("data",))]
    packed = _TABLES | _OTHER_DATA if len(texts) <= _FEW else _TABLES
    if other := next((path for path in near if {suffix(path), path.suffix} & packed), None):
        raise DataError(
            f"{folder} is a folder of tables or archives, and of texts. Give a folder of texts alone, or a "
            f"table, such as {folder / other} if it is one."
        )
    if len(texts) <= _FEW and len(splits := {_split_of(Path(x.name)) for x in texts}) > 1 and all(splits):
        raise DataError(f"{folder} holds the splits {listing(list(map(str, texts)))}. Give one of them.")


def tables_in(folder: Path, others: Collection[str], options: ReadOptions) -> list[Path]:
    """The shards of the split to read. None if the data is the files whose suffixes are `others`."""
    names = walk(folder)  # there may be a million pictures, and paths are slow to make
    paths = [Path(x).relative_to(folder) for x in names if os.path.splitext(x)[1].lower() not in others]
    tables = [x for x in paths if suffix(x) in _TABLES or (suffix(x) == ".json" and _split_of(x))]
    if parquet := [path for path in tables if suffix(path) in _PARQUET]:
        tables = parquet  # what lies beside those is about them
    elif len(paths) < len(names):
        return []
    splits = defaultdict(list)
    for path in tables:
        splits[_split_of(path)].append(path)
    chosen = next((splits[name] for name in _wanted(options) if name in splits), tables)
    if len({(path.parent, _SHARD.sub("", path.name.partition(".")[0]), suffix(path)) for path in chosen}) > 1:
        raise DataError(
            f"{folder} is a folder of tables: {listing([path.as_posix() for path in chosen], 4)}. "
            "Give the file or the folder that is meant."
        )
    return [folder / path for path in chosen]


def _split_of(path: Path) -> str | None:
    for part in reversed(path.parts):
        words = set(re.split(r"[\W\d_]", part.lower()))
        if found := next((name for name, names in _SPLITS.items() if words & names), None):
            return found
    return None
