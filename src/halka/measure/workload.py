"""The products and convolutions that a model computes in one call, as the timing tables describe them."""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from halka.backends.timing import BY_ROW, Product
from halka.calibration import Batch, run_checked
from halka.calibration.calling import as_exported, inferring
from halka.graph import named_outputs
from halka.kernels import unannounced
from halka.layers import CompressedLayer, role_of
from halka.measure.drift import weighted_layers


class Work(NamedTuple):
    product: Product | None  # of the first call; None if no table describes it
    calls: int
    outputs: int  # the values that all calls give


def workload(model: nn.Module, batch: Batch) -> dict[str, Work]:
    """For each layer of a plain model that is called."""
    layers = weighted_layers(model)
    calls: dict[str, list[tuple[Any, int]]] = defaultdict(list)

    def record(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        outputs = next((y.numel() for y in named_outputs(output).values()), 0)
        calls[name] += [(x.shape, outputs) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)][:1]

    with ExitStack() as stack, inferring(model), unannounced():
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(record, name), with_kwargs=True))
        run_checked(model, as_exported(model, batch), 1)
    return {
        name: Work(_product(layers[name], each[0][0]), len(each), sum(count for _, count in each))
        for name, each in calls.items()
        if each
    }


def _product(layer: Any, shape: tuple[int, ...]) -> Product | None:
    compressed = isinstance(layer, CompressedLayer)
    if not math.prod(shape) or (role_of(layer) == "other" and not compressed):
        return None
    if hasattr(layer, "embedding_dim"):
        product = Product("gather", 1, layer.embedding_dim, (math.prod(shape),))
    elif hasattr(layer, "in_features"):
        product = Product("float", layer.in_features, layer.out_features, (math.prod(shape[:-1]),))
    else:
        rank = len(layer.kernel_size)
        positions = (math.prod(shape[: -rank - 1]), *shape[-rank:])
        geometry = layer.kernel_size, layer.stride, layer.dilation, layer.groups
        product = Product("float", layer.in_channels, layer.out_channels, positions, *geometry)
    return _as_compressed(product, layer) if compressed else product._replace(weights="fp32")


def _as_compressed(product: Product, layer: CompressedLayer) -> Product:
    store, quantizer = layer.store, layer.input_quantizer
    by_row = quantizer is not None and store.format.bits < 8 and not store.format.group_size
    product = product._replace(
        compute=quantizer.mode if quantizer else product.compute, weights=store.format.name + BY_ROW * by_row
    )
    if store.mask is None:
        return product
    zeros = 1 - float(store.matrix.kept().float().mean())
    return product._replace(structure="1x4" if quantizer else "weights", zeros=zeros)
