"""The operators that have weights: convolutions, linear layers, and constant factors and offsets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halka.backends.litert.layout import Builder, Value
from halka.backends.litert.network import Array, Grid, constant
from halka.backends.litert.windows import Window, slide
from halka.layers import CompressedLayer
from halka.layers.compressed import LARGEST_BIAS_CODE


class Weights(NamedTuple):
    """`values` are [outputs, ...]. With `scales`, which are [outputs], they are codes."""

    values: Tensor
    bias: Tensor | None
    scales: Tensor | None = None

    @classmethod
    def of(cls, layer: Any) -> "Weights":
        if not isinstance(layer, CompressedLayer):
            return cls(layer.weight, layer.bias)
        store = layer.store
        assert store.scale is not None
        return cls(
            store.matrix.codes().view(store.shape), layer.bias, store.scale.flatten().expand(store.shape[0])
        )

    def constants(self, inputs: Grid | None, order: Sequence[int] = ()) -> list[Array]:
        """The weights, with their axes in `order`, and the bias. In int8, float weights are rounded here."""
        values, scales, order = self.values.detach(), self.scales, list(order or range(self.values.ndim))
        bias = torch.zeros(len(values)) if self.bias is None else self.bias.detach()
        if inputs is None:
            return [constant(values.permute(order), np.float32), constant(bias, np.float32)]
        if scales is None:
            largest = values.abs().reshape(len(values), -1).amax(1)
            scales = torch.maximum(largest / 127, bias.abs() / inputs.scale / LARGEST_BIAS_CODE)
            scales = scales.masked_fill(scales == 0, 1 / 127).float()
            values = (values / scales.view(-1, *[1] * (values.ndim - 1))).round()
        steps = scales.float() * inputs.scale
        codes = (bias.double() / steps).round().clamp(-1.9 * LARGEST_BIAS_CODE, 1.9 * LARGEST_BIAS_CODE)
        return [
            constant(values.permute(order), np.int8, scales=scales.float().numpy(), axis=order.index(0)),
            constant(codes, scales=steps.numpy()),
        ]


def convolution(
    builder: Builder, value: Value, layer: Any, shape: Sequence[int], grid: Grid | None, **options: Any
) -> Value:
    weights, sides = Weights.of(layer), layer._reversed_padding_repeated_twice[::-1]
    padding = np.add(list(zip(sides[1::2], sides[::2], strict=True)), value.zeros or 0).tolist()
    window = Window.of(layer.kernel_size, layer.stride, layer.dilation, padding)
    weights = weights._replace(values=weights.values.reshape(*weights.values.shape[:2], *window.kernel))
    kind, order = "CONV_2D", (0, 2, 3, 1)
    if 1 < layer.groups == value.shape[1]:
        kind, order, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", (1, 2, 3, 0), shape[1] // layer.groups
    return slide(
        builder, kind, value, window, shape, grid, weights.constants(value.array.grid, order), **options
    )


def linear(builder: Builder, value: Value, weights: Weights, grid: Grid | None, **options: Any) -> Value:
    """After a flattened image the weights' columns move, and the activations stay."""
    outputs, columns = weights.values.shape
    rows = value.places.reshape(-1, columns)
    if not torch.equal(rows - rows[0], torch.arange(0, rows.numel(), columns)[:, None].expand_as(rows)):
        rows = (value := builder.contiguous(value)).places.reshape(-1, columns)
    constants = weights._replace(values=weights.values[:, rows[0].argsort()]).constants(value.array.grid)
    output = builder.add("FULLY_CONNECTED", [value.array, *constants], (len(rows), outputs), grid, **options)
    return Value.of(output, (*value.shape[:-1], outputs), range(len(value.shape)))


def affine(
    builder: Builder, value: Value, gain: Tensor, offset: Tensor, grid: Grid | None, **options: Any
) -> Value:
    """As a depthwise convolution of 1 × 1, in which each factor has a scale and each offset 32 bits."""
    if torch.broadcast_shapes(value.shape, gain.shape, offset.shape) != value.shape:
        raise NotImplementedError("its constant is larger than the activation")
    both = torch.stack([gain.expand(value.shape), offset.expand(value.shape)]).float()
    order, _ = value.layout()
    varying = [axis for axis in order if (both != both.narrow(axis + 1, 0, 1)).any()]
    order = [axis for axis in order if axis not in varying] + varying
    channels = torch.Size(value.shape[axis] for axis in varying).numel()
    shape = value.array.shape
    if len(shape) != 4 or (varying and shape[-1] != channels):
        shape = (1, 1, value.array.size // channels, channels)
    gain, offset = both.permute(0, *(axis + 1 for axis in order)).reshape(2, -1, shape[-1])[:, 0]
    constants = Weights(gain.view(-1, 1, 1, 1), offset).constants(value.array.grid, (1, 2, 3, 0))
    options |= {"padding": "VALID", "strideH": 1, "strideW": 1, "depthMultiplier": 1}
    inputs = [builder.arranged(value, order, shape), *constants]
    return Value.of(builder.add("DEPTHWISE_CONV_2D", inputs, shape, grid, **options), value.shape, order)
