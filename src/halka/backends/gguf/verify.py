"""Checking a written file: its values with the `gguf` package, its tokens and logits with llama.cpp."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.backends.gguf.header import Header, Stored, read_header
from halka.backends.gguf.llama_cpp import LlamaCpp, prepared
from halka.backends.gguf.programs import HOW_TO_INSTALL
from halka.backends.gguf.tensors import block_stores, row_order
from halka.calibration.windows import predictions
from halka.decoders import EMBEDDING, HEAD, Decoder, Streamed
from halka.errors import ExportError, require
from halka.progress import track

AWKWARD = (
    "It's 1984, and they'll pay $1,234,567.89 (or 100000%); I'M sure we DON'T mind.\n\n"
    "Three   spaces,\ta tab,  12 apples\r\nand a space at the end \n\n\n 7 naïve cafés in Zürich… "
    "«Привет», 東京は晴れ。안녕 مرحبا नमस्ते 🙂👍🏽\n"
    'def halfOf(x_1):\n    if x_1 >= 0x1F:\n        return {"a/b": x_1[::2]}  # \\n is no newline\n'
)
_LARGEST_KL = 0.02  # SmolLM2 in Q4_0 has 0.002 to 0.005
_MARGIN = 2  # over the cost of rounding, as imitated here
_BATCH = 16  # few enough for the integer kernels, which generation runs on
_WIDESPREAD = 0.1  # the share of tokens
_WINDOWS, _SHORTEST, _LONGEST = 2, 16, 128
_WEIGHTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Verdict:
    verified: bool  # whether llama.cpp ran the file
    kl: float | None  # of llama.cpp's predictions from those of the same weights in PyTorch
    notes: list[str]


def verify_gguf(
    file: Path,
    decoder: Decoder,
    tokenizer: Any,
    windows: Sequence[Tensor],
    llama: LlamaCpp | None,
    threads: int,
) -> Verdict:
    """Raises `ExportError` if the file is not the model. A fixed text makes up for too few `windows`."""
    header = read_header(file)
    _check_values(file, header, decoder)
    if llama is None:
        return Verdict(False, None, [f"The file is not verified: llama.cpp was not found. {HOW_TO_INSTALL}"])
    windows = [window[:_LONGEST] for window in windows if len(window) >= _SHORTEST][:_WINDOWS]
    notes = _check_tokens(file, header, tokenizer, windows, llama)
    windows = [*(x.cpu() for x in windows), torch.tensor(tokenizer.encode(AWKWARD)[:_LONGEST])][:_WINDOWS]
    length = min(decoder.context, *map(len, windows))
    windows = prepared([window[:length] for window in windows], header)
    found = llama.compare(file, windows, partial(predictions, Streamed(decoder)), threads, _BATCH)
    assert found.kl is not None
    kl = float(found.kl.mean())
    if kl <= _LARGEST_KL:
        return Verdict(True, kl, notes)
    if not kl <= (limit := _LARGEST_KL + _MARGIN * _rounding_kl(decoder, windows)):
        raise ExportError(
            f"llama.cpp {llama.version} does not compute what the model does: the KL divergence of its "
            f"predictions is {kl:.3g}, and rounding explains {limit:.2g} at most. The target 'onnx' may work."
        )
    notes.append(
        f"When it generates, llama.cpp rounds activations to 8 bits, and that adds a KL divergence of "
        f"{kl:.2g} to this model. Types with blocks of 32, such as q8_0, round more finely than K-quants do."
    )
    return Verdict(True, kl, notes)


def _rounding_kl(decoder: Decoder, windows: Sequence[Tensor]) -> float:
    """What llama.cpp's rounding should cost. Outliers, such as GPT-2's, make it more than a fixed limit."""
    model, start = Streamed(decoder), len(windows[0]) // 2
    exact = torch.cat(list(predictions(model, windows, start))).log_softmax(1)
    stores = block_stores(decoder)
    for name in decoder.layers.keys() - {EMBEDDING}:
        if store := stores.get(decoder.head if name == HEAD else name):
            model.layer(name).register_forward_pre_hook(partial(_round_input, store.kind.block))
    rounded = torch.cat(list(predictions(model, windows, start))).log_softmax(1)
    return F.kl_div(rounded, exact, reduction="batchmean", log_target=True).item()


def _round_input(block: int, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    """To 8 bits, in the weights' blocks."""
    x = args[0].unflatten(-1, (-1, block))
    step = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((x / step).round() * step).flatten(-2)


def _check_values(file: Path, header: Header, decoder: Decoder) -> None:
    # A half-precision model rounds what its stores decode.
    dtypes = {f"{layer}.weight": store.like.dtype for layer, store in block_stores(decoder).items()}
    with Path(file).open("rb") as opened:  # a mapping would count as memory in use
        for name in track(decoder.shapes, "Reading the file back"):
            stored = header.tensors.get(name)
            if stored is None or not _holds(opened, stored, decoder, name, dtypes.get(name)):
                raise ExportError(f"{Path(file).name} does not hold the model's values in {name}.")


def _holds(file: BinaryIO, stored: Stored, decoder: Decoder, name: str, dtype: torch.dtype | None) -> bool:
    gguf, values = require("gguf", "gguf"), decoder.read(name).cpu()
    if len(stored.shape) != values.ndim or any(np.less(stored.shape, values.shape)):
        return False
    if (order := row_order(decoder, name)) is not None:
        values = values[order]
    values, (rows, columns) = torch.atleast_2d(values), (1, *stored.shape)[-2:]
    step, row_bytes = max(1, _WEIGHTS_AT_ONCE // columns), stored.nbytes // rows
    file.seek(stored.offset)
    for start in range(0, rows, step):
        data = np.fromfile(file, np.uint8, min(step, rows - start) * row_bytes).reshape(-1, row_bytes)
        found, expected = torch.from_numpy(gguf.dequantize(data, stored.type)), values[start : start + step]
        expected = F.pad(expected, (0, columns - expected.shape[1], 0, len(found) - len(expected)))
        if dtype is not None:
            found = found.to(dtype).float()
        elif stored.type.name == "F16":
            expected = expected.half().float()
        if not torch.equal(found, expected):
            return False
    return True


def _check_tokens(
    file: Path, header: Header, tokenizer: Any, windows: Sequence[Tensor], llama: LlamaCpp
) -> list[str]:
    added = [
        str(token) for index, token in tokenizer.added_tokens_decoder.items() if index < header.vocabulary
    ]
    decoded = [tokenizer.decode(window, skip_special_tokens=True) for window in windows]
    # Special tokens come last, so that a known difference after them hides no other.
    text = "".join([AWKWARD, *decoded, *(f"{token}a word\n" for token in added[:3] + added[3:][-2:])])
    first = [] if header.first_token is None else [header.first_token]
    expected = first + tokenizer.encode(text, add_special_tokens=False, verbose=False)
    found = llama.tokenize(file, text)
    if found == expected:
        return []
    place = next(index for index, (x, y) in enumerate(zip_longest(found, expected)) if x != y)
    theirs, ours = (tokenizer.convert_ids_to_tokens(ids[place : place + 3]) for ids in (found, expected))
    before = tokenizer.decode(expected[max(0, place - 4) : place])
    where = f"after {before!r} it has {theirs}, where the tokenizer has {ours}"
    if (Counter(expected) - Counter(found)).total() > _WIDESPREAD * len(expected):
        raise ExportError(
            f"llama.cpp does not tokenize as the model's tokenizer does: {where}. The target 'onnx' works "
            f"with any tokenizer."
        )
    return [f"llama.cpp tokenizes a little differently: {where}."]
