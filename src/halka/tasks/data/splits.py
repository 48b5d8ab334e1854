"""A data set's folder: which of its files are the data, and which split of them is wanted."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from halka.errors import DataError
from halka.tasks.data.cells import listing
from halka.tasks.data.folders import walk
from halka.tasks.data.options import ReadOptions
from halka.tasks.data.textfile import suffix

_PARQUET = {".parquet", ".pq"}
_TABLES = _PARQUET | {".csv", ".tsv", ".tab", ".jsonl", ".ndjson"}
# The words that name a split in a file's path, as the Hugging Face hub reads them.
_SPLITS = {
    "calibration": {"calibration", "calib"},
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SHARD = re.compile(r"[-_.]?\d+(-of-\d+.*)?$")


def tables_in(folder: Path, others: Collection[str], options: ReadOptions) -> list[Path]:
    """The shards of the split to read. None if the data is the files whose suffixes are `others`."""
    paths = [Path(name).relative_to(folder) for name in walk(folder)]
    tables = [x for x in paths if suffix(x) in _TABLES or (suffix(x) == ".json" and _split_of(x))]
    if parquet := [path for path in tables if suffix(path) in _PARQUET]:
        tables = parquet  # what lies beside those is about them
    elif any(path.suffix.lower() in others for path in paths):
        return []
    splits = defaultdict(list)
    for path in tables:
        splits[_split_of(path)].append(path)
    wanted = ("validation", "test") if options.evaluating else ("calibration", "train")
    chosen = next((splits[name] for name in wanted if name in splits), tables)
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
