"""What the tasks of encoder-decoders share: they are calibrated on what they generate, and judged by it."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.calibration import Batch, to_batch
from halka.calibration.calling import Outputs
from halka.errors import ModelError
from halka.graph.kv_cache import DECODER_TOKENS, TOKENS, Step, decoder_positions
from halka.tasks.dataset import Dataset
from halka.tasks.display import Answer, Change
from halka.tasks.greedy import ENDED, greedy_search
from halka.tasks.task import InPyTorch, Served, Task

TIMED_TOKENS = 32
_LETTERS = 0x20000  # where two planes of ideographs begin
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, kana and Han
_MOST_TOKENS = 128  # or twice a longer source's, unless the model's settings have a limit


class Generating(Task):
    """A model without a `decoder_start` answers in one call, as any other task's."""

    @property
    def speller(self) -> Any:
        """The tokenizer of the answers. Raises ModelError if it is not known."""
        return self.tokenizer.tokenizer

    def drive(self, model: Served, batch: Batch) -> Outputs:
        """`sequences` are [rows, the most tokens], each without its opening and filled up with `ENDED`."""
        if self.decoder_start is None:
            return model(batch)
        tokens, opening = self._generated(model, batch)
        return {
            "sequences": F.pad(tokens[:, opening:], (0, self._most(batch) - tokens.shape[1]), value=ENDED)
        }

    def taught(self, dataset: Dataset) -> Dataset:
        """The decoder reads the original's own answers. Each batch's are generated once."""
        if self.decoder_start is None:
            return dataset
        answers: dict[tuple[int, ...], Tensor] = {}

        def collate(items: list[Any]) -> dict[str, Tensor]:
            inputs = dataset.collate(items)
            if (key := tuple(map(id, items))) not in answers:
                tokens, _ = self._generated(InPyTorch(self.model), to_batch(self.model, inputs))
                answers[key] = _repeated(tokens)
            return inputs | {DECODER_TOKENS: answers[key]}

        return replace(dataset, collate=collate)

    def example(self, batch_size: int = 1, seq_len: int | None = None) -> dict[str, Tensor] | None:
        return self.with_timed_tokens(super().example(batch_size, seq_len))

    def with_timed_tokens(self, inputs: dict[str, Tensor] | None) -> dict[str, Tensor] | None:
        if inputs is None or DECODER_TOKENS not in inputs:
            return inputs
        return inputs | {
            DECODER_TOKENS: inputs[DECODER_TOKENS][:, :1].repeat(1, min(TIMED_TOKENS, self._room))
        }

    def spelled(self, tokens: Tensor) -> str:
        """Where a model made in Python has no tokenizer that halka can find, each token is one letter."""
        kept = tokens[tokens >= 0].long().tolist()
        if self.spells:
            return self.speller.decode(kept, skip_special_tokens=True).strip()
        return " ".join(chr(_LETTERS + token % _LETTERS) for token in kept)

    @cached_property
    def spells(self) -> bool:
        with suppress(ModelError):
            return self.speller is not None
        return False

    def changes(self, batch: Batch, new: Tensor, old: Tensor, may_quote: bool) -> Iterator[Change]:
        """By the share of the tokens that differ. An answer gives its source away."""
        if not are_sequences(new):
            yield from super().changes(batch, new, old, may_quote)
            return

        def described(row: int, moved: float) -> dict[str, Any]:
            if not (may_quote and self.spells):
                return {"moved": moved}
            before, after = (Answer(name=self.spelled(side[row])) for side in (old, new))
            return {"original": before, "compressed": after}

        shares = (new != old).sum(1) / ((new != ENDED) | (old != ENDED)).sum(1).clamp(min=1)
        yield from ((x, row, partial(described, row, x)) for row, x in enumerate(shares.tolist()) if x)

    @property
    def _room(self) -> int:
        return decoder_positions(self.config or {})

    def _most(self, batch: Batch) -> int:
        settings, source = self.generation or {}, batch.inputs.get(TOKENS)
        stated = (settings.get("max_new_tokens") or -1) + 1 or settings.get("max_length")
        return min(self._room, stated or max(_MOST_TOKENS, 0 if source is None else 2 * source.shape[1]))

    def _generated(self, model: Served, batch: Batch) -> tuple[Tensor, int]:
        settings = {"eos_token_id": (self.config or {}).get("eos_token_id")} | (self.generation or {})
        start = torch.full((batch.size, 1), self.decoder_start or 0)
        most = min(self._most(batch), model.longest_answer or self._room)
        return greedy_search(model.steps(batch) or _uncached(model, batch), start, settings, most)


def spaced(text: str) -> str:
    """Without case. In a script that has no spaces, each character is a word."""
    return _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text).casefold())


def are_sequences(output: Tensor) -> bool:
    """And not logits, which a user's metric asks for."""
    return output.ndim == 2


def _uncached(model: Served, batch: Batch) -> Step:
    """Each step runs the whole model."""
    seen: list[Tensor] = []

    def step(tokens: Tensor) -> Tensor:
        seen.append(tokens)
        inputs = batch.inputs | {DECODER_TOKENS: (all_tokens := torch.cat(seen, 1))}
        inputs |= {name: torch.ones_like(all_tokens) for name in inputs.keys() & {"decoder_attention_mask"}}
        return next(iter(model(Batch(inputs)).values()))[:, -tokens.shape[1] :].cpu()

    return step


def _repeated(tokens: Tensor) -> Tensor:
    """A short answer goes on with itself. Calibration would take padding for as good as any token."""
    lengths = (tokens != ENDED).sum(1, keepdim=True)
    width = min(int(lengths.max()), 2 * int(lengths.median()))  # an answer may go round in circles
    return tokens.gather(1, torch.arange(max(width, 2)) % lengths)
