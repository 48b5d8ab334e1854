"""From solved tensors to a module that runs them."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from halka.decoders import EMBEDDING, HEAD, Decoder
from halka.layers import BlockStore, compress_layer, make_plain, replace_modules, working_copy
from halka.numerics.blocks import BLOCK_TYPES


def assemble(decoder: Decoder, tensors: Mapping[str, Tensor], types: Mapping[str, str]) -> nn.Module:
    """A float32 copy of the model on the memory of `tensors`, which has bytes for the layers in `types`."""
    hollow = next(decoder.model.parameters()).is_meta
    model = make_plain(copy.deepcopy(decoder.model) if hollow else working_copy(decoder.model))
    paths, replacements = decoder.paths | {HEAD: decoder.family.outer[HEAD]}, {}
    weights: dict[str, nn.Parameter | BlockStore] = {}
    for name, path in paths.items():
        layer, source = model.get_submodule(path), name if name in decoder.paths else EMBEDDING
        if f"{name}.bias" in tensors:
            layer.bias = nn.Parameter(tensors[f"{name}.bias"])
        if source not in weights:
            weights[source] = _weight(tensors[f"{source}.weight"], types.get(source), layer)
        if isinstance(weight := weights[source], BlockStore):
            replacements[layer] = compress_layer(layer, {"weight": weight})
        else:
            layer.weight = weight
    model.config.dtype = torch.float32  # type: ignore[union-attr]
    body = model.get_submodule(decoder.family.blocks.partition(".")[0])
    if rotary := getattr(body, "rotary_emb", None):
        body.rotary_emb = type(rotary)(model.config)
    return replace_modules(model, replacements).eval()


def _weight(tensor: Tensor, kind: str | None, layer: nn.Module) -> nn.Parameter | BlockStore:
    if kind is None:
        return nn.Parameter(tensor)
    store = BlockStore(tensor, BLOCK_TYPES[kind], layer)
    store.like = store.like.to(torch.float32)
    return store
