"""Channel groups: the sets of channels, across layers, that can only be removed together."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.fx import Graph, Node

from halka.graph.channel_rules import RULES
from halka.graph.channel_step import Step
from halka.graph.labels import Labels, Tracker, describe
from halka.graph.rules import operands, operator_name

OUTPUT = "they are the model's outputs"
WIDTH = "they are a transformer's residual stream, on which its configuration and attention depend"
ONE_UNIT = "they are tied into one unit, by a reshape or by the groups of a layer"


@dataclass(eq=False)
class ChannelGroup:
    """`size` units, each of which is one or more channels in each of several tensors.

    Each array gives, for each position along some dimension, the unit that it belongs to, or -1.
    """

    kind: str  # "channels", "neurons" or "heads"
    size: int
    writers: list[str]  # the layers whose outputs these are
    frozen: str | None = None  # why it cannot be cut
    mixed: bool = False  # a norm or mean spans it, so removing a unit changes the others
    slots: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)  # (stored tensor, dimension)
    readers: dict[str, np.ndarray] = field(default_factory=dict)  # a weight -> its input channels
    sized: list[tuple[str, np.ndarray]] = field(default_factory=list)  # modules that spell out a size

    @property
    def name(self) -> str:
        return self.writers[0]


@dataclass
class ChannelMap:
    groups: list[ChannelGroup]
    _flops: np.ndarray  # [products]
    _modules: list[list[str]]  # for each product
    _shares: np.ndarray  # [products, dimensions, groups]: what one unit is of that dimension

    def flops(self, removed: np.ndarray | None = None) -> float:
        """Those of the captured call, with so many units of each group removed."""
        left = 1 if removed is None else (1 - self._shares @ removed).prod(1)
        return float((self._flops * left).sum())

    def flops_inside(self, modules: Collection[str]) -> float:
        return float(self._flops @ [any(path in modules for path in paths) for paths in self._modules])


def map_channels(graph: Graph) -> ChannelMap:
    """Follow every layer's output channels through a graph whose layers have not been lifted."""
    tracker = _follow(graph)
    roots = tracker.roots()
    # Labels that one layer writes are in one group. `owner` and `unit` are indexed by root.
    owner, unit = np.full(len(roots), -1), np.full(len(roots), -1)
    for number, (_, _, labels) in enumerate(tracker.writers):
        met = np.unique(owner[roots[labels]])
        if len(met := met[met >= 0]):
            owner[np.isin(owner, met)] = met[0]
        owner[roots[labels]] = met[0] if len(met) else number
    writers = defaultdict(list)
    for name, kind, labels in tracker.writers:
        writers[int(owner[roots[labels[0]]])].append((name, kind))
    groups = {}
    for number, written in writers.items():
        members = np.flatnonzero(owner == number)
        unit[members] = np.arange(len(members))
        kind = "channels" if any(kind == "conv" for _, kind in written) else "neurons"
        groups[number] = ChannelGroup(kind, len(members), list(dict.fromkeys(name for name, _ in written)))

    def touched(labels: Labels) -> list[tuple[ChannelGroup, np.ndarray]]:
        owners, units = owner[roots[labels]], unit[roots[labels]]
        return [(groups[n], np.where(owners == n, units, -1)) for n in np.unique(owners).tolist() if n >= 0]

    def marked(name: str) -> set[ChannelGroup]:
        return {group for labels in tracker.marks[name] for group, _ in touched(labels)}

    for reason, labels in tracker.frozen:
        for group, _ in touched(labels):
            group.frozen = reason if reason == OUTPUT else group.frozen or reason
    for key, labels in tracker.slots.items():
        for group, units in touched(labels):
            group.slots[key] = units
    for weight, labels in tracker.readers:
        for group, units in touched(labels):
            group.readers[weight] = units
    for module, labels in tracker.sized:
        for group, units in touched(labels):
            group.sized.append((module, units))
    for group in marked("mixed"):
        group.mixed = True
    heads = marked("split") & marked("attention")
    wide = {group for _, _, labels in tracker.writers if len(labels) > 1 for group, _ in touched(labels)}
    projections = {f"{name}.weight" for group in heads for name in group.writers}
    for number, group in groups.items():
        embeds = any(kind == "embedding" for _, kind in writers[number])
        if group in heads:
            group.kind = "heads"
        elif projections & group.readers.keys() or (embeds and group.mixed):
            group.frozen = group.frozen if group.frozen == OUTPUT else WIDTH
        if not group.readers:
            group.frozen = group.frozen or "no layer reads them"
        elif group.size == 1 and group in wide:
            group.frozen = group.frozen or ONE_UNIT

    place = {group: index for index, group in enumerate(groups.values())}
    deepest = max((len(product.dimensions) for product in tracker.products), default=0)
    shares = np.zeros((len(tracker.products), deepest, len(groups)))
    for row, product in enumerate(tracker.products):
        for depth, labels in enumerate(product.dimensions):
            for group, units in touched(labels):
                shares[row, depth, place[group]] = (units >= 0).mean() / group.size
    flops = np.array([product.flops for product in tracker.products])
    return ChannelMap(list(groups.values()), flops, [product.modules for product in tracker.products], shares)


def _follow(graph: Graph) -> Tracker:
    tracker = Tracker()
    layouts: dict[Node, Any] = {}

    def freeze(step: Step, sources: list[Node], reason: str) -> None:
        for source in sources:
            layout = step.layout(source) if source.meta["tensor"] else layouts[source]
            for each in layout if isinstance(layout, list) else [layout]:
                for labels in each.values():
                    tracker.freeze(labels, reason)
            if source.op == "get_attr" and source.meta["tensor"]:
                for dim in range(source.meta["rank"]):
                    tracker.freeze(tracker.slot(source, dim), reason)

    for node in graph.nodes:
        step, layout = Step(node, tracker, layouts), None
        name = operator_name(node) or getattr(node.target, "__name__", "")
        if node.op == "output":
            freeze(step, node.all_input_nodes, OUTPUT)
        elif node.op == "call_function" and (node.meta["tensor"] or node.meta["shapes"]):
            if name.endswith("softmax") and all(user.op == "output" for user in node.users):
                freeze(step, node.all_input_nodes, OUTPUT)
            layout = RULES[name](step) if name in RULES else None
            if layout is None:
                freeze(step, operands(node), f"{describe(node)}, which has no rule")
        layouts[node] = layout or {}
    return tracker
