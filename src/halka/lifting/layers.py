"""Taking the weights out of a graph, into PyTorch's layers. A placeholder node calls each."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from halka.layers import CONVS, TRANSPOSED_CONVS, weight_matrix, write_matrix
from halka.layers.attention import linear_from
from halka.lifting import windows
from halka.lifting.nodes import attributes_of, constant, subgraphs_of
from halka.lifting.operators import reshaped
from halka.lifting.simplify import unused

DOMAIN = "halka.layer"
PART = "part"  # a placeholder's attribute: its layer's path
CONSTANTS, RESHAPES = "constants", "reshapes"  # the modules that hold what is no layer
ENTERED = ("If", "Loop")  # the operators in whose subgraphs layers are looked for
_FEWEST_WEIGHTS = 17  # fewer are a formula, such as a change of colour space or a mean over bins
_NARROWEST_TABLE = 8  # narrower ones hold coordinates


class Reshape(nn.Module):
    """A node whose shape spells out some sizes. Each is an attribute, so that pruning can change it."""

    def __init__(self, literals: dict[int, int], rank: int) -> None:
        super().__init__()
        self._literals, self._rank = literals, rank
        vars(self).update({f"size_{axis}": size for axis, size in literals.items()})

    @property
    def changes(self) -> list[int]:
        return [getattr(self, f"size_{axis}", 0) - self._literals.get(axis, 0) for axis in range(self._rank)]

    def forward(self, x: Tensor, shape: Sequence[int], allowzero: int = 0) -> Tensor:
        return reshaped(
            x, [size + change for size, change in zip(shape, self.changes, strict=True)], allowzero
        )


def entered_nodes(graph: ir.Graph) -> list[ir.Node]:
    """A subgraph's nodes come before the node that holds them."""
    nodes = []
    for node in graph:
        for inner in subgraphs_of(node).values() if node.op_type in ENTERED else ():
            nodes += entered_nodes(inner)
        nodes.append(node)
    return nodes


def padding_of(rank: int, auto_pad: str = "NOTSET", **settings: Any) -> Sequence[int] | None:
    """For PyTorch's convolution. None if it is uneven, or depends on the input, and so is added apart."""
    pads = windows.geometry(rank, **settings)[2]
    fixed = not auto_pad.startswith("SAME") and not settings.get("output_shape")
    return pads[:rank] if fixed and list(pads[:rank]) == list(pads[rank:]) else None


