"""A compressed layer as an operator's arguments: tensors, and text that says what they mean."""

import json
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.errors import HalkaError
from halka.numerics import CompressedTensor, Format, Grid, fit_grid
from halka.numerics.block_bytes import from_bytes
from halka.numerics.blocks import BLOCK_TYPES, Blocks


class Parts(NamedTuple):
    """Attributes:
    weights, inputs: as `describe` gives them. `inputs` is empty where activations are not rounded.
    geometry: a convolution's stride, padding before, padding after and dilation, each for all axes.
    """

    data: Tensor
    mask: Tensor | None
    scale: Tensor | None
    zero_point: Tensor | None
    codebook: Tensor | None
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    weights: str
    inputs: str
    shape: Sequence[int]
    geometry: Sequence[int]

    def matrix(self) -> CompressedTensor | Blocks:
        """Checked, since its tensors may have come from a file."""
        rows, columns = self.shape[0], math.prod(self.shape[1:])
        if self.weights in BLOCK_TYPES:
            blocks = from_bytes(self.data, BLOCK_TYPES[self.weights]).cropped(columns)
            if blocks.codes.shape != (rows, columns):
                raise HalkaError(
                    f"Its blocks hold {list(blocks.codes.shape)} weights, not {[rows, columns]}."
                )
            return blocks
        grid = Grid(format_of(self.weights), self.scale, self.zero_point, self.codebook)
        matrix = CompressedTensor(self.data, grid, (rows, columns), self.mask)
        matrix.check()
        return matrix

    def axes(self) -> list[tuple[int, ...]]:
        """stride, before, after, dilation"""
        rank = len(self.shape) - 2
        return [tuple(self.geometry[n * rank : (n + 1) * rank]) for n in range(4)]

    def output_sides(self, sides: Sequence[int]) -> list[int]:
        each = zip(sides, self.shape[2:], *self.axes(), strict=True)
        return [
            (n + before + after - gap * (k - 1) - 1) // step + 1 for n, k, step, before, after, gap in each
        ]

    def rounded(self, x: Tensor) -> Tensor:
        if not self.inputs or not x.numel():
            return x
        format = format_of(self.inputs)
        fixed = Grid(format, self.input_scale, self.input_zero_point)
        return (fit_grid(x.detach(), format) if self.input_scale is None else fixed).fake_quantize(x)


def describe(format: Format) -> str:
    return json.dumps(format.to_dict())


@cache
def format_of(text: str) -> Format:
    return Format.from_dict(json.loads(text))


def values_of(matrix: CompressedTensor | Blocks) -> Tensor:
    return matrix.values() if isinstance(matrix, Blocks) else matrix.dequantize()


def reference(x: Tensor, bias: Tensor | None, gain: Tensor | None, parts: Parts, weight: Tensor) -> Tensor:
    """What the kernels compute, on any device, and differentiable. `weight` has the parts' values."""
    x, weight = parts.rounded(x if gain is None else x * gain), weight.view(parts.shape).to(x.dtype)
    if not parts.geometry:
        return F.linear(x, weight, bias)
    stride, before, after, dilation = parts.axes()
    x = F.pad(x, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair])
    return (F.conv1d, F.conv2d, F.conv3d)[len(stride) - 1](x, weight, bias, stride, 0, dilation)


def output_like(result: Tensor, x: Tensor, parts: Parts) -> Tensor:
    """A convolution's output has its channels last if its input has, as in PyTorch."""
    if parts.geometry and x.ndim > 3 and x.stride(1) == 1 and not x.is_contiguous():
        return result.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
    return result.contiguous()
