"""A language model's batches as windows of tokens, and its predictions for them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from torch import Tensor

from halka.calibration.batches import Batch
from halka.calibration.cache import ActivationCache
from halka.decoders import Decoder, Streamed
from halka.errors import DataError
from halka.progress import track


def windows_of(batches: Iterable[Batch], decoder: Decoder, longest: int | None = None) -> list[Tensor]:
    """Each row of tokens without its padding, cut at the model's context, or at `longest`."""
    windows, count = list[Tensor](), decoder.vocabulary
    for batch in batches:
        if (ids := batch.inputs.get("input_ids")) is None or ids.is_floating_point() or ids.ndim != 2:
            raise DataError("A language model's batches need input_ids: whole numbers, [rows, tokens].")
        if ids.numel() and not 0 <= ids.min() <= ids.max() < count:
            wrong = int(ids.min() if ids.min() < 0 else ids.max())
            raise DataError(f"The data has the token {wrong}, and the model knows 0 to {count - 1}.")
        mask = batch.mask
        for number, row in enumerate(ids.long()):
            row = row if mask is None else row[mask[number]]
            windows += [
                part.to(decoder.device) for part in row.split(longest or decoder.context) if len(part) > 1
            ]
    return windows


def predictions(model: Streamed, windows: Sequence[Tensor], start: int = 0) -> Iterator[Tensor]:
    """The logits [tokens from `start` on, vocabulary] of each window. Each weight is read once."""
    decoder, numbers = model.decoder, range(len(windows))
    with closing(ActivationCache(device=decoder.device)) as streams:
        for number, stream in enumerate(model.embed(windows)):
            streams[number] = stream
        for index in track(range(decoder.depth), "Running the model in PyTorch"):
            block = model.block(index)
            for number in numbers:
                streams[number] = block(streams[number])
            del block  # before the next is read
        with model.head() as head:
            for number in numbers:
                yield head(streams[number][start:])