class Lifter:
    """Fills `root` with the layers of a simplified graph, which it edits."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._weights: dict[tuple[ir.Value, bool], nn.Parameter] = {}
        self._paths = {CONSTANTS, RESHAPES}

    def lift_layers(self, graph: ir.Graph) -> None:
        self._shared = {value for value in graph.initializers.values() if len(value.uses()) > 1}
        for node in entered_nodes(graph):
            if node.domain or node.graph is None:  # it has been folded into a layer
                continue
            if node.op_type in ("MatMul", "Gemm") and (layer := self._linear(node)):
                self._replace(node, "Linear", layer, node.inputs[0], node.inputs[1])
            elif node.op_type in ("Conv", "ConvTranspose") and (layer := self._convolution(node)):
                self._replace(node, node.op_type, layer, node.inputs[0], node.inputs[1])
            elif node.op_type == "Gather" and (layer := self._table(node)):
                self._replace(node, "Embedding", layer, node.inputs[1], node.inputs[0])
            elif node.op_type in ("LSTM", "GRU", "RNN"):
                for position in (1, 2):
                    self._recurrent(node, position)

    def lift_reshapes(self, graph: ir.Graph) -> dict[str, str]:
        """Returns each module's path, by the name of its node's output."""
        self._root.add_module(RESHAPES, holder := nn.Module())
        paths: dict[str, str] = {}
        for node in (node for node in graph if node.op_type == "Reshape" and not node.domain):
            sizes = _spelled_out(node.inputs[1])
            if literals := {axis: size for axis, size in enumerate(sizes) if size and size > 1}:
                holder.add_module(name := str(len(paths)), Reshape(literals, len(sizes)))
                paths[str(node.outputs[0].name)] = f"{RESHAPES}.{name}"
        return paths

    def lift_constants(self, graph: ir.Graph) -> dict[str, str]:
        """A norm's gains and the like, which pruning must cut too. Returns each one's attribute, by name."""
        self._root.add_module(CONSTANTS, holder := nn.Module())
        names, taken = {}, set(dir(holder))
        for name, value in graph.initializers.items():
            if (array := _floats(value)) is not None and array.size > 1 and np.isfinite(array).all():
                names[name] = unused(re.sub(r"\W", "_", name), taken)
                holder.register_parameter(names[name], nn.Parameter(torch.tensor(array), requires_grad=False))
        return names

    def _weight(self, value: ir.Value | None, transposed: bool = False) -> nn.Parameter | None:
        """One parameter for all that use a tensor."""
        source = value and value.producer()
        if (
            source
            and source.op_type == "Transpose"
            and list(source.attributes.get_ints("perm", [1, 0])) == [1, 0]
        ):
            inner = constant(source.inputs[0])
            return (
                self._weight(source.inputs[0], not transposed)
                if inner is not None and inner.ndim == 2
                else None
            )
        if value is None or (array := _floats(value)) is None or array.size < _FEWEST_WEIGHTS:
            return None
        if (value, transposed) not in self._weights:
            self._weights[value, transposed] = nn.Parameter(
                torch.tensor((array.T if transposed else array).copy())
            )
        return self._weights[value, transposed]

    def _is_shared(self, weight: nn.Parameter) -> bool:
        return any(own is weight and value in self._shared for (value, _), own in self._weights.items())

    def _linear(self, node: ir.Node) -> nn.Module | None:
        settings, added = attributes_of(node), _third(node)
        weight = self._weight(node.inputs[1], transposed=not settings.get("transB"))
        if weight is None or weight.ndim != 2 or settings.get("transA"):
            return None
        layer, bias = linear_from(weight, None), _for_each_channel(added, len(weight), 2, -1)
        if added is not None and bias is None:
            return None
        _apply(layer, settings.get("alpha", 1), None if bias is None else bias * settings.get("beta", 1))
        shape = node.outputs[0].shape
        _absorb(
            node,
            layer,
            self._is_shared(weight),
            2 if node.op_type == "Gemm" else len(shape) if shape else 1,
            -1,
        )
        node.attributes.clear()
        return layer

    def _convolution(self, node: ir.Node) -> nn.Module | None:
        weight, bias = self._weight(node.inputs[1]), _floats(_third(node))
        if weight is None or weight.ndim > 5 or (bias is None and _third(node) is not None):
            return None
        settings, rank = attributes_of(node), weight.ndim - 2
        (stride, dilation, _), groups = windows.geometry(rank, **settings), settings.get("group", 1)
        own = {"stride": tuple(stride), "dilation": tuple(dilation), "groups": groups, "bias": False}
        own["padding"] = tuple(padding_of(rank, **settings) or [0] * rank)
        kinds: Any = CONVS
        channels = weight.shape[1] * groups, len(weight)
        if node.op_type == "ConvTranspose":
            kinds, channels = TRANSPOSED_CONVS, channels[::-1]
            own["output_padding"] = tuple(settings.get("output_padding", [0] * rank))
        layer = kinds[rank - 1](*channels, tuple(weight.shape[2:]), device="meta", **own)
        layer.weight = weight
        _apply(layer, 1, bias)
        _absorb(node, layer, self._is_shared(weight), weight.ndim, 1)
        return layer

    def _table(self, node: ir.Node) -> nn.Module | None:
        stored = _floats(node.inputs[0])
        if stored is None or stored.ndim != 2 or stored.shape[1] < _NARROWEST_TABLE:
            return None
        if node.attributes.get_int("axis", 0) % 2 or (weight := self._weight(node.inputs[0])) is None:
            return None
        node.attributes.clear()
        return _table_of(weight)

    def _recurrent(self, node: ir.Node, position: int) -> None:
        """ONNX Runtime runs the node. Its weight is a table that is read whole: it only gets smaller."""
        if (stored := _floats(value := node.inputs[position])) is None or stored.size < _FEWEST_WEIGHTS:
            return
        assert value is not None and node.graph is not None
        path = self._add(_table_of(nn.Parameter(torch.tensor(stored).flatten(0, 1))), node, value)
        read = ir.node("Weight", [], {PART: path, "shape": list(stored.shape)}, domain=DOMAIN)
        read.outputs[0].name, read.outputs[0].type = f"{path}:weight", value.type
        node.graph.insert_before(node, read)
        node.replace_input_with(position, read.outputs[0])

    def _replace(self, node: ir.Node, kind: str, layer: nn.Module, x: Any, weight: Any) -> None:
        node.attributes.add(ir.AttrString(PART, self._add(layer, node, weight)))
        node.domain, node.op_type, node.version = DOMAIN, kind, None
        node.resize_inputs(1)
        node.replace_input_with(0, x)

    def _add(self, layer: nn.Module, node: ir.Node, weight: ir.Value) -> str:
        """At a path like that which it had in its framework, as far as the names show it."""
        own = str(weight.name)
        name = own.removesuffix(".weight") if own.endswith(".weight") else node.name or own
        name = re.sub(rf"(?<=.)/{node.op_type}$", "", name) if name.count("/") > 1 else name
        *folders, last = [re.sub(r"[^\w-]", "_", x) for x in re.split(r"[/.]+", name) if x] or [node.op_type]
        parent, path = self._root, ""
        for part in folders:
            while hasattr(parent, part) or path + part in (CONSTANTS, RESHAPES):
                if type(getattr(parent, part, None)) is nn.Module:
                    break
                part += "_"
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent, path = parent.get_submodule(part), f"{path}{part}."
        last = unused(last, {*dir(parent), *parent._modules, *([] if path else self._paths)})
        parent.add_module(last, layer.eval())
        return path + last


def _third(node: ir.Node) -> ir.Value | None:
    return node.inputs[2] if len(node.inputs) > 2 else None


def _floats(value: ir.Value | None) -> np.ndarray | None:
    array = constant(value)
    return array if array is not None and array.dtype == np.float32 else None


def _table_of(weight: nn.Parameter) -> nn.Embedding:
    table = nn.Embedding(len(weight), weight.shape[1], device="meta")
    table.weight = weight
    return table


def _spelled_out(shape: ir.Value | None) -> list[int | None]:
    """Its sizes, with None for those that are computed. Empty if not even their number is known."""
    if (stored := constant(shape)) is not None:
        return stored.reshape(-1).tolist()
    if shape is None:
        return []
    if (source := shape.producer()) and source.op_type == "Concat":
        parts = list(map(_spelled_out, source.inputs))
        return [size for part in parts for size in part] if all(parts) else []
    count = shape.shape[0] if shape.shape else None
    return [None] * count if isinstance(count, int) else []


def _for_each_channel(value: ir.Value | None, channels: int, rank: int, axis: int) -> np.ndarray | None:
    """[channels], if it is a constant that is the same along all other axes of a layer's output."""
    if (array := _floats(value)) is None or array.ndim > rank or not np.isfinite(array).all():
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    fits = array.size == shape[axis] and array.size in (1, channels)
    return np.broadcast_to(array.reshape(-1), channels) if fits else None


