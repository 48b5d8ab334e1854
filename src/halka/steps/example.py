"""An input to trace a model with, when the user gave no data."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from halka.calibration import Batch, to_batch
from halka.errors import DataError, HalkaError
from halka.graph import accepts, signature_of
from halka.layers import CONVS, TRANSPOSED_CONVS, working_copy
from halka.lifting import OnnxModel
from halka.tasks import task_for

_USUAL_SIZES = (224, 32, 28, 64, 128)
_WAVEFORM = 16000  # a second of audio


def example_for(model: nn.Module) -> Batch:
    """The first input that the model takes: its task's, or one of the usual shapes for its first layer."""
    copy = working_copy(model)
    device = next(copy.parameters(), torch.empty(0)).device
    for raw in _candidates(copy):
        with suppress(HalkaError):
            batch = to_batch(copy, raw).map(lambda x: x.to(device))
            if accepts(copy, batch.inputs):
                return batch
    raise DataError(
        "Cutting shapes needs to trace the model, and halka cannot tell its inputs. Give one batch as data."
    )


def _candidates(model: nn.Module) -> Iterator[Tensor | dict[str, Tensor]]:
    if isinstance(model, OnnxModel):
        yield task_for(model).example(2) or {}
    first = next(
        (m for m in model.modules() if isinstance(m, (nn.Linear, nn.Embedding, *CONVS, *TRANSPOSED_CONVS))),
        None,
    )
    if isinstance(first, nn.Embedding):
        ids = torch.randint(first.num_embeddings, (2, 7))
        yield from (ids, {"input_ids": ids, "decoder_input_ids": ids[:, :5]})
    with suppress(HalkaError, OSError):
        if inputs := task_for(model).example(2, 16):
            yield inputs
    if isinstance(first, nn.Linear):
        yield from (torch.randn(2, 7, first.in_features), torch.randn(2, first.in_features))
    elif isinstance(first, (*CONVS, *TRANSPOSED_CONVS)):
        for size in _sizes(model, len(first.kernel_size)):
            x = torch.randn(2, first.in_channels, *[size] * len(first.kernel_size))
            yield x
            if "decoder_input_ids" in (names := list(signature_of(model).parameters)):
                yield {names[0]: x, "decoder_input_ids": torch.arange(10).view(2, 5)}
        if len(first.kernel_size) == first.in_channels == 1:
            yield torch.randn(2, _WAVEFORM)


def _sizes(model: nn.Module, rank: int) -> list[int]:
    """Lengths of an input's side: those that the model names, the usual, and those of its position tables."""
    stated = (
        getattr(module, name, None) for module in model.modules() for name in ("img_size", "image_size")
    )
    sizes = [size[0] if isinstance(size, tuple | list) and size else size for size in stated]
    sizes += _USUAL_SIZES[rank > 2 :]
    if rank == 1:
        stride = math.prod(m.stride[0] for m in model.modules() if isinstance(m, nn.Conv1d))
        lengths = (stride * m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding))
        sizes += [length for length in lengths if length <= _WAVEFORM]
    return list(dict.fromkeys(size for size in sizes if isinstance(size, int)))
