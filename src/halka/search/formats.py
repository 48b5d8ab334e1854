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
    by_row: bool = False  # one scale for each row, where the name alone would mean groups

    @property
    def asked(self) -> str | Format:
        return Format(self.weights) if self.by_row else self.weights

    def grid(self, target: Target, role: str) -> Format:
        return target.weight_format(self.asked, role, self.activations)

    @property
    def dense(self) -> "Option":
        return self._replace(structure="", zeros=0.0)

    @property
    def is_narrow(self) -> bool:
        return Format(self.weights).bits < 8


# Narrow weights are widened when the file is opened, so they save bytes and take int8's time.
_STATIC = [Option(f"int{bits}", "static") for bits in (8, 7, 6, 5, 4, 3)]
_DYNAMIC = [Option(f"int{bits}", "dynamic") for bits in (8, 6, 4)]
_FLOAT = [Option("int8"), Option("int6"), Option("fp16")]
_STORED = [*(Option(f"int{bits}") for bits in (8, 6, 5, 4, 3, 2)), Option("fp16")]

_USUAL = {
    "linear": [*_STATIC, *_DYNAMIC, *_FLOAT],
    "conv": [*_STATIC, *_FLOAT],
    "depthwise": [*_STATIC[:3], *_FLOAT],
    "embedding": _STORED,
    "other": _STORED,
}
_FP32 = Option("fp32")
_XNNPACK = {
    "linear": [_DYNAMIC[0], Option("int4", "dynamic"), Option("int4", "dynamic", by_row=True), _FP32],
    "conv": [_STATIC[0], _FP32],
    "depthwise": [_STATIC[0], _FP32],
    "embedding": [Option(name) for name in ("int8", "int4", "int2", "fp16")],
    "other": [_STORED[0], _FP32],
}


def options_for(target: Target) -> dict[str, list[Option]]:
    """By a layer's role. The first is that of the int8 recipe."""
    return _XNNPACK if target.xnnpack else _USUAL


AMOUNTS = (0.5, 0.65, 0.75, 0.85, 0.92)
# For a target that skips zeros: by role and structure, the options that gain from it. Integer kernels skip
# words of four inputs, which a convolution's blocks do not line up with.
SPARSE = {
    "linear": {"1x4": [_STATIC[0], _DYNAMIC[0]], "weights": _FLOAT[:1]},
    "conv": {"weights": _FLOAT[:1]},
}
