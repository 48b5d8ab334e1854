"""From a captured graph to a `Network` for one sample. Each of PyTorch's operators has a method here."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from halka.backends.litert import products
from halka.backends.litert.layout import Builder, Value, channels_last
from halka.backends.litert.network import Array, Grid, Port, constant
from halka.backends.litert.windows import Window, as_image, image_of, padded, slide
from halka.errors import ExportError
from halka.graph import StaticModel, call, named_outputs, tensors_of
from halka.graph.calls import Inputs
from halka.graph.integer import AVERAGES, MAXIMA, RESHAPES, IntegerGraph, Kind, name_of
from halka.graph.lift import batch_norm_factors
from halka.graph.rules import arguments

_ACTIVATIONS = {(0, math.inf): "RELU", (0, 6): "RELU6"}
_ELEMENTWISE = {"sigmoid": "LOGISTIC", "tanh": "TANH", "hardswish": "HARD_SWISH"}
_MOST_AXES = 4
_FUSED = "fusedActivationFunction"


class Traced:
    """A model's graph, with each node's result on one sample."""

    def __init__(self, model: StaticModel, sample: Inputs) -> None:
        self.model, self.graph, self.inputs = model, IntegerGraph(model), tensors_of(sample)
        self.output_names = list(named_outputs(call(model, sample)))
        interpreter = fx.Interpreter(model, garbage_collect_values=False, graph=model.captured_graph)
        interpreter.run(*(self.inputs[name].clone() for name in model.size_limits))
        self.results = interpreter.env


class Lowering:
    """`grids` are by address, and a float file has none. The inputs in `moved` have their channels last.

    Attributes:
        values: the activations that the file holds, by their nodes.
    """

    def __init__(self, traced: Traced, grids: Mapping[str, Grid], moved: Collection[str]) -> None:
        self._traced, self._graph, self._grids = traced, traced.graph, grids
        self._builder, self.values = Builder(), dict[Node, Value]()
        self.network, fused = self._builder.network, set[Node]()
        for node, kind in self._graph.kinds.items():
            if kind is None:
                self.values[node] = self._input(node, moved)
            elif node not in fused:
                chain = [node]
                while following := self._graph.fused_into(chain[-1]):
                    chain.append(following)
                fused.update(chain)
                self.values[chain[-1]] = self._lowered(chain)
        for name, node in zip(traced.output_names, self._graph.outputs, strict=True):
            self._output(name, self.values[node])

    def _input(self, node: Node, moved: Collection[str]) -> Value:
        name, shape = node.meta["address"].removeprefix("input:"), self._shape(node)
        order = channels_last(len(shape)) if name in moved else range(len(shape))
        array = Array(tuple(shape[axis] for axis in order), self._grid(node))
        self.network.inputs.append(Port(name, array, name in moved))
        return Value.of(array, shape, order)

    def _output(self, name: str, value: Value) -> None:
        rank = len(value.shape)
        moved = value.lies_in(channels_last(rank)) and not value.lies_in(range(rank))
        order = channels_last(rank) if moved else range(rank)
        array = self._builder.arranged(value, order, value.shape_in(order))
        taken = any(port.array is array for port in (*self.network.inputs, *self.network.outputs))
        self.network.outputs.append(Port(name, self._builder.reshaped(array, array.shape, taken), moved))

    def _lowered(self, chain: list[Node]) -> Value:
        node, kind = chain[0], self._graph.kinds[chain[0]]
        value, grid = self.values[self._graph.sources(node)[0]], self._grid(chain[-1])
        try:
            if kind not in (Kind.LAYER, Kind.AFFINE, Kind.COMBINES):
                return _METHODS[name_of(node)](self, node, value, grid)
            options = {}
            if self._graph.kinds[node := chain[-1]] is Kind.CLAMPS:
                options[_FUSED], chain = self._activation(node), chain[:-1]
            node = chain[0]
            if kind is Kind.AFFINE:
                gain, offset = self._factors(chain)
                return products.affine(self._builder, value, gain, offset, grid, **options)
            return (self._layer if kind is Kind.LAYER else self._combined)(node, value, grid, **options)
        except NotImplementedError as why:
            name = name_of(node) or "the layer"
            raise ExportError(
                f"An all-integer file cannot hold {name} ({self._graph.place_of(node)}): {why}."
            ) from None

    def _grid(self, node: Node) -> Grid | None:
        return self._grids.get(node.meta["address"])

    def _shape(self, node: Node) -> tuple[int, ...]:
        result = self._traced.results[node]
        return tuple((result if isinstance(result, Tensor) else result[0]).shape)

    def _arguments(self, node: Node) -> dict[str, Any]:
        return dict(fx.node.map_arg(arguments(node), self._traced.results.__getitem__))

    def _called(self, node: Node, x: Tensor) -> Tensor:
        """The node's operator, with `x` for its activation."""
        source, results, function = self._graph.sources(node)[0], self._traced.results, node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: x if n is source else results[n])
        return function(*args, **kwargs)  # type: ignore[operator]

    def _layer(self, node: Node, value: Value, grid: Grid | None, **options: Any) -> Value:
        layer = self._traced.model.get_submodule(str(node.target))
        if hasattr(layer, "in_features"):
            result = products.linear(self._builder, value, products.Weights.of(layer), grid, **options)
        elif len(value.shape) != len(layer.kernel_size) + 2:  # type: ignore[arg-type]
            raise NotImplementedError("its input has no batch axis")
        else:
            result = products.convolution(self._builder, value, layer, self._shape(node), grid, **options)
        self.network.operators[-1].layer = str(node.target)
        return result

    def _matmul(self, node: Node, value: Value, grid: Grid | None) -> Value:
        if (matrix := self._arguments(node)["other"]).ndim != 2:
            raise NotImplementedError("its constant is no matrix")
        return products.linear(self._builder, value, products.Weights(matrix.T, None), grid)

    def _factors(self, chain: list[Node]) -> tuple[Tensor, Tensor]:
        """The gain and the offset of all its steps together."""
        gain, offset = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
        for node in chain:
            given, name = self._arguments(node), name_of(node)
            if given.get("rounding_mode") or given.get("training"):
                raise NotImplementedError("it is no constant factor and offset")
            if name == "batch_norm":
                shape = (-1, *[1] * (node.meta["rank"] - 2))
                factor, shift = batch_norm_factors(node, self._traced.results.__getitem__)
                factor, shift = factor.view(shape), shift.view(shape)
            else:
                shift, at_one = (self._called(node, _filled(self._shape(node), x)) for x in (0, 1))
                factor = at_one - shift
            gain, offset = gain * factor, offset * factor + shift
        if not (gain.isfinite().all() and offset.isfinite().all()):
            raise NotImplementedError("its constant is infinite")
        return gain, offset

    def _activation(self, node: Node) -> str:
        ends = self._called(node, torch.tensor([-math.inf, math.inf])).tolist()
        if tuple(ends) not in _ACTIVATIONS:
            raise NotImplementedError("of the clamps, only ReLU and ReLU6 have a kernel")
        return _ACTIVATIONS[tuple(ends)]

    def _combined(self, node: Node, _: Value, grid: Grid | None, **options: Any) -> Value:
        shape, given = self._shape(node), [self.values[x] for x in node.args[:2]]  # type: ignore[index]
        both = [Value(x.array, x.places[(None,) * (len(shape) - x.places.ndim)]) for x in given]
        order, rank = self._layout(max(both, key=lambda x: x.array.size))
        inputs = [self._builder.arranged(x, order, x.shape_in(order, rank)) for x in both]
        if math.prod(stored := torch.broadcast_shapes(*(x.shape for x in inputs))) != math.prod(shape):
            raise NotImplementedError("both its operands are expanded")
        output = self._builder.add(name_of(node).upper(), inputs, stored, grid, **options)
        return Value.of(output, shape, order)

    def _layout(self, value: Value) -> tuple[Sequence[int], int]:
        if len(value.shape) > _MOST_AXES:
            raise NotImplementedError(f"it has more than {_MOST_AXES} axes")
        order, rank = value.layout()
        return order, min(rank, _MOST_AXES)

    def _in_any_layout(self, value: Value) -> tuple[Array, Sequence[int], list[int]]:
        """An array, its order, and where it has each of the model's axes."""
        order, rank = self._layout(value)
        axes = [rank - len(order) + list(order).index(axis) for axis in range(len(order))]
        return self._builder.arranged(value, order, value.shape_in(order, rank)), order, axes

    def _elementwise(self, node: Node, value: Value, grid: Grid | None) -> Value:
        kind = _ELEMENTWISE.get(name_of(node)) or self._activation(node)
        return Value(self._builder.add(kind, [value.array], value.array.shape, grid), value.places)

    def _hardsigmoid(self, node: Node, value: Value, grid: Grid | None) -> Value:
        """In int8 its grid ends at 0 and 1, and so does the clamping."""
        sixth, half = torch.tensor(1 / 6), torch.tensor(1 / 2)
        if grid is None:
            value = products.affine(self._builder, value, 6 * sixth, 6 * half, None, **{_FUSED: "RELU6"})
        return products.affine(self._builder, value, sixth, half * bool(grid), grid)

    def _softmax(self, node: Node, value: Value, grid: Grid | None) -> Value:
        (order, rank), last = self._layout(value), self._arguments(node)["dim"] % len(value.shape)
        order = [*(axis for axis in order if axis != last), last]
        array = self._builder.arranged(value, order, value.shape_in(order, rank))
        return Value.of(
            self._builder.add("SOFTMAX", [array], array.shape, grid, beta=1.0), value.shape, order
        )

    def _reshape(self, node: Node, value: Value, _: Grid | None) -> Value:
        if not self._traced.results[node].is_floating_point():
            raise NotImplementedError("it gives no floats")
        if name_of(node) in ("to", "getitem"):
            return value
        if name_of(node) in ("permute", "transpose", "swapaxes", "movedim", "t"):
            return self._builder.moved(value, lambda places: self._called(node, places.clone()))
        return self._builder.moved(value, lambda places: places.reshape(self._shape(node)))

    def _expand(self, node: Node, value: Value, _: Grid | None) -> Value:
        """The kernels that combine two activations broadcast by themselves."""
        if any(self._graph.kinds.get(user) is not Kind.COMBINES for user in node.users):
            raise NotImplementedError(
                "only what is added to an activation, or multiplies one, can be expanded"
            )
        return value

    def _reduce(self, node: Node, value: Value, grid: Grid | None) -> Value:
        given, name, rank = self._arguments(node), name_of(node), len(value.shape)
        if "other" in given:
            raise NotImplementedError("it compares with a constant")
        dims = range(-int(name[-2]), 0) if "pool" in name else given.get("dim")
        dims = {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
        array, order, axes = self._in_any_layout(value)
        reduced = sorted(axes[dim] for dim in dims)
        kind, grid = ("REDUCE_MAX", array.grid) if "max" in name else ("MEAN", grid)
        shape = [1 if axis in reduced else size for axis, size in enumerate(array.shape)]
        output = self._builder.add(kind, [array, constant(reduced)], shape, grid, keepDims=True)
        kept = Value.of(output, [1 if dim in dims else size for dim, size in enumerate(value.shape)], order)
        return Value(output, kept.places.reshape(self._shape(node)))

    def _pool(self, node: Node, value: Value, grid: Grid | None) -> Value:
        given, shape, rank = self._arguments(node), self._shape(node), int(name_of(node)[-2])
        if len(shape) == rank + 1:  # its first axis is pooled like channels
            value, shape = Value(value.array, value.places[None]), (1, *shape)
        sides, outputs = value.shape[2:], shape[2:]
        if "output_size" in given:
            if any(side % count for side, count in zip(sides, outputs, strict=True)):
                raise NotImplementedError(f"{list(sides)} is no multiple of {list(outputs)}")
            given["kernel_size"] = [side // count for side, count in zip(sides, outputs, strict=True)]
        kernel, stride, padding, dilation = (
            (list(given.get(key) or usual) * rank)[:rank]
            for key, usual in (
                ("kernel_size", ()),
                ("stride", given["kernel_size"]),
                ("padding", [0]),
                ("dilation", [1]),
            )
        )
        if max(dilation) > 1 or given.get("divisor_override"):
            raise NotImplementedError("LiteRT's pools have no dilation and no divisor")
        if self._graph.kinds[node] is Kind.COMPUTES:
            return self._reduce(node, value, grid)
        kind = "MAX_POOL_2D" if "max" in name_of(node) else "AVERAGE_POOL_2D"
        window = Window.of(kernel, stride, dilation, [(size, size) for size in padding])
        counts_zeros = any(padding) and given.get("count_include_pad", False)
        result = slide(self._builder, kind, value, window, shape, value.array.grid, (), counts_zeros)
        return Value(result.array, result.places.reshape(self._shape(node)))

    def _resize(self, node: Node, value: Value, grid: Grid | None) -> Value:
        given, shape = self._arguments(node), self._shape(node)
        pairs = zip(value.shape[2:], given.get("scale_factors") or (), strict=False)
        if any((side * factor) % 1 for side, factor in pairs):
            raise NotImplementedError("its factor gives no whole size")
        corners = bool(given["align_corners"])
        inputs = [image_of(self._builder, value), constant(shape[2:])]
        options = {"alignCorners": corners, "halfPixelCenters": not corners}
        output = self._builder.add("RESIZE_BILINEAR", inputs, as_image(shape), grid, **options)
        return Value.of(output, shape, channels_last(4))

    def _pad(self, node: Node, value: Value, _: Grid | None) -> Value:
        given, rank = self._arguments(node), len(value.shape)
        sides, fill = [*given["pad"], *[0] * (2 * rank - len(given["pad"]))], given["value"] or 0
        padding = list(zip(sides[::2], sides[1::2], strict=True))[::-1]
        users = [user for user in node.users if user in self._graph.kinds or user.op == "output"]
        lowest = fill == -math.inf and all(name_of(user) in MAXIMA.split() for user in users)
        if given["mode"] not in ("constant", "reflect") or min(sides) < 0 or (fill and not lowest):
            raise NotImplementedError("LiteRT pads with zeros or by reflection")
        if not any(sides):
            return value
        if given["mode"] == "constant" and not any(sides[-4:]) and all(map(self._is_convolution, users)):
            return value._replace(zeros=padding[2:])
        array, order, axes = self._in_any_layout(value)
        stored = [padding[axes.index(at)] if at in axes else (0, 0) for at in range(len(array.shape))]
        if given["mode"] == "constant":
            return Value.of(padded(self._builder, array, stored, lowest), self._shape(node), order)
        shape = [size + sum(each) for size, each in zip(array.shape, stored, strict=True)]
        output = self._builder.add("MIRROR_PAD", [array, constant(stored)], shape, array.grid, mode="REFLECT")
        return Value.of(output, self._shape(node), order)

    def _is_convolution(self, node: Node) -> bool:
        is_layer = self._graph.kinds.get(node) is Kind.LAYER
        return is_layer and hasattr(self._traced.model.get_submodule(str(node.target)), "kernel_size")

    def _slice(self, node: Node, value: Value, _: Grid | None) -> Value:
        given = self._arguments(node)
        dim = given["dim"] % len(value.shape)
        along = torch.arange(value.shape[dim]).view(-1, *[1] * (len(value.shape) - 1 - dim))
        taken = self._called(node, along.expand(value.shape)).unique().tolist()
        if not taken or taken[-1] - taken[0] + 1 != len(taken):
            raise NotImplementedError("it has a step, or is empty")
        if len(taken) < value.shape[dim]:
            array, order, axes = self._in_any_layout(value)
            starts, sizes = [0] * len(array.shape), list(array.shape)
            starts[axes[dim]], sizes[axes[dim]] = taken[0], len(taken)
            output = self._builder.add("SLICE", [array, constant(starts), constant(sizes)], sizes, array.grid)
            value = Value.of(output, [*value.shape[:dim], len(taken), *value.shape[dim + 1 :]], order)
        return Value(value.array, value.places.reshape(self._shape(node)))

    def _concatenate(self, node: Node, _: Value, grid: Grid | None) -> Value:
        parts, shape = [self.values[x] for x in node.args[0]], self._shape(node)  # type: ignore[index, union-attr]
        order, rank = self._layout(max(parts, key=lambda x: x.array.size))
        inputs = [self._builder.arranged(x, order, x.shape_in(order, rank)) for x in parts]
        axis = rank - len(order) + list(order).index(self._arguments(node)["dim"] % len(shape))
        arrays = [self._builder.on_grid(x, grid) for x in inputs]
        while len(arrays) > 1:  # the Micro kernel takes ten inputs
            first, arrays = arrays[:10], arrays[10:]
            stored = list(first[0].shape)
            stored[axis] = sum(x.shape[axis] for x in first)
            arrays.insert(0, self._builder.add("CONCATENATION", first, stored, grid, axis=axis))
        return Value.of(arrays[0], shape, order)


def _filled(shape: Sequence[int], value: float) -> Tensor:
    return torch.full(shape, value, dtype=torch.float64)


_METHODS: dict[str, Callable[[Lowering, Node, Value, Grid | None], Value]] = {
    name: method
    for names, method in {
        RESHAPES: Lowering._reshape,
        f"{AVERAGES} {MAXIMA}": Lowering._pool,
        f"relu relu6 hardtanh clamp clamp_min {' '.join(_ELEMENTWISE)}": Lowering._elementwise,
        "mean amax max": Lowering._reduce,
        "slice select narrow": Lowering._slice,
        "cat concat concatenate": Lowering._concatenate,
        "expand expand_as": Lowering._expand,
        "matmul": Lowering._matmul,
        "hardsigmoid": Lowering._hardsigmoid,
        "softmax": Lowering._softmax,
        "upsample_bilinear2d": Lowering._resize,
        "pad": Lowering._pad,
    }.items()
    for name in names.split()
}


def lower(traced: Traced, grids: Mapping[str, Grid]) -> Lowering:
    """An input has its channels last if that saves operators. A model may have them last already."""
    names = [name for name, x in traced.inputs.items() if x.ndim > 2]
    tried = (
        Lowering(traced, grids, [name for name, move in zip(names, moves, strict=True) if move])
        for moves in (
            product((False, True), repeat=len(names))
            if len(names) < 4
            else [[False] * len(names), [True] * len(names)]
        )
    )
    return min(tried, key=lambda x: (x.network.counts.get("TRANSPOSE", 0), len(x.network.operators)))
