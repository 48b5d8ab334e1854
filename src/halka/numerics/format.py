"""`Format`: which numbers exist, and how many values share a scale."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from halka.errors import RecipeError
from halka.numerics.names import KIND_AND_BITS, Kind, canonical_name

_CHOICES = {
    "symmetric": (True, False),
    "granularity": ("tensor", "channel", "group", "token"),
    "rounding": ("nearest", "truncate", "stochastic"),
    "scale_dtype": ("fp32", "fp16", "bf16"),
}


@dataclass(frozen=True)
class Format:
    """A number format, before any scale is fitted.

    Args:
        name: "int2" to "int8", "int16"; "fp32", "tf32", "fp16", "bf16", "fp8_e4m3", "fp8_e5m2",
            "fp6_e2m3", "fp6_e3m2", "fp4_e2m1", any "e<E>m<M>"; "nf4", "pow2_<bits>", "kmeans<bits>".
        symmetric: False gives an integer grid a zero point.
        granularity: what shares a scale: the "tensor", a row ("channel" or "token"), or a "group".
        group_size: columns in a group. Giving it makes the granularity "group".
        rounding: "nearest" (ties to even), "truncate" (toward zero) or "stochastic".
        limit: the largest magnitude of a symmetric integer code, if less than the bits allow.
        scale_dtype: how scales are stored, "fp32", "fp16" or "bf16".
    """

    name: str = "int8"
    _: KW_ONLY
    symmetric: bool = True
    granularity: str = "channel"
    group_size: int | None = None
    rounding: str = "nearest"
    limit: int | None = None
    scale_dtype: str = "fp32"

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", canonical_name(self.name))
        if self.group_size is not None and self.granularity == "channel":
            object.__setattr__(self, "granularity", "group")
        for option, choices in _CHOICES.items():
            if (value := getattr(self, option)) not in choices:
                raise RecipeError(f"Unknown {option} {value!r}. Choose from {', '.join(map(str, choices))}.")
        if not self.symmetric and self.kind != "int":
            raise RecipeError(
                f"{self.name} has no zero point. Only int2 to int8 and int16 can be asymmetric."
            )
        self._check_groups()
        self._check_limit()

    def _check_groups(self) -> None:
        if self.group_size is None and self.granularity != "group":
            return
        if self.granularity != "group":
            raise RecipeError(f"group_size goes with granularity 'group', not {self.granularity!r}.")
        if type(self.group_size) is not int or self.group_size < 1:
            raise RecipeError(
                f"Groups need a positive whole group_size, such as 32, not {self.group_size!r}."
            )
        if not self.scaled:
            raise RecipeError(
                f"{self.name} is a plain cast with no scales. group_size goes with integers, codebooks, "
                "and floats of 8 bits or fewer."
            )

    def _check_limit(self) -> None:
        if self.limit is None:
            return
        if self.kind != "int" or not self.symmetric:
            raise RecipeError("limit goes only with symmetric integers (int2 to int8, int16).")
        top = (1 << (self.bits - 1)) - 1
        if type(self.limit) is not int or not 1 <= self.limit <= top:
            raise RecipeError(
                f"The limit of {self.name} is a whole number from 1 to {top}, not {self.limit!r}."
            )

    @property
    def kind(self) -> Kind:
        return KIND_AND_BITS[self.name][0]

    @property
    def bits(self) -> int:
        return KIND_AND_BITS[self.name][1]

    @property
    def code_range(self) -> tuple[int, int]:
        """The lowest and highest code. A float's code is its bit pattern, and a codebook's an index."""
        if self.kind == "int" and self.symmetric:
            top = self.limit or (1 << (self.bits - 1)) - 1
            return -top, top
        return 0, (1 << self.bits) - 1

    @property
    def scaled(self) -> bool:
        """False for floats wider than 8 bits, which are plain casts."""
        return self.kind != "float" or self.bits <= 8

    def to_dict(self) -> dict[str, Any]:
        """The name, and each option that differs from its default."""
        options = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        if self.group_size is not None:
            del options["granularity"]
        return {"name": self.name, **options}

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> "Format":
        known = [field.name for field in fields(cls)]
        if unknown := [key for key in options if key not in known]:
            raise RecipeError(f"A format has no option {unknown[0]!r}. Choose from {', '.join(known)}.")
        return cls(**options)

    def __str__(self) -> str:
        notes = {
            f"within ±{self.limit}": self.limit is not None,
            "asymmetric": not self.symmetric,
            f"per {self.granularity}": self.scaled and self.granularity in ("tensor", "token"),
            f"groups of {self.group_size}": self.group_size is not None,
            "truncated": self.rounding == "truncate",
            "stochastic rounding": self.rounding == "stochastic",
            f"{self.scale_dtype} scales": self.scaled and self.scale_dtype != "fp32",
        }
        return ", ".join([self.name, *(note for note, applies in notes.items() if applies)])


def as_format(format: Format | str) -> Format:
    return format if isinstance(format, Format) else Format(format)