def _absorb(node: ir.Node, layer: nn.Module, shared: bool, rank: int, axis: int) -> None:
    """Fold into a layer the nodes after it that shift its channels or, unless it is `shared`, scale them."""
    output, channels = node.outputs[0], len(weight_matrix(layer))
    while len(users := output.consumers()) == 1 and len(output.uses()) == 1 and not output.is_graph_output():
        user = users[0]
        if user.graph is not node.graph or not (affine := _affine(user, output, channels, rank, axis)):
            return
        if shared and np.any(affine[0] != 1):
            return
        _apply(layer, *affine)
        result = user.outputs[0]
        result.replace_all_uses_with(output, replace_graph_outputs=True)
        user.graph.remove(user, safe=True)  # type: ignore[union-attr]
        output.name, output.type, output.shape = result.name, result.type, result.shape


def _affine(node: ir.Node, x: ir.Value, channels: int, rank: int, axis: int) -> tuple[Any, Any] | None:
    """The gain and the shift that a node gives each channel of `x`, if that is all that it does."""
    first = node.inputs[0] is x
    if node.op_type == "BatchNormalization" and first and axis % rank == 1:
        stored = [each for each in map(_floats, node.inputs[1:]) if each is not None]
        if len(stored) < 4 or attributes_of(node).get("training_mode") or len(node.outputs) > 1:
            return None
        scale, bias, mean, variance = stored
        gain = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return gain, bias - mean * gain
    if node.domain or not (node.op_type in ("Add", "Mul") or (node.op_type in ("Sub", "Div") and first)):
        return None
    if (other := _for_each_channel(node.inputs[first], channels, rank, axis)) is None:
        return None
    if node.op_type == "Div":
        return (1 / other, None) if other.all() else None
    return {"Add": (1, other), "Sub": (1, -other), "Mul": (other, None)}[node.op_type]


def _apply(layer: Any, gain: Any, shift: np.ndarray | None) -> None:
    """Make a layer give gain × its output + shift. A weight that changes is no longer shared."""
    gain = torch.tensor(gain, dtype=torch.float32)
    with torch.no_grad():
        if (gain != 1).any():
            matrix = weight_matrix(layer) * gain.reshape(-1, 1)
            layer.weight = nn.Parameter(torch.empty_like(layer.weight))
            write_matrix(layer, "weight", matrix)
        if layer.bias is not None or shift is not None:
            own = 0 if layer.bias is None else layer.bias * gain
            layer.bias = nn.Parameter(own + torch.tensor(0 if shift is None else shift, dtype=torch.float32))
