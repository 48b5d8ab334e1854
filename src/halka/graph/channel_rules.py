"""What each ATen operator does to a channel axis. An operator that is not in `RULES` freezes its inputs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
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
        sources = [(source, layout) for source, layout in sources]
        for dim in dims:
            found, rigid = [], False
            for source, layout in sources:
                own = dim - self.rank + len(shape_of(source))
                if own >= 0 and shape_of(source)[own] > 1:
                    rigid |= own not in layout
                    found += [] if layout.get(own) is None else [layout[own]]
            for labels in found[1:]:
                self.tracker.join(found[0], labels)  # type: ignore[arg-type]
            if found and rigid:
                self.tracker.freeze(found[0], f"{describe(self.node)}, whose other operand is fixed")
            elif found or not rigid:
                result[dim] = found[0] if found else None
        return result

    def mark(self, name: str, labels: Labels | None) -> None:
        if labels is not None:
            self.tracker.marks[name].append(labels)

    def spells_out(self, layout: Layout) -> Layout:
        """Note that the operator was told these sizes. Whether they follow a cut is found by trying one."""
        self.tracker.sized += [(module_of(self.node), x) for x in layout.values() if x is not None]
        return layout

    def work(self, multiplies: float, *layouts: Iterable[Labels | None]) -> None:
        dimensions = [labels for layout in layouts for labels in layout if labels is not None]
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


def _layer(weight: Node) -> str:
    return str(weight.target).rpartition(".")[0]


def _linear(s: Step) -> Layout:
    t, weight, last = s.tracker, s["weight"], s.rank - 1
    inputs, outputs = s.channels(last), t.slot(weight, 0)
    t.join(inputs, t.slot(weight, 1))
    s.attach(outputs, "bias")
    if weight.op == "get_attr":
        t.readers.append((str(weight.target), inputs))
        t.writers.append((_layer(weight) or str(weight.target), "linear", outputs))
    s.work(math.prod(shape_of(s.node)) * len(inputs), [inputs, outputs])
    return s.layout(s.x) | {last: outputs}


def _convolution(s: Step) -> Layout:
    t, weight, groups = s.tracker, s["weight"], s["groups"]
    transposed = "transpose" in str(s.node.target)
    dim = s.rank - len(shape_of(weight)) + 1
    layout, inputs = s.without(s.x, range(dim + 1, s.rank)), s.channels(dim)
    whole, part = t.slot(weight, 0), t.slot(weight, 1)
    multiplies = math.prod(shape_of(s.x if transposed else s.node)) * math.prod(shape_of(weight)[1:])
    if groups == len(inputs) > 1:  # depthwise: each output follows its one input
        outputs = inputs.repeat(shape_of(s.node)[dim] // groups)
        t.join(whole, inputs if transposed else outputs)
        s.work(multiplies, [outputs])
    else:
        outputs = np.tile(part, groups) if transposed else whole
        t.join(whole if transposed else np.tile(part, groups), inputs)
        t.couple(whole, groups)
        if weight.op == "get_attr":
            t.readers.append((str(weight.target), inputs))
            t.writers.append((_layer(weight) or str(weight.target), "conv", outputs))
        s.work(multiplies, [inputs, outputs])
    s.attach(outputs, "bias")
    return layout | {dim: outputs}


def _embedding(s: Step) -> Layout:
    weight, t = s["weight"], s.tracker
    s.without(s["indices"], range(s.rank))
    t.freeze(t.slot(weight, 0), describe(s.node))
    t.writers.append((_layer(weight), "embedding", t.slot(weight, 1)))
    return {s.rank - 1: t.slot(weight, 1)}


def _channel_norm(s: Step) -> Layout:
    layout, channels = s.without(s.x, range(2, s.rank)), s.channels(1)
    s.attach(channels, "weight", "bias", "running_mean", "running_var")
    if s["num_groups"] is not None:
        s.tracker.couple(channels, s["num_groups"])
        s.mark("mixed", channels)
    return layout | {1: channels}


def _layer_norm(s: Step) -> Layout:
    if len(s["normalized_shape"]) > 1:
        return s.without(s.x, range(s.rank - len(s["normalized_shape"]), s.rank))
    channels = s.channels(s.rank - 1)
    s.attach(channels, "weight", "bias")
    s.mark("mixed", channels)
    s.spells_out({0: channels})
    return s.layout(s.x)


def _prelu(s: Step) -> Layout:
    if shape_of(s["weight"]) != (1,):
        s.attach(s.channels(1), "weight")
    return s.layout(s.x)


def _pointwise(s: Step) -> Layout:
    return s.meet([(source, s.layout(source)) for source in operands(s.node)], range(s.rank))


def _unchanged(s: Step) -> Layout:
    return s.layout(s.x)


def _filled(s: Step) -> Layout:
    return dict.fromkeys(range(s.rank))


def _expand(s: Step) -> Layout:
    return s.spells_out(s.meet([(s.x, s.layout(s.x))], range(s.rank)))


def _spatial(count: int) -> Callable[[Step], Layout]:
    return lambda s: s.without(s.x, range(s.rank - count, s.rank))


def _pad(s: Step) -> Layout:
    return s.without(s.x, {s.rank - 1 - index // 2 for index, size in enumerate(s["pad"]) if size != 0})


def _dims(s: Step, name: str) -> list[int]:
    rank, given = len(shape_of(s.x)), s[name]
    return [dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank))]


def _along(name: str) -> Callable[[Step], Layout]:
    return lambda s: s.without(s.x, _dims(s, name))


def _slice(s: Step) -> Layout:
    whole = not s["start"] and s["step"] == 1 and (s["end"] is None or s["end"] == 2**63 - 1)
    return s.without(s.x, [] if whole else [s.dim()])


def _closed_up(layout: Layout, gone: list[int]) -> Layout:
    return {dim - sum(other < dim for other in gone): x for dim, x in layout.items() if dim not in gone}


def _select(s: Step) -> Layout:
    return _closed_up(s.without(s.x, [s.dim()]), [s.dim()])


def _reduce(s: Step) -> Layout:
    layout, dims = s.layout(s.x), _dims(s, "dim")
    for dim in dims:
        s.mark("mixed", layout.get(dim))
    return (
        {dim: x for dim, x in layout.items() if dim not in dims} if s["keepdim"] else _closed_up(layout, dims)
    )


def _extreme(s: Step) -> Any:
    """max and min: of two tensors, of all values, or along a dimension with the indices beside it."""
    return (
        _pointwise(s)
        if s["other"] is not None
        else {}
        if s["dim"] is None and not _reduce(s)
        else [_reduce(s)] * 2
    )


def _permute(s: Step) -> Layout:
    order = list(range(s.rank))
    if s["dims"] is not None:
        order = [dim % s.rank for dim in s["dims"]]
    elif s["source"] is not None:
        source, destination = _dims(s, "source"), _dims(s, "destination")
        order = [dim for dim in order if dim not in source]
        for place, dim in sorted(zip(destination, source, strict=True)):
            order.insert(place, dim)
    else:
        a, b = (s.dim("dim0"), s.dim("dim1")) if s["dim0"] is not None else (s.rank - 1, max(0, s.rank - 2))
        order[a], order[b] = order[b], order[a]
    return {order.index(dim): labels for dim, labels in s.layout(s.x).items()}


def _matching_runs(before: tuple[int, ...], after: tuple[int, ...]) -> Iterable[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements in two shapes. Sizes of 1 are in none."""
    left, right = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (before, after))
    while left and right:
        old, new = [left.pop(0)], [right.pop(0)]
        while (a := math.prod(before[dim] for dim in old)) != (b := math.prod(after[dim] for dim in new)):
            old.append(left.pop(0)) if a < b else new.append(right.pop(0))
        yield old, new


