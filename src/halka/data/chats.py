"""The chats in a table's rows, in the forms that fine-tuning libraries use."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from halka.data.cells import CHATS, Turn, chat_in, key, records_in, text
from halka.data.columns import text_columns, top_cells
from halka.data.options import ReadOptions
from halka.data.tables import Table
from halka.errors import DataError

_LONGEST = 16_384  # characters, of a chat that is made of rows


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]] | None = None


def documents(table: Table, options: ReadOptions) -> Iterator[tuple[int, Chat | Any]]:
    """Each row's number, with its chat or else its text's cell."""
    keys = list(map(key, table.columns))
    if options.text_column is None and set(keys) == {"role", "content"}:
        yield from _joined(table, keys)
        return
    column = _chat_column(table, keys) if options.text_column is None else None
    if column is None:
        [column] = text_columns(table, options, pairs=False)
    for line, cells in table.rows():
        turns, row = chat_in(cells[column]), dict(zip(keys, cells, strict=True))
        if turns and isinstance(row.get("prompt"), list) and chat_in(row["prompt"]) is None:
            raise DataError(f"{table.place(line)}: a message of the prompt has no content.")
        yield line, _completed(turns, row) if turns else cells[column]


def _chat_column(table: Table, keys: list[str]) -> int | None:
    found = [index for index, cells in enumerate(top_cells(table)) if any(map(chat_in, cells))]
    named = [index for name in CHATS for index in found if keys[index] == name]
    if named or (len(found) == 1 and "text" not in keys):
        return (named or found)[0]
    return None


def _completed(turns: list[Turn], row: dict[str, Any]) -> Chat:
    """With the prompt, the system's message and the tools, where those have columns of their own."""
    if prompt := chat_in(row.get("prompt")):
        turns = turns if turns[0] == prompt[0] else prompt + turns
    elif turns[0].get("role") == "assistant" and (asked := text(row.get("prompt"))):
        turns = [{"role": "user", "content": asked}, *turns]
    if turns[0].get("role") != "system" and (system := text(row.get("system"))):
        turns = [{"role": "system", "content": system}, *turns]
    return Chat(turns, records_in(row.get("tools")) or None)


def _joined(table: Table, keys: list[str]) -> Iterator[tuple[int, Chat]]:
    """Each row is a message."""
    turns, start, size = list[Turn](), 0, 0
    for line, cells in table.rows():
        [turn] = chat_in([dict(zip(keys, cells, strict=True))]) or []
        if turns and (turn.get("role") == "system" or (turn.get("role") == "user" and size > _LONGEST)):
            yield start, Chat(turns)
            turns, size = [], 0
        start, size = start if turns else line, size + len(turn["content"])
        turns.append(turn)
    yield start, Chat(turns)
