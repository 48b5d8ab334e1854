"""Compressed linear, convolution and embedding layers.

They run on `kernels` where they can. Otherwise they compute in float with the values that the integer codes
stand for, which is the same up to float rounding.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka import kernels
from halka.layers.kinds import role_of, windows_of
from halka.layers.quantizer import ActivationQuantizer
from halka.layers.store import BlockStore, WeightStore
from halka.layers.stored import with_stored_weights
from halka.layers.surgery import carry_hooks, is_frozen
from halka.numerics import Grid

LARGEST_BIAS_CODE = 2**30


class CompressedLayer(nn.Module):
    """A layer whose weight lives in a `WeightStore`. It keeps the float layer's plain attributes."""

    bias: Tensor | None
    gain: Tensor | None  # multiplies the input's channels; the stored weight is divided by it

    def __init__(
        self,
        layer: nn.Module,
        store: WeightStore,
        bias: Tensor | None = None,
        gain: Tensor | None = None,
        input_quantizer: ActivationQuantizer | None = None,
        output_quantizer: ActivationQuantizer | None = None,
    ) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(layer).items() if key not in vars(self)})
        self.original_class = type(layer)
        self.store = store
        self.input_quantizer = input_quantizer
        self.output_quantizer = output_quantizer
        own: Any = getattr(layer, "bias", None)
        self.bias = own if bias is None else nn.Parameter(bias.to(store.like.dtype), not is_frozen(layer))
        self.register_buffer("gain", None if gain is None else gain.to(store.like.dtype))
        carry_hooks(layer, self)

    @property
    def weight(self) -> Tensor:
        """The weight in float, for code that reads it instead of calling the layer."""
        return self.store() if self.gain is None else self.store() * self.gain

    def on_kernels(self, x: Tensor, geometry: Sequence[int] = ()) -> Tensor | None:
        """None while the layer trains, or while something watches its parts or the operators that it runs."""
        store, quantizer = self.store, self.input_quantizer
        if type(store) not in (WeightStore, BlockStore) or store.is_hooked or not store.description:
            return None
        if quantizer is not None and (type(quantizer) is not ActivationQuantizer or quantizer.is_hooked):
            return None
        own: dict[str, Any] = store._buffers  # read directly, since a module's attributes are slow
        if kernels.is_watched(x) or x.dtype != own["like"].dtype:
            return None
        if not x.is_cpu:
            if not (x.is_meta or torch.compiler.is_compiling()):
                kernels.tell_slow("the kernels are for the CPU")
            return None
        inputs, gain = {} if quantizer is None else quantizer._buffers, self._buffers["gain"]
        if inputs.get("codebook") is not None:
            return None
        parts = kernels.Parts(
            own["data"],
            own["mask"],
            own["scale"],
            own["zero_point"],
            own["codebook"],
            inputs.get("scale"),
            inputs.get("zero_point"),
            store.description,
            "" if quantizer is None else quantizer.description,
            store.shape if geometry else store.matrix_shape,
            geometry,
        )
        if torch.is_grad_enabled():
            for tensor in (gain, parts.data, parts.scale, parts.codebook, parts.input_scale):
                if tensor is not None and tensor.requires_grad:
                    return None
        return kernels.product(x, self.bias, gain, parts)

    def extra_repr(self) -> str:
        return " × ".join(map(str, self.store.shape))


class CompressedLinear(CompressedLayer):
    def forward(self, input: Tensor) -> Tensor:
        if (result := self.on_kernels(input)) is not None:
            return result
        if self.gain is not None:
            input = input * self.gain
        return F.linear(_through(self.input_quantizer, input), self.store(), self.bias)


class CompressedConv(CompressedLayer):
    groups: int
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding_mode: str
    _reversed_padding_repeated_twice: list[int]

    def forward(self, input: Tensor) -> Tensor:
        if rounds_windows(self):
            rows = windows_of(self, input).flatten(-2)
            if (result := self.on_kernels(rows)) is None:
                result = self._multiply(rows, self.store(), self.bias)
            return _channels_first(result, input)
        if self.groups == 1 and isinstance(input, Tensor) and len(self.store.shape) - input.ndim in (0, 1):
            batched = input.ndim == len(self.store.shape)
            x, sides = input if batched else input[None], self._reversed_padding_repeated_twice[::-1]
            if self.padding_mode != "zeros":
                x, sides = F.pad(x, sides[::-1], self.padding_mode), [0] * len(sides)
            result = self.on_kernels(x, (*self.stride, *sides[1::2], *sides[::2], *self.dilation))
            if result is not None:
                return _through(self.output_quantizer, result if batched else result[0])
        elif self.groups > 1 and self.store.shape[1] > 1 and not torch.compiler.is_compiling():
            kernels.tell_slow("grouped convolutions have no kernel")
        return self.convolve(input, self.store(), self.bias)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if rounds_windows(self):
            return _channels_first(self._multiply(windows_of(self, x).flatten(-2), weight, bias), x)
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self._reversed_padding_repeated_twice, self.padding_mode), 0
        conv: Any = (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3]
        y = conv(
            _through(self.input_quantizer, x), weight, bias, self.stride, padding, self.dilation, self.groups
        )
        return _through(self.output_quantizer, y)

    def _multiply(self, windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(_through(self.input_quantizer, windows), weight.flatten(1), bias)


class CompressedEmbedding(CompressedLayer):
    def forward(self, input: Tensor) -> Tensor:
        return self.store.rows(input)


def rounds_windows(layer: nn.Module) -> bool:
    """Whether it is a Conv1d with dynamic activations: a linear layer whose tokens are its windows."""
    quantizer = layer.input_quantizer if isinstance(layer, CompressedConv) else None
    return quantizer is not None and quantizer.mode == "dynamic"


def convolve_in_float(model: nn.Module) -> nn.Module:
    """Ready a working copy for a runtime that has no dynamic convolutions."""
    for layer in list(filter(rounds_windows, model.modules())):
        layer.input_quantizer = None  # type: ignore[assignment]
    return model


def _channels_first(outputs: Tensor, x: Tensor) -> Tensor:
    return (outputs if x.ndim == 3 else outputs[0]).mT.contiguous()


def bias_step(inputs: ActivationQuantizer | None, weights: Grid) -> Tensor | None:
    """The value of one unit of an integer convolution's int32 bias, for each output; None if it has none."""
    scale = None if inputs is None else inputs.grid.scale
    if scale is None or weights.scale is None or weights.format.kind != "int" or weights.format.group_size:
        return None
    return scale.float().flatten() * weights.scale.float().flatten()


def _through(quantizer: nn.Module | None, x: Tensor) -> Tensor:
    return x if quantizer is None else quantizer(x)


_BY_ROLE = {
    "linear": CompressedLinear,
    "conv": CompressedConv,
    "depthwise": CompressedConv,
    "embedding": CompressedEmbedding,
}


def compress_layer(layer: nn.Module, stores: dict[str, WeightStore], **parts: Any) -> nn.Module:
    """A new module that stands in for `layer`. `parts` are the further arguments of `CompressedLayer`."""
    kind = _BY_ROLE.get(role_of(layer))
    module = kind(layer, stores["weight"], **parts) if kind else with_stored_weights(layer, stores)
    module.training = layer.training
    return module
