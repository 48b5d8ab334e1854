"""Running one node: on sizes, in PyTorch, or alone in ONNX Runtime."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor

from halka.errors import ModelError
from halka.lifting.operators import LISTED, OPERATORS
from halka.lifting.sizes import DTYPES, MOST, ON_SIZES, Sizes, shape_of

Value = Tensor | Sizes | list[Tensor] | None  # a list is one of ONNX's sequences
_IR_VERSION = 10  # the newest that every supported ONNX Runtime opens


def constant(value: ir.Value | None) -> np.ndarray | None:
    """An initializer's values, unless a call may override them."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def as_value(tensor: ir.TensorProtocol) -> Tensor | Sizes | np.ndarray:
    if tensor.dtype == ir.DataType.STRING:  # for ONNX Runtime alone
        return np.char.decode(tensor.numpy()).astype(object)
    if tensor.dtype in DTYPES and 0 < tensor.size <= MOST:
        return Sizes.of(tensor.numpy().tolist(), DTYPES[tensor.dtype])
    return torch.from_numpy(tensor.numpy().copy())


def as_tensor(value: Any, device: torch.device) -> Any:
    if isinstance(value, Sizes):
        value = value.tensor()
    return value.to(device) if isinstance(value, Tensor) and value.device != device else value


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def subgraphs_of(node: ir.Node) -> dict[str, ir.Graph]:
    return {name: x.value for name, x in node.attributes.items() if x.type == ir.AttributeType.GRAPH}


def within(node: ir.Node) -> list[ir.Node]:
    """Itself, and those of its subgraphs."""
    return [node, *(inner for graph in subgraphs_of(node).values() for inner in graph.all_nodes())]


def reads(node: ir.Node) -> list[ir.Value | None]:
    """Its inputs, and then the values that its subgraphs take from outside."""
    outer = [
        value
        for graph in subgraphs_of(node).values()
        for value in (*(x for inner in graph for x in reads(inner)), *graph.outputs)
        if value is not None and value.graph is not graph
    ]
    return [*node.inputs, *dict.fromkeys(outer)]


class Operator:
    """A node as a function of the values that it `reads`."""

    def __init__(self, node: ir.Node, opsets: Mapping[str, int]) -> None:
        self._node, self._opsets, self._attributes = node, dict(opsets), attributes_of(node)
        self._sessions: dict[tuple[int, ...], onnxruntime.InferenceSession] = {}  # by the inputs' types
        self._kind = "" if node.domain else node.op_type
        self._function: Callable[..., Any] | None = OPERATORS.get(self._kind)
        signature = inspect.signature(self._function or (lambda: None))
        known = {"opset": opsets[""], "outputs": len(node.outputs)}
        self._keywords = self._attributes | {k: x for k, x in known.items() if k in signature.parameters}
        several = any(x.uses() or x.is_graph_output() for x in node.outputs[1:])
        try:
            signature.bind(*node.inputs, **self._keywords)
        except TypeError:
            self._function = None
        if several and "outputs" not in self._keywords:
            self._function = None
        positional = (x.name for x in signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD)
        self._listed = {at for at, name in enumerate(positional) if name in LISTED}
        if self._kind == "Gather" and (index := constant(node.inputs[1])) is not None and not index.ndim:
            self._listed.add(1)
        stored = {at: constant(value) for at, value in enumerate(node.inputs) if at in self._listed}
        self._lists = {at: values.tolist() for at, values in stored.items() if values is not None}

    def __call__(self, inputs: Sequence[Any], device: torch.device) -> Sequence[Value]:
        if self._kind == "Shape":
            return [shape_of(inputs[0], **self._attributes)]
        if self._kind in ON_SIZES and all(x is None or isinstance(x, Sizes) for x in inputs):
            with suppress(NotImplementedError):
                return [ON_SIZES[self._kind](*inputs, **self._attributes)]
        if self._function is not None:
            operands = (self._operand(at, x, device) for at, x in enumerate(inputs))
            with suppress(NotImplementedError):
                result = self._function(*operands, **self._keywords)
                result = result.to(device, inputs[0].dtype) if self._kind == "Range" else result
                return result if isinstance(result, tuple) else [result]
        if torch.compiler.is_exporting():
            named = f" '{self._node.name}'" if self._node.name else ""
            raise ModelError(f"only ONNX Runtime runs its {self._node.op_type} node{named}")
        return self._in_runtime(inputs)

    def _operand(self, position: int, value: Any, device: torch.device) -> Any:
        if position not in self._listed or value is None:
            return as_tensor(value, device)
        return self._lists[position] if position in self._lists else value.tolist()

    @cached_property
    def _reads(self) -> list[ir.Value | None]:
        return reads(self._node)

    def _in_runtime(self, inputs: Sequence[Any]) -> list[Value]:
        """No gradient passes."""
        given = {x: _as_array(each) for x, each in zip(self._reads, inputs, strict=True) if x is not None}
        declared = [_declared(value, array) for value, array in given.items()]
        if (key := tuple(hash(each.SerializeToString()) for each in declared)) not in self._sessions:
            self._sessions[key] = self._session(declared)
        results = iter(self._sessions[key].run(None, {value.name: array for value, array in given.items()}))
        return [_from_array(next(results)) if value.name else None for value in self._node.outputs]

    def _session(self, inputs: list[onnx.ValueInfoProto]) -> onnxruntime.InferenceSession:
        outputs = [onnx.ValueInfoProto(name=value.name) for value in self._node.outputs if value.name]
        graph = onnx.helper.make_graph([ir.serde.serialize_node(self._node)], "node", inputs, outputs)
        opsets = [onnx.helper.make_opsetid(*each) for each in self._opsets.items()]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _as_array(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_array, value))
    return value if isinstance(value, np.ndarray) else as_tensor(value, torch.device("cpu")).detach().numpy()


def _from_array(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_from_array, result))
    return result if result.dtype == object else torch.from_numpy(result)


def _declared(value: ir.Value, given: Any) -> onnx.ValueInfoProto:
    helper, is_list = onnx.helper, isinstance(given, list)
    first = next(iter(given), None) if is_list else given
    dtype = (
        (value.dtype or ir.DataType.FLOAT) if first is None else helper.np_dtype_to_tensor_dtype(first.dtype)
    )
    make = helper.make_tensor_sequence_value_info if is_list else helper.make_tensor_value_info
    return make(str(value.name), int(dtype), None)
