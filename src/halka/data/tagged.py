"""Sentences with a tag for each word: a table of `tokens` and `ner_tags`, or CoNLL's columns."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from halka.data.cells import checked, key, listing, number, text
from halka.data.columns import find_column
from halka.data.conll import read_conll
from halka.data.labels import UNLABELLED, Classes
from halka.data.options import ReadOptions
from halka.data.samples import Samples, sample
from halka.data.tables import Row, Source, Table, read_table
from halka.data.texts import is_folder_of_texts
from halka.errors import DataError

_ESCAPE = r"""\\(?:[\\'"nrt]|x[\da-f]{2}|u[\da-f]{4}|U000[\da-f]{5})"""
_ITEM = rf"""'(?:[^'\\\n]|{_ESCAPE})*'|"(?:[^"\\\n]|{_ESCAPE})*"|0|-?[1-9]\d*"""
_PRINTED_LIST = re.compile(rf"\[(?:\s*+(?:{_ITEM})(?!\d),?)*+\s*\]")  # by Python, or by NumPy without commas


class Sentence(NamedTuple):
    words: tuple[str, ...]
    tags: tuple[int, ...] | None  # a word without one has `UNLABELLED`

    @property
    def text(self) -> str:
        return " ".join(self.words)


def read_tagged(source: Source, options: ReadOptions, classes: Classes) -> Samples | None:
    """Each input is a `Sentence`. None for texts that are not split into words, and so have no tags."""
    if is_folder_of_texts(source, options):
        return None
    if isinstance(source, Path) and (table := read_conll(source, options, classes)):
        words, tags = 0, 1 if len(table.columns) > 1 else None
    elif columns := _columns(table := read_table(source, options), options):
        words, tags = columns
    else:
        return None
    read = [words] if tags is None else [words, tags]

    def filled() -> Iterator[Row]:
        return (row for row in table.rows() if any(text(row[1][at]) not in ("", "[]") for at in read))

    stream, total = sample(filled, options.limit, options.seed)
    rows, names = list(stream), [] if classes.anonymous else table.names_in(tags)
    index_of = cache(lambda tag: _index(tag, names, classes))
    sentences = []
    for line, cells in rows:
        place = table.place(line)
        found = tuple(checked(word, place) for word in _items(cells[words]))
        given = [] if tags is None else _items(cells[tags])
        if given and len(given) != len(found):
            raise DataError(f"{place}: there are {len(found)} tokens and {len(given)} tags.")
        try:
            sentences.append(Sentence(found, tuple(map(index_of, given)) or (UNLABELLED,) * len(found)))
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
    if not any(tag != UNLABELLED for sentence in sentences for tag in sentence.tags or ()):
        sentences = [sentence._replace(tags=None) for sentence in sentences]
    elif tags is not None and not names and not classes.anonymous and _are_numbered(rows, tags):
        order = listing(classes.names or [], 5)
        table.notes.append(f"The tags are numbers, and are taken in the model's own order: {order}.")
    return Samples(sentences, total, table.notes, places=[table.position(line) for line, _ in rows])


def _columns(table: Table, options: ReadOptions) -> tuple[int, int | None] | None:
    """Words and tags look too much alike to be told by their content."""
    tags = find_column(table, "tags", options.label_column)
    words = find_column(table, "tokens", options.text_column, taken=[tags])
    if words is None and tags is not None:
        words = find_column(table, "text", None, taken=[tags])
    if words is None:
        return None
    top = [cells for _, cells in islice(table.rows(), 100)]
    if len(top) > 1 and all(isinstance(x[words], str) and len(_items(x[words])) == 1 for x in top):
        raise DataError(
            f"{table.path} has one word in each row. Give a sentence in each, or CoNLL text: a word and its "
            "tag on each line, and an empty line after each sentence."
        )
    if tags is not None and all(len(_items(x[tags])) == 1 < len(_items(x[words])) for x in top):
        tags = tags if options.label_column else None  # a class for the whole sentence
    split = tags is not None or key(table.columns[words]) in ("tokens", "words")
    return (words, tags if options.wants_labels else None) if split else None


def _are_numbered(rows: list[Row], column: int) -> bool:
    return any(number(tag) is not None for _, cells in rows for tag in _items(cells[column])[:1])


def _items(cell: Any) -> list[str]:
    """Of a list, of one that was printed into a cell, or of a text with spaces between them."""
    if isinstance(cell, list | tuple):
        return [text(item) for item in cell]
    if _PRINTED_LIST.fullmatch(written := text(cell)):
        return [text(ast.literal_eval(item)) for item in re.findall(_ITEM, written)]
    return written.split()


def _index(tag: str, names: list[str], classes: Classes) -> int:
    """`names` are those of the numbers in the file, if it has any."""
    if tag == "-100":  # PyTorch's mark for no label
        return UNLABELLED
    tag = names[int(tag)] if tag.isdecimal() and int(tag) < len(names) else tag
    if len(found := classes.candidates(tag)) != 1:
        raise DataError(
            f"the tag {tag[:40]!r} is not one of this model's ({listing(classes.names or [], 9)}). Correct "
            "it, choose another column with --label-column, or measure agreement alone with "
            "--label-column none."
        )
    return found[0]
