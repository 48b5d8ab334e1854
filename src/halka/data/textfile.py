"""Opening a text file: in the encoding that its byte-order mark or the user names, or else in UTF-8."""

import codecs
import gzip
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from halka.data.options import MAX_ROW_CHARACTERS, MAX_TEXT_BYTES, check_size
from halka.errors import DataError

# UTF-32's marks come first: its little-endian one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BLOCK = 1 << 20


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def pieces(self, size: int) -> Iterator[str]:
        """The text, cut after each line end (always "\\n") and wherever a line reaches `size`."""
        with io.TextIOWrapper(_open(self.path), self.encoding) as file:
            while piece := file.readline(size):
                yield piece.lstrip("\ufeff").rstrip("\x1a")  # joined files have marks inside; DOS ends in ^Z

    def lines(self, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
        for number, line in enumerate(self.pieces(limit + 1), 1):
            if len(line) > limit:
                raise DataError(f"{self.path}, line {number}: longer than the limit, {limit:,} characters.")
            yield line


def suffix(path: Path) -> str:
    """The suffix that tells the format: ".csv" for "a.CSV" and for "a.csv.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path, encoding: str | None, limit: int = MAX_TEXT_BYTES) -> TextFile:
    """Check that all of the file is text. `encoding` is for a file without a byte-order mark."""
    check_size(path, path.stat().st_size, limit)
    with _open(path) as file:
        head = file.read(4)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    encoding = marked or encoding or "utf-8"
    if fault := _fault(path, encoding, limit):
        raise DataError(
            f"{path}, {fault} in {encoding.upper()}. Save the file as UTF-8, or name its encoding with "
            "--encoding (encoding= in Python), such as cp1252, cp1250 or utf-16-le."
        )
    return TextFile(path, encoding)


def _open(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _fault(path: Path, encoding: str, limit: int) -> str | None:
    """The first place that is no text."""
    decoder, line, size = codecs.getincrementaldecoder(encoding)(), 1, 0
    with _open(path) as file:
        try:
            while block := file.read(_BLOCK):
                check_size(path, size := size + len(block), limit)
                before, nul, _ = decoder.decode(block).partition("\0")
                line += before.count("\n")
                if nul:
                    return f"line {line}: a NUL byte, which is no text"
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
            return f"line {line}: not valid"
    return None
