"""What `compress` was asked for, and the plan that follows from that alone."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka.backends.backend import Backend, BlockBackend
from halka.backends.table import get_backend
from halka.calibration import Forward
from halka.data.options import ReadOptions
from halka.errors import DataError, HalkaError, ModelError, RecipeError
from halka.spec import Budget, Recipe, Target, validated
from halka.spec.steps import Seconds, Strict
from halka.steps import check_recipe
from halka.tasks.preparing import is_path
from halka.tasks.user_metric import UserMetric

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `halka.compress`. `limits` are those of a `Budget` that were given."""

    model: nn.Module | PathLike
    data: Any
    eval_data: Any
    reading: ReadOptions
    eval_samples: int | None
    metric: UserMetric | None
    forward: Forward | None
    target: str
    recipe: Recipe | PathLike | dict[str, Any] | None
    limits: dict[str, Any]
    layers: Any
    skip: Any
    device: torch.device | None
    threads: int | None
    profile: PathLike | None
    template: PathLike | None
    checkpoint: Path | None
    out: PathLike | None
    trust: bool
    include_samples: bool


@dataclass(frozen=True)
class Plan:
    """A search for `budget`, or else `recipe` as it stands."""

    backend: Backend
    recipe: Recipe
    budget: Budget | None
    holds_floor: bool  # whether the recipe is the default, which backs off where it must
    time_limit: float | None  # for a recipe that can resume


def make_plan(request: Request) -> Plan:
    """Refuses all that can be refused without opening the model."""
    backend = get_backend(request.target)
    target, limits, time_limit = backend.target, dict(request.limits), None
    recipe = Recipe.load(target.default_recipe if request.recipe is None else request.recipe)
    if target.blockwise and limits.keys() == {"time_limit"}:
        time_limit = validated(_TimeLimit, limits).time_limit
        limits.clear()
    budget = _budget(limits, backend, request.recipe is not None)
    if target.all_integer and not any(step.quantize for step in recipe.steps):
        recipe = _with_default(recipe, target)
    if target.blockwise and request.recipe is not None:
        recipe = _ending_in_types(recipe, budget, target)
    check_recipe(recipe, target)
    _check_backend(request, backend, budget)
    if request.template is not None:
        if len(recipe.steps) > 1:
            raise RecipeError(
                "A template has the original's shapes and values, so its recipe may only quantize."
            )
        backend = backend.with_template(Path(request.template).expanduser())
    if budget and request.data is None and not target.blockwise:
        raise DataError("A search measures the model on data: give some with --data (data= in Python).")
    _check_data(recipe.needs_data and not target.blockwise, request.data, request.eval_data, request.metric)
    if not isinstance(request.model, nn.Module) and not is_path(request.model):
        found = type(request.model).__name__
        raise ModelError(f"Expected a torch.nn.Module, a model's name or a folder, got {found}.")
    return Plan(backend, recipe, budget, request.recipe is None and budget is None, time_limit)


class _TimeLimit(Strict):
    time_limit: Seconds


def _budget(limits: dict[str, Any], backend: Backend, has_recipe: bool) -> Budget | None:
    if not limits:
        return None
    if has_recipe and not backend.target.blockwise:
        raise RecipeError(
            f"Give a recipe or a budget ({', '.join(limits)}), not both: a budget finds its own recipe."
        )
    budget = validated(Budget, limits)
    if backend.predicts_time or backend.target.all_integer:
        return budget
    if not isinstance(backend, BlockBackend):
        raise RecipeError(f"The target {backend.target.name} takes no budget. Use {backend.target.advice}.")
    return budget.model_copy(update={"prefer": "size"}) if budget.limits_quality else budget


def _ending_in_types(recipe: Recipe, budget: Budget | None, target: Target) -> Recipe:
    """A search over block types does not prune or train, so a recipe beside its budget may."""
    if not recipe.steps[-1].quantize:
        return _with_default(recipe, target)
    if budget:
        raise RecipeError("A budget chooses the types, so a recipe beside it may only prune and train.")
    return recipe


def _with_default(recipe: Recipe, target: Target) -> Recipe:
    return recipe.model_copy(update={"steps": [*recipe.steps, *Recipe.load(target.default_recipe).steps]})


def _check_backend(request: Request, backend: Backend, budget: Budget | None) -> None:
    kernels = backend.target.kernels
    if budget and backend.handicap:
        raise HalkaError(f"{backend.handicap} A search would time the wrong thing; a recipe needs no times.")
    if budget and budget.speedup and backend.missing:
        raise HalkaError(f"speedup is measured in the runtime. {backend.missing}")
    if budget and budget.max_memory and backend.unknown_memory:
        raise HalkaError(f"max_memory is measured in the runtime. {backend.unknown_memory}")
    if request.metric is not None and backend.program:
        raise RecipeError(f"A metric cannot run in {kernels}. The report has perplexity and KL divergence.")
    if request.profile is not None and not backend.predicts_time:
        name = backend.target.name
        raise RecipeError(
            f"A profile predicts the speed of another device, and the target {name} has none. Leave it out."
        )


def _check_data(needed: bool, data: Any, eval_data: Any, metric: UserMetric | None) -> None:
    if data is None and needed:
        raise DataError(
            "This recipe calibrates on data: give a few hundred typical inputs with --data (data= in "
            "Python), or choose a recipe that needs none, such as int8-weights."
        )
    for path in filter(is_path, (data, eval_data)):
        if not os.path.exists(os.path.expanduser(path)):
            raise DataError(f"There is no file or folder at {path}.")
    if metric is not None and not callable(metric):
        raise RecipeError(f"metric must be a function, metric(predict, eval_data), not {metric!r}.")
    if metric is not None and data is None and eval_data is None:
        raise DataError("A metric needs data to score the models on: pass eval_data=.")
