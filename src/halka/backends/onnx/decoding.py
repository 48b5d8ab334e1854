"""Greedy decoding with a file's KV cache."""

from collections.abc import Collection, Iterator
from itertools import islice, takewhile

import numpy as np
import torch

from halka.backends.onnx.file import PAST, PRESENT, OnnxFile
from halka.errors import DataError, ModelError


def greedy(runner: OnnxFile, prompt: list[int], tokens: int, stop: Collection[int] = ()) -> Iterator[int]:
    """Up to `tokens` new tokens, each computed on demand. One in `stop` ends them, and is left out."""
    if not runner.caches:
        raise ModelError("This file has no KV cache, so it cannot generate text.")
    if not prompt:
        raise DataError("The prompt has no tokens.")
    chosen = (int(logits[-1].argmax()) for logits in greedy_logits(runner, prompt))
    return takewhile(lambda token: token not in stop, islice(chosen, max(tokens, 0)))


def greedy_logits(runner: OnnxFile, prompt: list[int]) -> Iterator[np.ndarray]:
    """The logits [tokens, vocabulary] of the prompt, and then of each likeliest next token, without end."""
    feed, length = runner.feed({"input_ids": torch.tensor([prompt])}), len(prompt)
    past = [name for name in feed if name.startswith(PAST)]
    outputs = ["logits", *(PRESENT + name.removeprefix(PAST) for name in past)]
    while True:
        logits, *present = runner.run(outputs, feed)
        yield logits[0]
        feed = dict(zip(past, present, strict=True)) | {
            "input_ids": logits[:, -1:].argmax(-1).astype(np.int64),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.full((1, 1), length, np.int64),
        }
        length += 1
