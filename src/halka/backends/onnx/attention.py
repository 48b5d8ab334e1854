"""Attention as two products and a softmax, laid out so that ONNX Runtime copies no operand.

Its own `MultiHeadAttention` transposes all three, and in 1.20 reads past a mask that the heads share.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from halka.backends.onnx.builder import Builder

_HIDDEN = np.float32(-np.inf)


def attention(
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
    by_groups: bool = True,
    **_: Any,
) -> ir.Value:
    """The operands are [batch, heads, tokens, width], unless the heads are counted.

    Then they are [tokens, batch, heads × width], which the runtime's product reads where they lie, and the
    result is [batch, tokens, heads × width].

    `by_groups`, heads that share keys and values are multiplied as one, so that no KV cache is copied.
    """
    merged = bool(q_num_heads)
    if by_groups and not merged and (once := _unrepeated(k)) and (values := _unrepeated(v)):
        k, v = once, values
    heads, shared = (q_num_heads, kv_num_heads) if merged else (q.shape[1], k.shape[1])
    scale = (q.shape[-1] // (q_num_heads or 1)) ** -0.5 if scale is None else scale
    bias, open_rows = _from_mask(b, mask) if mask else (None, None)
    if is_causal and not mask:  # PyTorch takes no mask beside it
        lengths = (_length(b, x, 0 if merged else 2) for x in (q, k))
        bias = b.op("Trilu", b.op("Expand", _HIDDEN, b.op("Concat", *lengths, axis=0)), 1)
    if merged:
        q, k, v = (b.op("Reshape", x, [0, 0, n, -1]) for x, n in ((q, heads), (k, shared), (v, shared)))
    grouped = by_groups and not merged and heads != shared
    if heads != shared and not grouped:
        k, v = (b.op("Gather", x, np.arange(heads) // (heads // shared), axis=1 + merged) for x in (k, v))
    if merged:
        q, v = (b.op("Transpose", x, perm=[1, 2, 0, 3]) for x in (q, v))
    k = b.op("Transpose", k, perm=[1, 2, 3, 0] if merged else [0, 1, 3, 2])

    def in_heads(x: ir.Value, count: int) -> ir.Value:
        return b.op("Reshape", x, [0, count, -1, 0]) if grouped else x

    scores = in_heads(b.op("Mul", b.op("MatMul", in_heads(q, shared), k), scale), heads)
    weights = b.op("Softmax", scores if bias is None else b.op("Add", scores, bias))
    y = in_heads(b.op("MatMul", in_heads(weights, shared), v), heads)
    if open_rows is None:
        return _joined(b, y) if merged else y
    # PyTorch gives zeros for a token that sees none. Long rows multiply faster than each head's.
    if merged and mask and mask.shape and len(mask.shape) == 4 and mask.shape[1] == 1:
        return b.op("Mul", _joined(b, y), b.op("Squeeze", open_rows, [1]))
    y = b.op("Mul", y, open_rows)
    return _joined(b, y) if merged else y


def _unrepeated(x: Any) -> ir.Value | None:
    """The heads of which `x` has each several times in a row, if so."""
    shapes = [x.shape]
    for kind in ("Reshape", "Expand", "Unsqueeze"):
        if (node := x.producer()) is None or node.op_type != kind:
            return None
        shapes.append((x := node.inputs[0]).shape)
    if [len(shape or ()) for shape in shapes] != [4, 5, 5, 4]:
        return None
    repeated, expanded, apart, own = shapes
    sizes = own[1], own[3], expanded[2]
    if not all(isinstance(size, int) for size in sizes) or (apart[1], apart[2]) != (own[1], 1):
        return None
    return x if (repeated[1], repeated[3]) == (own[1] * expanded[2], own[3]) else None


def _joined(b: Builder, heads: ir.Value) -> ir.Value:
    return b.op("Reshape", b.op("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, -1])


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


def _from_mask(b: Builder, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
    """What to add to the scores; and for each of their rows, 0 if it sees nothing, or else 1."""
    if mask.dtype == ir.DataType.BOOL:
        seen, bias = mask, b.op("Where", mask, 0.0, _HIDDEN)
    else:
        seen, bias = b.op("Greater", mask, _HIDDEN), mask
    open_rows = b.op("ReduceMax", b.cast(seen), [-1])  # OpenVINO's largest of infinities is finite
    return b.op("Where", b.cast(open_rows, ir.DataType.BOOL), bias, 0.0), open_rows
