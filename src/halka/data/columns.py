"""Which column holds what: by flag, then by name, then by content, and never by a guess between two."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from halka.data.cells import NAMES, PAIRS, ROW_NUMBERS, key, listing, number, text
from halka.data.options import ReadOptions
from halka.data.tables import Table
from halka.errors import DataError

_FLAGS = {
    "score": "label",
    "tags": "label",
    "answers": "label",
    "tokens": "text",
    "transcript": "label",
    "source": "text",
    "target": "label",
}  # for roles without their own

Fits = Callable[[list[Any]], bool]  # given the filled cells at the top of a column


def find_column(
    table: Table, role: str, given: str | None, fits: Fits | None = None, taken: Collection[int | None] = ()
) -> int | None:
    """The index of the column for `role`, or None. Without `fits`, its content does not count."""
    if given is not None:
        return _given(table, role, given)
    free = [index for index in range(len(table.columns)) if index not in taken]
    by_name = ([index for index in free if key(table.columns[index]) in rank] for rank in NAMES[role])
    candidates = next(filter(None, by_name), list[int]())
    if fits and not candidates:
        tops = top_cells(table)
        content = [i for i in free if tops[i] and key(table.columns[i]) not in ROW_NUMBERS]
        candidates = [index for index in content if fits(tops[index])]
        if len(candidates) == 1 and len(table.columns) > 1:
            name = table.columns[candidates[0]]
            table.notes.append(f"Took the {role} from column {name!r}; {_flag(role)} chooses another.")
    if len(candidates) > 1:
        names = [table.columns[index] for index in candidates]
        example = names[0] if names.count(names[0]) == 1 else candidates[0] + 1
        hint = {"text": " For sentence pairs, add --pair-column.", "label": " 'none' means no labels."}
        raise DataError(
            f"{table.path}: the {role} could be in any of the columns {listing(names)}. "
            f"Choose one by name or position, as in {_flag(role)} {example!r}.{hint.get(role, '')}"
        )
    return candidates[0] if candidates else None


def text_columns(table: Table, options: ReadOptions, pairs: bool, taken: int | None = None) -> list[int]:
    """The text's column, followed by its pair's if there is one."""
    keys = [key(name) for name in table.columns]
    if pairs and options.text_column is None and options.pair_column is None:
        for names in PAIRS:
            if all(keys.count(name) == 1 for name in names):
                return [keys.index(name) for name in names]
    second = _given(table, "pair", options.pair_column) if pairs and options.pair_column else None
    first = find_column(table, "text", options.text_column, _are_prose, [second, taken])
    if first is None:
        first = find_column(table, "text", None, are_words, [second, taken])
    if first is None:
        raise missing(table, "text")
    return [first] if second is None else [first, second]


def label_column(
    table: Table, options: ReadOptions, taken: Collection[int], is_label: Callable[[str], bool]
) -> int | None:
    def fits(cells: list[Any]) -> bool:
        # Most, not all: one bad cell should be reported, not make the column vanish.
        return sum(is_label(text(cell)) for cell in cells) > 0.7 * len(cells)

    if not options.wants_labels:
        return None
    found = find_column(table, "label", options.label_column, fits, taken)
    others = [name for i, name in enumerate(table.columns) if i not in taken and key(name) not in ROW_NUMBERS]
    if found is None and others:
        table.notes.append(f"No labels. If they are in {listing(others, 4)}, say so with --label-column.")
    return found


def missing(table: Table, role: str) -> DataError:
    return DataError(
        f"{table.path}: found no {role} among the columns {listing(table.columns)}. "
        f"Name its column with {_flag(role)}."
    )


def top_cells(table: Table) -> list[list[Any]]:
    """The filled cells of each column in the first rows."""
    rows = [cells for _, cells in islice(table.rows(), 100)]
    return [[cell for cell in column if cell not in (None, "")] for column in zip(*rows, strict=True)]


def _flag(role: str) -> str:
    return f"--{_FLAGS.get(role, role)}-column"


def _given(table: Table, role: str, name: str) -> int | None:
    for same in (lambda column: column == name, lambda column: key(column) == key(name)):
        matches = [index for index, column in enumerate(table.columns) if same(column)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise DataError(
                f"{table.path} has {len(matches)} columns named {name!r}. "
                f"Give a position instead, as in {_flag(role)} {matches[0] + 1}."
            )
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return int(name) - 1
    if key(name) == "none" and _FLAGS.get(role, role) in ("pair", "label"):
        return None
    raise DataError(f"{table.path} has no column {name!r} ({_flag(role)}). It has {listing(table.columns)}.")


def are_words(cells: list[Any]) -> bool:
    return sum(isinstance(cell, str) and number(cell) is None for cell in cells) > len(cells) / 2


def _are_prose(cells: list[Any]) -> bool:
    """Several words a cell, and few cells alike: labels, dates and identifiers are neither."""
    texts = [text(cell) for cell in cells]
    varied = len(set(texts)) > len(texts) / 2
    return are_words(cells) and varied and sum(len(cell.split()) for cell in texts) > 2 * len(texts)
