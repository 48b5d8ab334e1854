"""Recipes: ordered steps with layer selectors, validated, and written as YAML."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from halka.errors import RecipeError, brief
from halka.numerics import Format, check_calibration

VERSION = 1

NAMED_RECIPES: dict[str, dict[str, Any]] = {
    "int8": {"weights": "int8", "activations": "static"},
    "int8-dynamic": {"weights": "int8", "activations": "dynamic"},
    "int8-weights": {"weights": "int8"},
    "int4-dynamic": {"weights": "int4", "activations": "dynamic"},
    "int4-weights": {"weights": "int4"},
    "fp16": {"weights": "fp16"},
    "bf16": {"weights": "bf16"},
}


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


def _calibration(value: Any) -> str | tuple[float, float]:
    value = tuple(value) if isinstance(value, list) else value
    check_calibration(value)
    return value if isinstance(value, str) else (float(value[0]), float(value[1]))


def _plain_format(value: str | Format) -> str | dict[str, Any]:
    return value if isinstance(value, str) else {"name": value.name, **value.to_dict()}


FormatField = Annotated[str | Format, PlainValidator(_format), PlainSerializer(_plain_format)]
Calibration = Annotated[
    str | tuple[float, float], PlainValidator(_calibration), PlainSerializer(lambda value: value)
]
Selectors = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Settings(_Strict):
    """How one layer is quantized. docs/recipes.md explains each field."""

    weights: FormatField = "int8"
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

    @model_validator(mode="after")
    def _io_needs_static(self) -> "QuantizeStep":
        if self.io and self.activations != "static":
            raise ValueError("8-bit inputs and outputs (io) need 'activations: static'")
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


class Step(_Strict):
    quantize: QuantizeStep


class Recipe(_Strict):
    """What to do to a model, step by step."""

    version: Literal[1] = 1
    steps: list[Step] = Field(min_length=1)

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Mapping[str, Any] | Recipe") -> "Recipe":
        """A recipe from its name, a YAML file, or the mapping that such a file holds."""
        if isinstance(source, Recipe):
            return source
        if isinstance(source, str) and source in NAMED_RECIPES:
            source = {"steps": [{"quantize": NAMED_RECIPES[source]}]}
        fields = _read_yaml(Path(source)) if isinstance(source, str | os.PathLike) else source
        if not isinstance(fields, Mapping):
            raise RecipeError(f"A recipe is a mapping with a list of 'steps', and {source} is not.")
        version = fields.get("version", VERSION)
        if isinstance(version, int) and version > VERSION:
            raise RecipeError(
                f"The recipe has format version {version}; this halka reads up to {VERSION}. Upgrade halka."
            )
        return validated(cls, fields)

    def to_dict(self) -> dict[str, Any]:
        return {"version": self.version, **self.model_dump(mode="json", exclude_unset=True)}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True)

    @property
    def needs_data(self) -> bool:
        return any(step.quantize.needs_data for step in self.steps)

    def restricted(self, layers: Sequence[str] | None, skip: Sequence[str] | None) -> "Recipe":
        """The recipe with each step's `layers` replaced and its `skip` extended."""
        fields = self.to_dict()
        for step in (body for entry in fields["steps"] for body in entry.values()):
            if layers is not None:
                step["layers"] = list(layers)
            if skip:
                step["skip"] = [*step.get("skip", []), *skip]
        return Recipe.load(fields)


M = TypeVar("M", bound=BaseModel)


def validated(kind: type[M], fields: Mapping[str, Any]) -> M:
    """Build `kind`, turning pydantic's report into one message."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = [_explain(problem) for problem in error.errors()]
        raise RecipeError("Invalid settings. " + " ".join(dict.fromkeys(problems))) from None


def _explain(problem: Mapping[str, Any]) -> str:
    place = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        by_depth: dict[int, type[BaseModel]] = {1: Recipe, 3: Step, 4: QuantizeStep}
        kind = by_depth.get(len(problem["loc"]), Override)
        return f"{place}: unknown key; the keys here are {', '.join(kind.model_fields)}."
    given = problem["input"]
    suffix = f", not {given!r}" if isinstance(given, str | int | float) else ""
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}{suffix}."


def _read_yaml(path: Path) -> Any:
    if not path.is_file():
        raise RecipeError(f"'{path}' is neither a recipe file nor one of: {', '.join(NAMED_RECIPES)}.")
    try:
        return yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        raise RecipeError(f"Cannot read the recipe {path}{line}: {brief(error)}") from error
