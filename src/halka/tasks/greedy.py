"""Greedy search, by the settings of a generation_config.json."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from halka.errors import require
from halka.graph.kv_cache import Step

ENDED = -1  # in place of a row's last token and those after it


def greedy_search(step: Step, start: Tensor, settings: Mapping[str, Any], most: int) -> tuple[Tensor, int]:
    """Rows of up to `most` tokens that begin with `start`, and how many of those only open an answer."""
    opening = _opening(settings)
    first = start.shape[1] + len(opening)
    ends = torch.tensor(
        settings.get("eos_token_id") if settings.get("eos_token_id") is not None else []
    ).flatten()
    rules, tokens, new = _rules(settings, start.shape[1], first, ends), start, start
    ended = torch.zeros_like(start, dtype=torch.bool)
    while tokens.shape[1] < most and not ended[:, -1].all():
        scores = step(new)[:, -1].float()
        if opening:
            allowed = torch.tensor(opening.pop(0))
            new = allowed[scores[:, allowed].argmax(-1, keepdim=True)]
        else:
            for rule in rules:
                scores = rule(tokens, scores)
            new = scores.argmax(-1, keepdim=True)
        tokens = torch.cat([tokens, new], 1)
        ended = torch.cat([ended, ended[:, -1:] | torch.isin(new, ends)], 1)
    return tokens.masked_fill(ended, ENDED), min(first, most)


def _opening(settings: Mapping[str, Any]) -> list[list[int]]:
    """For each place after the start, the tokens that it may have. Whisper's name a language and a task."""
    forced = {place: token for place, token in settings.get("forced_decoder_ids") or () if token is not None}
    if settings.get("forced_bos_token_id") is not None:
        forced[1] = settings["forced_bos_token_id"]
    places = {place: [token] for place, token in forced.items()}
    if settings.get("is_multilingual") and (languages := settings.get("lang_to_id")):
        places.setdefault(1, list(languages.values()))
        if language := str(settings.get("language") or "").lower().strip("<|>"):
            codes = require("transformers.models.whisper.tokenization_whisper", "audio").TO_LANGUAGE_CODE
            places[1] = [languages[f"<|{codes.get(language, language)}|>"]]
        if settings.get("task") or (language and 2 not in places):
            places[2] = [settings["task_to_id"][settings.get("task") or "transcribe"]]
    opening = [places[place] for place in sorted(places)]
    untimed = [settings.get("no_timestamps_token_id")]
    return opening + [untimed] * (untimed != [None] and untimed not in opening)


def _rules(
    settings: Mapping[str, Any], given: int, first: int, ends: Tensor
) -> list[Callable[[Tensor, Tensor], Tensor]]:
    """transformers' own, for a greedy choice. The `first` free place is after the `given` and the opening."""
    library = require("transformers", "text")
    rules: dict[str, Callable[[Any], Any]] = {
        "repetition_penalty": lambda value: library.RepetitionPenaltyLogitsProcessor(float(value)),
        "no_repeat_ngram_size": library.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda value: library.NoBadWordsLogitsProcessor(value, ends),
        "min_length": lambda value: library.MinLengthLogitsProcessor(value, ends),
        "min_new_tokens": lambda value: library.MinNewTokensLengthLogitsProcessor(given, value, ends),
        "suppress_tokens": library.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda value: library.SuppressTokensAtBeginLogitsProcessor(value, first),
    }
    return [rule(settings[name]) for name, rule in rules.items() if settings.get(name)]
