"""What a channel rule is given: one node, and the means to label, join and freeze its channels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from halka.graph.labels import Labels, Layout, Product, Tracker, describe, module_of, shape_of
from halka.graph.rules import arguments, operands

INPUT = "it meets channels of the model's input, or of an operator that cannot be followed"


@dataclass
class Step:
    """One node, with the layouts of all before it."""

    node: Node
    tracker: Tracker
    layouts: dict[Node, Any]

    def __getitem__(self, name: str) -> Any:
        return arguments(self.node).get(name)

    @property
    def x(self) -> Node:
        return operands(self.node)[0]

    @property
    def rank(self) -> int:
        return len(shape_of(self.node))

    def layout(self, source: Node) -> Layout:
        """A stored tensor that is used as a value has channels too: its last dimension that is not 1."""
        if source.op == "get_attr":
            dims = [dim for dim, size in enumerate(shape_of(source)) if size > 1]
            return {dim: self.tracker.slot(source, dim) for dim in dims[-1:]}
        return self.layouts[source]

    def dim(self, name: str = "dim", rank: int | None = None) -> int:
        return self[name] % (rank or len(shape_of(self.x)) or 1)

    def dims(self, name: str) -> list[int]:
        """The input's dimensions that an argument names; all of them if it names none."""
        rank, given = len(shape_of(self.x)), self[name]
        return [dim % (rank or 1) for dim in ([given] if isinstance(given, int) else given or range(rank))]

    def without(self, source: Node, dims: Iterable[int]) -> Layout:
        """The source's layout, with the dimensions that this operator needs whole frozen."""
        layout = dict(self.layout(source))
        for dim in dims:
            self.tracker.freeze(layout.pop(dim, None), describe(self.node))
        return layout

    def channels(self, dim: int) -> Labels:
        """The labels of the input's channels; frozen ones if it has none."""
        labels = self.layout(self.x).get(dim)
        if labels is None:
            labels = self.tracker.fresh(shape_of(self.x)[dim])
            self.tracker.freeze(labels, INPUT)
        return labels

    def meet(self, sources: Iterable[tuple[Node, Layout]], dims: Iterable[int]) -> Layout:
        """Join what the sources, broadcast against the output, have at each of its `dims`."""
        result: Layout = {}
        sources = list(sources)
        for dim in dims:
            found, uniform, rigid = [], [], False
            for source, layout in sources:
                own = dim - self.rank + len(shape_of(source))
                if own >= 0 and shape_of(source)[own] > 1:
                    if (labels := layout.get(own)) is not None:
                        found.append(labels)
                    elif own in layout:
                        uniform.append(source)
                    else:
                        rigid = True
            for labels in found[1:]:
                self.tracker.join(found[0], labels)
            if found:
                self._fit(uniform, found[0])
            if found and rigid:
                self.tracker.freeze(found[0], f"{describe(self.node)}, whose other operand is fixed")
            elif found or not rigid:
                result[dim] = found[0] if found else None
        return result

    def _fit(self, uniform: list[Node], labels: Labels) -> None:
        """A tensor that is the same all along fits any width, but just one: what shares it is joined."""
        size, sources = len(labels), list(uniform)
        for source in sources:  # grows as it goes
            self.tracker.join(self.tracker.fitted.setdefault((source, size), labels), labels)
            for x in operands(source):
                layout = self.layouts[x]
                if x not in sources and any(layout[d] is None and shape_of(x)[d] == size for d in layout):
                    sources.append(x)

    def mark(self, name: str, labels: Labels | None) -> None:
        if labels is not None:
            self.tracker.marks[name].append(labels)

    def spells_out(self, layout: Layout) -> Layout:
        """Note that the operator was told these sizes. Whether they follow a cut is found by trying one."""
        self.tracker.sized += [(module_of(self.node), x) for x in layout.values() if x is not None]
        return layout

    def work(self, multiplies: float, along: Iterable[Labels | None]) -> None:
        dimensions = [labels for labels in along if labels is not None]
        self.tracker.products.append(Product(2 * multiplies, self.node.meta["modules"], dimensions))

    def attach(self, labels: Labels, *names: str) -> None:
        """Join the labels with vectors that hold a value for each channel."""
        for name in names:
            if (vector := self[name]) is not None:
                own = self.layout(vector).get(0) if len(shape_of(vector)) == 1 else None
                if own is None:
                    self.tracker.freeze(labels, f"the {name} of {describe(self.node)}")
                else:
                    self.tracker.join(labels, own)


# A rule returns its output's layout, a list of them for several outputs, or None if it does not apply.
RuleTable = dict[Callable[[Step], Any], str]  # rule -> the names of its operators
