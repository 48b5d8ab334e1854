"""The number formats that a search chooses among."""

from typing import Literal, NamedTuple

from halka.numerics import Format
from halka.spec import Target


class Option(NamedTuple):
    """One layer's settings in a quantize step. Without activations, it computes in float."""

    weights: str
    activations: Literal["static", "dynamic"] | None = None

    def grid(self, target: Target, role: str) -> Format:
        return target.weight_format(self.weights, role, self.activations)

    @property
    def compute(self) -> str:
        return "blocked" if self == _BLOCKED else self.activations or "float"

    @property
    def is_narrow(self) -> bool:
        return Format(self.weights).bits < 8


_BLOCKED = Option("int4", "dynamic")
# Narrow weights are widened when the file is opened, so they save bytes and take int8's time.
_STATIC = [Option(f"int{bits}", "static") for bits in (8, 7, 6, 5, 4, 3)]
_FLOAT = [Option("int8"), Option("int6"), Option("fp16")]
_STORED = [*(Option(f"int{bits}") for bits in (8, 6, 5, 4, 3, 2)), Option("fp16")]

# By a layer's role. The first is that of the int8 recipe.
OPTIONS = {
    "linear": [*_STATIC, Option("int8", "dynamic"), Option("int6", "dynamic"), _BLOCKED, *_FLOAT],
    "conv": [*_STATIC, *_FLOAT],
    "depthwise": [*_STATIC[:3], *_FLOAT],
    "embedding": _STORED,
    "other": _STORED,
}
