"""CPU kernels for compressed layers, compiled when they are first used. docs/pytorch.md describes them."""

from halka.kernels.operators import (
    chosen,
    fake_quantize,
    forget,
    is_watched,
    product,
    slow_text,
    tell_slow,
    unannounced,
)
from halka.kernels.parts import Parts, describe

__all__ = [
    "Parts",
    "chosen",
    "describe",
    "fake_quantize",
    "forget",
    "is_watched",
    "product",
    "slow_text",
    "tell_slow",
    "unannounced",
]
