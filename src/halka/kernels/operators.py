"""The kernels as PyTorch operators, and the choice between them and the reference."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from halka.errors import warn
from halka.kernels import isa, rounding
from halka.kernels.compiler import lock, threads
from halka.kernels.decoded import Decoded
from halka.kernels.matrix import Matrix
from halka.kernels.parts import Parts, output_like, reference, values_of
from halka.kernels.product import Call, output_shape, paths_for
from halka.numerics import Format

_MOST_CALLS = 512  # shapes that are remembered for a weight
_MOST_HELD = 1 << 25  # bytes of their convolutions' tables
_WORTH_A_NOTE = 2**14  # weights
_FLOATS = torch.float32, torch.float16, torch.bfloat16

chosen = cache(isa.choose)
_told: set[str] = set()
_telling = ContextVar("telling", default=True)


class _Prepared:
    """What is kept of a weight for as long as its codes' memory lives, unless one of its tensors changes."""

    def __init__(self, stamp: object, weight: Decoded, found: isa.Isa) -> None:
        self._stamped = weight.parts[1:5]  # kept, so that no other gets their addresses
        self.stamp, self.matrix, self.calls = stamp, Matrix(weight, found), dict[object, Call]()

    def older_bytes(self) -> int:
        """What its calls hold, but for the latest, so that two large shapes can take turns."""
        return sum(x.nbytes for call in [*self.calls.values()][:-1] for x in call.held)


_prepared: WeakKeyDictionary[Any, dict[int, _Prepared]] = WeakKeyDictionary()


def forget(data: Tensor) -> None:
    """Drop what was packed from these codes, after a write that no version counter may have seen."""
    with lock:
        _prepared.pop(data.untyped_storage(), None)


@contextmanager
def unannounced() -> Iterator[None]:
    """For halka's own runs of a model, whose speed is not the user's concern."""
    token = _telling.set(False)
    try:
        yield
    finally:
        _telling.reset(token)


def slow_text(why: str) -> str:
    return f"Compressed layers run on the reference path, which is slower than float: {why}."


def tell_slow(why: str) -> None:
    if _telling.get() and why not in _told:
        _told.add(why)
        warn(slow_text(why))


def is_watched(x: Tensor) -> bool:
    """Whether something traces or transforms the call, and has to see ordinary operators."""
    if torch.compiler.is_compiling():
        return (
            torch.onnx.is_in_onnx_export()
            or x.is_nested
            or torch._C._are_functorch_transforms_active()
            or torch.is_autocast_enabled("cpu")
        )
    return (
        type(x) not in (Tensor, torch.nn.Parameter)
        or x.is_nested
        or x.layout != torch.strided
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
        or torch.is_autocast_enabled("cpu")
    )


def product(x: Tensor, bias: Tensor | None, gain: Tensor | None, parts: Parts) -> Tensor:
    """(x × gain, rounded) times the weight, plus the bias."""
    if torch.compiler.is_compiling():
        return torch.ops.halka.product(x, bias, gain, *parts)
    # Outside a graph the dispatcher is passed by, since it takes several times as long as a small layer.
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Differentiable.apply(x, bias, gain, *parts)
    return _run(x, bias, gain, parts)


def fake_quantize(
    x: Tensor, format: Format, scale: Tensor | None, zero_point: Tensor | None
) -> Tensor | None:
    """None if this takes the reference, as it does wherever a gradient is wanted."""
    if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()) or is_watched(x):
        return None
    if x.dtype != torch.float32 or not x.is_cpu or isinstance(found := chosen(), str):
        return None
    return rounding.fake_quantize(x, format, scale, zero_point, found)


def _run(x: Tensor, bias: Tensor | None, gain: Tensor | None, parts: Parts) -> Tensor:
    if (result := _fast(x, bias, gain, parts)) is None:
        result = reference(x, bias, gain, parts, values_of(parts.matrix()))
    return output_like(result, x, parts)


def _fast(x: Tensor, bias: Tensor | None, gain: Tensor | None, parts: Parts) -> Tensor | None:
    """None for what the kernels don't take. That includes mistakes, so their errors are PyTorch's own."""
    if not (x.is_cpu and parts.data.is_cpu):
        tell_slow("the kernels are for the CPU")
        return None
    if isinstance(found := chosen(), str):
        tell_slow(found)
        return None
    if x.dtype not in _FLOATS:
        return None
    count = threads()
    for tensor, length in ((bias, parts.shape[0]), (gain, parts.shape[1])):
        if tensor is not None and not (
            tensor.shape == (length,) and tensor.is_cpu and tensor.dtype == x.dtype
        ):
            return None
    if (
        call := _call_for(x.shape, gain is not None and x.dtype == torch.float32, parts, found, count)
    ) is None:
        return None
    if x.dtype == torch.float32:
        return call(
            x, bias if bias is None else bias.contiguous(), gain if gain is None else gain.contiguous(), parts
        )
    result = call(
        (x if gain is None else x * gain).float(),
        bias if bias is None else bias.float().contiguous(),
        None,
        parts,
    )
    return result if result is None else result.to(x.dtype)


