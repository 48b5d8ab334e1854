"""What each format's name stands for."""

from dataclasses import dataclass
from typing import Literal

from halka.errors import RecipeError

Kind = Literal["int", "float", "codebook"]


@dataclass(frozen=True)
class FloatLayout:
    """A sign bit, then `exponent` bits, then `mantissa` bits.

    `specials` says which patterns are not numbers: the whole top exponent ("ieee": infinity and NaN),
    only the pattern of all ones ("nan"), or none.
    """

    exponent: int
    mantissa: int
    specials: Literal["ieee", "nan", "none"] = "ieee"

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def bias(self) -> int:
        return (1 << (self.exponent - 1)) - 1

    @property
    def largest_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa, "nan": 1, "none": 0}[self.specials]
        return (1 << (self.bits - 1)) - 1 - reserved

    @property
    def largest(self) -> float:
        return self.magnitude(self.largest_code)

    def magnitude(self, code: int) -> float:
        """The value of a finite pattern whose sign bit is clear."""
        field, fraction = divmod(code, 1 << self.mantissa)
        return ((field > 0) + fraction / (1 << self.mantissa)) * 2.0 ** (max(field, 1) - self.bias)


_NAMED_FLOATS = {
    "fp32": FloatLayout(8, 23),
    "tf32": FloatLayout(8, 10),
    "fp16": FloatLayout(5, 10),
    "bf16": FloatLayout(8, 7),
    "fp8_e4m3": FloatLayout(4, 3, "nan"),
    "fp8_e5m2": FloatLayout(5, 2),
    "fp6_e2m3": FloatLayout(2, 3, "none"),
    "fp6_e3m2": FloatLayout(3, 2, "none"),
    "fp4_e2m1": FloatLayout(2, 1, "none"),
}
_ALIASES = {
    **{f"e{layout.exponent}m{layout.mantissa}": name for name, layout in _NAMED_FLOATS.items()},
    "fp8": "fp8_e4m3",
    "fp4": "fp4_e2m1",
    "pow2": "pow2_4",
    "kmeans": "kmeans4",
}

FLOATS = _NAMED_FLOATS | {f"e{e}m{m}": FloatLayout(e, m) for e in range(2, 9) for m in range(24)}
KIND_AND_BITS: dict[str, tuple[Kind, int]] = {
    **{f"int{bits}": ("int", bits) for bits in (*range(2, 9), 16)},
    **{name: ("float", layout.bits) for name, layout in FLOATS.items()},
    **{f"pow2_{bits}": ("codebook", bits) for bits in range(2, 9)},
    **{f"kmeans{bits}": ("codebook", bits) for bits in range(1, 9)},
    "nf4": ("codebook", 4),
}


def canonical_name(name: object) -> str:
    spelled = str(name).strip().lower()
    spelled = _ALIASES.get(spelled, spelled)
    if spelled not in KIND_AND_BITS:
        raise RecipeError(
            f"Unknown format {name!r}. Choose from int2 to int8, int16, {', '.join(_NAMED_FLOATS)}, "
            "e<E>m<M> (2 to 8 exponent bits, 0 to 23 mantissa bits), nf4, pow2_2 to pow2_8, "
            "and kmeans1 to kmeans8."
        )
    return spelled
