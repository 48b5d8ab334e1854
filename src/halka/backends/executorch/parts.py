"""Making a model's compressed parts trace as the operators that the XNNPACK delegate reads.

The codes and scales go into the program as they are. Its weights are never rounded.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.backends.executorch.support import is_integer, is_packed_table, stored_bits
from halka.layers import (
    ActivationQuantizer,
    CompressedConv,
    CompressedEmbedding,
    CompressedLinear,
    WeightStore,
    working_copy,
)
from halka.numerics import CompressedTensor
from halka.numerics.floats import narrowest_exact

_OPS: Any = torch.ops.quantized_decomposed  # defined once ExecuTorch is imported
_INT8 = -128, 127, torch.int8
_TINY = torch.finfo(torch.float32).tiny

Forward = Callable[..., Tensor]


def lowerable(model: nn.Module) -> nn.Module:
    """A copy to trace. Call it once first, which decodes the weights that are needed in float."""
    copy = working_copy(model, temporary=True)
    stubs = {module: stub for module in copy.modules() if (stub := _stub(module))}
    for module, stub in stubs.items():
        module.forward = stub  # type: ignore[method-assign]
    for tensor in (*copy.parameters(), *copy.buffers()):
        # The delegate writes out a tensor's whole storage, from its start.
        if tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor.data = tensor.data.clone()
    return copy


def _stub(module: nn.Module) -> Forward | None:
    if isinstance(module, WeightStore):
        matrix = module.matrix
        return cache(lambda: module.arrange(matrix.dequantize()).clone())
    if isinstance(module, ActivationQuantizer):
        return _static(module) if module.mode == "static" else _dynamic
    if isinstance(module, CompressedEmbedding):
        return (_packed_table if is_packed_table(module) else _float_table)(module.store)
    if isinstance(module, CompressedLinear):
        return _linear(module)
    if isinstance(module, CompressedConv):
        weight = _integer_weight(module.store, "conv") if is_integer(module) else module.store
        return lambda input: module.convolve(input, weight(), module.bias)
    return None


def _static(quantizer: ActivationQuantizer) -> Forward:
    assert quantizer.scale is not None
    zero = 0 if quantizer.zero_point is None else int(quantizer.zero_point) - 128  # its codes are signed
    grid = float(quantizer.scale), zero, *_INT8
    return lambda x: _OPS.dequantize_per_tensor(_OPS.quantize_per_tensor(x, *grid), *grid)


def _dynamic(x: Tensor) -> Tensor:
    """The delegate reads this as a scale and a zero point for each token."""
    grid = *_OPS.choose_qparams.tensor(x, -128, 127, _TINY, torch.int8), *_INT8
    return _OPS.dequantize_per_tensor.tensor(_OPS.quantize_per_tensor.tensor(x, *grid), *grid)


def _linear(layer: CompressedLinear) -> Forward:
    store, quantizer = layer.store, layer.input_quantizer
    weight = store if quantizer is None else _integer_weight(store, "linear")
    missing = -store.shape[1] % (store.format.group_size or 1)

    def forward(input: Tensor) -> Tensor:
        x = input if layer.gain is None else input * layer.gain
        if quantizer is not None:
            x = quantizer(x) if quantizer.mode == "static" else x
            x = _dynamic(F.pad(x, (0, missing)) if missing else x)
        return F.linear(x, weight(), layer.bias)

    return forward


def _integer_weight(store: WeightStore, role: str) -> Callable[[], Tensor]:
    """A short last group is filled with zeros."""
    assert store.scale is not None
    codes, group = store.matrix.codes().to(torch.int8), store.format.group_size
    ends = (-8, 7, torch.int8) if stored_bits(store.format.bits, role) == 4 else _INT8
    scale = store.scale.float().expand(len(codes), -1).clamp(min=_TINY)
    zeros = torch.zeros_like(scale, dtype=torch.int8)
    if group:
        codes = F.pad(codes, (0, -codes.shape[1] % group))
        return lambda: _OPS.dequantize_per_channel_group(codes, scale, zeros, *ends, group, torch.float32)
    codes, scale, zeros = (x.clone() for x in (codes.view(store.shape), scale.flatten(), zeros.flatten()))
    return lambda: _OPS.dequantize_per_channel(codes, scale, zeros, 0, *ends)


def _float_table(store: WeightStore) -> Forward:
    table = narrowest_exact(store.matrix.dequantize())
    return lambda input: F.embedding(input, table).float()


def _packed_table(store: WeightStore) -> Forward:
    """Rows are looked up as bytes and decoded by float arithmetic, which the delegate runs.

    ExecuTorch's own operators for this are in a library that a stock runtime may not have loaded.
    """
    matrix, columns = store.matrix, store.shape[1]
    scale, zero_point, group = matrix.grid.scale, matrix.grid.zero_point, store.format.group_size
    assert scale is not None
    width = stored_bits(store.format.bits, "embedding")
    count, base, lowest = 8 // width, float(2**width), store.format.code_range[0]
    padded = columns + -columns % math.lcm(count, group or 1)
    data, groups = _bytes(matrix, padded, width), padded // (group or padded)

    def for_each_group(part: Tensor) -> Tensor:
        return F.pad(part.expand(len(data), -1), (0, groups - part.shape[1])).clone()

    scales = for_each_group(scale)
    zeros = None if zero_point is None else for_each_group((zero_point.int() - 128).to(torch.int8))

    def unsigned(index: Tensor, table: Tensor) -> Tensor:
        return _OPS.dequantize_per_tensor(F.embedding(index, table), 1.0, -128, *_INT8)

    def forward(input: Tensor) -> Tensor:
        # Shaped again, a square of positions would have the side n² // n, whose bound is taken to be n².
        index = input if len(set(map(str, input.shape))) < input.ndim else input.reshape(-1)
        fields, by_group = [unsigned(index, data)], (*index.shape, groups, 1)
        for _ in range(count - 1):
            higher = (fields[-1] * (1 / base)).floor()
            fields[-1:] = fields[-1] - higher * base, higher
        codes = (torch.cat(fields, -1) if count > 1 else fields[0]).view(*by_group[:-1], padded // groups)
        steps = codes + float(lowest) if zeros is None else codes - unsigned(index, zeros).view(*by_group)
        rows = (steps * F.embedding(index, scales).float().view(*by_group)).view(*index.shape, padded)
        return (rows[..., :columns] if padded > columns else rows).reshape(*input.shape, columns)

    return forward


def _bytes(matrix: CompressedTensor, columns: int, width: int) -> Tensor:
    """int8, less 128. A row is cut into equal parts, and each fills one field of the bytes."""
    codes = (matrix.codes() - matrix.grid.format.code_range[0]).to(torch.uint8)
    parts = F.pad(codes, (0, columns - codes.shape[1])).chunk(8 // width, 1)
    packed = torch.stack([part << (width * place) for place, part in enumerate(parts)]).sum(
        0, dtype=torch.uint8
    )
    return (packed ^ 128).view(torch.int8)
