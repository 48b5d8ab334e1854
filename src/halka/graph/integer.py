"""A graph with no float left in it: the operators that it may have, and the grid of every activation.

The rules are those of LiteRT's 8-bit quantization specification, which microcontrollers and NPUs follow.
"""

import operator
from enum import Enum, auto

from torch import nn
from torch.fx import Graph, Node

from halka.errors import ExportError
from halka.graph.placement import Placement
from halka.graph.rules import operator_name
from halka.graph.static import StaticModel
from halka.layers import name_some


class Kind(Enum):
    LAYER = auto()
    AFFINE = auto()  # a constant factor or offset. Several in a row are one operator
    COMBINES = auto()  # two activations
    CLAMPS = auto()  # fused into one of the three above, or else on its input's grid
    COMPUTES = auto()  # with a grid of its own
    BLENDS = auto()  # new values on its input's grid
    MOVES = auto()  # only moves or picks values
    JOINS = auto()  # its inputs and its output share a grid


FIXED_RANGES = {
    "sigmoid": (0, 255 / 256),
    "softmax": (0, 255 / 256),
    "tanh": (-1, 127 / 128),
    "hardsigmoid": (0, 1),
}
RESHAPES = (
    "view reshape view_as reshape_as flatten unflatten permute transpose swapaxes movedim t squeeze "
    "unsqueeze contiguous clone alias detach to getitem"
)
AVERAGES = "avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d"
MAXIMA = "max_pool1d max_pool2d adaptive_max_pool1d adaptive_max_pool2d"
_NAMES = {
    Kind.AFFINE: "add sub rsub mul div neg batch_norm",
    Kind.CLAMPS: "relu relu6 hardtanh clamp clamp_min",
    Kind.COMPUTES: f"mean matmul hardswish {' '.join(FIXED_RANGES)}",
    Kind.BLENDS: f"{AVERAGES} upsample_bilinear2d",
    Kind.MOVES: f"{RESHAPES} {MAXIMA} amax max expand expand_as pad slice select narrow",
    Kind.JOINS: "cat concat concatenate",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
SUPPORTED = (
    "It takes 1-D and 2-D convolutions, linear layers, BatchNorm, pooling, means, add, multiply, "
    "concatenate, pad, reshape, ReLU, ReLU6, hard-swish, sigmoid, tanh and softmax."
)


def name_of(node: Node) -> str:
    return "getitem" if node.target is operator.getitem else operator_name(node)


class IntegerGraph:
    """Making one refuses the operators that have no integer form.

    Attributes:
        kinds: of the nodes that the inputs reach and the outputs need, in order. An input has None.
    """

    def __init__(self, model: StaticModel) -> None:
        self._model, graph = model, model.captured_graph
        self.kinds: dict[Node, Kind | None] = {}
        needed, refused = _needed(graph), list[str]()
        for node in graph.nodes:
            if node.op == "placeholder":
                self.kinds[node] = None
            elif node in needed and self.sources(node) and (node.meta["tensor"] or node.meta["shapes"]):
                self.kinds[node] = self._kind(node)
                if self.kinds[node] is None and not (name_of(node) == "getitem" and refused):
                    refused.append(f"{self._title(node)} ({self.place_of(node)})")
        refused += (f"{name_of(x)} in place on a view ({self.place_of(x)})" for x in _writes_to_views(graph))
        if refused:
            advice = " A last log_softmax changes no answer, so take it out." * (
                "log_softmax" in str(refused)
            )
            listed = name_some(list(dict.fromkeys(refused)))
            raise ExportError(f"An all-integer file cannot hold {listed}. {SUPPORTED}{advice}")
        self.outputs: list[Node] = [x for x in graph.output_node().args[0] if isinstance(x, Node)]  # type: ignore[union-attr]
        if not all(node in self.kinds for node in self.outputs):
            raise ExportError("An all-integer file cannot hold an output that depends on no input.")

    def sources(self, node: Node) -> list[Node]:
        """The activations that it reads."""
        read = node.all_input_nodes[:1] if name_of(node).endswith("_as") else node.all_input_nodes
        return [each for each in read if each in self.kinds]

    def fused_into(self, node: Node) -> Node | None:
        """The next node, if the two are one operator, with no grid between them."""
        users = [user for user in node.users if user in self.kinds or user.op == "output"]
        if len(users) != 1 or self.kinds[node] not in (Kind.LAYER, Kind.AFFINE, Kind.COMBINES):
            return None
        after = self.kinds.get(users[0])
        return users[0] if after is Kind.CLAMPS or after is self.kinds[node] is Kind.AFFINE else None

    def place_of(self, node: Node) -> str:
        """For a message. An ONNX file's operators are in no module."""
        if path := node.meta["modules"][-1]:
            return f"in {path}"
        layer = self.layer_before(node)
        if layer is not None:
            return f"after {layer}"
        return f"as step {node.meta['position'] + 1} of the graph"

    def layer_before(self, node: Node) -> str | None:
        while node.op != "call_module":
            if not (sources := self.sources(node)):
                return None
            node = sources[0]
        return str(node.target)

    def _title(self, node: Node) -> str:
        if node.op == "call_module":
            return type(self._model.get_submodule(str(node.target))).__name__
        name = name_of(node) or getattr(node.target, "__name__", str(node.target))
        if name in ("linear", "conv1d", "conv2d"):
            return f"{name} with a weight that is not one layer's own"
        if name in _KINDS:
            return f"{name} with alpha" if "alpha" in node.kwargs else f"{name} of these operands"
        return name

    def _kind(self, node: Node) -> Kind | None:
        if node.op == "call_module":
            layer = self._model.get_submodule(str(node.target))
            kind = getattr(layer, "original_class", type(layer))
            return Kind.LAYER if kind in (nn.Linear, nn.Conv1d, nn.Conv2d) else None
        name, sources = name_of(node), self.sources(node)
        kind, first = _KINDS.get(name), next(iter(node.args), None)
        if kind is Kind.JOINS:
            return (
                kind if len(sources) == len([x for x in node.all_input_nodes if x.meta["tensor"]]) else None
            )
        if name in ("add", "sub", "mul"):
            both = all(isinstance(x, Node) and x in sources for x in node.args[:2])
            return None if both and node.kwargs else Kind.COMBINES if both else kind
        if sources != [first] or first in node.args[1:] or (name == "getitem" and node.args[1]):
            return None
        is_mean = name.startswith("adaptive_avg") and set(node.meta["shape"][-int(name[-2]) :]) == {1}
        return Kind.COMPUTES if is_mean else kind

    def placement(self) -> Placement:
        """Inputs and outputs keep their whole range."""
        placement, layers = Placement(), [str(x.target) for x, y in self.kinds.items() if y is Kind.LAYER]
        own: dict[Node, str] = {}  # the edge that gave each activation its grid
        joined: dict[str, str] = {}

        def leader(address: str) -> str:
            return leader(joined[address]) if address in joined else address

        for node, kind in self.kinds.items():
            address, grids = node.meta["address"], [own[x] for x in self.sources(node) if x in own]
            if self.fused_into(node):
                continue
            own[node] = grids[0] if grids and kind in (Kind.CLAMPS, Kind.BLENDS, Kind.MOVES) else address
            if kind is not Kind.MOVES:
                placement.edges[address] = own[node]
            if own[node] == address:
                placement.owners[address] = self.layer_before(node) or next(iter(layers), "")
            if name_of(node) in FIXED_RANGES:
                placement.ranges[address] = FIXED_RANGES[name_of(node)]
            for grid in set(map(leader, grids)) - placement.ranges.keys() if kind is Kind.JOINS else ():
                joined[grid] = address
        placement.edges = {address: leader(grid) for address, grid in placement.edges.items()}
        for node, kind in self.kinds.items():
            if kind is Kind.LAYER:
                placement.sources[str(node.target)] = leader(own[self.sources(node)[0]])
            if kind is None or node in self.outputs:
                placement.ranges.setdefault(leader(own[node]), "minmax")
        return placement


def _writes_to_views(graph: Graph) -> list[Node]:
    """The operators in place whose result is later read under another name. No edge shows that."""
    bases: dict[Node, Node] = {}
    stale: dict[Node, Node] = {}  # what was made before a write to its memory, and that write
    found = []
    for node in graph.nodes:
        found += [
            stale[each] for each in node.all_input_nodes if each in stale and "sym_" not in name_of(node)
        ]
        returns = getattr(getattr(node.target, "_schema", None), "returns", None)
        alias, first = returns[0].alias_info if returns else None, next(iter(node.args), None)
        shares = isinstance(first, Node) and (alias is not None or name_of(node) == "getitem")
        base = bases[first] if shares else node  # type: ignore[index]
        if alias is not None and alias.is_write:
            stale |= {each: node for each, own in bases.items() if own is base}
        bases[node] = base
    return found


def _needed(graph: Graph) -> set[Node]:
    needed = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def whole_placement(model: nn.Module) -> Placement | None:
    """That of a model which has been quantized all through; None for any other."""
    if not isinstance(model, StaticModel) or not model.call_interface.tensors:
        return None
    try:
        placement = IntegerGraph(model).placement()
    except ExportError:
        return None
    return placement if placement.edges.keys() == set(model.edge_quantizers) else None
