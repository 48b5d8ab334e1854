"""The images or clips of a table: files that it names, or bytes that it holds."""

import io
import os
import tempfile
import unicodedata
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from halka.data.cells import text
from halka.data.tables import Row, Table
from halka.errors import DataError
from halka.scratch import temporary_folder, writing_in


@dataclass(frozen=True)
class Embedded:
    """A file stored inside a table."""

    place: str
    read: Callable[[], bytes]

    def __str__(self) -> str:
        return self.place


Media = Path | Embedded


def readable(source: Media) -> Path | io.BytesIO:
    return io.BytesIO(source.read()) if isinstance(source, Embedded) else source


def are_files_of(suffixes: Collection[str], cells: list[Any]) -> bool:
    def is_file(cell: Any) -> bool:
        if isinstance(cell, dict):
            return "bytes" in cell or "path" in cell
        return isinstance(cell, bytes) or os.path.splitext(text(cell))[1].lower() in suffixes

    return sum(map(is_file, cells)) > len(cells) / 2


def media_in(table: Table, rows: Iterable[Row], column: int, noun: str) -> Iterator[tuple[Media, Row]]:
    """Each row's file. `noun` is what a message calls one."""
    embedded = _EmbeddedFiles()
    for line, cells in rows:
        cell, place = cells[column], table.place(line)
        if isinstance(cell, dict):  # as the datasets library stores them
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            yield Embedded(place, embedded.add(cell)), (line, cells)
        else:
            yield locate(text(cell), table.path, place, noun), (line, cells)


def locate(name: str, table: Path, place: str, noun: str, more: Iterable[Path] = ()) -> Path:
    """Look beside the table, in a folder named like it or its files, in `more`, and in the current one."""
    spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    for root in (table.parent, table.with_suffix(""), table.parent / f"{noun}s", *more, Path()):
        for spelling in spellings:
            if os.path.isfile(path := root / os.path.expanduser(spelling)):
                return path
    raise DataError(f"{place}: there is no {noun} {name[:200]!r}. Paths start from the table's folder.")


class _EmbeddedFiles:
    """Bytes kept on disk for as long as something can ask for them."""

    def __init__(self) -> None:
        self._file: Any = None

    def add(self, data: bytes) -> Callable[[], bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(0, os.SEEK_END)
        with writing_in(temporary_folder()):
            self._file.write(data)
        return partial(self._read, start, len(data))

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)
