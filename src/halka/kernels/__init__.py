"""CPU kernels for compressed layers, compiled when they are first used. docs/kernels.md describes them."""

from halka.kernels.operators import fake_quantize, is_watched, product, tell_slow, unannounced
from halka.kernels.parts import Parts, describe

__all__ = ["Parts", "describe", "fake_quantize", "is_watched", "product", "tell_slow", "unannounced"]
