"""The steps of a recipe: their fields, and which of those go together."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from halka.errors import RecipeError
from halka.numerics import Format, Pattern, check_calibration
from halka.numerics.blocks import BLOCK_TYPES
from halka.spec.blocks import MIXES


def _format(value: object) -> str | Format:
    """A name stays a name, because the target decides which grid it means."""
    if isinstance(value, Mapping):
        try:
            return Format.from_dict(dict(value))
        except TypeError as error:
            raise ValueError(str(error)) from error
    if isinstance(value, str):
        Format(value)
    elif not isinstance(value, Format):
        raise ValueError(f"expected a format's name such as 'int8', or a Format, not {value!r}")
    return value


def _weights(value: object) -> str | Format:
    return value.lower() if isinstance(value, str) and value.lower() in BLOCK_TYPES else _format(value)


def _mix(value: object) -> str:
    if (name := str(value).lower()) not in MIXES:
        raise ValueError(f"expected one of {', '.join(MIXES)}")
    return name


def _calibration(value: Any) -> str | tuple[float, float]:
    value = tuple(value) if isinstance(value, list) else value
    check_calibration(value)
    return value if isinstance(value, str) else (float(value[0]), float(value[1]))


def _plain_format(value: str | Format) -> str | dict[str, Any]:
    return value if isinstance(value, str) else {"name": value.name, **value.to_dict()}


FormatField = Annotated[str | Format, PlainValidator(_format), PlainSerializer(_plain_format)]
WeightsField = Annotated[str | Format, PlainValidator(_weights), PlainSerializer(_plain_format)]
Calibration = Annotated[
    str | tuple[float, float], PlainValidator(_calibration), PlainSerializer(lambda value: value)
]
Selectors = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def refuse_first(problems: Mapping[str, object]) -> None:
    """Each message is given with whether it applies."""
    if problem := next((message for message, found in problems.items() if found), None):
        raise ValueError(problem)


class Settings(Strict):
    """How one layer is quantized. docs/recipes.md explains each field."""

    weights: WeightsField = "int8"
    activations: Literal["dynamic", "static"] | None = None
    activation_format: FormatField = "int8"
    calibration: Calibration = "mse"
    method: Literal["gptq", "round"] = "gptq"
    equalize: bool = True
    bias_correction: bool = True
    max_error: Annotated[float, Field(gt=0)] | Literal["auto"] | None = "auto"

    @property
    def needs_data(self) -> bool:
        return self.activations == "static" and isinstance(self.calibration, str)


class Override(Settings):
    """The fields that are given replace the step's, for the layers selected."""

    layers: Selectors


class QuantizeStep(Settings):
    layers: Selectors | None = None
    skip: Selectors = []
    overrides: list[Override] = []
    io: Literal["uint8", "int8"] | None = None
    samples: Count | None = None
    mix: Annotated[str, PlainValidator(_mix)] | None = None
    pad: list[Literal["neurons", "features"]] | None = None
    tune: NonNegativeInt | list[NonNegativeInt] | None = None

    @model_validator(mode="before")
    @classmethod
    def _mix_as_weights(cls, fields: Any) -> Any:
        """A mix's name may stand for the weights, unless it is a type's too."""
        name = str(fields.get("weights")).lower() if isinstance(fields, Mapping) else ""
        if name in MIXES and name not in BLOCK_TYPES:
            return {key: value for key, value in fields.items() if key != "weights"} | {"mix": name}
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> "QuantizeStep":
        named = self.mix and any("weights" in x.model_fields_set for x in (self, *self.overrides))
        problems = {
            "8-bit inputs and outputs (io) need 'activations: static'": self.io
            and self.activations != "static",
            "a mix chooses the types, so leave out weights": named,
        }
        refuse_first(problems)
        return self

    def settings(self, overrides: Sequence[Override] = ()) -> Settings:
        """The step's settings with `overrides` applied in order."""
        fields = {name: getattr(self, name) for name in Settings.model_fields}
        for override in overrides:
            fields |= {name: getattr(override, name) for name in override.model_fields_set - {"layers"}}
        return Settings(**fields)

    @property
    def variants(self) -> list[Settings]:
        """The step's own settings, and each override's."""
        return [self.settings(), *(self.settings([override]) for override in self.overrides)]

    @property
    def needs_data(self) -> bool:
        return self.io is not None or any(settings.needs_data for settings in self.variants)


SHAPES = ("channels", "neurons", "heads", "layers")
Method = Literal["random", "magnitude", "l1", "l2", "activation", "taylor", "second-order", "wanda", "sweep"]


