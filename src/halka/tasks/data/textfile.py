"""Opening a text file, whatever its encoding and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from halka.errors import DataError
from halka.tasks.data.options import MAX_ROW_CHARACTERS, MAX_TEXT_BYTES, check_size

# UTF-32's marks come first: its little-endian one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROLS = re.compile(rb"[\x01-\x08\x0e-\x19]")
_BLOCK = 1 << 20
_WINDOWS = "cp1252"


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @property
    def notes(self) -> list[str]:
        guessed = self.encoding == _WINDOWS
        return [f"{self.path.name} is not UTF-8; it was read as Windows-1252."] if guessed else []

    def pieces(self, size: int) -> Iterator[str]:
        """The text, cut after each line end (always "\\n") and wherever a line reaches `size`."""
        with io.TextIOWrapper(_open(self.path), self.encoding) as file:
            while piece := file.readline(size):
                # Joined files have marks in the middle, fixed-width exports pad with NUL, DOS ends in Ctrl-Z.
                yield piece.lstrip("\ufeff").rstrip("\x1a").replace("\0", "")

    def lines(self, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
        for number, line in enumerate(self.pieces(limit + 1), 1):
            if len(line) > limit:
                raise DataError(f"{self.path}, line {number}: longer than the limit, {limit:,} characters.")
            yield line


def suffix(path: Path) -> str:
    """The suffix that tells the format: ".csv" for "a.CSV" and for "a.csv.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path, limit: int = MAX_TEXT_BYTES) -> TextFile:
    """Find the encoding of `path` and check that all of the file is in it."""
    check_size(path, path.stat().st_size, limit)
    with _open(path) as file:
        head = file.read(_BLOCK)
    declared = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None) or _wide(head)
    if not declared and len(_CONTROLS.findall(head)) > len(head) / 50 + 1:
        raise DataError(f"{path} is not a text file.")
    line = _first_bad_line(path, declared or "utf-8", limit)
    if line is None:
        return TextFile(path, declared or "utf-8")
    if not declared and _looks_western(head) and _first_bad_line(path, _WINDOWS, limit) is None:
        return TextFile(path, _WINDOWS)
    raise DataError(
        f"{path}, line {line}: not valid {(declared or 'utf-8').upper()}. Save the file as UTF-8."
    )


def _open(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _wide(head: bytes) -> str | None:
    """UTF-16 without a mark shows as zeros in every second byte."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 20, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _looks_western(head: bytes) -> bool:
    """Accents come singly among ASCII letters. Runs of high bytes mean another script, or damaged UTF-8."""
    runs = re.findall(rb"[\x80-\xff]+", head)
    return sum(map(len, runs)) <= 1.4 * len(runs) and not re.search(rb"\xc3[\xa0-\xbf]|\xe2\x80", head)


def _first_bad_line(path: Path, encoding: str, limit: int) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line, size = 1, 0
    with _open(path) as file:
        try:
            while block := file.read(_BLOCK):
                size += len(block)
                check_size(path, size, limit)
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
    return None
