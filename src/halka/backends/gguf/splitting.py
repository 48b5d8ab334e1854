"""Which of llama.cpp's built-in ways to split text a tokenizer has. A file can only name one."""

import json
from typing import Any

from halka.errors import ModelError

Part = dict[str, Any]  # of a tokenizer.json

_START, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _SIGNS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _START + r"\p{L}+", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_START}{_UPPER}*{_LOWER}+|{_START}{_UPPER}+{_LOWER}*"
_CASED_WORDS = "|".join(f"{each}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for each in _CASED.split("|"))
_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|{_DIGIT}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_NAMES = {  # by the patterns in turn, and whether a piece that is a token already is spared the merges
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((rf"{_WORDS}|{_DIGIT}|{_SIGNS}[\r\n]*|{_SPACES}",), False): "qwen2",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((rf"{_CASED}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}",), True): "tekken",
    ((rf"{_CASED_WORDS}|{_DIGIT}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",), False): "gpt-4o",
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_MARK_START = {"type": "Prepend", "prepend": "▁"}
# Gemma's. It comes after the spaces have been replaced, so it finds none.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


def refusal(cause: str) -> ModelError:
    return ModelError(
        f"llama.cpp cannot tokenize as this tokenizer does: {cause}. "
        f"The target 'onnx' works with any tokenizer."
    )


def is_byte_level(tokenizer: Part) -> bool:
    return any(step["type"] == "ByteLevel" for step in _steps(tokenizer["pre_tokenizer"]))


def pre_tokenizer_name(tokenizer: Part) -> str:
    """For byte-level BPE. NFC is let through, because nearly all text is in that form as it is."""
    for step in _steps(tokenizer["normalizer"]):
        if step["type"] != "NFC":
            raise refusal(f"it normalizes text with {step['type']}")
    steps = _steps(tokenizer["pre_tokenizer"])
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    whole = bool(tokenizer["model"].get("ignore_merges"))
    if (patterns, whole) not in _NAMES:
        raise refusal(f"no rule of llama.cpp's splits text by {list(patterns)} with ignore_merges={whole}")
    return _NAMES[patterns, whole]


def adds_space(tokenizer: Part) -> bool:
    """For SentencePiece's BPE: whether a space goes before the text."""
    steps = _steps(tokenizer["normalizer"]) + _steps(tokenizer["pre_tokenizer"])
    if steps in ([_MARK_SPACES], [_MARK_SPACES, _IDLE_SPLIT], [_MARK_START, _MARK_SPACES]):
        return _MARK_START in steps
    if len(steps) == 1 and steps[0].get("replacement") == "▁":
        # llama.cpp does not split at spaces, which shows only if a token reaches across one.
        if steps[0]["split"] and any("▁" in token[1:] for token in tokenizer["model"]["vocab"]):
            raise refusal("it splits at spaces, and has tokens that reach across them")
        return steps[0]["prepend_scheme"] != "never"
    raise refusal(f"it prepares text with {[step['type'] for step in steps]}, and not as SentencePiece does")


def _steps(part: Part | None) -> list[Part]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [
        step for inner in part.get("normalizers") or part.get("pretokenizers") or [] for step in _steps(inner)
    ]


def _patterns(step: Part) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [pattern]  # the same, since the known patterns leave no character unmatched
    raise refusal(f"it splits text with {json.dumps(step, ensure_ascii=False)}")
