"""Adding nodes and constants to an ONNX graph."""

from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

MICROSOFT = "com.microsoft"


class Builder:
    """Inserts nodes ahead of `before`. Equal nodes and constants are made once."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.before: ir.Node | None = None
        self._made: dict[Hashable, ir.Value] = {}
        self._nodes: dict[Hashable, ir.Node] = {}
        taken = {value.name for node in graph.all_nodes() for value in node.outputs} | set(graph.initializers)
        self._names = (name for name in (f"h{number}" for number in count()) if name not in taken)

    def op(self, kind: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        """One node's output. Inputs that are not values or None become constants."""
        return self.several(1, kind, *inputs, domain=domain, **attributes)[0]

    def several(
        self, outputs: int, kind: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        """As `op`, for a node with this many outputs."""
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        home = self.graph if self.before is None else self.before.graph
        assert home is not None
        key = (id(home), kind, outputs, *map(id, values), repr(attributes))
        if key not in self._nodes:
            node = ir.node(kind, values, attributes, domain=domain, num_outputs=outputs)
            if self.before is not None:  # which layer it belongs to
                node.metadata_props.update(self.before.metadata_props)
            for value in node.outputs:
                value.name = next(self._names)
            home.append(node) if self.before is None else home.insert_before(self.before, node)
            if domain:
                self.graph.opset_imports[domain] = 1
            self._nodes[key] = node
        return self._nodes[key].outputs

    def cast(self, x: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return x if x.dtype == dtype else self.op("Cast", x, to=int(dtype))

    def constant(self, values: Any, name: str | None = None) -> ir.Value:
        """An initializer. Python floats are float32, and ints int64. One `name` is stored once."""
        if name in self._made:
            return self._made[name]
        if isinstance(values, torch.Tensor):
            tensor: Any = TorchTensor(values.detach().contiguous())
        elif isinstance(values, ir.PackedTensor):
            tensor = values
        else:
            array = np.asarray(values)
            tensor = ir.Tensor(array.astype(np.float32) if array.dtype == np.float64 else array)
        key = name or (tensor.dtype, tuple(tensor.shape), tensor.tobytes())
        if key not in self._made:
            tensor.name = name if name and name not in self.graph.initializers else next(self._names)
            value = ir.Value(
                name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
            )
            self.graph.register_initializer(value)
            self._made[key] = value
        return self._made[key]
