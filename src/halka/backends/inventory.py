"""`Inventory`: what a file for a microcontroller costs, and which layers' widths those costs follow."""

from typing import NamedTuple

FIXED = ""  # in place of a layer, for the activations that no layer's width sets


class LayerCosts(NamedTuple):
    multiplications: int
    weight_bytes: int
    output_bytes: int  # of the file, for the biases and the scales
    memory_bytes: int  # that the runtime keeps for its outputs all the time


class Inventory(NamedTuple):
    """Of a model in int8. The totals are exact, and hold more than the parts.

    Attributes:
        alive: for each operator, the bytes of the activations that are in memory while it runs, by the layer
            whose outputs they are in proportion to.
    """

    multiplications: int
    bytes: int
    memory: int
    layers: dict[str, LayerCosts]
    alive: list[dict[str, float]]
