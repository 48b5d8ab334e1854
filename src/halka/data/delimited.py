"""CSV and TSV as people save them: finding the delimiter, the header and the quoting."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise, takewhile, zip_longest
from typing import Any

import clevercsv

from halka.data.cells import BLANKS, key, number
from halka.data.options import MAX_ROW_CHARACTERS
from halka.data.textfile import TextFile
from halka.errors import DataError

Row = tuple[int, list[str]]  # the line it starts on, and its cells

_HEAD_LINES = 200
_TITLE_ROWS = 20
_DETECTED_LINES, _DETECTED_CHARACTERS = 50, 20_000
_NO_DATA = re.compile(r"|sep=.?|```\w*")  # a blank row, a hint for Excel, a Markdown fence
_TOTALS = {"total", "totals", "sum", "grandtotal"}


def read_delimited(
    file: TextFile, usual: str, known: set[str]
) -> tuple[list[str] | int, Callable[[], Iterator[Row]]]:
    """The header (or, without one, the number of columns) and a function that streams the rows below it.

    `usual` is the delimiter that the suffix promises, and `known` has the names that mark a header.
    """
    lines = list(islice(file.lines(), _HEAD_LINES))
    delimiter = find_delimiter(lines, usual, known)
    # Many TSV files have no quoting at all, so that a quotation mark is part of the text.
    quoted = (delimiter or usual) != "\t" or _parses(file)

    def parsed() -> Iterator[Row]:
        for line, cells in _parse(file, delimiter or usual, quoted):
            cells = list(map(str.strip, cells if delimiter else [usual.join(cells).rstrip(usual)]))
            if any(cells[1:]) or (cells and not _NO_DATA.fullmatch(cells[0])):
                yield line, cells

    head = list(islice(parsed(), _HEAD_LINES))
    if not head:
        return 0, parsed
    start, named = _find_start([cells for _, cells in head], known)
    first_line, first = head[start]
    width = len(first) if named else max(len(first), _usual_width([cells for _, cells in head[start:]]))

    def rows() -> Iterator[Row]:
        for (line, cells), following in pairwise(chain(parsed(), [(0, [])])):
            if line < first_line or (named and cells == first):
                continue
            if not following[0] and width > 1 and key(cells[0]) in _TOTALS:
                continue
            if any(cells[width:]):
                raise DataError(
                    f"{file.path}, line {line}: {len(cells)} cells in a table of {width} columns. "
                    f"Put quotation marks around any text that contains {delimiter!r}."
                )
            yield line, cells[:width] + [""] * (width - len(cells))

    return first if named else width, rows


def find_delimiter(lines: list[str], usual: str, known: set[str], others: str = ",\t;|") -> str | None:
    """The delimiter that shows a known header, or else CleverCSV's choice; None for a single column."""
    splits = {
        delimiter: [cells for cells in _reader(lines, delimiter) if any(map(str.strip, cells))]
        for delimiter in dict.fromkeys(usual + others)
    }
    for delimiter, rows in splits.items():
        if any(len(cells) > 1 and _is_header(cells, known) for cells in rows[:_TITLE_ROWS]):
            return delimiter
    if not splits[usual] or (len(splits[usual][0]) == 1 and _is_header(splits[usual][0], known)):
        return None
    # A delimiter splits most rows alike. The commas of prose do not.
    even = [delimiter for delimiter, rows in splits.items() if rows and _is_table(rows)]
    if len(even) < 2:
        return next(iter(even), None)
    sample = "".join(line[:_DETECTED_CHARACTERS] for line in lines[:_DETECTED_LINES])
    dialect = clevercsv.Detector().detect(sample, delimiters=even, method="consistency")
    return dialect.delimiter if dialect and dialect.delimiter in even else even[0]


def _is_table(rows: list[list[str]]) -> bool:
    width = _usual_width(rows)
    titles = takewhile(lambda cells: len(cells) != width, rows[: min(_TITLE_ROWS, len(rows) // 2)])
    body = rows[len(list(titles)) :]
    return width > 1 and sum(len(cells) == width for cells in body) > 0.6 * len(body)


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False, quoted: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, strict=strict, quoting=quoting, skipinitialspace=True)


def _parse(file: TextFile, delimiter: str, quoted: bool) -> Iterator[Row]:
    reader = _reader(file.lines(), delimiter, strict=True, quoted=quoted)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file.path}, line {line}: a quoted cell does not end properly ({error}). "
            'Inside quotation marks, write a quotation mark twice: "say ""yes""".'
        ) from error


def _parses(file: TextFile) -> bool:
    try:
        return all(True for _ in _parse(file, "\t", quoted=True))
    except DataError:
        return False


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def _is_header(cells: list[str], known: set[str]) -> bool:
    """Whether the row has a known name, and otherwise only what could be names."""
    names = [cell for cell in cells if key(cell) in known]
    return bool(names) and (len(names) > 1 or all(len(cell.split()) <= 4 for cell in cells))


def _find_start(rows: list[list[str]], known: set[str]) -> tuple[int, bool]:
    """The first row below any title, and whether it is a header."""
    filled = [sum(map(bool, cells)) for cells in rows]
    least = min(2, sorted(filled)[len(filled) // 2])
    full = [index for index, count in enumerate(filled[:_TITLE_ROWS]) if count >= least]
    names = {index: sum(key(cell) in known for cell in rows[index]) for index in full}
    for index in sorted(full, key=lambda index: -names[index]):
        cells, body = rows[index], rows[index + 1 :]
        # Further down, a single known name may be a label, such as "question".
        likely = index == full[0] or names[index] > 1 or _is_name_over_numbers(cells, body)
        if likely and _is_header(cells, known) and not _recurs(cells, body):
            heads_more = names.get(index + 1, 0) >= names[index] > 1 and not _recurs(body[0], body[1:])
            return index + heads_more, True
    width = _usual_width(rows)
    start = next((index for index in full if len(rows[index]) >= width), 0)
    # Of two rows of headings, the lower one names the columns.
    body = rows[start + 2 :]
    if len(body) > 1 and all(_is_name_over_numbers(rows[i], body) for i in (start, start + 1)):
        return start + 1, True
    return start, _stands_out(rows[start], rows[start + 1 :])


def _recurs(first: list[str], body: list[list[str]]) -> bool:
    """Whether a cell comes again in its column, as a label does and a column's name does not."""
    return any(a and a == b for cells in body if cells != first for a, b in zip(first, cells, strict=False))


def _numeric_columns(body: list[list[str]]) -> list[int]:
    columns = ([cell for cell in column if cell] for column in zip_longest(*body))
    shares = ([number(cell) is not None for cell in column] for column in columns)
    return [index for index, share in enumerate(shares) if sum(share) > 0.7 * len(share)]


def _is_name_over_numbers(cells: list[str], body: list[list[str]]) -> bool:
    tops = [cells[index] for index in _numeric_columns(body) if index < len(cells)]
    return any(top.casefold() not in BLANKS and number(top) is None for top in tops)


def _stands_out(first: list[str], body: list[list[str]]) -> bool:
    """Whether a row of unknown names is a header, judging by the cells below it."""
    if first == [str(index) for index in range(len(first))] and len(first) > 1:
        return True  # pandas numbers the columns that have no names
    if _numeric_columns(body):
        return _is_name_over_numbers(first, body)
    short = all(len(cell.split()) <= 2 and "." not in cell for cell in first)
    return short and len(first) > 1 and bool(body) and not _recurs(first, body)
