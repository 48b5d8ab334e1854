"""What a cell of a table means, and the column names that halka knows."""

import ast
import json
import math
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from typing import Any

from halka.errors import DataError

# Each role's names in ranks: a later rank counts only if no column has a name from an earlier one.
NAMES = {
    "text": (
        {"text", "sentence", "review", "tweet", "content", "document", "messages", "utterance"},
        {"conversations", "conversation"},
        {"texts", "sentences", "body", "comment", "message", "prompt", "question", "query", "input"},
    ),
    "image": (
        {"image", "img", "imagepath", "imgpath", "filepath", "path"},
        {"file", "filename", "imagefile", "imagename", "images", "photo", "picture"},
    ),
    "label": (
        {"label", "labels", "goldlabel"},
        {"class", "target", "y", "category", "sentiment", "labelid", "classid", "labelname", "classname"},
    ),
    "audio": (
        {"audio", "audiopath", "audiofilepath", "wav", "wavfilename"},
        {"path", "file", "filename", "filepath"},
    ),
    "transcript": (
        {"text", "transcript", "transcription", "sentence"},
        {"normalizedtext", "label", "target"},
    ),
    "source": ({"source", "src", "sourcetext", "inputtext"}, {"input", "inputs", "article", "dialogue"}),
    "target": (
        {"target", "tgt", "targettext", "targets"},
        {"summary", "highlights", "reference", "translation", "output", "response"},
    ),
    "tokens": ({"tokens", "words"}, {"token", "word"}),
    "tags": ({"nertags", "tags"}, {"labels", "label", "tag", "ner"}, {"upos", "postags"}),
    "answers": ({"answers", "answer"}, {"answertext"}),
    "score": ({"score", "similarity", "similarityscore", "relatednessscore"}, {"label", "labels"}),
}
PAIRS = (
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "positive"),
)
CHATS = "messages", "conversations", "conversation", "chat", "chosen", "completion"  # the best first
BLANKS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}  # ways to write "no value"
ROW_NUMBERS = {"", "id", "idx", "index", "unnamed0", "indexlevel0"}
LABELS = {name for rank in NAMES["label"] for name in rank}
KNOWN = {name for ranks in (*NAMES.values(), PAIRS) for rank in ranks for name in rank}

Turn = dict[str, Any]

_RECORDS = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLES = {"human": "user", "gpt": "assistant"} | {x: x for x in ("system", "user", "assistant", "tool")}
_SURROGATE = re.compile("[\\ud800-\\udfff]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?\d{1,3}([., '])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """A name without its case, spaces and punctuation: "Sentence_1" and "sentence 1" are one name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def text(cell: Any) -> str:
    """A cell as trimmed text, empty for a missing value. A chat becomes its messages, one to a line."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, list) and (chat := chat_in(cell)) is not None:
        return "\n".join(text(turn["content"]) for turn in chat)
    return str(cell).strip()


def records_in(cell: Any) -> list[dict[str, Any]] | None:
    """A list of objects. A CSV file has it as JSON, or as Python or NumPy prints it."""
    if isinstance(cell, str) and _RECORDS.match(cell):
        for parse in (json.loads, lambda x: ast.literal_eval(x.strip().replace("}\n {", "}, {"))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return records_in(parse(cell))
    return cell if isinstance(cell, list) and all(isinstance(each, dict) for each in cell) else None


def chat_in(cell: Any) -> list[Turn] | None:
    """The messages, each with its role and its text, of a cell in OpenAI's form or ShareGPT's; else None."""
    if (cell := records_in(cell)) is None:
        return None
    if all("from" in turn and "value" in turn for turn in cell):
        cell = [{"role": x["from"], "content": x["value"]} for x in cell]
    if not all("content" in turn or "tool_calls" in turn for turn in cell):
        return None
    return [
        {key: value for key, value in turn.items() if value is not None}
        | {"content": _said(turn.get("content"))}
        | ({"role": _role(turn["role"])} if turn.get("role") else {})
        for turn in cell
    ]


def _role(name: Any) -> str:
    """A template may leave out a message whose role it does not know."""
    return _ROLES.get(key(str(name)), str(name))


def _said(content: Any) -> str:
    """A message may be a list of parts, of which some are text."""
    if isinstance(content, list):
        return "".join(
            str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content
        )
    return "" if content is None else str(content)


def checked(value: str, place: str) -> str:
    """JSON can spell half of a character, as when a text was cut inside an emoji. No tokenizer takes that."""
    if found := _SURROGATE.search(value):
        raise DataError(f"{place}: {found[0]!r} is half of a character (a lone surrogate). Remove it.")
    return value


def number(cell: Any) -> float | None:
    """The cell's value if it is a number, with a decimal point or comma, and thousands grouped or not."""
    spelled = unicodedata.normalize("NFKC", text(cell)).replace("\N{MINUS SIGN}", "-").removeprefix("'")
    if not _NUMBER.fullmatch(spelled) and (grouped := _GROUPED.fullmatch(spelled)):
        spelled = spelled.replace(grouped[1], "")
    return float(spelled.replace(",", ".")) if _NUMBER.fullmatch(spelled) else None


def listing(names: list[str], most: int = 12) -> str:
    return ", ".join(repr(name) for name in names[:most]) + (", ..." if len(names) > most else "")
