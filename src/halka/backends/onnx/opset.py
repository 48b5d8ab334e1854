"""Opset 23's three new operators, spelled so that ONNX Runtime 1.20 runs them.

Its other changes since opset 21 only add types. GroupNormalization is spelled out too, for speed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from halka.backends.onnx.attention import attention
from halka.backends.onnx.builder import MICROSOFT, Builder
from halka.backends.onnx.skeleton import OPSET


def downgrade(onnx_model: ir.Model, attend: Callable[..., ir.Value] = attention) -> None:
    b = Builder(onnx_model.graph)
    spelled: dict[str, Callable[..., ir.Value]] = {
        "Attention": attend,
        "GroupNormalization": _group_norm,
        "RMSNormalization": _rms_norm,
        "RotaryEmbedding": _rotary,
    }
    for node in list(onnx_model.graph.all_nodes()):
        node.version = None
        if not node.domain and node.op_type in spelled:
            b.before, old = node, node.outputs[0]
            attributes = {name: each.value for name, each in node.attributes.items()}
            new = spelled[node.op_type](b, *node.inputs, **attributes)
            new.type, new.shape = old.type, old.shape
            if old.is_graph_output():
                new.name = old.name
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            node.graph.remove(node, safe=True)  # type: ignore[union-attr]
    onnx_model.opset_imports[""] = OPSET


def _rms_norm(
    b: Builder, x: ir.Value, gain: ir.Value, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> ir.Value:
    """The form that the runtime fuses into one kernel."""
    axes = list(range(axis, 0 if axis < 0 else len(x.shape or ())))
    mean = b.op("ReduceMean", b.op("Pow", x, 2.0), axes)
    return b.op("Mul", b.op("Div", x, b.op("Sqrt", b.op("Add", mean, epsilon))), gain)


def _group_norm(
    b: Builder, x: Any, gain: Any, bias: ir.Value, num_groups: int, epsilon: float = 1e-5, **_: Any
) -> ir.Value:
    """The runtime has no kernel for it, and would pass over the values ten times."""
    if x.shape and len(x.shape) > 2 and x.shape[1] == num_groups:
        return b.op("InstanceNormalization", x, gain, bias, epsilon=epsilon)
    plain = np.ones(num_groups), np.zeros(num_groups)
    y = b.op("InstanceNormalization", b.op("Reshape", x, [0, num_groups, -1]), *plain, epsilon=epsilon)
    y = b.op("Reshape", y, b.op("Concat", b.op("Shape", x, end=2), [-1], axis=0))
    y = b.op("Add", b.op("Mul", y, b.op("Reshape", gain, [-1, 1])), b.op("Reshape", bias, [-1, 1]))
    return b.op("Reshape", y, b.op("Shape", x))


def _head_width(x: Any, options: dict[str, Any]) -> int:
    return x.shape[-1] // (options["num_heads"] if len(x.shape) == 3 else 1)


def _rotary(
    b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, positions: ir.Value | None = None, **options: Any
) -> ir.Value:
    if positions is None:  # each token has its angles, and the runtime's operator looks them up in a table
        half = (options.get("rotary_embedding_dim") or _head_width(x, options)) // 2
        tokens = b.op("Concat", b.op("Shape", x, end=1), b.op("Shape", cos, start=1, end=2), axis=0)
        rows = b.op("Shape", cos, end=2)
        positions = b.op("Reshape", b.op("Range", 0, b.op("ReduceProd", rows, keepdims=0), 1), rows)
        positions = b.op("Expand", positions, tokens)
        cos, sin = (b.op("Reshape", table, [-1, half]) for table in (cos, sin))
    return b.op("RotaryEmbedding", x, positions, cos, sin, domain=MICROSOFT, **options)
