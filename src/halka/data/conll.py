"""CoNLL text: a word and its tags on each line, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from halka.data.labels import Classes
from halka.data.options import ReadOptions
from halka.data.tables import Row, Table
from halka.data.textfile import open_text, suffix
from halka.errors import DataError

_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio"}
_OTHER_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".csv"}
_MOST = 0.9  # of a file's lines


def read_conll(path: Path, options: ReadOptions, classes: Classes) -> Table | None:
    """As a table of each sentence's words and any tags. None for another kind of file."""
    if path.is_dir() or suffix(path) in _OTHER_SUFFIXES:
        return None
    file = open_text(path, options.encoding)
    universal = suffix(path) == ".conllu"

    def lines() -> Iterator[tuple[int, list[str]]]:
        """An empty line has no fields."""
        for line, written in enumerate(file.lines(), 1):
            fields = re.split(r" *\t *" if "\t" in written.strip() else " +", written.strip(" \t\n"))
            remark = written.startswith("#") and (universal or "=" in fields[1:3])
            if not (remark or (universal and re.fullmatch(r"\d+[-.]\d+", fields[0]))):
                yield line, [] if fields[0] in ("", "-DOCSTART-") else fields

    top = [fields for _, fields in islice(lines(), 200)]
    if not (filled := list(filter(None, top))):
        return None
    [(width, _)] = Counter(map(len, filled)).most_common(1)
    alike = [fields for fields in filled if len(fields) == width and " " not in fields[0]]
    tagged = width > 1 and sum(classes.knows(x[-1]) for x in alike) > _MOST * len(filled)
    sentences = sum(is_sentence for is_sentence, _ in groupby(top, key=bool))
    parted = len(alike) > _MOST * len(filled) and 1 < sentences < len(filled) / 2
    if not (suffix(path) in _SUFFIXES or tagged or parted):
        return None
    numbered = width > 2 and sum(fields[0].isdecimal() for fields in filled) > _MOST * len(filled)
    columns = [_position(path, options.text_column, "--text-column", width, int(numbered))]
    if width > 1 and options.wants_labels:
        columns.append(_position(path, options.label_column, "--label-column", width, 3 if universal else -1))

    def rows() -> Iterator[Row]:
        for is_sentence, run in groupby(lines(), key=lambda each: bool(each[1])):
            if is_sentence:
                sentence = list(run)
                for line, fields in sentence:
                    if len(fields) != width:
                        raise DataError(
                            f"{path}, line {line}: {len(fields)} columns, where the others have {width}."
                        )
                yield sentence[0][0], [[fields[column] for _, fields in sentence] for column in columns]

    return Table(path, ["tokens", "tags"][: len(columns)], rows, unit="the sentence from line")


def _position(path: Path, given: str | None, flag: str, width: int, usual: int) -> int:
    if given is not None and not (given.isdecimal() and 1 <= int(given) <= width):
        raise DataError(f"{path} is CoNLL text, so {flag} takes a position from 1 to {width}, not {given!r}.")
    return usual if given is None else int(given) - 1
