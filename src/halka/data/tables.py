"""Every tabular format as one thing: column names and a stream of rows."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeGuard

from halka.data.cells import CHATS, KNOWN, chat_in, key, listing
from halka.data.delimited import find_delimiter, read_delimited
from halka.data.options import MAX_BINARY_BYTES, MAX_JSON_BYTES, ReadOptions, check_size
from halka.data.splits import tables_in
from halka.data.textfile import TextFile, open_text, suffix
from halka.errors import DataError, brief, printable, require

Row = tuple[int, list[Any]]


@dataclass
class Table:
    path: Path
    columns: list[str]  # "1", "2", ... where the file names none
    rows: Callable[[], Iterator[Row]]  # each row's number in the file, and one cell for each column
    notes: list[str] = field(default_factory=list)
    unit: str = "line"
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of the numbers in a column

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def named(self) -> bool:
        """Whether the file names its columns."""
        return self.columns != _numbered(len(self.columns))

    def names_in(self, column: int | None) -> list[str]:
        return [] if column is None else self.class_names.get(self.columns[column], [])

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def position(self, number: int) -> str:
        """As `place`, for a report: without the folders above."""
        return f"{self.path.name}, {self.unit} {number}"


Source = Path | Table  # of raw samples: a file or a folder, or a table that a program holds


def is_folder(source: Source) -> TypeGuard[Path]:
    return isinstance(source, Path) and source.is_dir()


def is_file_of(source: Source, suffixes: Collection[str]) -> TypeGuard[Path]:
    return isinstance(source, Path) and source.suffix.lower() in suffixes


def read_table(path: Source, options: ReadOptions) -> Table:
    """A file; or the split of a data set's folder, with its shards joined."""
    if isinstance(path, Table):
        return replace(path, notes=[])
    given = (
        options.text_column,
        options.pair_column,
        options.image_column,
        options.audio_column,
        options.label_column,
    )
    known = KNOWN | {key(name) for name in given if name and not name.isdigit() and key(name) != "none"}
    files = tables_in(path, (), options) if path.is_dir() else [path]
    shards = [READERS.get(suffix(file), _lines)(file, known, options.encoding) for file in files]
    table = shards[0] if len(shards) == 1 else _joined(shards)
    if next(table.rows(), None) is None:
        raise DataError(f"{path} has no rows of data.")
    if path.is_dir():
        table.notes.append(f"Read {listing([file.relative_to(path).as_posix() for file in files], 2)}.")
    return table


def _joined(shards: list[Table]) -> Table:
    """Rows are numbered through all shards, and their cells are matched by name."""
    shards = [shard for shard in shards if shard.columns] or shards
    first, names = shards[0], list(map(key, shards[0].columns))
    if odd := next((x for x in shards if sorted(map(key, x.columns)) != sorted(names)), None):
        raise DataError(
            f"{odd.path} has the columns {listing(odd.columns)}, and {first.path.name} has "
            f"{listing(first.columns)}. Give one of them."
        )

    def rows() -> Iterator[list[Any]]:
        for shard in shards:
            own = list(map(key, shard.columns))
            order = range(len(own)) if own == names else list(map(own.index, names))
            yield from ([cells[index] for index in order] for _, cells in shard.rows())

    path = first.path.with_name(f"{first.path.name} to {shards[-1].path.name}")
    return Table(path, first.columns, lambda: enumerate(rows(), 1), unit="row", class_names=first.class_names)


def _numbered(count: int) -> list[str]:
    return [str(index + 1) for index in range(count)]


def _delimited(file: TextFile, usual: str, known: set[str]) -> Table:
    header, rows = read_delimited(file, usual, known)
    return Table(file.path, _numbered(header) if isinstance(header, int) else header, rows)


def _lines(path: Path, known: set[str], encoding: str | None) -> Table:
    """One sample a line, unless it has tabs throughout: spreadsheets save their tables as .txt too."""
    file = open_text(path, encoding)
    if find_delimiter([line.strip() for line in islice(file.lines(), 200)], "\t", known, others=""):
        return _delimited(file, "\t", known)

    def rows() -> Iterator[Row]:
        return ((number, [line.strip()]) for number, line in enumerate(file.lines(), 1) if line.strip())

    return Table(path, ["1"], rows)


