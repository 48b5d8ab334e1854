"""Questions with the passage that holds each one's answer, in SQuAD's fields: flat, or nested by article."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from halka.data.cells import key, text
from halka.data.columns import find_column, text_columns
from halka.data.options import ReadOptions
from halka.data.samples import Samples, sample
from halka.data.tables import Row, Source, Table, read_table
from halka.data.texts import is_folder_of_texts, text_in
from halka.errors import DataError


class Question(NamedTuple):
    number: int
    text: str
    context: str
    answers: tuple[str, ...] | None  # None without labels; empty if the context has no answer


def read_questions(source: Source, options: ReadOptions) -> Samples | None:
    """Each input is a `Question`. None for texts that are no pairs."""
    if is_folder_of_texts(source, options):
        return None
    table = _flat(read_table(source, options))
    if len(columns := text_columns(table, options, pairs=True)) < 2:
        return None
    label = find_column(table, "answers", options.label_column, taken=columns)
    label = label if options.wants_labels else None

    def rows() -> Iterator[Row]:
        for line, cells in table.rows():
            if all(text(cells[column]) for column in columns):
                yield line, cells
            else:
                skipped[0] += 1

    skipped = [0]
    stream, total = sample(rows, options.limit, options.seed)
    table.notes += [f"Skipped {skipped[0]:,} rows without a question or a context."] * bool(skipped[0])
    questions, places = list[Question](), []
    for line, cells in stream:
        asked, context = (text_in(table, line, cells[column]) for column in columns)
        answers = None if label is None else _answers(cells[label], table.place(line))
        questions.append(Question(len(questions), asked, context, answers))
        places.append(table.position(line))
    if not any(question.answers for question in questions):  # as in a test split that hides them
        questions = [question._replace(answers=None) for question in questions]
    return Samples(questions, total, table.notes, places=places)


def _flat(table: Table) -> Table:
    """SQuAD's own file has a record for each article."""
    if "paragraphs" not in (keys := list(map(key, table.columns))):
        return table

    def rows() -> Iterator[list[Any]]:
        for number, cells in table.rows():
            try:
                for paragraph in cells[keys.index("paragraphs")]:
                    for asked in paragraph["qas"]:
                        yield [asked["question"], paragraph["context"], asked.get("answers")]
            except (KeyError, TypeError, AttributeError):
                raise DataError(
                    f"{table.place(number)}: each paragraph needs a context, and qas with a question each."
                ) from None

    columns = ["question", "context", "answers"]
    return replace(table, columns=columns, rows=lambda: enumerate(rows(), 1), unit="question")


def _answers(cell: Any, place: str) -> tuple[str, ...] | None:
    """From {"text": [...]}, from [{"text": ...}], from a list of texts or from one."""
    if isinstance(cell, str) and cell.strip().startswith(("{'", '{"', "[{", "['", '["', "[]")):
        try:
            cell = ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            raise DataError(
                f"{place}: cannot read the answers {cell[:60]!r}. Save the data as JSON Lines or Parquet."
            ) from None
    if not isinstance(cell, dict | list):
        return (text(cell),) if text(cell) else None
    found = []
    for answer in cell if isinstance(cell, list) else [cell]:
        if isinstance(answer, dict) and "text" not in answer:
            raise DataError(f"{place}: an answer needs its 'text', and has only {list(answer)}.")
        written = answer["text"] if isinstance(answer, dict) else answer
        found += written if isinstance(written, list) else [written]
    return tuple(filter(None, map(text, found)))
