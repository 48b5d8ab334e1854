"""The values of a graph that comparing two models has to treat apart.

Noise differs from call to call. And a decision, such as a rounded duration or the boxes that survive, may
tip at the least error, after which the outputs no longer line up. Both are *held*: taken from the original.
What a decision is made from is *watched*: its error counts as that of an output does.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from halka.errors import ModelError
from halka.lifting.layers import DOMAIN, entered_nodes
from halka.lifting.nodes import reads, subgraphs_of
from halka.lifting.operators import NOISE

_DECIDING = {"ArgMax", "ArgMin", "Ceil", "Floor", "NonMaxSuppression", "NonZero", "Round", "TopK"}
_WHOLE = ir.DataType.INT32, ir.DataType.INT64
_MOVING = {"Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
NOTE = (
    "The graph draws noise, or makes decisions that the rest depends on, such as rounding a length. To "
    "compare the outputs, both models were given the original's: {}."
)


class Held(NamedTuple):
    """`values` gives them by name, for a call's inputs."""

    names: list[str]
    values: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    note: str


def held_values(graph: ir.Graph) -> list[ir.Value]:
    """Noise, and the decisions that meet a layer or its outputs again. A last `ArgMax` is judged as it is."""
    live: set[ir.Value] = set()  # moved by any error in a layer
    decided: dict[ir.Value, set[ir.Value]] = {}
    held: set[ir.Value] = set()
    for node in graph:
        inner = [x for each in subgraphs_of(node).values() for x in each.all_nodes()]
        if noisy := next((x for x in inner if x.op_type in NOISE), None):
            raise ModelError(
                f"The graph draws random numbers ({noisy.op_type}) inside {node.op_type}, where halka cannot "
                "tell them from error. Export the model with that noise as an input."
            )
        inputs = [x for x in reads(node) if x is not None]
        moved = any(x.domain == DOMAIN for x in (node, *inner)) or not live.isdisjoint(inputs)
        earlier = set().union(*(decided.get(x, ()) for x in inputs))
        if moved and node.op_type not in ("Shape", "Size"):
            held |= earlier
            earlier = set()
            live.update(node.outputs)
        decided |= dict.fromkeys(node.outputs, earlier)
        if node.op_type in NOISE:
            held.add(node.outputs[0])
        elif moved and _decides(node):
            live.discard(last := node.outputs[-1])
            decided[last] = {last}
    return [value for node in graph for value in node.outputs if value in held]


def _decides(node: ir.Node) -> bool:
    source = node.inputs[0] if node.op_type == "Cast" else None
    truncates = source and source.dtype == ir.DataType.FLOAT and node.attributes["to"].value in _WHOLE
    return node.op_type in _DECIDING or bool(truncates)


def watched_values(graph: ir.Graph, held: list[ir.Value]) -> list[ir.Value]:
    """What decisions are made from; and the parts of an output, whose scales may be far apart.

    Those are the tensors that are joined into it, and the channels of the last convolutions.
    """
    deciding = [x.producer() for x in held] + [node for node in graph if _decides(node) and _is_last(node)]
    found = [x for node in deciding if node and node.op_type not in NOISE for x in node.inputs[:2]]
    pending = list(graph.outputs)
    for value in pending:  # grows as it goes
        if (node := value.producer()) and node.op_type in _MOVING:
            parts = [x for x in node.inputs if x] if node.op_type == "Concat" else []
            found += parts
            pending += [x for x in parts or node.inputs[:1] if x and x not in pending]
    before_a_layer: set[ir.Value | None] = set()
    for node in reversed(entered_nodes(graph)):
        last = before_a_layer.isdisjoint(node.outputs)
        if node.domain == DOMAIN or not last:
            before_a_layer.update(reads(node))
        if last and node.domain == DOMAIN and "Conv" in node.op_type and node.graph is graph:
            found += [x for x in node.outputs if not x.is_graph_output()]
    return [x for x in dict.fromkeys(found) if x is not None and x.producer() is not None]


def _is_last(node: ir.Node) -> bool:
    return node.outputs[-1].is_graph_output()
