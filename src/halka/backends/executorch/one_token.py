"""Where a model reads one token, as a classifier does, computing the steps before that for it alone."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from halka.graph.rules import operator_name

_ELEMENTWISE = {"add", "sub", "mul", "div", "gelu", "relu", "silu", "tanh", "sigmoid", "dropout", "clone"}
_OF_LAST_AXIS = {"layer_norm": 1, "pad": 2}  # if their second argument is so long
_ROUNDING = {"choose_qparams", "quantize_per_tensor", "dequantize_per_tensor"}


def narrow_to_one_token(graph: Graph) -> list[Node]:
    """Returns the linear nodes that now take one token. The shapes on record are stale until a retrace."""
    narrowed = []
    for select in graph.find_nodes(op="call_function", target=torch.ops.aten.select.int):
        data, dim, index = select.args
        if not (isinstance(data, Node) and _rank(data) == 3 and dim == 1 and index in (0, -1)):
            continue
        steps = {select}
        for node in reversed(graph.nodes):
            if node.users and steps.issuperset(node.users) and _acts_on_each_token(node):
                steps.add(node)
        if data not in steps:
            continue
        tokens: dict[Node, Node] = {}
        for node in [node for node in graph.nodes if node in steps]:
            for value in [x for x in node.all_input_nodes if x not in steps and _rank(x) == 3]:
                if value not in tokens:
                    with graph.inserting_before(node):
                        ends = index, 1 if index == 0 else None
                        tokens[value] = graph.call_function(torch.ops.aten.slice.Tensor, (value, 1, *ends))
                    tokens[value].meta = dict(value.meta)
                node.replace_input_with(value, tokens[value])
        narrowed += [node for node in steps if operator_name(node) == "linear"]
    return narrowed


def _rank(node: Node) -> int:
    return value.ndim if isinstance(value := node.meta.get("val"), Tensor) else 0


def _acts_on_each_token(node: Node) -> bool:
    """Whether a step on [batch, tokens, features] treats each token apart from the others."""
    name = operator_name(node)
    if node.target is operator.getitem:
        return operator_name(node.all_input_nodes[0]) == "choose_qparams"
    if name in _ROUNDING:  # in the delegate, dynamic ranges are each token's own
        return _rank(node.all_input_nodes[0]) == 3
    if not name or _rank(node) != 3 or node.target._schema.is_mutable:  # type: ignore[union-attr]
        return False
    if name in _OF_LAST_AXIS:
        return len(node.args[1]) == _OF_LAST_AXIS[name]  # type: ignore[arg-type]
    return name == "linear" or (name in _ELEMENTWISE and all(_rank(x) != 2 for x in node.all_input_nodes))