def _stamp(tensors: Sequence[Any]) -> list[object]:
    return [x if x is None else (x.data_ptr(), x.is_inference() or x._version) for x in tensors]


def _call_for(shape: torch.Size, gained: bool, parts: Parts, found: isa.Isa, count: int) -> Call | None:
    stamp = _stamp(parts[:5]), parts.weights, tuple(parts.shape), found
    users = _prepared.get(storage := parts.data.untyped_storage(), {})
    prepared = users.get(parts.data.data_ptr())
    key = shape, gained, parts.inputs, tuple(parts.geometry), *_stamp(parts[5:7]), count
    if prepared is not None and prepared.stamp == stamp and (call := prepared.calls.get(key)):
        return call
    with lock, torch.no_grad(), torch.device("cpu"):
        if not _fits(shape, parts):
            return None
        weight = Decoded(parts)
        users = _prepared.setdefault(storage, {})  # again, since another thread may have just packed it
        if (prepared := users.get(parts.data.data_ptr())) is None or prepared.stamp != stamp:
            prepared = users[parts.data.data_ptr()] = _Prepared(stamp, weight, found)
        if len(prepared.calls) >= _MOST_CALLS or (parts.geometry and prepared.older_bytes() > _MOST_HELD):
            prepared.calls.clear()
        if not (paths := paths_for(prepared.matrix, parts, shape)):
            if math.prod(parts.shape) >= _WORTH_A_NOTE:
                tell_slow("no kernel takes the format of some")
            return None
        prepared.calls[key] = Call(prepared.matrix, weight, shape, gained, paths[0])
        return prepared.calls[key]


def _fits(shape: torch.Size, parts: Parts) -> bool:
    if parts.geometry and (len(shape) != len(parts.shape) or shape[2:].numel() >= 2**31):
        return False
    inputs = shape[1 if parts.geometry else -1] if shape else None
    return inputs == parts.shape[1] and shape.numel() > 0 and min(output_shape(parts, shape)) > 0


_PARTS = (
    "Tensor data, Tensor? mask, Tensor? scale, Tensor? zero_point, Tensor? codebook, Tensor? input_scale, "
    "Tensor? input_zero_point, str weights, str inputs, int[] shape, int[] geometry"
)
torch.library.define("halka::product", f"(Tensor x, Tensor? bias, Tensor? gain, {_PARTS}) -> Tensor")
torch.library.define("halka::weight", f"({_PARTS}) -> Tensor")


@torch.library.impl("halka::product", "default")
def _operator(x: Tensor, bias: Tensor | None, gain: Tensor | None, *parts: Any) -> Tensor:
    with torch.no_grad():
        return _run(x, bias, gain, Parts(*parts))


@torch.library.register_fake("halka::product")
def _outline(x: Tensor, bias: Tensor | None, gain: Tensor | None, *given: Any) -> Tensor:
    parts = Parts(*given)
    torch._check(x.shape[1 if parts.geometry else -1] == parts.shape[1])
    result = x.new_empty(output_shape(parts, x.shape))
    return output_like(result.movedim(-1, 1) if parts.geometry else result, x, parts)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """As with a frozen float layer, the input may be written to later, and inference tensors will do."""
    x, _, *tensors = inputs[:10]
    ctx.shape, ctx.rest, ctx.geometry = x.shape, inputs[10:], inputs[-1]
    if ctx.needs_input_grad[0]:
        kept = [t.clone() if t is not None and t.is_inference() else t for t in tensors]
        ctx.save_for_backward(x.clone() if Parts(*inputs[3:]).inputs else None, *kept)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The reference's gradients, which pass straight through the rounding."""
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        x, gain, *tensors = ctx.saved_tensors
        parts, again = Parts(*tensors, *ctx.rest), torch.is_grad_enabled()
        with torch.enable_grad():
            x = (gradient.new_zeros(ctx.shape) if x is None else x.detach()).requires_grad_()
            y = reference(x, None, gain, parts, torch.ops.halka.weight(*parts))
        [for_x] = torch.autograd.grad(y, x, gradient, create_graph=again)
    if ctx.needs_input_grad[1]:
        for_bias = (gradient.movedim(1, -1) if ctx.geometry else gradient[None]).flatten(0, -2).sum(0)
    return for_x, for_bias, *[None] * (1 + len(Parts._fields))


torch.library.register_autograd("halka::product", _backward, setup_context=_remember)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _remember(ctx, inputs, output := _run(inputs[0], inputs[1], inputs[2], Parts(*inputs[3:])))
        return output.detach()  # a view, as it may be, could not be written to afterwards

    backward = staticmethod(_backward)


@torch.library.impl("halka::weight", "default")
def _weight(*parts: Any) -> Tensor:
    """An operator, since how a sparse weight is decoded depends on its values and so cannot be traced."""
    return values_of(Parts(*parts).matrix()).contiguous()


@torch.library.register_fake("halka::weight")
def _weight_outline(*given: Any) -> Tensor:
    parts = Parts(*given)
    return parts.data.new_empty(parts.shape[0], math.prod(parts.shape[1:]), dtype=torch.float32)
