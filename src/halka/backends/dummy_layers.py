"""A layer with random weights for an entry of the timing tables."""

from typing import Any

import torch
from torch import Tensor, nn

from halka.backends.timing import BY_ROW, EMPTY_CALL, Product
from halka.layers import CONVS, ActivationQuantizer, WeightStore, compress_layer, role_of, weight_matrix
from halka.numerics import CompressedTensor, Format, Pattern, fit_grid, grid_for_range
from halka.spec import Target

_TABLE_ROWS = 2


def dummy_layer(product: Product, target: Target) -> tuple[nn.Module, Tensor]:
    """The layer, and an input for it."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        layer, x = _float_layer(product)
        return layer if product.weights in ("", "fp32") else _compressed(layer, product, target), x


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


def _compressed(layer: nn.Module, product: Product, target: Target) -> nn.Module:
    role, matrix, parts = role_of(layer), weight_matrix(layer), {}
    integer = product.compute in ("static", "dynamic") and (role, product.compute) not in target.float_roles
    name = product.weights.removesuffix(BY_ROW)
    given = name if name == product.weights else Format(name)
    weights = target.weight_format(given, role, product.compute if integer else None)
    grid = fit_grid(matrix, weights)
    mask = (
        Pattern.parse(product.structure).mask(torch.rand_like(matrix), product.zeros)
        if product.zeros
        else None
    )
    store = WeightStore(CompressedTensor.from_codes(grid.encode(matrix), grid, mask=mask), layer)
    if integer:
        inputs, end = target.activation_format("int8", product.compute, weights), torch.tensor([[4.0]])
        fixed = grid_for_range(-end, end, inputs) if product.compute == "static" else None
        slots = ["input_quantizer", *["output_quantizer"] * bool(product.kernel)]
        parts = {slot: ActivationQuantizer(inputs, fixed) for slot in slots}
    return compress_layer(layer, {"weight": store}, **parts)
