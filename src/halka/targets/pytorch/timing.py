"""One layer's time on halka's kernels, for the timing tables."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.kernels import unannounced
from halka.layers import CONVS, ActivationQuantizer, WeightStore, compress_layer, role_of, weight_matrix
from halka.numerics import CompressedTensor, Pattern, fit_grid, grid_for_range
from halka.spec import get_target
from halka.targets.pytorch.eager import torch_threads
from halka.targets.timing import EMPTY_CALL, Product, Timings, median_ms

_VERSION = 1  # of the layers below; tables of another are not read
_TARGET = get_target("torch")
_TABLE_ROWS = 2


def timings(machine: object, threads: int) -> Timings:
    return Timings((_VERSION, machine, threads), _as_run, partial(_measure, threads=threads))


def _as_run(product: Product) -> Product:
    """Narrow integers are widened when they are packed."""
    return product._replace(weights="int8") if product.compute in ("static", "dynamic") else product


def _measure(product: Product, threads: int) -> float:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch_threads(threads), unannounced():
        torch.manual_seed(0)
        layer, x = _float_layer(product)
        if product.weights not in ("", "fp32"):
            layer = _compressed(layer, product)
        return median_ms(partial(layer, x))


def _float_layer(product: Product) -> tuple[nn.Module, Tensor]:
    if product == EMPTY_CALL:
        return nn.Identity(), torch.empty(0)
    if product.compute == "gather":
        return nn.Embedding(_TABLE_ROWS, product.outputs), torch.randint(_TABLE_ROWS, product.positions)
    x = torch.randn(*product.positions, product.inputs)
    if not product.kernel:
        return nn.Linear(product.inputs, product.outputs), x
    kind: Any = CONVS[len(product.kernel) - 1]
    geometry = product.kernel, product.stride, product.padding, product.dilation, product.groups
    # The channels are last, as another compressed convolution leaves them.
    return kind(product.inputs, product.outputs, *geometry), x.movedim(-1, 1)


def _compressed(layer: nn.Module, product: Product) -> nn.Module:
    role, matrix, parts = role_of(layer), weight_matrix(layer), {}
    integer = product.compute in ("static", "dynamic") and (role, product.compute) not in _TARGET.float_roles
    weights = _TARGET.weight_format(product.weights, role, product.compute if integer else None)
    grid = fit_grid(matrix, weights)
    mask = (
        Pattern.parse(product.structure).mask(torch.rand_like(matrix), product.zeros)
        if product.zeros
        else None
    )
    store = WeightStore(CompressedTensor.from_codes(grid.encode(matrix), grid, mask=mask), layer)
    if integer:
        inputs, end = _TARGET.activation_format("int8", product.compute, weights), torch.tensor([[4.0]])
        fixed = grid_for_range(-end, end, inputs) if product.compute == "static" else None
        slots = ["input_quantizer", *["output_quantizer"] * bool(product.kernel)]
        parts = {slot: ActivationQuantizer(inputs, fixed) for slot in slots}
    return compress_layer(layer, {"weight": store}, **parts)
