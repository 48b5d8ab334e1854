"""The number formats, and the zeros, that a search chooses among."""

from typing import Literal, NamedTuple

from halka.numerics import Format
from halka.spec import Target


class Option(NamedTuple):
    """One layer's settings in a quantize step, and its zeros. Without activations, it computes in float."""

    weights: str
    activations: Literal["static", "dynamic"] | None = None
    structure: str = ""
    zeros: float = 0.0

    def grid(self, target: Target, role: str) -> Format:
        return target.weight_format(self.weights, role, self.activations)

    @property
    def dense(self) -> "Option":
        return Option(self.weights, self.activations)

    @property
    def is_narrow(self) -> bool:
        return Format(self.weights).bits < 8


# Narrow weights are widened when the file is opened, so they save bytes and take int8's time.
_STATIC = [Option(f"int{bits}", "static") for bits in (8, 7, 6, 5, 4, 3)]
_DYNAMIC = [Option(f"int{bits}", "dynamic") for bits in (8, 6, 4)]
_FLOAT = [Option("int8"), Option("int6"), Option("fp16")]
_STORED = [*(Option(f"int{bits}") for bits in (8, 6, 5, 4, 3, 2)), Option("fp16")]

# By a layer's role. The first is that of the int8 recipe.
OPTIONS = {
    "linear": [*_STATIC, *_DYNAMIC, *_FLOAT],
    "conv": [*_STATIC, *_FLOAT],
    "depthwise": [*_STATIC[:3], *_FLOAT],
    "embedding": _STORED,
    "other": _STORED,
}

AMOUNTS = (0.5, 0.65, 0.75, 0.85, 0.92)
# For a target that skips zeros: by role and structure, the options that gain from it. Integer kernels skip
# words of four inputs, which a convolution's blocks do not line up with.
SPARSE = {
    "linear": {"1x4": [_STATIC[0], _DYNAMIC[0]], "weights": _FLOAT[:1]},
    "conv": {"weights": _FLOAT[:1]},
}
