"""Rewrites that keep a graph's answers, after which every weight is a float32 initializer."""

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from halka.lifting.nodes import Operator, as_tensor, as_value, constant, subgraphs_of
from halka.lifting.operators import NOISE, OPERATORS

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_SMALL = 64  # values, up to which folding may make a constant larger


def simplify(model: ir.Model) -> None:
    """The inputs and outputs stay as they were declared, and the values between get their types."""
    graph = model.graph
    # Some exporters list the weights among the inputs. Without those, such an input has a default.
    if any(value.is_graph_input() and len(value.shape or ()) > 1 for value in graph.initializers.values()):
        passes.RemoveInitializersFromInputsPass()(model)
    if model.functions:
        passes.InlinePass()(model)
    passes.TopologicalSortPass()(model)
    passes.OutputFixPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.NameFixPass()(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.NameFixPass()(model)
    _name_apart(model)
    _widen(graph)
    _fold_constants(model)
    passes.RemoveUnusedNodesPass()(model)
    declared = {value: (value.type, value.shape) for value in (*graph.inputs, *graph.outputs)}
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for value, (kind, shape) in declared.items():
        value.type, value.shape = kind, shape


def _name_apart(model: ir.Model) -> None:
    """The two branches of an `If` may use the same names."""
    taken = set(model.graph.initializers)
    for graph in model.graphs():
        for value in (*graph.inputs, *(x for node in graph for x in node.outputs)):
            if value.name and not value.is_initializer():
                value.name = unused(value.name, taken)


def unused(name: str, taken: set[str]) -> str:
    """A name like this one, which is then taken."""
    number, found = 1, name
    while found in taken:
        found = f"{name}_{(number := number + 1)}"
    taken.add(found)
    return found


def in_half(graph: ir.Graph) -> bool:
    """Whether it has weights or values in float16."""
    tensors = (
        x.value
        for node in graph.all_nodes()
        for x in node.attributes.values()
        if x.type == ir.AttributeType.TENSOR
    )
    return any(x.dtype == HALF for x in (*graph.inputs, *graph.initializers.values(), *tensors))


def _widen(graph: ir.Graph) -> None:
    """Compute in float32, as a CPU does anyway. Inputs and outputs keep their type."""
    inputs, outputs = ([x for x in side if x.dtype == HALF] for side in (graph.inputs, graph.outputs))
    for value in graph.initializers.values():
        if value.dtype in (HALF, ir.DataType.BFLOAT16) and not value.is_graph_input():
            value.const_value, value.dtype = _widened(value.const_value), FLOAT
    for node in graph.all_nodes():
        inner = [x for each in subgraphs_of(node).values() for x in each.inputs]
        for value in (x for x in (*node.outputs, *inner) if x.dtype == HALF):
            value.dtype = FLOAT
        for name, each in list(node.attributes.items()):
            if name in ("to", "dtype") and each.value == HALF:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
            elif each.type == ir.AttributeType.TENSOR and each.value.dtype == HALF:
                node.attributes[name] = ir.AttrTensor(name, _widened(each.value))
    for value in inputs:
        uses, cast = list(value.uses()), ir.node("Cast", [value], {"to": int(FLOAT)})
        cast.outputs[0].name = f"{value.name}_float32"
        graph.insert_before(graph[0], cast)
        for node, position in uses:
            node.replace_input_with(position, cast.outputs[0])
    for value in outputs:
        narrow = ir.Value(name=value.name, type=ir.TensorType(HALF), shape=value.shape)
        value.name = f"{value.name}_float32"
        graph.append(ir.node("Cast", [value], {"to": int(HALF)}, outputs=[narrow]))
        graph.outputs[graph.outputs.index(value)] = narrow


def _widened(tensor: ir.TensorProtocol | None) -> ir.Tensor:
    assert tensor is not None
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _fold_constants(model: ir.Model) -> None:
    """A weight that several layers use stays one tensor, which a `Transpose` may turn for some."""
    cpu = torch.device("cpu")
    for node in list(model.graph.all_nodes()):
        inputs, output = [x for x in node.inputs if x is not None], node.outputs[0]
        foldable = not node.domain and node.op_type in OPERATORS and node.op_type not in NOISE
        if not foldable or len(node.outputs) > 1 or output.is_graph_output():
            continue
        if any(constant(x) is None for x in inputs) or (
            node.op_type == "Transpose" and len(inputs[0].uses()) > 1
        ):
            continue
        if node.op_type == "Identity" or (
            node.op_type == "Cast" and node.attributes["to"].value == inputs[0].dtype
        ):
            folded = inputs[0]
        else:
            operands = [x and x.const_value and as_value(x.const_value) for x in node.inputs]
            array = as_tensor(Operator(node, model.opset_imports)(operands, cpu)[0], cpu).numpy()
            if array.size > max(_SMALL, sum(x.const_value.size for x in inputs if x.const_value)):
                continue
            tensor = ir.Tensor(array.copy(), name=output.name)
            folded = ir.Value(
                name=output.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
            )
            model.graph.register_initializer(folded)
        output.replace_all_uses_with(folded)
        node.graph.remove(node, safe=True)  # type: ignore[union-attr]
