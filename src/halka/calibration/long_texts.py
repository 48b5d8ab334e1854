"""Texts of a given length, made by joining shorter ones."""

from collections.abc import Iterable

import torch
from torch import Tensor

from halka.calibration.batches import Batch

_ROWS = 8  # in a batch
_MUCH_LONGER = 1.5


def texts_like(timed: Batch, batches: Iterable[Batch], count: int) -> list[Batch]:
    """Up to `count` texts as long as the `timed` one. None if that is no text, or no longer than the usual.

    Each has one text's first and last token at its ends, where a tokenizer puts its special ones.
    """
    if (mask := timed.mask) is None or (length := mask.shape[1]) < 3 or "decoder_input_ids" in timed.inputs:
        return []
    texts: list[dict[str, Tensor]] = []
    for batch in batches:
        real = batch.mask
        if real is None or batch.forward or any(x.shape != real.shape for x in batch.tensors.values()):
            return []
        texts += [{k: x[row][real[row]] for k, x in batch.tensors.items()} for row in range(batch.size)]
        others = {name: value for name, value in batch.inputs.items() if not isinstance(value, Tensor)}
        if (tokens := sum(len(next(iter(text.values()))) for text in texts)) > 2 * count * length:
            break
    if not texts or length < _MUCH_LONGER * tokens / len(texts):
        return []
    order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0)).tolist()
    rows = {}
    for name, first in texts[0].items():
        inner = torch.cat([texts[index][name][1:-1] for index in order])
        inner = inner[: min(count, len(inner) // (length - 2)) * (length - 2)].view(-1, length - 2)
        rows[name] = torch.cat([first[:1].expand(len(inner), 1), inner, first[-1:].expand(len(inner), 1)], 1)
    starts = range(0, len(inner), _ROWS)
    return [Batch({name: x[start : start + _ROWS] for name, x in rows.items()} | others) for start in starts]
