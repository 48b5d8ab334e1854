"""How each of a decoder's tensors lies in the file: its type, its shape and the order of its rows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.backends.gguf.settings import mlp_width
from halka.decoders import Decoder
from halka.errors import ExportError
from halka.layers import BlockStore, stores_of
from halka.numerics.blocks import BLOCK_TYPES

ALIGNMENT = 32
FLOATS = {"f16": torch.float16, "f32": torch.float32}
_NEURON_AXES = {"ffn_gate.weight": 0, "ffn_gate.bias": 0, "ffn_up.weight": 0, "ffn_up.bias": 0}
_NEURON_AXES["ffn_down.weight"] = 1


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in weights, with padding
    type: str  # one of `BLOCK_TYPES` or `FLOATS`

    @property
    def row_bytes(self) -> int:
        if kind := BLOCK_TYPES.get(self.type):
            return self.shape[-1] // kind.block * kind.block_bytes
        return self.shape[-1] * FLOATS[self.type].itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def tensor_bytes(decoder: Decoder, layer: str, type: str | None) -> int:
    """What one of `decoder.matrices` adds to the file in a block type, or in float with None.

    Only with None is the weight read, to see whether it fits in fp16.
    """
    return aligned(_matrix(decoder, layer, type).nbytes)


def entries(decoder: Decoder, types: Mapping[str, str]) -> list[Entry]:
    matrices = {f"{layer}.weight": layer for layer in decoder.matrices}
    if unknown := sorted(types.keys() - matrices.values()):
        raise ExportError(f"The model has no matrix '{unknown[0]}' that can take a block type.")
    return [
        _matrix(decoder, matrices[name], types.get(matrices[name]))
        if name in matrices
        else Entry(name, _padded_shape(decoder, name), "f32")
        for name in decoder.shapes
    ]


def block_stores(decoder: Decoder) -> dict[str, BlockStore]:
    """The matrices that are in a block type. Raises `ExportError` for compression that GGUF cannot hold."""
    found, matrices = dict[str, BlockStore](), decoder.matrices
    for name, path in decoder.paths.items():
        layer = decoder.layer(name)
        store, cause = stores_of(layer).get("weight"), None
        if getattr(layer, "gain", None) is not None:
            cause = "scales its inputs"
        elif any(getattr(layer, f"{side}_quantizer", None) is not None for side in ("input", "output")):
            cause = "rounds its activations"
        elif isinstance(store, BlockStore):
            found |= {name: store} if name in matrices else {}
        elif store is not None and store.format.name not in ("fp32", "fp16", "bf16"):
            cause = f"has {store.format} weights"
        if cause:
            raise ExportError(
                f"'{path}' {cause}, which GGUF cannot hold. Start from the float model, and call "
                f'halka.quantize(model, data, weights="q4_0", target="gguf").'
            )
    return found


def row_order(decoder: Decoder, name: str) -> Tensor | None:
    """For each of the file's rows, the model's; None if they agree.

    transformers rotates a feature with the one half a head away, and llama.cpp's Llama with its neighbour.
    """
    if decoder.family.architecture != "llama" or name.split(".")[-2] not in ("attn_q", "attn_k"):
        return None
    return torch.arange(decoder.shapes[name][0]).view(-1, 2, decoder.head_size // 2).mT.flatten()


def contents(decoder: Decoder, entry: Entry, store: BlockStore | None) -> Tensor:
    """uint8 [rows, the bytes of a row], as the file holds them."""
    data = (decoder.read(entry.name).to(FLOATS[entry.type]) if store is None else store.data).cpu()
    if (order := row_order(decoder, entry.name)) is not None:
        data = data[order]
    data = torch.atleast_2d(data).contiguous().view(torch.uint8)
    # Zero bytes decode to zeros in every type, so the added neurons do nothing.
    missing = 0, entry.row_bytes - data.shape[1], 0, math.prod(entry.shape[:-1]) - len(data)
    return F.pad(data, missing) if any(missing) else data


def _matrix(decoder: Decoder, layer: str, type: str | None) -> Entry:
    name = f"{layer}.weight"
    if type is None:
        return Entry(name, _padded_shape(decoder, name), _float_type(decoder, layer))
    if type not in BLOCK_TYPES:
        raise ExportError(f"'{type}' is not one of GGUF's types, which are {', '.join(BLOCK_TYPES)}.")
    if (columns := decoder.shapes[name][1]) % (block := BLOCK_TYPES[type].block):
        raise ExportError(
            f"'{decoder.paths[layer]}' has rows of {columns} weights, and {type} needs a multiple of {block}."
        )
    return Entry(name, _padded_shape(decoder, name), type)


def _float_type(decoder: Decoder, layer: str) -> str:
    ends = torch.stack(decoder.read(f"{layer}.weight").aminmax())
    if not ends.isfinite().all():
        raise ExportError(f"'{decoder.paths[layer]}' has weights that are infinite or not a number.")
    return "f16" if ends.half().isfinite().all() else "f32"


def _padded_shape(decoder: Decoder, name: str) -> tuple[int, ...]:
    shape = list(decoder.shapes[name])
    if (axis := _NEURON_AXES.get(name.split(".", 2)[-1])) is not None:
        shape[axis] = mlp_width(decoder)
    return tuple(shape)
