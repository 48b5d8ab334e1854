"""A language model's batches as windows of tokens."""

from collections.abc import Iterable

from torch import Tensor

from halka.calibration.batches import Batch
from halka.decoders import Decoder
from halka.errors import DataError


def windows_of(batches: Iterable[Batch], decoder: Decoder) -> list[Tensor]:
    """Each row of tokens without its padding, cut where it is longer than the model's context."""
    windows, count = list[Tensor](), decoder.config.vocab_size
    for batch in batches:
        if (ids := batch.inputs.get("input_ids")) is None or ids.is_floating_point() or ids.ndim != 2:
            raise DataError("A language model's batches need input_ids: whole numbers, [rows, tokens].")
        if ids.numel() and not 0 <= ids.min() <= ids.max() < count:
            wrong = int(ids.min() if ids.min() < 0 else ids.max())
            raise DataError(f"The data has the token {wrong}, and the model knows 0 to {count - 1}.")
        for number, row in enumerate(ids.long()):
            row = row if batch.mask is None else row[batch.mask[number]]
            windows += [part.to(decoder.device) for part in row.split(decoder.context) if len(part) > 1]
    return windows
