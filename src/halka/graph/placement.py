"""Where a captured model needs activation quantizers, so that its convolutions run as one integer chain."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from halka.graph.rules import Rule, operands, rule_of
from halka.numerics import Calibration


@dataclass
class Placement:
    # Each quantized edge's address -> the address of the edge whose grid it is on (often its own).
    edges: dict[str, str] = field(default_factory=dict)
    # Each edge with a grid of its own -> the convolution whose settings it follows.
    owners: dict[str, str] = field(default_factory=dict)
    # Each convolution whose input arrives quantized -> the edge whose grid that is.
    sources: dict[str, str] = field(default_factory=dict)
    # The grids whose range is not their convolution's to choose.
    ranges: dict[str, Calibration] = field(default_factory=dict)


def place_edges(graph: Graph, integer: Collection[str], given: Collection[str] = ()) -> Placement:
    """Follow the operator rules from the convolutions named in `integer`, and the inputs in `given`.

    A convolution's output is always quantized, since its kernel has no other kind. Other operators join
    only when all their inputs arrive quantized and their output leads to another such convolution.
    """

    def is_integer(node: Node) -> bool:
        return node.op == "call_module" and node.target in integer

    leads_on: set[Node] = set()
    for node in reversed(graph.nodes):
        if any(is_integer(user) or (user in leads_on and rule_of(user)) for user in node.users):
            leads_on.add(node)

    placement = Placement(edges={address: address for address in given})
    for node in graph.nodes:
        grids = [placement.edges.get(source.meta["address"]) for source in operands(node)]
        rule = rule_of(node) if grids and all(grids) and node in leads_on else None
        if is_integer(node):
            owner = node.target
            if grids[0]:
                placement.sources[node.target] = grids[0]
        elif rule is Rule.COMPUTES and grids[0] in placement.owners:
            owner = placement.owners[grids[0]]
        else:
            if rule is Rule.MOVES and grids[0]:
                placement.edges[node.meta["address"]] = grids[0]
            continue
        users = list(node.users)
        address = (users[0] if len(users) == 1 and rule_of(users[0]) is Rule.CLAMPS else node).meta["address"]
        placement.edges[address] = address
        placement.owners[address] = owner
    return placement