def _reshape(s: Step) -> Layout:
    before, after, layout, result = shape_of(s.x), shape_of(s.node), s.layout(s.x), {}
    if math.prod(before) != math.prod(after) or 0 in before:  # a view as another dtype
        return s.without(s.x, range(len(before))) and {}
    for old, new in _matching_runs(before, after):
        labelled = [dim for dim in old if layout.get(dim) is not None]
        if len(old) == len(new) == 1 and old[0] in layout:
            result[new[0]] = layout[old[0]]
        elif len(labelled) > 1:
            s.without(s.x, labelled)
        elif labelled:
            spread = layout[labelled[0]].reshape([-1 if dim == labelled[0] else 1 for dim in old])  # type: ignore[union-attr]
            grid = np.broadcast_to(spread, [before[dim] for dim in old]).reshape([after[dim] for dim in new])
            lines = [np.moveaxis(grid, axis, 0).reshape(size, -1) for axis, size in enumerate(grid.shape)]
            axis = next((axis for axis, line in enumerate(lines) if (line == line[:, :1]).all()), None)
            if axis is None:  # [heads × width] -> [..., heads, width]: whole heads are what can go
                axis = len(new) - 2
                s.tracker.join(lines[axis], np.broadcast_to(lines[axis][:, :1], lines[axis].shape))
                s.mark("split", lines[axis][:, 0])
            result[new[axis]] = lines[axis][:, 0]
    return s.spells_out(result) if s["size"] or s["shape"] or s["sizes"] else result


