"""Rewrites of the skeleton that keep its answers and make ONNX Runtime faster."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from halka.backends.onnx.builder import MICROSOFT, Builder
from halka.backends.onnx.skeleton import DOMAIN, Parts

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Gelu", "Relu", "Tanh", "Sigmoid", "Erf", "Identity"}
# The runtime moves a DequantizeLinear across these.
_SEEN_THROUGH = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity"}
_NORMS = {"LayerNormalization", "RMSNormalization"}
_MANY_TOKENS = 512  # flash attention was even with two products at 384 tokens, and a fifth faster at 1,500


def narrow_last_steps(onnx_model: ir.Model, parts: Parts) -> None:
    """To one token, if the model reads no more. Attention takes and gives whole rows afterwards."""
    b = Builder(onnx_model.graph)
    for node in list(onnx_model.graph):
        if node.op_type == "Attention":
            _merge_heads(node)
    passes.RemoveUnusedNodesPass()(onnx_model)
    for node in list(onnx_model.graph):
        if node.op_type == "Gather":
            _narrow_to_one_token(b, node, parts)


def tune(onnx_model: ir.Model, parts: Parts) -> None:
    narrow_last_steps(onnx_model, parts)
    b = Builder(onnx_model.graph)
    for node in list(onnx_model.graph):
        if node.op_type != "Attention" or "q_num_heads" not in node.attributes:
            continue
        if _is_long_and_unmasked(node):
            _use_flash_attention(node)
        else:
            for position in range(3):
                _put_tokens_first(b, node, position, parts)


def keep_sums_from_norms(graph: ir.Graph) -> None:
    """The runtime would fuse an Add and the norm after it into SkipLayerNormalization, whose CPU kernel takes
    several times as long as the two apart. Sum adds the same, and is left alone.
    """
    for node in graph.all_nodes():
        users = {user.op_type for user in node.outputs[0].consumers()}
        spelled_out = users >= {"ReduceMean", "Sub"} and node.outputs[0].dtype == ir.DataType.FLOAT
        if node.op_type == "Add" and (spelled_out or users & _NORMS):
            node.op_type = "Sum"


def shield_float_layers(graph: ir.Graph) -> None:
    """Keep the runtime from quantizing, unasked, the weights of a float layer between two quantizers."""
    b = Builder(graph)
    for node in list(graph.all_nodes()):
        if node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            x, weight = node.inputs[:2]
            if _is_dequantized(x) and not _is_dequantized(weight):
                b.before = node
                node.replace_input_with(0, b.op("Sum", x))


def _is_dequantized(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type in _SEEN_THROUGH:
        return _is_dequantized(node.inputs[0])
    return node is not None and node.op_type == "DequantizeLinear"


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def _is_head_swap(node: ir.Node | None) -> bool:
    return (
        node is not None
        and node.op_type == "Transpose"
        and list(node.attributes.get_ints("perm", ())) == [0, 2, 1, 3]
    )


def _merge_heads(attention: ir.Node) -> None:
    """Let Attention take and give [batch, tokens, heads × width], in place of eight reshaping nodes."""
    sources, heads = [], []
    for value in attention.inputs[:3]:
        swap = value.producer()  # type: ignore[union-attr]
        if swap is None or not _is_head_swap(swap) or swap.inputs[0] is None:
            return
        if swap.outputs[0].is_graph_output():  # for a KV cache
            return
        split, shape = swap.inputs[0].producer(), swap.inputs[0].shape
        if split is None or split.op_type != "Reshape" or shape is None or not isinstance(shape[2], int):
            return
        source = split.inputs[0]
        if source is None or source.shape is None or not isinstance(shape[3], int):
            return
        if list(source.shape) != [shape[0], shape[1], shape[2] * shape[3]]:
            return
        sources.append(source)
        heads.append(shape[2])
    result = attention.outputs[0]
    swap = next(iter(result.consumers()), None)
    if swap is None or len(result.consumers()) > 1 or result.is_graph_output() or not _is_head_swap(swap):
        return
    merges = swap.outputs[0].consumers()
    if swap.outputs[0].is_graph_output() or len(merges) != 1 or merges[0].op_type != "Reshape":
        return
    for index, source in enumerate(sources):
        attention.replace_input_with(index, source)
    attention.attributes.add(ir.AttrInt64("q_num_heads", heads[0]))
    attention.attributes.add(ir.AttrInt64("kv_num_heads", heads[1]))
    merged = merges[0].outputs[0]
    result.shape = None
    if merged.shape == sources[0].shape and not merged.is_graph_output():
        result.shape = merged.shape
        merged.replace_all_uses_with(result)
    else:
        merges[0].replace_input_with(0, result)


def _is_long_and_unmasked(attention: ir.Node) -> bool:
    given, shape = attention.attributes, attention.inputs[0].shape  # type: ignore[union-attr]
    plain = not any(attention.inputs[3:]) and not given.get_int("is_causal", 0)
    alike = given.get_int("q_num_heads") == given.get_int("kv_num_heads")
    return plain and alike and shape is not None and isinstance(shape[1], int) and shape[1] >= _MANY_TOKENS


def _use_flash_attention(attention: ir.Node) -> None:
    """Without a mask, the runtime's own operator never holds all the scores."""
    given = attention.attributes
    kept = [ir.AttrInt64("num_heads", given["q_num_heads"].as_int()), *filter(None, [given.get("scale")])]
    given.clear()
    given.update({each.name: each for each in kept})
    attention.resize_inputs(3)
    attention.resize_outputs(1)
    attention.domain, attention.op_type = MICROSOFT, "MultiHeadAttention"
    attention.graph.opset_imports[MICROSOFT] = 1  # type: ignore[union-attr]


