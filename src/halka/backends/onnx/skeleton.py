"""Tracing a model to ONNX with a placeholder node for each compressed part.

PyTorch's exporter translates the float operators. It never sees codes or scales, so it cannot fold
them back into floats; `lower` writes those afterwards.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.backends.onnx.recurrent import is_plain_recurrent, trace_recurrent
from halka.backends.onnx.resize import ExactNearest
from halka.backends.onnx.support import is_integer_conv
from halka.graph import Shapes, call, named_outputs, quietly, size_limits, tensors_of, traceable
from halka.graph.guards import Guards
from halka.layers import (
    ActivationQuantizer,
    CompressedConv,
    CompressedEmbedding,
    CompressedLinear,
    WeightStore,
    rounds_windows,
    working_copy,
)

Limits = dict[str, list[tuple[int, int | None]]]  # by input and dimension: the least and most sizes
DOMAIN = "halka"
OPSET = 21  # the newest that ONNX Runtime 1.20 opens
_OPSET_WITH_ATTENTION = 23  # where the exporter keeps it one node, for `opset.downgrade` to find


class Parts:
    """The modules that placeholder nodes stand for."""

    def __init__(self, model: nn.Module) -> None:
        self.by_path = dict(model.named_modules())
        self.paths = {module: path for path, module in self.by_path.items()}

    def of(self, node: ir.Node) -> Any:
        return self.by_path[node.attributes["part"].as_string()[1:]]


def _placeholder(kind: str, path: str, inputs: Sequence[Tensor], shape: Sequence[Any]) -> Tensor:
    # The mark keeps the root's empty path from being an empty attribute.
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}", inputs, {"part": f"/{path}"}, dtype=torch.float32, shape=shape, version=1
    )


def _stub(module: nn.Module, path: str) -> None:
    """Make `module`, which is part of a copy, trace as placeholders."""

    def weight() -> Tensor:
        return _placeholder("Weight", path, [], module.shape)  # type: ignore[arg-type]

    def quantize(x: Tensor) -> Tensor:
        return _placeholder("Quantize", path, [x], x.shape)

    def linear(input: Tensor) -> Tensor:
        return _placeholder("Linear", path, [input], (*input.shape[:-1], module.store.shape[0]))  # type: ignore[union-attr, index]

    def embedding(input: Tensor) -> Tensor:
        return _placeholder("Embedding", path, [input], (*input.shape, module.store.shape[1]))  # type: ignore[union-attr, index]

    def conv(input: Tensor) -> Tensor:
        assert isinstance(module, CompressedConv)
        shape = module.store.shape
        parts = _placeholder("ConvWeight", path, [], shape), _placeholder("ConvBias", path, [], shape[:1])
        return module.convolve(input, *parts)

    def windows(input: Tensor) -> Tensor:
        assert isinstance(module, CompressedConv)
        x, (outputs, _, taps) = input if input.ndim == 3 else input[None], module.store.shape
        if any(sides := module._reversed_padding_repeated_twice):
            x = F.pad(x, sides, module.padding_mode.replace("zeros", "constant"))
        length = (x.shape[2] - (taps - 1) * module.dilation[0] - 1) // module.stride[0] + 1
        y = _placeholder("Windows", path, [x], (x.shape[0], outputs, length))
        return y if input.ndim == 3 else y[0]

    stubs = {
        WeightStore: weight,
        ActivationQuantizer: quantize,
        CompressedLinear: linear,
        CompressedEmbedding: embedding,
    }
    if isinstance(module, CompressedConv) and is_integer_conv(module):
        module.forward = conv  # type: ignore[method-assign]
    elif rounds_windows(module):
        module.forward = windows  # type: ignore[method-assign]
    elif is_plain_recurrent(module):
        module.forward = partial(trace_recurrent, module)  # type: ignore[method-assign]
    elif type(module) in stubs:
        module.forward = stubs[type(module)]  # type: ignore[assignment]


def trace(model: nn.Module, shapes: Shapes) -> tuple[ir.Model, Limits, Guards]:
    """The skeleton of a float32 model on the CPU, and the sizes that it holds for."""
    with torch.no_grad(), _Watch() as watch:
        outputs = list(named_outputs(call(model, shapes.example)))
    copy = working_copy(model, temporary=True)
    for path, module in copy.named_modules():
        _stub(module, path)
    inputs = list(tensors_of(shapes.example))
    module, args, dynamic = traceable(
        copy, shapes.example, shapes.free, lambda y: tuple(named_outputs(y).values()), None, [ExactNearest]
    )
    with quietly(), torch.no_grad():
        program = torch.onnx.export(
            module,
            args,
            input_names=inputs,
            output_names=[f"{name}_out" if name in inputs else name for name in outputs],
            opset_version=_OPSET_WITH_ATTENTION if watch.attends else OPSET,
            dynamic_shapes=dynamic,
            dynamo=True,
            verbose=False,
        )
    assert program is not None and program.exported_program is not None
    limits = dict(zip(inputs, size_limits(program.exported_program), strict=True))
    return program.model, limits, Guards(program.exported_program)


class _Watch(torch.overrides.TorchFunctionMode):
    """Notes whether a call uses fused attention."""

    attends = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.attends |= "attention" in getattr(func, "__name__", "")
        return func(*args, **(kwargs or {}))