def _concatenate(s: Step) -> Layout:
    sources = [source for source in s["tensors"] if 0 not in shape_of(source)]
    dim = s.dim(rank=s.rank)
    result = s.meet([(x, s.layout(x)) for x in sources], (d for d in range(s.rank) if d != dim))
    parts = [s.layout(source).get(dim) for source in sources]
    if any(part is not None for part in parts):
        fixed = (s.tracker.fresh(shape_of(source)[dim]) for source in sources)
        filled = [spare if part is None else part for part, spare in zip(parts, fixed, strict=True)]
        for part, labels in zip(parts, filled, strict=True):
            s.tracker.freeze(labels if part is None else None, INPUT)
        result[dim] = np.concatenate(filled)
    return result


def _stack(s: Step) -> Layout:
    dim, layouts = s.dim(rank=s.rank), [s.layout(source) for source in s["tensors"]]
    shared = set.intersection(*({d for d, x in layout.items() if x is not None} for layout in layouts))
    for source, layout in zip(s["tensors"], layouts, strict=True):
        s.without(source, layout.keys() - shared)
        for own in shared:
            s.tracker.join(layouts[0][own], layout[own])  # type: ignore[arg-type]
    return {own + (own >= dim): layouts[0][own] for own in shared}


def _split(s: Step) -> list[Layout]:
    layout, dim = s.layout(s.x), s.dim()
    sizes, labels = [shape[dim] for shape in s.node.meta["shapes"]], layout.get(dim)
    if labels is None:
        return [layout] * len(sizes)
    if s["split_sizes"] is None:  # into equal parts, which have to stay equal
        if len(set(sizes)) > 1:
            return [s.without(s.x, [dim])] * len(sizes)
        s.tracker.couple(labels, len(sizes))
    parts = np.split(labels, np.cumsum(sizes)[:-1])
    if s["chunks"] is None:
        s.spells_out(dict(enumerate(parts)))
    return [layout | {dim: part} for part in parts]


def _glu(s: Step) -> Layout:
    return s.layout(s.x) | {s.dim(): s.tracker.couple(s.channels(s.dim()), 2)}


def _repeat(s: Step) -> Layout:
    added = s.rank - len(shape_of(s.x))
    layout = s.without(s.x, [dim for dim, times in enumerate(s["repeats"][added:]) if times != 1])
    return {dim + added: labels for dim, labels in layout.items()}


def _repeat_interleave(s: Step) -> Layout | None:
    if not isinstance(s["repeats"], int) or s["dim"] is None:
        return None
    layout, labels = s.layout(s.x), s.layout(s.x).get(s.dim())
    return layout if labels is None else layout | {s.dim(): labels.repeat(s["repeats"])}


def _index(s: Step) -> Layout | None:
    if len(s["indices"]) > 1:
        return None
    s.without(s["indices"][0], range(s.rank))
    return {dim + s.rank - len(shape_of(s.x)): labels for dim, labels in s.without(s.x, [0]).items()}


