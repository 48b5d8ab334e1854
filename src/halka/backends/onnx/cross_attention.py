"""One ONNX decoder for the first step and the later ones, as Optimum and transformers.js call it.

The first step computes cross-attention's keys and values, and the others are given them. Only attention
is in both branches of an `If`, so no weight is stored twice and no cached value is copied.
"""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from halka.graph.kv_cache import PAST, PRESENT, STATES
from halka.lifting.examples import LATER_STEP


def branch_on_first_step(onnx_model: ir.Model) -> None:
    graph = onnx_model.graph
    given = [value for value in graph.outputs if ".encoder." in str(value.name)]
    if not given:
        return
    later = ir.Value(name=LATER_STEP, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([1]))
    states = next(value for value in graph.inputs if value.name == STATES)
    for keys, values in zip(given[::2], given[1::2], strict=True):
        _branch(graph, later, states, keys, values)
    # Those libraries pair the cache's inputs with its outputs by their order.
    order = [str(value.name).replace(PRESENT, PAST) for value in graph.outputs]
    inputs = sorted(graph.inputs, key=lambda x: order.index(x.name) if x.name in order else 0)
    graph.inputs.clear()
    graph.inputs.extend([*inputs, later])
    passes.RemoveUnusedNodesPass()(onnx_model)
    passes.TopologicalSortPass()(onnx_model)


def _branch(graph: ir.Graph, later: ir.Value, states: ir.Value, keys: ir.Value, values: ir.Value) -> None:
    """For one layer."""
    after_keys, after_values = _after(graph, keys), _after(graph, values)
    last = next(node for node in graph if node in after_keys and node in after_values)
    attention = _before(last.outputs) & (after_keys | after_values)
    projections = _before([keys, values]) & _after(graph, states)
    results = [
        value
        for node in graph
        if node in attention
        for value in node.outputs
        if any(user not in attention for user in value.consumers())
    ]
    past = {x: _like(x, str(x.name).replace(PRESENT, PAST), "past_encoder_sequence") for x in (keys, values)}
    graph.inputs.extend(past.values())
    first = _copy(graph, attention | projections, {}, [*results, keys, values], f"{keys.name}.first")
    rest = _copy(graph, attention, past, results, f"{keys.name}.later")
    for value in past.values():  # the caller keeps what the first step gave
        heads, width = (size if isinstance(size, int) else 1 for size in (value.shape or ())[1::2])
        empty = ir.node("Constant", [], {"value": ir.tensor(np.zeros((0, heads, 1, width), np.float32))})
        empty.outputs[0].name, empty.outputs[0].type = f"{value.name}.unchanged", value.type
        rest.append(empty)
        rest.outputs.append(empty.outputs[0])
    node = ir.node("If", [later], {"then_branch": rest, "else_branch": first}, num_outputs=len(first.outputs))
    graph.insert_after(last, node)
    for old, new in zip([*results, keys, values], node.outputs, strict=True):
        name, old.name = old.name, f"{old.name}.replaced"
        new.name, new.type = name, old.type
        new.shape = ir.Shape([None] * 4) if old in past else old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(attention, safe=True)


def _after(graph: ir.Graph, value: ir.Value) -> set[ir.Node]:
    """The nodes that depend on more of a value than its shape."""
    found, reached = set(), {value}
    for node in graph:
        if node.op_type != "Shape" and not reached.isdisjoint(node.inputs):
            found.add(node)
            reached.update(node.outputs)
    return found


def _before(values: Iterable[ir.Value | None]) -> set[ir.Node]:
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) and (node := value.producer()) and node not in found:
            found.add(node)
            pending += node.inputs
    return found


def _like(value: ir.Value, name: str, length: str) -> ir.Value:
    batch, heads, _, width = list(value.shape or ())
    return ir.Value(name=name, type=value.type, shape=ir.Shape([batch, heads, length, width]))


def _copy(
    graph: ir.Graph,
    nodes: Collection[ir.Node],
    given: dict[ir.Value, ir.Value],
    outputs: list[ir.Value],
    name: str,
) -> ir.Graph:
    """A branch that computes `outputs` with some of the graph's nodes, and reads the `given` stand-ins."""
    copies, made = [], dict(given)
    for node in (node for node in graph if node in nodes):
        inputs = [value and made.get(value, value) for value in node.inputs]
        attributes, count = node.attributes.values(), len(node.outputs)
        copies.append(
            ir.Node(
                node.domain, node.op_type, inputs, attributes, num_outputs=count, name=f"{node.name}/{name}"
            )
        )
        for old, new in zip(node.outputs, copies[-1].outputs, strict=True):
            new.name, new.type, made[old] = f"{old.name}/{name}", old.type, new
    return ir.Graph([], [made[value] for value in outputs], nodes=copies, name=name)
