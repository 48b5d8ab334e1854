"""Channel tracking: every channel has a label, and labels that must go together are joined."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from torch.fx import Node

Labels = np.ndarray
# A tensor's labelled dimensions. None marks one that is the same all along, and so fits any width.
Layout = dict[int, Labels | None]


@dataclass(frozen=True)
class Product:
    """A matrix product's work, which shrinks with each of some labelled dimensions."""

    flops: float
    modules: list[str]  # those that it ran in
    dimensions: list[Labels]


@dataclass
class Tracker:
    slots: dict[tuple[str, int], Labels] = field(default_factory=dict)  # (stored tensor, dimension)
    writers: list[tuple[str, str, Labels]] = field(default_factory=list)  # layer, its kind, its outputs
    readers: list[tuple[str, Labels]] = field(default_factory=list)  # layer, its input channels
    frozen: list[tuple[str, Labels]] = field(default_factory=list)  # reason
    marks: dict[str, list[Labels]] = field(default_factory=lambda: defaultdict(list))
    sized: list[tuple[str, Labels]] = field(default_factory=list)  # a module that spells out this size
    products: list[Product] = field(default_factory=list)
    fitted: dict[tuple[Node, int], Labels] = field(default_factory=dict)  # (uniform tensor, size)
    _parent: list[int] = field(default_factory=list)

    def fresh(self, count: int) -> Labels:
        start = len(self._parent)
        self._parent.extend(range(start, start + count))
        return np.arange(start, start + count)

    def _root(self, label: int) -> int:
        parent = self._parent
        while parent[label] != label:
            parent[label] = parent[parent[label]]
            label = parent[label]
        return label

    def join(self, first: Labels, second: Labels) -> None:
        if first is not second:
            for a, b in zip(first.ravel().tolist(), second.ravel().tolist(), strict=True):
                a, b = self._root(a), self._root(b)
                self._parent[max(a, b)] = min(a, b)

    def couple(self, labels: Labels, parts: int) -> Labels:
        """Join the same position in each of `parts` equal parts, so they stay equal. Returns the first."""
        first, *rest = np.split(labels, parts)
        for part in rest:
            self.join(first, part)
        return first

    def roots(self) -> np.ndarray:
        """Each label's representative."""
        roots = np.array(self._parent, dtype=int)
        while not np.array_equal(roots, deeper := roots[roots]):
            roots = deeper
        return roots

    def freeze(self, labels: Labels | None, reason: str) -> None:
        if labels is not None:
            self.frozen.append((reason, labels))

    def slot(self, tensor: Node, dim: int) -> Labels:
        """The labels of one dimension of a weight. A weight that is computed cannot be cut."""
        if tensor.op != "get_attr":
            labels = self.fresh(shape_of(tensor)[dim])
            self.freeze(labels, f"a weight computed by {describe(tensor)}")
            return labels
        key = (str(tensor.target), dim)
        if key not in self.slots:
            self.slots[key] = self.fresh(shape_of(tensor)[dim])
        return self.slots[key]


def shape_of(node: Node) -> tuple[int, ...]:
    return node.meta["shape"]


def module_of(node: Node) -> str:
    """The innermost module that ran the node."""
    return node.meta["modules"][-1]


def describe(node: Node) -> str:
    name = node.meta["address"].split(":")[1] or getattr(node.target, "__name__", str(node.target))
    return f"{name} in {module_of(node) or 'the model'}"
