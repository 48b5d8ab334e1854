"""Where an activation's elements lie in memory, and the operators that put them where a kernel wants them.

LiteRT's kernels have their channels last. A reshape or a transpose in the model costs nothing by itself: it
only changes the map from the model's indices to the memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halka.backends.litert.network import Array, Grid, Network, Operator, constant

Order = Sequence[int]  # the model's axes, from the outermost in memory to the innermost
Padding = Sequence[tuple[int, int]]  # before and after each axis


class Value(NamedTuple):
    """An activation.

    Attributes:
        places: in the shape that the model sees, each element's offset in `array`.
        zeros: on the sides of an image, which the convolution that reads it is still to add.
    """

    array: Array
    places: Tensor
    zeros: Padding = ()

    @classmethod
    def of(cls, array: Array, shape: Sequence[int], order: Order) -> "Value":
        """The model sees `shape`, and its axes lie in `order`."""
        places = torch.arange(array.size).view([shape[axis] for axis in order])
        return cls(array, places.permute([list(order).index(axis) for axis in range(len(shape))]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.places.shape)

    def lies_in(self, order: Order) -> bool:
        return _is_ascending(self.places.permute(list(order)).flatten())

    def shape_in(self, order: Order, rank: int = 0) -> tuple[int, ...]:
        """With leading axes of one, up to `rank`."""
        return (1,) * (rank - len(order)) + tuple(self.shape[axis] for axis in order)

    def layout(self) -> tuple[Order, int]:
        """For a kernel that takes any: the order and the rank that need the least work."""
        rank, most = self.places.ndim, max(self.places.ndim, len(self.array.shape))
        by_stride = sorted(range(rank), key=lambda axis: -self.places.stride()[axis])
        orders = [list(range(rank)), channels_last(rank), by_stride]
        best = max(orders, key=lambda x: (self.lies_in(x), self.shape_in(x, most) == self.array.shape))
        return best, most if self.shape_in(best, most) == self.array.shape else rank


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1] if rank > 2 else list(range(rank))


class Builder:
    def __init__(self) -> None:
        self.network = Network()
        self._arranged: dict[tuple[Array, bytes, tuple[int, ...]], Array] = {}

    def add(
        self, kind: str, inputs: list[Array], shape: Sequence[int], grid: Grid | None, **options: Any
    ) -> Array:
        self.network.operators.append(Operator(kind, inputs, output := Array(tuple(shape), grid), options))
        return output

    def arranged(self, value: Value, order: Order, shape: Sequence[int]) -> Array:
        """An array of `shape` that has the value's axes in `order`."""
        array, wanted = value.array, value.places.permute(list(order)).flatten()
        if (key := (array, wanted.numpy().tobytes(), tuple(shape))) not in self._arranged:
            if (found := _transposition(wanted)) is None:
                return self.arranged(self.contiguous(value), order, shape)
            sizes, moves = found
            if moves != sorted(moves):
                sizes, moves = _in_the_shape(array.shape, sizes, moves)
                inputs = [self.reshaped(array, sizes), constant(moves)]
                array = self.add("TRANSPOSE", inputs, [sizes[axis] for axis in moves], array.grid)
            self._arranged[key] = self.reshaped(array, shape)
        return self._arranged[key]

    def contiguous(self, value: Value) -> Value:
        order = range(value.places.ndim)
        return Value.of(self.arranged(value, order, value.shape), value.shape, order)

    def moved(self, value: Value, move: Any) -> Value:
        """After `move`, which reshapes or transposes. One more transpose must be able to undo them all."""
        if _transposition((places := move(value.places)).flatten()) is None:
            places = move((value := self.contiguous(value)).places)
        return Value(value.array, places)

    def reshaped(self, array: Array, shape: Sequence[int], copy: bool = False) -> Array:
        if tuple(shape) == array.shape and not copy:
            return array
        return self.add("RESHAPE", [array, constant(shape)], shape, array.grid)

    def on_grid(self, array: Array, grid: Grid | None) -> Array:
        return array if array.grid == grid else self.add("QUANTIZE", [array], array.shape, grid)


def _is_ascending(places: Tensor) -> bool:
    return torch.equal(places, torch.arange(len(places)))


def _transposition(places: Tensor) -> tuple[list[int], list[int]] | None:
    """A shape, and the permutation of its axes that reads the memory at `places`, if there is one."""
    axes, rest = list[tuple[int, int]](), places  # the size and the stride of each, from the outermost
    while len(rest) > 1:
        even = rest == rest[1] * torch.arange(len(rest))
        size = len(rest) if even.all() else int(even.int().argmin())
        if size < 2:
            return None
        axes.insert(0, (size, int(rest[1])))
        rest = rest[::size]
    stored = sorted(axes, key=lambda axis: -axis[1])
    sizes, moves = [size for size, _ in stored], list(map(stored.index, axes))
    if not axes:
        return sizes, moves
    whole = torch.Size(sizes).numel() == len(places) and len(set(moves)) == len(moves)
    same = whole and torch.equal(torch.arange(len(places)).view(sizes).permute(moves).flatten(), places)
    return (sizes, moves) if same else None


def _in_the_shape(shape: Sequence[int], sizes: list[int], moves: list[int]) -> tuple[list[int], list[int]]:
    """The same transposition of an array of `shape`, which saves a reshape, if its axes are fine enough."""
    leading = next((at for at, size in enumerate(shape) if size > 1), 0)
    groups, at = list[list[int]](), leading
    for size in sizes:
        groups.append([])
        while at < len(shape) and (size > 1 or shape[at] == 1):
            if size % shape[at]:
                return sizes, moves
            groups[-1].append(at)
            size, at = size // shape[at], at + 1
    return list(shape), [*range(leading), *(axis for move in moves for axis in groups[move])]
