"""The values of a graph that comparing two models has to treat apart.

Noise differs from call to call. And a decision about a size or an order, such as a rounded duration or the
boxes that survive, may tip at the least error, after which the outputs no longer line up. Both are *held*:
taken from the original. What such a decision is made from is *watched*: it is judged as an output is.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from halka.errors import ModelError
from halka.lifting.layers import DOMAIN, entered_nodes
from halka.lifting.nodes import constant, reads, within
from halka.lifting.operators import NOISE

_SELECTING = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}  # whose outputs' sizes follow values
_ROUNDING = {"ArgMax", "ArgMin", "Ceil", "Floor", "Round"}
_SIZED_FROM = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(  # the first input that gives a size
    ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"), 1
)
_MOST_UNORDERED = 8  # of a `TopK`. So few are experts or answers, and more are candidates, whose order tips
_WHOLE = ir.DataType.INT32, ir.DataType.INT64
_MOVING = {"Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_NOTE = (
    "The graph draws noise, or decides a size or an order, which the least error may tip ({}). Both models "
    "were given the original's, and what is decided on counts among their outputs."
)


class Held(NamedTuple):
    """`values` gives those with these `names` and types, for a call's inputs."""

    names: dict[str, ir.DataType]
    watched: list[str]
    values: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    note: str


def held_in(graph: ir.Graph, values: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]) -> Held | None:
    _refuse_hidden_noise(graph)
    live: set[ir.Value] = set()  # moved by any error in a layer
    rounded: dict[ir.Value, set[ir.Node]] = {}  # the roundings that each value follows from
    deciding: set[ir.Node] = set()
    for node in (node for node in graph if node.op_type not in ("Shape", "Size")):
        inputs, has_layers = list(filter(None, reads(node))), any(x.domain == DOMAIN for x in within(node))
        for size in filter(None, node.inputs[_SIZED_FROM.get(node.op_type, len(node.inputs)) :]):
            deciding |= rounded.get(size, set())
        earlier = set() if has_layers else set().union(*(rounded.get(x, ()) for x in inputs))
        if has_layers or not live.isdisjoint(inputs):
            live.update(node.outputs)
            if _selects(node) and not has_layers:
                deciding.add(node)
                live.difference_update(_decided(node))
                live.update(node.outputs if node.op_type == "Compress" else ())
            elif _rounds(node):
                earlier.add(node)
        rounded |= dict.fromkeys(node.outputs, earlier)
    nodes = [node for node in graph if node in deciding or node.op_type in NOISE]
    held = list(dict.fromkeys(value for node in nodes for value in _decided(node)))
    grounds = (
        x for node in nodes if node in deciding for value in reads(node) for x in _floats_behind(value)
    )
    watched = (x for x in dict.fromkeys(grounds) if x in live and x not in held and not x.is_graph_output())
    note = _NOTE.format(", ".join(dict.fromkeys(node.op_type for node in nodes)))
    dtypes = {str(value.name): value.dtype or ir.DataType.FLOAT for value in held}
    return Held(dtypes, _names(watched), values, note) if held else None


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def _refuse_hidden_noise(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        training = constant(node.inputs[2]) if node.op_type == "Dropout" and len(node.inputs) > 2 else None
        if (node.op_type in NOISE and node.graph is not graph) or (training is not None and training.any()):
            raise ModelError(
                f"The graph draws random numbers in a {node.op_type} node, where halka cannot tell them from "
                "error. Export the model in eval mode, or with that noise as an input."
            )


def _selects(node: ir.Node) -> bool:
    if node.op_type == "TopK":
        count = constant(node.inputs[1])
        return bool(node.outputs[1].uses()) and (count is None or count.item() > _MOST_UNORDERED)
    return any(each.op_type in _SELECTING for each in within(node))


def _rounds(node: ir.Node) -> bool:
    source = node.inputs[0] if node.op_type == "Cast" else None
    truncates = source and source.dtype not in _WHOLE and node.attributes["to"].value in _WHOLE
    return node.op_type in _ROUNDING or bool(truncates)


def _decided(node: ir.Node) -> list[ir.Value]:
    """The values that hold a node's decision."""
    found = {"Compress": node.inputs[1:], "TopK": node.outputs[1:]}.get(node.op_type, node.outputs)
    return [value for value in found if value and value.name]


def _floats_behind(value: ir.Value | None) -> list[ir.Value]:
    """The value itself; or if it is a mask, the numbers that were compared for it."""
    if value is None or (source := value.producer()) is None:
        return []
    if value.dtype == ir.DataType.BOOL:
        return [x for each in source.inputs for x in _floats_behind(each)]
    return [] if value.dtype in _WHOLE else [value]


def parts_of_outputs(graph: ir.Graph) -> list[str]:
    """The values whose errors an output may hide, since their scales are far apart or it is only an index.

    Those are the tensors that are joined into it or ranked for it, and the channels of the last convolutions.
    """
    found, pending = list[ir.Value | None](), list(graph.outputs)
    for value in pending:  # grows as it goes
        if (node := value.producer()) and node.op_type in _MOVING:
            parts = [x for x in node.inputs if x] if node.op_type == "Concat" else []
            found += parts
            pending += [x for x in parts or node.inputs[:1] if x and x not in pending]
        if node and (_rounds(node) or value.dtype == ir.DataType.BOOL or node.op_type == "TopK"):
            found += [x for each in node.inputs for x in _floats_behind(each) if not x.is_graph_output()]
    before_a_layer: set[ir.Value | None] = set()
    for node in reversed(entered_nodes(graph)):
        last = before_a_layer.isdisjoint(node.outputs)
        if node.domain == DOMAIN or not last:
            before_a_layer.update(reads(node))
        if last and node.domain == DOMAIN and "Conv" in node.op_type and node.graph is graph:
            found += [x for x in node.outputs if not x.is_graph_output()]
    return _names(x for x in dict.fromkeys(found) if x is not None and x.producer() is not None)
