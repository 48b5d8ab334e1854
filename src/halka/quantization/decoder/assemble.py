"""From solved tensors to a module that runs them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from halka.decoders import EMBEDDING, Decoder
from halka.decoders.streaming import hollow
from halka.layers import BlockStore, compress_layer, replace_modules
from halka.numerics.blocks import BLOCK_TYPES


def assemble(decoder: Decoder, tensors: Mapping[str, Tensor], types: Mapping[str, str]) -> nn.Module:
    """A float32 copy of the model on the memory of `tensors`, which has bytes for the layers in `types`."""
    model, replacements = hollow(decoder), {}
    weights: dict[str, nn.Parameter | BlockStore] = {}
    for name, path in decoder.layers.items():
        layer, source = model.get_submodule(path), name if name in decoder.paths else EMBEDDING
        if f"{name}.bias" in tensors:
            layer.bias = nn.Parameter(tensors[f"{name}.bias"])
        if source not in weights:
            weights[source] = _weight(tensors[f"{source}.weight"], types.get(source), layer)
        if isinstance(weight := weights[source], BlockStore):
            replacements[layer] = compress_layer(layer, {"weight": weight})
        else:
            layer.weight = weight
    return replace_modules(model, replacements).eval()


def _weight(tensor: Tensor, kind: str | None, layer: nn.Module) -> nn.Parameter | BlockStore:
    if kind is None:
        return nn.Parameter(tensor)
    return BlockStore(tensor, BLOCK_TYPES[kind], layer)


def blank(decoder: Decoder, types: Mapping[str, str]) -> nn.Module:
    """A module of these types whose weights are zero. It takes no memory, and runs as long as any."""
    tensors = {}
    for name, shape in decoder.shapes.items():
        values: np.ndarray = np.zeros(shape, np.float32)
        if kind := BLOCK_TYPES.get(types.get(name.removesuffix(".weight"), "")):
            values = np.zeros((shape[0], shape[1] // kind.block * kind.block_bytes), np.uint8)
        tensors[name] = torch.from_numpy(values)
    return assemble(decoder, tensors, types)
