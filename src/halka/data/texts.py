"""Texts, pairs of texts, and running text for language models."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeGuard

from halka.data.cells import checked, number, text
from halka.data.chats import Chat, documents
from halka.data.columns import find_column, label_column, text_columns
from halka.data.folders import list_files, sample_folder
from halka.data.labels import Classes
from halka.data.options import ReadOptions
from halka.data.samples import Samples, sample
from halka.data.splits import check_loose_texts, tables_in
from halka.data.tables import READERS, Source, Table, is_folder, read_table
from halka.data.textfile import open_text, suffix
from halka.errors import DataError

_BLOCK = 16_384  # characters of running text that are sampled as one
_DOCUMENT = 200_000  # characters of a file that are kept: more than an encoder takes
_TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", ".raw", ".tokens"}


def read_texts(path: Source, options: ReadOptions, classes: Classes | None, scored: bool = False) -> Samples:
    """Each input is a tuple of one text or two. With `scored`, the labels are the scores of pairs."""
    if is_folder_of_texts(path, options):
        return _documents(path, options, classes is not None and options.wants_labels)
    table = read_table(path, options)
    columns = text_columns(table, options, pairs=True)
    label, limit = None, options.limit
    if scored and len(columns) == 2:
        limit = max(1, limit // 2)  # an embedding model takes each sentence of a pair as one sample
        if options.wants_labels:
            label = find_column(table, "score", options.label_column, _are_numbers, columns)
    elif classes is not None:
        label = label_column(table, options, columns, classes.knows)
    return _sampled(table, columns, label, limit, options.seed)


def read_sources(path: Source, options: ReadOptions) -> Samples:
    """As `read_texts`. The labels are the texts that a model should answer with."""
    if is_folder_of_texts(path, options):
        return _documents(path, options, labelled=False)
    table = read_table(path, options)
    source = find_column(table, "source", options.text_column)
    target = find_column(table, "target", options.label_column, taken=[source])
    named = source is not None and options.pair_column is None
    columns = [source] if source is not None and named else text_columns(table, options, True, target)
    label = target if options.wants_labels else None
    if label is not None:
        for line, cells in islice(table.rows(), 1):
            text_in(table, line, cells[label], "--label-column")
    return _sampled(table, columns, label, options.limit, options.seed)


def _sampled(table: Table, columns: list[int], label: int | None, limit: int, seed: int) -> Samples:
    def rows() -> Iterator[tuple[int, tuple[str, ...], str]]:
        for line, cells in table.rows():
            texts = tuple(text_in(table, line, cells[column]) for column in columns)
            if all(texts):
                yield line, texts, "" if label is None else text(cells[label])
            else:
                skipped[0] += 1

    skipped = [0]
    stream, total = sample(rows, limit, seed)
    notes = table.notes + ([f"Skipped {skipped[0]:,} rows without text."] if skipped[0] else [])
    chosen = list(stream)
    labels = None if label is None else [(value, table.place(line)) for line, _, value in chosen]
    places = [table.position(line) for line, _, _ in chosen]
    return Samples(
        [texts for _, texts, _ in chosen],
        total,
        notes,
        labels,
        class_names=table.names_in(label),
        places=places,
    )


def read_corpus(
    path: Source, options: ReadOptions, characters: int, template: Callable[..., str] | None = None
) -> Samples:
    """Blocks of running text, about `characters` in all. A table's texts are joined by blank lines.

    A `Chat`'s fields go through `template`, whose own tokens part them.
    """
    notes: list[str] = []
    pieces: Callable[[], Iterator[str]]
    if isinstance(path, Table) or (_has_tables(path, options) if path.is_dir() else suffix(path) in READERS):
        table = read_table(path, options)
        notes = table.notes

        def pieces() -> Iterator[str]:
            for line, cell in documents(table, options):
                if template and isinstance(cell, Chat):
                    try:
                        yield checked(template(*cell), "a message")
                    except DataError as error:
                        raise DataError(f"{table.place(line)}: {str(error).rstrip('.')}.") from error
                elif document := text_in(table, line, cell.turns if isinstance(cell, Chat) else cell):
                    yield from (document[at : at + _BLOCK] for at in range(0, len(document), _BLOCK))
                    yield "\n\n"

    else:
        paths, notes = (
            list_files(path, _TEXT_SUFFIXES, "text files", options) if path.is_dir() else ([path], [])
        )
        files = [open_text(each, options.encoding) for each in paths]

        def pieces() -> Iterator[str]:
            for index, file in enumerate(files):
                yield "\n\n" if index else ""
                yield from file.pieces(_BLOCK)

    stream, total = sample(lambda: _blocks(pieces()), max(1, characters // _BLOCK), options.seed)
    return Samples(list(stream), total, list(dict.fromkeys(notes)))


def _documents(folder: Path, options: ReadOptions, labelled: bool) -> Samples:
    """One text a file, in a folder for each class or not."""
    samples = sample_folder(folder, _TEXT_SUFFIXES, "text files", options, labelled)
    for index, path in enumerate(samples.inputs):
        document = next(_blocks(open_text(path, options.encoding).pieces(_BLOCK), _DOCUMENT), "").strip()
        if not document:
            raise DataError(f"{path} is empty. Remove it.")
        samples.inputs[index] = (document,)
    samples.notes.append("Each file is one text.")
    return samples


def is_folder_of_texts(path: Source, options: ReadOptions) -> TypeGuard[Path]:
    return is_folder(path) and not _has_tables(path, options)


def _has_tables(folder: Path, options: ReadOptions) -> bool:
    if tables_in(folder, _TEXT_SUFFIXES, options):
        return True
    check_loose_texts(folder, _TEXT_SUFFIXES)
    return False


def _blocks(pieces: Iterator[str], size: int = _BLOCK) -> Iterator[str]:
    block = ""
    for piece in pieces:
        block += piece
        if len(block) >= size:
            yield block
            block = ""
    if block:
        yield block


def text_in(table: Table, line: int, cell: Any, flag: str = "--text-column") -> str:
    value = text(cell)
    if isinstance(cell, dict | list | bytes) and value == str(cell):
        raise DataError(
            f"{table.place(line)}: expected text, not {value[:60]}. Choose the column with {flag}."
        )
    return value if value.isascii() else checked(value, table.place(line))


def _are_numbers(cells: list[Any]) -> bool:
    return all(number(cell) is not None for cell in cells)
