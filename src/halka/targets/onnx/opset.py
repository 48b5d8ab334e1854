"""Opset 23's three new operators, spelled so that ONNX Runtime 1.20 runs them, and later ones as fast.

Its other changes since opset 21 only add types.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from halka.targets.onnx.builder import MICROSOFT, Builder
from halka.targets.onnx.skeleton import OPSET

_SWAP = [0, 2, 1, 3]  # heads with tokens
_HIDDEN = np.float32(-np.inf)


def downgrade(onnx_model: ir.Model) -> None:
    b = Builder(onnx_model.graph)
    for node in list(onnx_model.graph.all_nodes()):
        node.version = None
        if not node.domain and node.op_type in _SPELLED:
            b.before, old = node, node.outputs[0]
            attributes = {name: each.value for name, each in node.attributes.items()}
            new = _SPELLED[node.op_type](b, *node.inputs, **attributes)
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


def _rotary(
    b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, positions: ir.Value | None = None, **options: Any
) -> ir.Value:
    if positions is None:  # each token has its angles, and the runtime's operator looks them up in a table
        tokens = b.op("Concat", b.op("Shape", x, end=1), b.op("Shape", cos, start=1, end=2), axis=0)
        rows = b.op("Shape", cos, end=2)
        positions = b.op("Reshape", b.op("Range", 0, b.op("ReduceProd", rows, keepdims=0), 1), rows)
        positions = b.op("Expand", positions, tokens)
        cos, sin = (b.op("Flatten", table, axis=2) for table in (cos, sin))
    return b.op("RotaryEmbedding", x, positions, cos, sin, domain=MICROSOFT, **options)


def _attention(
    b: Builder,
    q: Any,
    k: Any,
    v: Any,
    mask: ir.Value | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    **_: Any,
) -> ir.Value:
    """The operands are [batch, tokens, heads × width] if the heads are counted, and else have four axes."""
    split = not q_num_heads
    heads, shared = (q.shape[1], k.shape[1]) if split else (q_num_heads, kv_num_heads)
    lengths = [_length(b, x, 2 if split else 1) for x in (q, k)]
    bias, open_rows = _bias(b, mask, is_causal, *lengths)
    if split:
        as_they_are = k.shape[3] == v.shape[3] and heads == shared
        q, (k, v) = _merged(b, q), (x if as_they_are else _merged(b, x) for x in (k, v))
    if heads != shared:
        sources = np.arange(heads) // (heads // shared)
        k, v = (b.op("Gather", b.op("Reshape", x, [0, 0, shared, -1]), sources, axis=2) for x in (k, v))
        k, v = (b.op("Reshape", x, [0, 0, -1]) for x in (k, v))
    options: dict[str, Any] = {"num_heads": heads} | ({} if scale is None else {"scale": scale})
    y = b.op("MultiHeadAttention", q, k, v, None, None, bias, domain=MICROSOFT, **options)
    if open_rows is not None:  # PyTorch gives zeros for a token that sees none
        alike = mask is not None and mask.shape is not None and (1, 1, *mask.shape)[-3] == 1
        y = b.op("Mul", b.op("Reshape", y, [0, 0, 1 if alike else heads, -1]), open_rows)
        y = b.op("Reshape", y, [0, 0, -1])
    return b.op("Transpose", b.op("Reshape", y, [0, 0, heads, -1]), perm=_SWAP) if split else y


def _merged(b: Builder, x: ir.Value) -> ir.Value:
    return b.op("Reshape", b.op("Transpose", x, perm=_SWAP), [0, 0, -1])


def _length(b: Builder, x: Any, axis: int) -> ir.Value:
    """The size of an axis, from an input of the graph if one has it, so that all layers share one mask."""
    size = x.shape[axis]
    if isinstance(size, int):
        return b.constant([size])
    known = (
        (each, dim) for each in b.graph.inputs for dim, other in enumerate(each.shape or ()) if other == size
    )
    source, dim = next(known, (x, axis)) if size.value else (x, axis)
    return b.op("Shape", source, start=dim, end=dim + 1)


def _bias(
    b: Builder, mask: ir.Value | None, is_causal: int, queries: ir.Value, keys: ir.Value
) -> tuple[ir.Value | None, ir.Value | None]:
    """What to add to the scores, and [batch, tokens, heads, 1]: 0 for a row that sees nothing, or else 1."""
    shape = b.op("Concat", [1, 1], queries, keys, axis=0)
    if mask is None:  # PyTorch takes no mask beside is_causal
        return (b.op("Trilu", b.op("Expand", _HIDDEN, shape), 1) if is_causal else None), None
    bias = b.op(
        "Expand", b.op("Where", mask, 0.0, _HIDDEN) if mask.dtype == ir.DataType.BOOL else mask, shape
    )
    is_open = b.op("Greater", b.op("ReduceMax", bias, [3]), _HIDDEN)
    return b.op("Where", is_open, bias, 0.0), b.op("Transpose", b.cast(is_open), perm=_SWAP)


_SPELLED: dict[str, Callable[..., ir.Value]] = {
    "Attention": _attention,
    "RMSNormalization": _rms_norm,
    "RotaryEmbedding": _rotary,
}
