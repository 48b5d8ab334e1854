"""Whether llama.cpp splits texts into the tokens that the model's tokenizer does."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import Tensor

from halka.backends.gguf.header import Header
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.errors import ExportError
from halka.tasks.chats import sample_chat

AWKWARD = (
    "It's 1984, and they'll pay $1,234,567.89 (or 100000%); I'M sure we DON'T mind.\n\n"
    "Three   spaces,\ta tab,  12 apples\r\nand a space at the end \n\n\n 7 naïve cafés in Zürich… "
    "«Привет», 東京は晴れ。안녕 مرحبا नमस्ते 🙂👍🏽\n"
    'def halfOf(x_1):\n    if x_1 >= 0x1F:\n        return {"a/b": x_1[::2]}  # \\n is no newline\n'
)
_WIDESPREAD = 0.1  # the share of tokens


def check_tokens(
    file: Path, header: Header, tokenizer: Any, windows: Sequence[Tensor], llama: LlamaCpp
) -> list[str]:
    """A note for each kind of text that differs. Raises `ExportError` if running text differs throughout."""
    first = [] if header.first_token is None else [header.first_token]
    added = [
        str(token) for index, token in tokenizer.added_tokens_decoder.items() if index < header.vocabulary
    ]
    decoded = [tokenizer.decode(window, skip_special_tokens=True) for window in windows]
    # Special tokens come last, so that a known difference after them hides no other.
    running = "".join([AWKWARD, *decoded, *(f"{token}a word\n" for token in added[:3] + added[3:][-2:])])
    texts = {"running text": running, "a text that begins with a space": " the end"}
    if chat := sample_chat(
        tokenizer
    ):  # llama.cpp leaves out the template's first token if it adds that itself
        texts["a chat"] = chat.removeprefix(tokenizer.bos_token or "") if first else chat
    notes = []
    for kind, text in texts.items():
        opening = tokenizer.bos_token or "" if kind == "a chat" and text != chat else ""
        expected = tokenizer.encode(opening + text, add_special_tokens=False, verbose=False)
        expected = expected if opening else first + expected
        if (found := llama.tokenize(file, text)) == expected:
            continue
        where = _difference(tokenizer, found, expected)
        if text is running and (Counter(expected) - Counter(found)).total() > _WIDESPREAD * len(expected):
            raise ExportError(
                f"llama.cpp does not tokenize as the model's tokenizer does: {where}. The target 'onnx' "
                "works with any tokenizer."
            )
        notes.append(f"llama.cpp tokenizes {kind} a little differently: {where}.")
    return notes


def _difference(tokenizer: Any, found: list[int], expected: list[int]) -> str:
    place = next(index for index, (x, y) in enumerate(zip_longest(found, expected)) if x != y)
    theirs, ours = (tokenizer.convert_ids_to_tokens(ids[place : place + 3]) for ids in (found, expected))
    before = tokenizer.decode(expected[max(0, place - 4) : place], skip_special_tokens=place < 2)
    return (
        f"{f'after {before!r}' if before else 'at the start'} it has {theirs}, where the tokenizer has {ours}"
    )
