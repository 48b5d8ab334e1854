"""Convolutions and pools. LiteRT pads them in one way, "SAME", and any other takes an operator of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from halka.backends.litert.layout import Builder, Padding, Value, channels_last
from halka.backends.litert.network import Array, Grid, constant

_LOWEST = np.finfo(np.float32).min


class Window(NamedTuple):
    """For height and width. In one dimension, the height is 1."""

    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Padding

    @classmethod
    def of(
        cls, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int], padding: Padding
    ) -> Self:
        extra = 2 - len(kernel)
        kernel, stride, dilation = ((1,) * extra + tuple(each) for each in (kernel, stride, dilation))
        return cls(kernel, stride, dilation, [(0, 0)] * extra + [*padding])

    def needed(self, sides: Sequence[int], outputs: Sequence[int]) -> list[tuple[int, int]]:
        """The padding that windows really reach, which after the last may be less or more than was asked."""
        return [
            (before, max(0, (count - 1) * stride + (size - 1) * gap + 1 - side - before))
            for size, stride, gap, (before, _), side, count in zip(*self, sides, outputs, strict=True)
        ]

    def is_same(self, sides: Sequence[int], outputs: Sequence[int]) -> bool:
        totals = self._replace(padding=[(0, 0)] * 2).needed(sides, outputs)
        counts = [-(-side // stride) for side, stride in zip(sides, self.stride, strict=True)]
        return counts == list(outputs) and [x // 2 for _, x in totals] == [x for x, _ in self.padding]


def as_image(shape: Sequence[int]) -> tuple[int, ...]:
    """[batch, channels, *sides] -> [batch, height, width, channels]."""
    return (shape[0], *[1] * (4 - len(shape)), *shape[2:], shape[1])


def image_of(builder: Builder, value: Value) -> Array:
    return builder.arranged(value, channels_last(len(value.shape)), as_image(value.shape))


def padded(builder: Builder, array: Array, padding: Padding, lowest: bool = False) -> Array:
    """With zeros, or with a value that no maximum picks."""
    shape = [size + sum(sides) for size, sides in zip(array.shape, padding, strict=True)]
    if not lowest:
        return builder.add("PAD", [array, constant(padding)], shape, array.grid)
    fill = constant([-128], np.int8, grid=array.grid) if array.grid else constant([_LOWEST], np.float32)
    return builder.add("PADV2", [array, constant(padding), fill], shape, array.grid)


def slide(
    builder: Builder,
    kind: str,
    value: Value,
    window: Window,
    shape: Sequence[int],
    grid: Grid | None,
    constants: Sequence[Array] = (),
    counts_zeros: bool = False,
    **options: Any,
) -> Value:
    """An operator that gives `shape`. An average that `counts_zeros` divides by those of the padding too."""
    image, result = image_of(builder, value), as_image(shape)
    sides, outputs = image.shape[1:3], result[1:3]
    needed = window.needed(sides, outputs)
    same = any(map(any, needed)) and window.is_same(sides, outputs) and not counts_zeros
    if any(map(any, needed)) and not same:
        if kind == "AVERAGE_POOL_2D" and not (counts_zeros and np.less_equal(needed, window.padding).all()):
            raise NotImplementedError("its windows at the edges are cut short in a way that LiteRT's are not")
        image = padded(builder, image, [(0, 0), *needed, (0, 0)], lowest=kind == "MAX_POOL_2D")
    options |= {
        "padding": "SAME" if same else "VALID",
        "strideH": window.stride[0],
        "strideW": window.stride[1],
    }
    if constants:
        options |= {"dilationHFactor": window.dilation[0], "dilationWFactor": window.dilation[1]}
    else:
        options |= {"filterHeight": window.kernel[0], "filterWidth": window.kernel[1]}
    output = builder.add(kind, [image, *constants], result, grid, **options)
    return Value.of(output, shape, channels_last(len(shape)))