def _json(path: Path, known: set[str], encoding: str | None) -> Table:
    """JSON Lines, or else one document, whichever the suffix says: both are met under both names."""
    file = open_text(path, encoding)
    lines = list(islice(filter(str.strip, file.lines(MAX_JSON_BYTES)), 2))
    if len(lines) == 2 and _is_json(lines[0]):

        def records() -> Iterator[tuple[int, Any]]:
            for number, line in enumerate(file.lines(), 1):
                if line.strip():
                    yield number, _loads(line, path, number)

        return table_of_records(path, records, "line")
    source = "".join(open_text(path, encoding, MAX_JSON_BYTES).lines(MAX_JSON_BYTES))
    document = _unwrap(list(_documents(source, path)))
    return table_of_records(path, lambda: enumerate(document, 1), "record")


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _loads(line: str, path: Path, number: int) -> Any:
    values = list(_documents(line, path, number))
    if len(values) != 1:
        raise DataError(f"{path}, line {number}: {len(values)} JSON values on one line.")
    return values[0]


_DECODER = json.JSONDecoder(strict=False)


def _documents(source: str, path: Path, first_line: int = 1) -> Iterator[Any]:
    """The JSON values in `source`, one after another."""
    source, position = source.rstrip(), 0
    while position < len(source):
        if source[position] in " \t\n,":
            position += 1
            continue
        try:
            value, position = _DECODER.raw_decode(source, position)
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            raise DataError(
                f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)})."
            ) from error
        yield value


def _unwrap(values: list[Any]) -> list[Any]:
    """The records of `[...]`, of `{"data": [...]}` or of `{"text": [...], "label": [...]}`."""
    if len(values) != 1 or not isinstance(values[0], dict | list):
        return values
    document = values[0]
    if isinstance(document, list):
        return document
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    if any(key(name) in CHATS and chat_in(value) for name, value in lists.items()):
        return values
    if len(lists) == 1:
        [(name, items)] = lists.items()
        if key(name) not in KNOWN:
            return items
    if len(lists) == len(document) and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    return values


def table_of_records(path: Path, records: Callable[[], Iterator[tuple[int, Any]]], unit: str) -> Table:
    def fields(record: Any) -> dict[str, Any]:
        if isinstance(record, dict):
            return record
        if isinstance(record, list) and chat_in(record):
            return {"messages": record}
        return {str(i): cell for i, cell in enumerate(record if isinstance(record, list) else [record], 1)}

    spellings = dict.fromkeys(name for _, record in islice(records(), 1000) for name in fields(record))
    columns = {key(name): name for name in reversed(spellings)}
    names = [name for name in spellings if name in columns.values()]
    keys = list(map(key, names))

    def rows() -> Iterator[Row]:
        for number, record in records():
            cells = {key(name): cell for name, cell in fields(record).items()}
            yield number, [cells.get(name) for name in keys]

    return Table(path, list(map(printable, names)), rows, unit=unit)


def _parquet(path: Path, known: set[str], encoding: str | None) -> Table:
    check_size(path, path.stat().st_size, MAX_BINARY_BYTES)
    parquet = require("pyarrow.parquet", "parquet")
    failure = require("pyarrow", "parquet").ArrowException

    def batches() -> Iterator[Any]:
        try:
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield from file.iter_batches(batch_size=256)
        except (failure, UnicodeError) as error:
            raise DataError(f"{path} is not a readable Parquet file ({brief(error)}).") from error

    def rows() -> Iterator[Row]:
        columns = ([column.to_pylist() for column in batch.columns] for batch in batches())
        return enumerate((list(cells) for batch in columns for cells in zip(*batch, strict=True)), 1)

    first = next(batches(), None)
    if first is None:
        return Table(path, [], rows, unit="row")
    table = Table(path, first.schema.names, rows, unit="row")
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        table.class_names = class_names_of(
            json.loads(first.schema.metadata[b"huggingface"])["info"]["features"]
        )
    return table


def class_names_of(features: dict[str, Any]) -> dict[str, list[str]]:
    """The datasets library stores classes as numbers, alone or in lists, and their names here."""
    inner = {name: x.get("feature", x) for name, x in features.items() if isinstance(x, dict)}
    return {name: list(map(str, x["names"])) for name, x in inner.items() if isinstance(x.get("names"), list)}


READERS: dict[str, Callable[[Path, set[str], str | None], Table]] = {
    ".csv": lambda path, known, encoding: _delimited(open_text(path, encoding), ",", known),
    ".tsv": lambda path, known, encoding: _delimited(open_text(path, encoding), "\t", known),
    ".tab": lambda path, known, encoding: _delimited(open_text(path, encoding), "\t", known),
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".pq": _parquet,
}
