"""ONNX's common operators in PyTorch, so that gradients pass through them and pruning can follow them.

Parameters have the names of ONNX's inputs and attributes. A function raises NotImplementedError for a case
that it leaves to ONNX Runtime, which also runs every operator that is not here.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from halka.lifting import windows
from halka.lifting.windows import Ints

# The inputs that a function takes as lists. In older opsets many of them are attributes.
LISTED = {"axes", "shape", "starts", "ends", "steps", "pads", "repeats", "split", "sizes", "scales", "axis"}
LISTED |= {"start", "limit", "delta"}


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc")


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else x.clamp(low, high)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return F.hardsigmoid(x)
    return F.hardsigmoid(6 * alpha * x + (6 * beta - 3))


def _softmax(function: Callable[..., Tensor], x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
    """Before opset 13 it spans all the axes from `axis` on."""
    axis = (-1 if opset >= 13 else 1) if axis is None else axis
    if opset >= 13 or axis in (-1, x.ndim - 1):
        return function(x, axis)
    return function(x.flatten(axis), -1).reshape(x.shape)


def reshaped(x: Any, shape: Ints, allowzero: int = 0) -> Any:
    copied = (type(size) is int and size == 0 and not allowzero for size in shape)
    return x.reshape([x.shape[at] if same else shape[at] for at, same in enumerate(copied)])


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _several(given: Any) -> Ints:
    return given if isinstance(given, Sequence) else [given]


def slices(rank: int, starts: Ints, ends: Ints, axes: Ints | None, steps: Ints | None) -> tuple[slice, ...]:
    found = [slice(None)] * rank
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        found[axis] = slice(starts[at], ends[at], steps[at] if steps else 1)
    return tuple(found)


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    for axis, part in enumerate(slices(x.ndim, starts, ends, axes, steps)):
        if part.step and part.step < 0:
            places = torch.tensor(range(*part.indices(x.shape[axis])), dtype=torch.long, device=x.device)
            x = x.index_select(axis, places)
        elif part.step:
            x = torch.ops.aten.slice(x, axis, part.start, part.stop, part.step)
    return x


def _split(x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int = 0, *, outputs: int) -> Any:
    return x.split(list(split), axis) if split else x.chunk(outputs, axis)


def _gather(x: Tensor, indices: Tensor | int, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return x.select(axis, indices)
    before: Any = [slice(None)] * (axis % x.ndim)
    return x[(*before, indices.long())]


def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.long() % x.shape[axis])


def _expand(x: Tensor, shape: Ints) -> Tensor:
    own = [*[1] * (len(shape) - x.ndim), *x.shape]
    wanted = [*[1] * (x.ndim - len(shape)), *shape]
    return x.expand([a if type(b) is int and b == 1 else b for a, b in zip(own, wanted, strict=True)])


def _range(start: Any, limit: Any, delta: Any) -> Tensor:
    if isinstance(start, float):  # its count and its values depend on how they are rounded
        raise NotImplementedError
    return torch.arange(start, limit, delta)


def _filled(shape: Ints, value: Any = None) -> Tensor:
    if value is None:
        return torch.zeros(list(shape))
    return torch.full(list(shape), value.numpy().item(), dtype=to_torch_dtype(value.dtype))


def _pad(
    x: Tensor, pads: Ints, value: Tensor | None = None, axes: Ints | None = None, mode: str = "constant"
) -> Tensor:
    if axes is not None or (mode != "constant" and (x.ndim < 3 or any([*pads[:2], *pads[x.ndim :][:2]]))):
        raise NotImplementedError
    sides = windows.sides(pads[: x.ndim], pads[x.ndim :])
    if mode != "constant":
        return F.pad(x, sides[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    return F.pad(x, sides, value=0 if value is None or not value.numel() else value.item())


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: Ints | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if not (x.is_floating_point() and x.numel()) or (noop_with_empty_axes and not axes):
        raise NotImplementedError
    return function(x, dim=list(axes or range(x.ndim)), keepdim=bool(keepdims))


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise NotImplementedError
    return F.batch_norm(x, mean.detach(), variance.detach(), scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if any(each is not None and each.shape != x.shape[axis:] for each in (scale, bias)):
        raise NotImplementedError
    return F.layer_norm(x, scale.shape, scale, bias, epsilon)


def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon) * scale


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *past: Any,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    odd_mask = mask is not None and (is_causal or mask.shape[-1] != k.shape[-2])
    if q.ndim != 4 or softcap or odd_mask or any(each is not None for each in past):
        raise NotImplementedError
    grouped = bool(q.shape[1] != k.shape[1])
    return F.scaled_dot_product_attention(q, k, v, mask, 0, bool(is_causal), scale=scale, enable_gqa=grouped)


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * (a.T if transA else a) @ (b.T if transB else b)
    return product if c is None else product + beta * c


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    if (
        not (dtype := ir.DataType(to)).name.startswith(("FLOAT16", "INT", "UINT", "BOOL", "DOUBLE"))
        and to != 1
    ):
        raise NotImplementedError
    return x.to(to_torch_dtype(dtype))


def _dropout(x: Tensor, ratio: Any = None, training: Tensor | None = None, seed: int = 0) -> Tensor:
    if training is not None and training:
        raise NotImplementedError
    return x


def _normal(shape: Ints, mean: float = 0, scale: float = 1, dtype: int = 1, seed: float = 0) -> Tensor:
    return (mean + scale * torch.randn(list(shape))).to(to_torch_dtype(ir.DataType(dtype)))


def _uniform(shape: Ints, low: float = 0, high: float = 1, dtype: int = 1, seed: float = 0) -> Tensor:
    return (low + (high - low) * torch.rand(list(shape))).to(to_torch_dtype(ir.DataType(dtype)))


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With a signature that can be read, which PyTorch's own functions lack."""
    return lambda *operands: function(*operands)


