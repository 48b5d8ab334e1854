"""From solved tensors to a module that runs them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from halka.decoders import Decoder
from halka.decoders.streaming import empty_model
from halka.layers import ActivationQuantizer, BlockStore, WeightStore, compress_layer, replace_modules
from halka.numerics import CompressedTensor, Grid
from halka.numerics.blocks import BLOCK_TYPES, BlockType
from halka.quantization.decoder.choose import Choice


def assemble(decoder: Decoder, tensors: Mapping[str, Tensor], choices: Mapping[str, Choice]) -> nn.Module:
    """A float32 copy of the model on the memory of `tensors`, which has codes for the chosen matrices."""
    model = empty_model(decoder, torch.device("cpu"))
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    floats: dict[str, nn.Parameter] = {}
    stores: dict[str, WeightStore] = {}
    packed: dict[nn.Module, str] = {}  # for each compressed layer, the one that its weight is named after
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        first, (path, _, part) = first_names[parameter], name.rpartition(".")
        if decoder.matrix_of.get(owner := first.removesuffix(".weight")) in choices:
            packed[model.get_submodule(path)] = owner
        else:
            model.get_submodule(path).register_parameter(
                part, floats.setdefault(first, nn.Parameter(tensors[first]))
            )
    replacements = {}
    for layer, owner in packed.items():
        choice = choices[decoder.matrix_of[owner]]
        store = stores.setdefault(owner, _store(tensors, owner, choice, layer))
        parts = {"input_quantizer": ActivationQuantizer(choice.activations)} if choice.activations else {}
        replacements[layer] = compress_layer(layer, {"weight": store}, **parts)
    return replace_modules(model, replacements).eval()


def _store(tensors: Mapping[str, Tensor], name: str, choice: Choice, layer: nn.Module) -> WeightStore:
    data = tensors[f"{name}.weight"]
    if isinstance(choice.kind, BlockType):
        return BlockStore(data, BLOCK_TYPES[choice.kind.name], layer)
    grid = Grid(choice.kind, tensors[f"{name}.scale"])
    return WeightStore(CompressedTensor(data, grid, tuple(layer.get_parameter("weight").shape)), layer)


def blank(decoder: Decoder, types: Mapping[str, str]) -> nn.Module:
    """A module of these types whose weights are zero. It takes no memory, and runs as long as any."""
    tensors = {}
    for name, shape in decoder.shapes.items():
        values: np.ndarray = np.zeros(shape, np.float32)
        if kind := types.get(decoder.matrix_of.get(name.removesuffix(".weight"), "")):
            values = np.zeros((shape[0], BLOCK_TYPES[kind].row_bytes(shape[1])), np.uint8)
        tensors[name] = torch.from_numpy(values)
    return assemble(decoder, tensors, {name: Choice(BLOCK_TYPES[kind]) for name, kind in types.items()})
