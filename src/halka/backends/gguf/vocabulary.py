"""A transformers tokenizer as the entries that llama.cpp builds its own from."""

import json
import re
from dataclasses import dataclass
from typing import Any

from halka.backends.gguf.splitting import Part, adds_space, is_byte_level, pre_tokenizer_name, refusal
from halka.decoders import Decoder
from halka.errors import require
from halka.tasks.chats import sample_chat

_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
# llama.cpp strips the spaces after special tokens if the model's name has this, and then needs these tokens.
_PHI3, _OF_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE), {"<unk>", "<s>", "</s>", "<|endoftext|>"}


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """
    Attributes:
        pre: llama.cpp's name for the way text is split, or None for SentencePiece's BPE.
        tokens: one for each row of the embedding. `types` has their `gguf.TokenType`.
        merges: for byte-level BPE. SentencePiece's has `scores` instead.
        special: ids by GGUF's name for their role, such as "bos".
        templates: the chat templates by name. The usual one is "default".
        strips: whether special tokens take in the spaces after them, as Phi-3's do.
    """

    pre: str | None
    tokens: list[str]
    types: list[int]
    merges: list[str]
    scores: list[float]
    special: dict[str, int]
    add_bos: bool
    add_space_prefix: bool
    templates: dict[str, str]
    strips: bool

    def named(self, title: str) -> str:
        """The model's name in the file, which is GGUF's only setting for `strips`."""
        if not self.strips:
            return _PHI3.sub(r"\1 \2", title)
        return title if _PHI3.search(title) else f"{title} (Phi-3's tokenizer)"

    def add_to(self, writer: Any) -> None:
        writer.add_tokenizer_model("gpt2" if self.pre else "llama")
        writer.add_tokenizer_pre(self.pre or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.pre:
            writer.add_token_merges(self.merges)
        else:
            writer.add_token_scores(self.scores)
        for role, token in self.special.items():
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
        writer.add_add_bos_token(self.add_bos)
        writer.add_add_eos_token(False)  # a prompt is to be continued
        writer.add_add_space_prefix(self.add_space_prefix)
        writer.add_chat_template([{"name": name, "template": text} for name, text in self.templates.items()])


def vocabulary_of(tokenizer: Any, decoder: Decoder) -> Vocabulary:
    """Raises `ModelError` for a tokenizer that llama.cpp has no equal of."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise refusal(f"a {type(tokenizer).__name__} is not built on the tokenizers library")
    parts = json.loads(tokenizer.backend_tokenizer.to_str())
    _check_bpe(parts)
    pre = pre_tokenizer_name(parts) if is_byte_level(parts) else None
    tokens, types = _tokens(parts, decoder.vocabulary, pre is None)
    pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in parts["model"]["merges"]]
    first = _first_token(tokenizer)
    templates = tokenizer.chat_template or {}
    return Vocabulary(
        pre,
        tokens,
        types,
        merges=[" ".join(pair) for pair in pairs] if pre else [],
        scores=[] if pre else _scores(tokens, pairs),
        special=_special(tokenizer, decoder, first, len(tokens)),
        add_bos=first is not None,
        add_space_prefix=pre is None and adds_space(parts) and not _chats_get_no_space(tokenizer),
        templates={"default": templates} if isinstance(templates, str) else dict(templates),
        strips=_OF_PHI3.issubset(tokens) and any(added["rstrip"] for added in parts["added_tokens"]),
    )


def _chats_get_no_space(tokenizer: Any) -> bool:
    """llama.cpp puts a space before a text and after each special token, or nowhere.

    A tokenizer such as Mistral's puts one only before a text that begins with a word. Without the space, its
    chats and its texts that begin with a space then match, and those are what a chat model gets.
    """
    chat = sample_chat(tokenizer)
    return chat is not None and "".join(tokenizer.tokenize(chat)).count("▁") == chat.count(" ")


def _check_bpe(parts: Part) -> None:
    model = parts["model"]
    if model["type"] != "BPE":
        raise refusal(f"it is {model['type']}, and not BPE")
    if not model["merges"]:
        raise refusal("it has no merges")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise refusal(f"its BPE has {setting}={model[setting]!r}")
    if not is_byte_level(parts) and not (model.get("byte_fallback") and model["vocab"].keys() >= _BYTES):
        raise refusal("its BPE neither works on bytes nor falls back on them")


def _tokens(parts: Part, rows: int, sentencepiece: bool) -> tuple[list[str], list[int]]:
    """Added tokens that the embedding has no row for are left out: the model cannot take them either."""
    kinds = require("gguf", "gguf").TokenType
    found = {index: (text, kinds.NORMAL) for text, index in parts["model"]["vocab"].items()}
    if max(found) >= rows:
        raise refusal(f"it has {max(found) + 1:,} tokens, and the model's embedding has {rows:,} rows")
    for added in parts["added_tokens"]:
        if added["id"] in found and "▁" in added["content"] and not added["special"]:
            continue  # Gemma's runs of spaces, which merges make; as added tokens they would be printed as is
        found[added["id"]] = added["content"], kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    if sentencepiece:
        roles = dict.fromkeys(_BYTES, kinds.BYTE) | {parts["model"]["unk_token"]: kinds.UNKNOWN}
        found = {index: (text, roles.get(text, kind)) for index, (text, kind) in found.items()}
    entries = [found.get(index) or (f"[PAD{index}]", kinds.UNUSED) for index in range(rows)]
    if len(dict(entries)) < rows:
        raise refusal("two of its tokens have the same text")
    return [text for text, _ in entries], [int(kind) for _, kind in entries]


def _scores(tokens: list[str], pairs: list[list[str]]) -> list[float]:
    """llama.cpp joins the neighbours that make the token of the highest score, so early merges score high."""
    ranks: dict[str, int] = {}
    for pair in pairs:
        ranks.setdefault("".join(pair), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _first_token(tokenizer: Any) -> int | None:
    """The token that goes before every text. Attributes such as `add_bos_token` are not always true to it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    count = [*encoded["special_tokens_mask"], 0].index(0)
    if count > 1:
        raise refusal(f"it puts {count} tokens before each text")
    return encoded["input_ids"][0] if count else None


def _special(tokenizer: Any, decoder: Decoder, first: int | None, rows: int) -> dict[str, int]:
    """Without a "bos" and an "eos", llama.cpp would take ordinary tokens for them."""

    def ids(role: str, *owners: Any) -> list[int]:
        values = [getattr(owner, f"{role}_token_id", None) for owner in owners]
        flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
        return list(dict.fromkeys(x for x in flat if x is not None and 0 <= x < rows))

    ends = ids("eos", tokenizer, getattr(decoder.model, "generation_config", None), decoder.config)
    if not ends:
        raise refusal("neither it nor the model names a token that ends a text")
    starts = [first] if first is not None else ids("bos", tokenizer, decoder.config) or ends
    others = {"bos": starts, "unknown": ids("unk", tokenizer), "padding": ids("pad", tokenizer)}
    special = dict(zip(("eos", "eot", "eom"), ends, strict=False))  # generation stops at each of these
    return special | {role: found[0] for role, found in others.items() if found}
