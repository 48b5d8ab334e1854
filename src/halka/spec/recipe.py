"""Recipes: ordered steps, validated, and read and written as YAML."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from pydantic import (
    BaseModel,
    Field,
    ValidationError,
)

from halka.errors import RecipeError, brief
from halka.numerics.blocks import BLOCK_TYPES
from halka.spec.blocks import MIXES
from halka.spec.steps import (
    Count,
    FactorStep,
    FinetuneStep,
    MergeStep,
    Override,
    PruneStep,
    QuantizeStep,
    ResizeStep,
    Step,
    Strict,
)

VERSION = 1

NAMED_RECIPES: dict[str, dict[str, Any]] = {
    "int8": {"weights": "int8", "activations": "static"},
    "int8-dynamic": {"weights": "int8", "activations": "dynamic"},
    "int8-weights": {"weights": "int8"},
    "int4-dynamic": {"weights": "int4", "activations": "dynamic"},
    "int4-weights": {"weights": "int4"},
    "fp16": {"weights": "fp16"},
    "bf16": {"weights": "bf16"},
    "fp8": {"weights": "fp8", "activations": "dynamic", "activation_format": "fp8"},
    **{name: {"weights": name} for name in BLOCK_TYPES},
    **{name: {"mix": name} for name in MIXES},
}


class Draw(Strict):
    """How many samples to draw from a file, at random, with long texts the likelier."""

    calibration: Count
    training: Count


class Recipe(Strict):
    """What to do to a model, step by step."""

    version: Literal[1] = 1
    draw: Draw | None = None
    steps: list[Step] = Field(min_length=1)

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Mapping[str, Any] | Recipe") -> "Recipe":
        """A recipe from its name, a YAML file, or the mapping that such a file holds."""
        if isinstance(source, Recipe):
            return source
        if isinstance(source, str) and source.lower() in NAMED_RECIPES:
            source = {"steps": [{"quantize": NAMED_RECIPES[source.lower()]}]}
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
        return any(step.action.needs_data for step in self.steps)

    @property
    def training(self) -> list[FinetuneStep]:
        return [step.finetune for step in self.steps if step.finetune]

    def restricted(self, layers: Sequence[str] | None, skip: Sequence[str] | None) -> "Recipe":
        """The recipe with each step's `layers` replaced and its `skip` extended."""
        fields = self.to_dict()
        entries = (entry for entry in fields["steps"] if not entry.get("merge"))  # which changes no layer
        bodies = [body for entry in entries for body in entry.values() if body is not None]
        for step in [*bodies, *(body["prune"] for body in bodies if body.get("prune"))]:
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


_HOLDERS: dict[str, type[BaseModel]] = {
    "draw": Draw,
    "steps": Step,
    "quantize": QuantizeStep,
    "overrides": Override,
    "prune": PruneStep,
    "finetune": FinetuneStep,
    "factor": FactorStep,
    "merge": MergeStep,
    "resize": ResizeStep,
}


def _explain(problem: Mapping[str, Any]) -> str:
    place = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        parent = next((part for part in problem["loc"][-2::-1] if isinstance(part, str)), "")
        kind = _HOLDERS.get(parent, Recipe)
        return f"{place}: unknown key; the keys here are {', '.join(kind.model_fields)}."
    given = problem["input"]
    suffix = f", not {given!r}" if isinstance(given, str | int | float) else ""
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}{suffix}.".removeprefix(": ")


def _read_yaml(path: Path) -> Any:
    if not path.is_file():
        raise RecipeError(f"'{path}' is neither a recipe file nor one of: {', '.join(NAMED_RECIPES)}.")
    try:
        return yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        raise RecipeError(f"Cannot read the recipe {path}{line}: {brief(error)}") from error
