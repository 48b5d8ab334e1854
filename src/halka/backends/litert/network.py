"""`Network`: the tensors and operators of a .tflite file, and what they cost."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from halka.backends.inventory import FIXED, LayerCosts

PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
# For each output of a product. The file has a bias and two scales, and the arena a multiplier and a shift.
_IN_THE_FILE, _IN_THE_ARENA = 12, 8
# The rest of what the arena keeps, with 64-bit pointers: for the interpreter, an operator, and a tensor.
_KEPT, _FOR_AN_OPERATOR, _FOR_A_TENSOR = 1100, 150, 24


class Grid(NamedTuple):
    """A value is (code − zero_point) × scale."""

    scale: float
    zero_point: int

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(values / np.float32(self.scale)) + self.zero_point, -128, 127).astype(np.int8)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.float32) - self.zero_point) * np.float32(self.scale)


@dataclass(eq=False)
class Array:
    """A tensor of the file: an activation, or with `data` a constant.

    Attributes:
        grid: None in float, and for a constant that has `scales`, one for each index along `axis`.
    """

    shape: tuple[int, ...]
    grid: Grid | None = None
    data: np.ndarray | None = None
    scales: np.ndarray | None = None
    axis: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int8 if self.grid else np.float32) if self.data is None else self.data.dtype


def constant(values: Any, dtype: type = np.int32, **more: Any) -> Array:
    data: np.ndarray = np.ascontiguousarray(values, dtype)
    return Array(data.shape, data=data, **more)


@dataclass(eq=False)
class Operator:
    """`kind` and `options` have the schema's names. `layer` is the model's, if the operator is one."""

    kind: str
    inputs: list[Array]
    output: Array
    options: dict[str, Any] = field(default_factory=dict)
    layer: str = ""

    @property
    def multiplications(self) -> int:
        if self.kind in PRODUCTS:
            return self.output.size * self.inputs[1].size // self.output.shape[-1]
        return self.output.size * (self.kind == "MUL")


class Port(NamedTuple):
    """An input or an output. If it has its `channels_last`, the model has them second."""

    name: str
    array: Array
    channels_last: bool = False

    @property
    def model_shape(self) -> tuple[int, ...]:
        shape = self.array.shape
        return (shape[0], shape[-1], *shape[1:-1]) if self.channels_last else shape

    def encode(self, values: np.ndarray) -> np.ndarray:
        values = np.moveaxis(values, 1, -1) if self.channels_last else values
        return np.ascontiguousarray(self.array.grid.encode(values) if self.array.grid else values)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        values = self.array.grid.decode(codes) if self.array.grid else codes
        return np.moveaxis(values, -1, 1) if self.channels_last else values


@dataclass
class Network:
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)

    @property
    def arrays(self) -> list[Array]:
        """In the file's order."""
        used = (array for each in self.operators for array in (*each.inputs, each.output))
        return list(dict.fromkeys([*(port.array for port in self.inputs), *used]))

    @property
    def multiplications(self) -> int:
        return sum(each.multiplications for each in self.operators)

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(each.kind for each in self.operators).most_common())

    def alive(self) -> list[list[Array]]:
        """For each operator, the activations that are in memory while it runs."""
        last = {array: at for at, each in enumerate(self.operators) for array in each.inputs}
        last |= {port.array: len(self.operators) for port in self.outputs}
        found, now = [], [port.array for port in self.inputs]
        for at, each in enumerate(self.operators):
            found.append(now := [*(array for array in now if last.get(array, 0) >= at), each.output])
        return found

    def peak(self) -> tuple[int, int]:
        """The most bytes of activations that are alive together, and the position of that operator."""
        sizes = [sum(x.size * x.dtype.itemsize for x in each) for each in self.alive()]
        return max(sizes), sizes.index(max(sizes))

    def estimated_arena(self) -> int:
        outputs = sum(each.output.shape[-1] for each in self.operators if each.kind in PRODUCTS)
        kept = _KEPT + _FOR_AN_OPERATOR * len(self.operators) + _FOR_A_TENSOR * len(self.arrays)
        return self.peak()[0] + kept + _IN_THE_ARENA * outputs

    def layer_costs(self) -> dict[str, LayerCosts]:
        return {
            each.layer: LayerCosts(
                each.multiplications,
                each.inputs[1].size,
                _IN_THE_FILE * each.output.shape[-1],
                _IN_THE_ARENA * each.output.shape[-1],
            )
            for each in self.operators
            if each.layer
        }

    def alive_by_layer(self) -> list[dict[str, float]]:
        """As an `Inventory` has it."""
        shares: dict[Array, dict[str, float]] = {port.array: {FIXED: 1} for port in self.inputs}

        def bytes_of(arrays: list[Array]) -> dict[str, float]:
            total: dict[str, float] = {}
            for array in arrays:
                for layer, share in shares[array].items():
                    total[layer] = total.get(layer, 0) + share * array.size
            return total

        for each in self.operators:
            read = [array for array in each.inputs if array.data is None]
            if each.kind != "CONCATENATION":  # the operands of an addition have one width
                read = [max(read, key=lambda array: array.size)]
            parts = {each.layer: 1.0} if each.layer else bytes_of(read)
            shares[each.output] = {layer: part / sum(parts.values()) for layer, part in parts.items()}
        return list(map(bytes_of, self.alive()))