def _put_tokens_first(b: Builder, user: ir.Node, position: int, parts: Parts) -> None:
    """Swap an input's batch and tokens: ahead of its projection if possible, where three share one copy."""
    value: Any = user.inputs[position]
    node, (batch, tokens, width) = value.producer(), value.shape
    only_for_it = node and len(value.uses()) == 1 and not value.is_graph_output()
    if only_for_it and node.inputs and node.inputs[0].shape and _acts_on_each_token(node, parts):
        for index, each in enumerate(node.inputs):
            if each is not None and each.shape is not None and len(each.shape) == 3:
                _put_tokens_first(b, node, index, parts)
    else:
        b.before = user
        user.replace_input_with(position, swapped := b.op("Transpose", value, perm=[1, 0, 2]))
        swapped.type, value = value.type, swapped
    value.shape = ir.Shape([tokens, batch, width])


def _acts_on_each_token(node: ir.Node, parts: Parts) -> bool:
    """Whether a node on [batch, tokens, features] treats each token apart from the others."""
    shape = node.outputs[0].shape
    if (
        shape is None
        or len(shape) != 3
        or any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    ):
        return False
    if node.domain == DOMAIN:
        quantizer = parts.of(node).input_quantizer if node.op_type == "Linear" else None
        shares_a_range = (
            quantizer and quantizer.mode == "dynamic" and quantizer.format.granularity == "tensor"
        )
        return node.op_type == "Linear" and not shares_a_range
    if node.op_type == "MatMul":
        return (weight := _constant(node.inputs[1])) is not None and len(weight.shape) == 2
    if node.op_type in _NORMS and node.attributes.get_int("axis", -1) not in (-1, 2):
        return False
    return node.op_type in _ELEMENTWISE | _NORMS and all(
        value is None or (value.shape is not None and len(value.shape) in (0, 1, 3)) for value in node.inputs
    )


def _narrow_to_one_token(b: Builder, gather: ir.Node, parts: Parts) -> None:
    """Where a model reads one token (a classifier does), compute the steps before that for it alone."""
    data, index = gather.inputs[0], _constant(gather.inputs[1])
    if (
        data is None
        or data.shape is None
        or len(data.shape) != 3
        or gather.attributes.get_int("axis", 0) != 1
    ):
        return
    if index is None or index.size != 1:
        return
    narrow = {gather}

    def reads_one_token(user: ir.Node, position: int) -> bool:
        return user in narrow and (user.op_type != "Attention" or position == 0)

    for node in reversed(b.graph):
        result = node.outputs[0]
        uses = result.uses()
        only_for_it = uses and all(reads_one_token(*use) for use in uses) and not result.is_graph_output()
        if only_for_it and (_acts_on_each_token(node, parts) or _attends_by_query(node)):
            narrow.add(node)
    if data.producer() not in narrow:
        return
    gather.replace_input_with(1, b.constant(index.numpy() * 0))
    for node in [node for node in b.graph if node in narrow and node is not gather]:
        b.before = node
        for position, value in enumerate(node.inputs):
            if value is None or value.shape is None:
                continue
            is_mask = node.op_type == "Attention" and position == 3
            has_tokens = is_mask or (len(value.shape) == 3 and reads_one_token(node, position))
            if has_tokens and value.shape[-2] != 1:
                token = b.op("Gather", value, index.numpy().reshape(1), axis=len(value.shape) - 2)
                token.type, token.shape = value.type, _of_one_token(value.shape)
                node.replace_input_with(position, token)
        node.outputs[0].shape = _of_one_token(node.outputs[0].shape)


def _attends_by_query(node: ir.Node) -> bool:
    """Whether it is attention in which a query's place matters only through its row of a mask."""
    return (
        node.op_type == "Attention"
        and "q_num_heads" in node.attributes
        and not node.attributes.get_int("is_causal", 0)
        and all(x is None or len(x.shape or ()) > 1 for x in (*node.inputs, node.outputs[0]))
    )


def _of_one_token(shape: Any) -> ir.Shape:
    return ir.Shape([*shape[:-2], 1, shape[-1]])