class PruneStep(Strict):
    """docs/recipes.md explains each field."""

    structure: Selectors = Field(["channels"], min_length=1)
    amount: Share | None = None
    keep_flops: Share | None = None
    method: Method | None = None
    spread: Literal["measured", "even", "global"] | None = None
    widths: dict[str, Count] = {}
    drop: Selectors = []
    zeros: dict[str, Share] = {}
    samples: Count | None = None
    repair: bool = True
    layers: Selectors | None = None
    skip: Selectors = []

    @property
    def explicit(self) -> bool:
        """Whether it names the shapes to cut, and not how much."""
        return bool(self.widths or self.drop)

    @property
    def shapes(self) -> list[str]:
        if self.explicit:
            return ["channels"] * bool(self.widths) + ["layers"] * bool(self.drop)
        return [name for name in self.structure if name in SHAPES]

    @property
    def patterns(self) -> list[Pattern]:
        return [Pattern.parse(name) for name in self.structure if name not in SHAPES]

    @property
    def needs_data(self) -> bool:
        return self.spread == "measured" or self.method not in (None, "random", "magnitude", "l1", "l2")

    @model_validator(mode="after")
    def _consistent(self) -> "PruneStep":
        if self.explicit:
            if self.zeros:
                raise ValueError("give zeros a step of their own, after that of widths and drop")
            if others := self.model_fields_set & {"structure", "amount", "keep_flops", "method", "spread"}:
                raise ValueError(f"widths and drop say what to cut, so leave out {', '.join(sorted(others))}")
            return self
        try:
            free = [pattern for pattern in self.patterns if pattern.keep is None]
        except RecipeError as error:
            raise ValueError(f"{error} The other structures are {', '.join(SHAPES)}") from None
        sized = self.amount is not None or self.keep_flops is not None
        fixed = {1 - pattern.keep / pattern.columns for pattern in self.patterns if pattern.keep}
        graded, method = bool(self.shapes or free), self.method
        problems = {
            "zeros needs one structure, such as 'weights' or '1x4'": self.zeros and (self.shapes or not free),
            "zeros says how much, so leave out amount, keep_flops and spread": self.zeros
            and (sized or self.spread),
            "give amount or keep_flops, not both": self.amount and self.keep_flops,
            "say how much to remove, with amount or keep_flops": graded and not (sized or self.zeros),
            "zeros remove no FLOPs, so they take amount": self.keep_flops and (free or not self.shapes),
            "N:M fixes the amount, so leave it out": not graded and self.amount not in (None, *fixed),
            "give one pattern of zeros at a time": len(self.patterns) > 1,
            f"'{method}' ranks single weights, not shapes": self.shapes and method in ("wanda", "sweep"),
            f"'{method}' ranks shapes, not zeros": self.patterns and method in ("activation", "taylor"),
            "spread 'global' is for zeros; use 'measured' or 'even'": self.shapes and self.spread == "global",
        }
        refuse_first(problems)
        return self


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(s|m|min|h)?\s*", value)):
        raise ValueError("expected seconds, or a time such as '90s', '30m' or '2h'")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[(match[2] or "s")[0]]


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[Positive | None, BeforeValidator(_seconds)]


class FinetuneStep(Strict):
    """docs/recipes.md explains each field."""

    steps: Count | None = None
    time_limit: Seconds = None
    pace: list[Count] = []
    loss: Literal["labels", "custom"] | None = None
    distill: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    hidden: bool = False
    retrain: bool = False
    lr: Positive | None = None
    batch_size: Count | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    prune: PruneStep | None = None
    rounds: Count = 3
    layers: Selectors | None = None
    skip: Selectors = []

    @property
    def needs_data(self) -> bool:
        return True

    @property
    def cuts_shapes(self) -> bool:
        return self.prune is not None and bool(self.prune.shapes)

    @model_validator(mode="after")
    def _consistent(self) -> "FinetuneStep":
        zeros = self.prune if self.prune and self.prune.patterns else None
        problems = {
            "pace counts the steps, so leave out steps, time_limit and prune": self.pace
            and (self.steps or self.time_limit or self.prune),
            "widths, drop and zeros belong in a prune step of their own": self.prune
            and (self.prune.explicit or self.prune.zeros),
            "with distill 0 there is nothing to learn from; give a loss": not self.distill and not self.loss,
            "hidden states need a teacher to distill from": self.hidden and not self.distill,
            "while training, prune either shapes or zeros": zeros and zeros.shapes,
            "gradual pruning ranks by magnitude": zeros and zeros.method not in (None, "magnitude", "l2"),
            "gradual pruning's spread is 'even' or 'global'": zeros and zeros.spread == "measured",
            "rounds are for pruning shapes": "rounds" in self.model_fields_set and not self.cuts_shapes,
            "each round needs a step": self.cuts_shapes and self.steps and self.steps < self.rounds,
        }
        refuse_first(problems)
        return self


class FactorStep(Strict):
    """docs/recipes.md explains each field."""

    ranks: dict[str, Count] = Field(min_length=1)
    rows: dict[str, Count] = {}
    samples: Count | None = None
    layers: Selectors | None = None
    skip: Selectors = []

    @property
    def needs_data(self) -> bool:
        return True

    @model_validator(mode="after")
    def _consistent(self) -> "FactorStep":
        refuse_first({"each name in rows needs one in ranks": self.rows.keys() - self.ranks.keys()})
        return self


class MergeStep(Strict):
    """docs/recipes.md explains each field."""

    keep: Share | Annotated[dict[str, Share], Field(min_length=1)]

    @property
    def needs_data(self) -> bool:
        return False


class ResizeStep(Strict):
    """docs/recipes.md explains each field."""

    size: Count
    crop: bool = False
    repair: bool = True
    samples: Count | None = None
    layers: Selectors | None = None
    skip: Selectors = []

    @property
    def needs_data(self) -> bool:
        return True


Reshaping = FactorStep | MergeStep | ResizeStep


class Step(Strict):
    """Has exactly one of its fields."""

    quantize: QuantizeStep | None = None
    prune: PruneStep | None = None
    finetune: FinetuneStep | None = None
    factor: FactorStep | None = None
    merge: MergeStep | None = None
    resize: ResizeStep | None = None

    @model_validator(mode="after")
    def _one_action(self) -> "Step":
        if sum(action is not None for _, action in self) != 1:
            raise ValueError(f"a step is either {' or '.join(Step.model_fields)}, as in 'quantize: {{...}}'")
        return self

    @property
    def action(self) -> QuantizeStep | PruneStep | FinetuneStep | Reshaping:
        return next(action for _, action in self if action is not None)

    @property
    def reshaping(self) -> Reshaping | None:
        return self.factor or self.merge or self.resize

    @property
    def cut(self) -> PruneStep | None:
        """What the step prunes, at once or while it trains."""
        return self.finetune.prune if self.finetune else self.prune