def _batched_product(s: Step, sources: list[Node], multiplies: float, heads: dict[Node, Layout]) -> Layout:
    """Only the batch dimensions of a product of two activations can be cut. Those are attention heads."""
    layouts = [
        heads.get(x) or s.without(x, range(max(0, len(shape_of(x)) - 2), len(shape_of(x)))) for x in sources
    ]
    result = s.meet(zip(sources, layouts, strict=True), range(s.rank - 2))
    for labels in result.values():
        s.mark("attention", labels)
    s.work(multiplies, result.values())
    return result


def _matmul(s: Step) -> Layout:
    return _batched_product(s, list(s.node.args[:2]), math.prod(shape_of(s.node)) * shape_of(s.x)[-1], {})  # type: ignore[arg-type]


def _attention(s: Step) -> Layout:
    query, key, heads = s["query"], s["key"], {}
    for source in (key, s["value"]) if s["enable_gqa"] else ():
        layout = s.without(source, (s.rank - 2, s.rank - 1))
        if (labels := layout.get(s.rank - 3)) is not None:
            heads[source] = layout | {s.rank - 3: labels.repeat(shape_of(query)[-3] // len(labels))}
    multiplies = (math.prod(shape_of(query)) + math.prod(shape_of(s.node))) * shape_of(key)[-2]
    if s["enable_gqa"] and shape_of(key)[-3] == 1:
        heads = {}
    return _batched_product(s, operands(s.node), multiplies, heads)


def _item(s: Step) -> Layout:
    layouts = s.layouts[s.node.args[0]]  # type: ignore[index]
    return layouts[s.node.args[1]] if isinstance(layouts, list) else {}  # type: ignore[index]


_NAMES: dict[Callable[[Step], Any], str] = {
    _linear: "linear",
    _convolution: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    _embedding: "embedding",
    _channel_norm: "batch_norm instance_norm group_norm",
    _layer_norm: "layer_norm rms_norm",
    _prelu: "prelu",
    _pointwise: (
        "add sub rsub mul div pow neg abs exp log log1p sqrt rsqrt square reciprocal erf sin cos sign clamp "
        "clamp_min clamp_max clip maximum minimum where masked_fill addcmul lerp nan_to_num eq ne gt ge lt le "
        "relu relu6 leaky_relu elu selu celu gelu silu mish softplus sigmoid tanh hardtanh hardsigmoid "
        "hardswish threshold log_sigmoid softshrink hardshrink isinf isnan logical_not bitwise_not"
    ),
    _unchanged: "clone contiguous detach alias to _to_copy type_as lift_fresh_copy",
    _filled: "zeros ones full new_zeros new_ones new_full zeros_like ones_like full_like",
    _expand: "expand expand_as",
    **{
        _spatial(count): " ".join(
            f"{name}{count}d"
            for name in (
                *("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_nearest", "_upsample_nearest_exact"),
                *("upsample_linear", "upsample_bilinear", "upsample_bicubic", "upsample_trilinear"),
            )
        )
        for count in (1, 2, 3)
    },
    lambda s: [s.without(s.x, range(2, len(shape_of(s.x))))] * 2: (
        "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"
    ),
    _pad: "pad constant_pad_nd",
    _along("dim"): "softmax log_softmax cumsum narrow",
    _along("dims"): "roll flip",
    _slice: "slice",
    _select: "select",
    lambda s: [_select(s)] * len(s.node.meta["shapes"]): "unbind",
    _reduce: "mean sum var std amax amin linalg_vector_norm",
    _extreme: "max min",
    _permute: "permute transpose swapaxes movedim moveaxis t mT",
    _reshape: "view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze",
    _concatenate: "cat concat concatenate",
    _stack: "stack",
    _split: "chunk split split_with_sizes",
    _glu: "glu",
    _repeat: "repeat",
    _repeat_interleave: "repeat_interleave",
    _index: "index",
    _matmul: "matmul bmm mm",
    _attention: "scaled_dot_product_attention",
    _item: "getitem",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
