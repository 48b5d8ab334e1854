"""A lifted graph in the form that the rules for placing quantizers read. It is never run."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import onnx_ir as ir
import torch
from torch import fx, nn

from halka.lifting.layers import DOMAIN, ENTERED, PART, entered_nodes
from halka.lifting.nodes import constant, reads, subgraphs_of

_PREFIX = "value:"
_LIKE = {
    "Add": "add",
    "AveragePool": "avg_pool2d",
    "Clip": "hardtanh",
    "Concat": "cat",
    "Flatten": "flatten",
    "Identity": "clone",
    "LeakyRelu": "leaky_relu",
    "MaxPool": "max_pool2d",
    "Mul": "mul",
    "Relu": "relu",
    "Reshape": "reshape",
    "Resize": "upsample_nearest2d",
    "Sigmoid": "sigmoid",
    "Slice": "slice",
    "Squeeze": "squeeze",
    "Transpose": "permute",
    "Unsqueeze": "unsqueeze",
}
_OF_SEVERAL = ("Add", "Concat", "Mul")


def address_of(name: str | None) -> str:
    """A value's key among the edges' quantizers, which may hold no dot."""
    return _PREFIX + quote(str(name)).replace(".", "%2E")


def edges_of(model: nn.Module) -> dict[str, nn.Module]:
    """The modules on a static model's edges, by the names of their values."""
    edges = getattr(model, "edge_quantizers", {})
    return {unquote(address.removeprefix(_PREFIX)): module for address, module in edges.items()}


def outline(graph: ir.Graph, root: nn.Module) -> fx.Graph:
    view = fx.Graph()
    made: dict[ir.Value, fx.Node] = {}

    def place(value: ir.Value, node: fx.Node, rank: int = 0) -> None:
        node.meta = {"address": address_of(value.name), "tensor": True, "rank": rank}
        made[value] = node

    def operands(values: Any) -> Iterator[fx.Node]:
        for value in filter(None, values):
            if value not in made:  # an input, a constant, or a node's further output
                place(value, view.placeholder(f"x{len(made)}"))
            yield made[value]

    for node in entered_nodes(graph):
        if node.op_type in ("Shape", "Size"):  # they read no values
            continue
        if node.domain == DOMAIN:
            path = node.attributes[PART].value
            call = view.create_node("call_module", path, tuple(operands(node.inputs)), name=f"x{len(made)}")
            place(node.outputs[0], call, root.get_submodule(path).get_parameter("weight").ndim)
        elif like := _like(node):
            inputs = node.inputs if node.op_type in _OF_SEVERAL else node.inputs[:1]
            target = getattr(operator := getattr(torch.ops.aten, like), operator.overloads()[0])
            place(node.outputs[0], view.call_function(target, tuple(operands(inputs))))
        else:
            results = [x for each in subgraphs_of(node).values() for x in each.outputs]
            inputs = node.inputs if results and node.op_type in ENTERED else reads(node)
            place(node.outputs[0], view.call_function(_opaque, tuple(operands([*inputs, *results]))))
    view.output(tuple(operands(graph.outputs))).meta["address"] = "output"
    return view


def _opaque(*operands: Any) -> None:
    """Stands for an operator that has no rule."""


def _like(node: ir.Node) -> str | None:
    """The ATen operator whose rule holds for it."""
    if node.domain or len(node.outputs) > 1:
        return None
    if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
        return None
    if node.op_type == "Clip" and any(x is not None and constant(x) is None for x in node.inputs[1:]):
        return None
    return _LIKE.get(node.op_type)
