"""Residual blocks and branches: the parts of a model that its output can bypass."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn
from torch.fx import Graph, Node

from halka.graph.labels import shape_of
from halka.graph.lift import batch_norm_after
from halka.graph.rules import operands, operator_name

# What may lie on the path that bypasses a branch.
_ON_THE_BYPASS = {
    "add",
    "layer_norm",
    "rms_norm",
    "relu",
    "to",
    "contiguous",
    "clone",
    "clamp",
    "view",
    "reshape",
}
_PRODUCTS = ("linear", "conv", "matmul", "addmm")


@dataclass(frozen=True)
class Bypass:
    """One removable layer. Each of `modules` passes its input on; for a branch, the last gives zeros."""

    modules: tuple[str, ...]
    is_block: bool


def is_residual_add(node: Node) -> bool:
    sources = operands(node)
    return operator_name(node) == "add" and len(sources) == 2 and shape_of(sources[0]) == shape_of(sources[1])


def bypass_of(layer: Node, root: nn.Module) -> Node | None:
    """What is added to a layer's output, or to its BatchNorm's, if that is known before the layer runs."""
    end = batch_norm_after(layer, root.get_submodule(str(layer.target))) or layer
    users = list(end.users)
    if len(users) != 1 or not is_residual_add(users[0]) or users[0].kwargs.get("alpha", 1) != 1:
        return None
    other = next(source for source in operands(users[0]) if source is not end)
    return other if other < layer else None


def find_bypasses(graph: Graph, root: nn.Module) -> list[Bypass]:
    """The innermost residual blocks that are items of a list, then the residual branches outside them."""
    inside: dict[str, set[Node]] = defaultdict(set)
    for node in graph.nodes:
        if node.op == "call_function":
            for path in node.meta["modules"]:
                inside[path].add(node)
    listed = [
        f"{path}.{name}".lstrip(".")
        for path, module in root.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
        for name, _ in module.named_children()
    ]
    blocks = [path for path in listed if _is_block(inside[path])]
    blocks = [path for path in blocks if not any(other.startswith(f"{path}.") for other in blocks)]
    covered = {node for path in blocks for node in inside[path]}
    branches = [
        _branch(node, inside) for node in graph.nodes if is_residual_add(node) and node not in covered
    ]
    return [Bypass((path,), True) for path in blocks] + [Bypass(each, False) for each in branches if each]


def _is_block(nodes: set[Node]) -> bool:
    """Whether an output of these nodes is one of their inputs plus something."""
    ends = [n for n in nodes if n.meta["tensor"] and any(user not in nodes for user in n.users)]
    pending = [(node, False) for node in ends]
    for node, added in pending:  # grows as it goes
        if node not in nodes:
            if added and node.op != "get_attr" and any(shape_of(node) == shape_of(end) for end in ends):
                return any(operator_name(each).startswith(_PRODUCTS) for each in nodes)
        elif operator_name(node) in _ON_THE_BYPASS:
            steps = [(source, added or is_residual_add(node)) for source in operands(node)]
            pending += [step for step in steps if step not in pending]
    return False


def _branch(add: Node, inside: dict[str, set[Node]]) -> tuple[str, ...]:
    """The outermost modules that work only for the operand of `add` which was computed from the other."""
    trunk, end = sorted(operands(add))
    if len(end.users) > 1:
        return ()
    branch = {end}
    for node in reversed(add.graph.nodes):
        if trunk < node < end and node.users and branch.issuperset(node.users):
            branch.add(node)
    if branch.isdisjoint(trunk.users):
        return ()
    paths: dict[str, None] = {}
    for node in sorted(branch):
        whole = (
            path
            for path in node.meta["modules"]
            if all(n in branch or not n.users or not n.meta["tensor"] for n in inside[path])
        )
        if node.op == "call_function" and (path := next(whole, None)):
            paths[path] = None
    return tuple(paths) if any(operator_name(node).startswith(_PRODUCTS) for node in branch) else ()