def _of_any_number(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: reduce(function, operands)


_SAME_NAME = (
    "Abs Add Ceil Cos Erf Exp Floor Greater IsNaN Less Log MatMul Mul Neg Reciprocal Relu Round Sigmoid Sign "
    "Sin Sqrt Sub Tanh Where"
)
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "And": torch.logical_and,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "HardSwish": F.hardswish,
    "LessOrEqual": torch.le,
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Softplus": F.softplus,
}
NOISE: dict[str, Callable[..., Tensor]] = {
    "RandomNormal": _normal,
    "RandomNormalLike": lambda x, **settings: _normal(x.shape, **settings),
    "RandomUniform": _uniform,
    "RandomUniformLike": lambda x, **settings: _uniform(x.shape, **settings),
    "Bernoulli": lambda x, dtype=1, seed=0: _cast(torch.rand_like(x) < x, dtype),
    "Multinomial": lambda x, dtype=6, sample_size=1, seed=0: _cast(
        x.softmax(1).multinomial(sample_size, True), dtype
    ),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **{name: _plain(function) for name, function in _RENAMED.items()},
    **NOISE,
    "Attention": _attention,
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": _filled,
    "Conv": windows.convolution,
    "DepthToSpace": _depth_to_space,
    "Div": _divide,
    "Dropout": _dropout,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Expand": _expand,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": _hard_sigmoid,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "Max": _of_any_number(torch.maximum),
    "MaxPool": windows.max_pool,
    "Min": _of_any_number(torch.minimum),
    "Pad": _pad,
    "Pow": lambda x, power: (x**power).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Range": _range,
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceMin": partial(_reduce, torch.amin),
    "ReduceSum": partial(_reduce, torch.sum),
    "Reshape": reshaped,
    "Resize": windows.resize,
    "RMSNormalization": _rms_norm,
    "Slice": _slice,
    "Softmax": partial(_softmax, torch.softmax),
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(list(_several(axes))),
    "Sum": _of_any_number(torch.add),
    "Tile": lambda x, repeats: x.repeat(list(repeats)) if repeats else x,
    "Transpose": lambda x, perm=None: x.permute(list(perm or range(x.ndim)[::-1])),
    "Unsqueeze": lambda x, axes: _unsqueeze(x, _several(axes)),
}
