"""Checking a written file: its values with the `gguf` package, its tokens and logits with llama.cpp."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.backends.gguf.header import Header, Stored, read_header
from halka.backends.gguf.layout import Entry, Layout, block_types
from halka.backends.gguf.llama_cpp import LlamaCpp, prepared
from halka.backends.gguf.programs import HOW_TO_INSTALL
from halka.backends.gguf.token_check import AWKWARD, check_tokens
from halka.calibration.windows import predictions
from halka.decoders import Decoder, Streamed
from halka.errors import ExportError, require
from halka.layers import stores_of
from halka.numerics.blocks import BLOCK_TYPES
from halka.progress import track

_LARGEST_KL = 0.02  # SmolLM2 in Q4_0 has 0.002 to 0.005
_MARGIN = 2  # over the cost of rounding, as imitated here
_BATCH = 16  # few enough for the integer kernels, which generation runs on
_WINDOWS, _SHORTEST, _LONGEST = 2, 16, 128
_WEIGHTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Verdict:
    kl: float  # of llama.cpp's predictions from those of the same weights in PyTorch; NaN if it did not run
    notes: list[str]


def verify_gguf(
    file: Path,
    layout: Layout,
    tokenizer: Any,
    windows: Sequence[Tensor],
    llama: LlamaCpp | None,
    threads: int,
) -> Verdict:
    """Raises `ExportError` if the file is not the model."""
    _check_values(file, read_header(file), layout)
    if llama is None:
        return Verdict(math.nan, [f"The file is not verified: llama.cpp was not found. {HOW_TO_INSTALL}"])
    return run_beside(file, layout.decoder, tokenizer, windows, llama, threads)


def run_beside(
    file: Path,
    decoder: Decoder,
    tokenizer: Any,
    windows: Sequence[Tensor],
    llama: LlamaCpp,
    threads: int,
) -> Verdict:
    """Compare llama.cpp's tokens and predictions with the model's. `windows` may be empty."""
    header = read_header(file)
    windows = [window[:_LONGEST] for window in windows if len(window) >= _SHORTEST][:_WINDOWS]
    notes = check_tokens(file, header, tokenizer, windows, llama)
    windows = [*(x.cpu() for x in windows), torch.tensor(tokenizer.encode(AWKWARD)[:_LONGEST])][:_WINDOWS]
    length = min(header.context, *map(len, windows))
    windows = prepared([window[:length] for window in windows], header)
    found = llama.compare(file, windows, partial(predictions, Streamed(decoder)), threads, _BATCH)
    assert found.kl is not None
    kl = float(found.kl.mean())
    if kl <= _LARGEST_KL:
        return Verdict(kl, notes)
    if not kl <= (limit := _LARGEST_KL + _MARGIN * _rounding_kl(decoder, windows)):
        raise ExportError(
            f"llama.cpp {llama.version} does not compute what the model does: the KL divergence of its "
            f"predictions is {kl:.3g}, and rounding explains {limit:.2g} at most. The target 'onnx' may work."
        )
    notes.append(
        f"When it generates, llama.cpp rounds activations to 8 bits, and that adds a KL divergence of "
        f"{kl:.2g} to this model. Types with blocks of 32, such as q8_0, round more finely than K-quants do."
    )
    return Verdict(kl, notes)


def _rounding_kl(decoder: Decoder, windows: Sequence[Tensor]) -> float:
    """What llama.cpp's rounding should cost. Outliers, such as GPT-2's, make it more than a fixed limit."""
    model, start = Streamed(decoder), len(windows[0]) // 2
    exact = torch.cat(list(predictions(model, windows, start))).log_softmax(1)
    types, matrices = block_types(decoder), decoder.matrix_of | {decoder.output: decoder.head}
    for layer, matrix in matrices.items():
        if layer != decoder.embedding and matrix in types:
            model.layer(layer).register_forward_pre_hook(
                partial(_round_input, BLOCK_TYPES[types[matrix]].block)
            )
    rounded = torch.cat(list(predictions(model, windows, start))).log_softmax(1)
    return F.kl_div(rounded, exact, reduction="batchmean", log_target=True).item()


def _round_input(block: int, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    """To 8 bits, in the weights' blocks."""
    columns = args[0].shape[-1]
    x = F.pad(args[0], (0, -columns % block)).unflatten(-1, (-1, block))
    step = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((x / step).round() * step).flatten(-2)[..., :columns]


def _check_values(file: Path, header: Header, layout: Layout) -> None:
    with Path(file).open("rb") as opened:  # a mapping would count as memory in use
        for entry in track(layout.entries, "Reading the file back"):
            stored = header.tensors.get(entry.name)
            if stored is None or stored.shape != entry.shape or not _holds(opened, stored, layout, entry):
                raise ExportError(f"{Path(file).name} does not hold the model's values in {entry.name}.")


def _holds(file: BinaryIO, stored: Stored, layout: Layout, entry: Entry) -> bool:
    gguf, values, dtype = require("gguf", "gguf"), layout.values(entry), torch.float32
    if stored.type.name == "F16":
        values = values.half().float()
    elif stored.type.name != "F32":  # a half-precision model rounds what its stores decode
        dtype = stores_of(layout.decoder.layer(entry.sources[0].removesuffix(".weight")))["weight"].like.dtype
    row_bytes = stored.nbytes // len(values)
    file.seek(stored.offset)
    for expected in values.split(max(1, _WEIGHTS_AT_ONCE // values.shape[1])):
        data = np.fromfile(file, np.uint8, len(expected) * row_bytes).reshape(-1, row_bytes)
        found = torch.from_numpy(gguf.dequantize(data, stored.type))[:, : expected.shape[1]]
        if not torch.equal(found.to(dtype).float(), expected):
            return False
    return True
