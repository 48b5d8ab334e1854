"""Pruned float layers: stored without their zeros, and unpacked again for the next step."""

from collections.abc import Iterable

import torch
from torch import nn

from halka.layers.compressed import CompressedLayer, compress_layer
from halka.layers.kinds import weight_matrix, weight_names
from halka.layers.store import WeightStore
from halka.layers.stored import StoredWeights
from halka.layers.summary import stores_of
from halka.layers.surgery import recast, replace_modules
from halka.numerics import CompressedTensor, Format, Grid

_FORMATS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def pack_sparse(model: nn.Module, names: Iterable[str]) -> nn.Module:
    """Store those of the named float layers that have zeros without them. Returns the root."""
    layers = filter(None, map(dict(model.named_modules()).get, names))
    return store_floats(
        model, (x for x in layers if not all(x.get_parameter(n).all() for n in weight_names(x)))
    )


def store_floats(model: nn.Module, layers: Iterable[nn.Module]) -> nn.Module:
    """Move these layers' float weights into stores, where ties hold. Returns the root."""
    stores: dict[torch.Tensor, WeightStore] = {}
    replacements = {}
    for layer in layers:
        if weights := {name: layer.get_parameter(name) for name in weight_names(layer)}:
            stores |= {x: _float_store(layer, name) for name, x in weights.items() if x not in stores}
            replacements[layer] = compress_layer(layer, {name: stores[x] for name, x in weights.items()})
    return replace_modules(model, replacements)


def _float_store(layer: nn.Module, name: str) -> WeightStore:
    """One of a float layer's weights, exactly, without its zeros."""
    grid, matrix = Grid(_own_format(layer.get_parameter(name).dtype)), weight_matrix(layer, name)
    return WeightStore(CompressedTensor.from_codes(grid.encode(matrix), grid, mask=matrix != 0), layer, name)


def _own_format(dtype: torch.dtype) -> Format:
    return Format(_FORMATS.get(dtype, "fp32"))


def unpack_sparse(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """Undo `pack_sparse` in a working copy. Returns the root, and the layers' names."""
    replacements, names = {}, []
    weights: dict[WeightStore, nn.Parameter] = {}
    for name, module in model.named_modules():
        stores = stores_of(module)
        rounds_inputs = getattr(module, "input_quantizer", None) is not None
        if stores and not rounds_inputs and all(_is_pruned_float(store) for store in stores.values()):
            for store in stores.values():
                weights.setdefault(store, nn.Parameter(store().detach()))
            replacements[module] = _float_layer(module, {key: weights[x] for key, x in stores.items()})
            names.append(name)
    return replace_modules(model, replacements), names


def _is_pruned_float(store: WeightStore) -> bool:
    return store.mask is not None and store.format == _own_format(store.like.dtype)


def _float_layer(module: nn.Module, weights: dict[str, nn.Parameter]) -> nn.Module:
    assert isinstance(module, CompressedLayer | StoredWeights)
    layer: nn.Module = recast(module, module.original_class)
    if isinstance(module, CompressedLayer):
        for name in ("store", "gain", "original_class", "input_quantizer", "output_quantizer"):
            delattr(layer, name)
        if "bias" not in layer._parameters:
            del layer.bias
            layer.register_parameter("bias", None)
    else:
        del layer.stores
    layer._parameters = {**weights, **layer._parameters}
    if isinstance(layer, nn.RNNBase):
        layer._init_flat_weights()
    return layer
