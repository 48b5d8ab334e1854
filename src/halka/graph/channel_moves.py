"""Channel rules for operators that rearrange, join, split or pick from tensors."""

import math
from collections.abc import Iterable

import numpy as np

from halka.graph.channel_step import INPUT, RuleTable, Step
from halka.graph.labels import Layout, shape_of
from halka.graph.rules import arguments, operator_name


def _permute(s: Step) -> Layout:
    order = list(range(s.rank))
    if s["dims"] is not None:
        order = [dim % s.rank for dim in s["dims"]]
    elif s["source"] is not None:
        source, destination = s.dims("source"), s.dims("destination")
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


def _unit_axis(s: Step, dims: list[int]) -> int:
    """Which of the dimensions that channels were split into to follow: one not needed whole at once."""
    needed = {
        arguments(user)["dim"] % s.rank
        for user in s.node.users
        if operator_name(user) in ("select", "unbind", "softmax")
    }
    return next((axis for axis in reversed(range(len(dims) - 1)) if dims[axis] not in needed), len(dims) - 1)


def _reshape(s: Step) -> Layout:
    before, after, layout, result = shape_of(s.x), shape_of(s.node), s.layout(s.x), {}
    if math.prod(before) != math.prod(after) or 0 in before:  # a view as another dtype
        return s.without(s.x, range(len(before)))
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
                axis = _unit_axis(s, new)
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
        s.spells_out(dict(enumerate([*parts, labels])))
    return [layout | {dim: part} for part in parts]


def _glu(s: Step) -> Layout:
    return s.layout(s.x) | {s.dim(): s.tracker.couple(s.channels(s.dim()), 2)}


def _pixel_shuffle(s: Step) -> Layout:
    """Each run of factor² channels becomes one channel's pixels, so the run goes whole."""
    layout, dim = s.without(s.x, [s.rank - 2, s.rank - 1]), s.rank - 3
    if (labels := layout.get(dim)) is None:
        return layout
    runs = labels.reshape(-1, s["upscale_factor"] ** 2)
    s.tracker.join(runs, np.broadcast_to(runs[:, :1], runs.shape))
    return layout | {dim: runs[:, 0]}


def _pixel_unshuffle(s: Step) -> Layout:
    layout, dim = s.without(s.x, [s.rank - 2, s.rank - 1]), s.rank - 3
    labels = layout.get(dim)
    return layout if labels is None else layout | {dim: labels.repeat(s["downscale_factor"] ** 2)}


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


MOVES: RuleTable = {
    _permute: "permute transpose swapaxes movedim moveaxis t mT",
    _reshape: "view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze",
    _concatenate: "cat concat concatenate",
    _stack: "stack",
    _split: "chunk split split_with_sizes",
    _glu: "glu",
    _pixel_shuffle: "pixel_shuffle",
    _pixel_unshuffle: "pixel_unshuffle",
    _repeat: "repeat",
    _repeat_interleave: "repeat_interleave",
    _index: "index",
}
