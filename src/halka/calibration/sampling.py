"""Drawing texts from a language model's own distribution, many at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from halka.deadline import check_deadline
from halka.errors import require
from halka.memory import release_memory
from halka.progress import stage

_STEPS_TO_RELEASE = 8


def sample_texts(model: Any, prompts: Sequence[Tensor], length: int, rows: int, seed: int) -> list[Tensor]:
    """Each prompt, continued to `length` tokens, past any end of text. So many `rows` run together.

    All rows start at their first token, and are told the rest of their prompt as they go, so none is padded.
    """
    transformers, generator = require("transformers", "text"), torch.Generator().manual_seed(seed)
    model.generation_config = transformers.GenerationConfig(
        max_length=length, use_cache=True, do_sample=False
    )
    given = pad_sequence(list(prompts), batch_first=True, padding_value=-1).to(model.device)
    batches, texts = given.tensor_split(-(-len(given) // rows)), list[Tensor]()

    def draw(tokens: Tensor, scores: Tensor) -> Tensor:
        check_deadline()
        advance()
        if (
            tokens.shape[1] % _STEPS_TO_RELEASE == 0
        ):  # each step's KV cache is too large for the last one's room
            release_memory()
        shares = scores.softmax(1).cumsum(1)
        marks = torch.rand(len(scores), 1, generator=generator, device="cpu").to(shares) * shares[:, -1:]
        chosen = torch.searchsorted(shares, marks).clamp_(max=scores.shape[1] - 1)
        if (at := tokens.shape[1]) < batch.shape[1]:
            chosen = chosen.where(batch[:, at, None] < 0, batch[:, at, None])
        return torch.zeros_like(scores).scatter_(1, chosen, 1)

    with stage("Writing calibration text", len(batches) * (length - 1)) as advance, torch.no_grad():
        for batch in batches:
            first = batch[:, :1]
            texts += model.generate(
                first, attention_mask=torch.ones_like(first), logits_processor=[draw]
            ).cpu()
    return texts
