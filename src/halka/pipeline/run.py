"""Running a recipe on a model."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import combinations, zip_longest
from typing import Any

import torch
from torch import nn

from halka.calibration import Batch, Forward, Spool
from halka.errors import DataError, ModelError, RecipeError, brief
from halka.graph import Selector, selector_strings
from halka.layers import ledger_of
from halka.numerics import Format
from halka.pipeline.example import example_for
from halka.progress import announce
from halka.pruning import prune_model
from halka.quantization import NothingToQuantize, check_target, grids_for_one_sweep, quantize_model
from halka.spec import Recipe, Target, get_target
from halka.tasks import describe

Selectors = Selector | Iterable[Selector] | None

_NEEDS_DATA = (
    "Static activations, and pruning by anything but weights' sizes or chance, need calibration data. "
    "Without any, use activations='dynamic', or method='magnitude'."
)


def run_recipe(
    model: nn.Module,
    data: Any,
    recipe: Recipe,
    *,
    target: str = "onnx",
    layers: Selectors = None,
    skip: Selectors = None,
    forward: Forward | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    samples: float | None = None,
    exportable: bool = True,
    example: Batch | None = None,
) -> nn.Module:
    """A new model, with the steps applied. `exportable` first refuses what the target cannot hold."""
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"Expected a torch.nn.Module, got {type(model).__name__}. halka.compress takes names."
        )
    runtime, place = get_target(target), _device(device)
    recipe = Recipe.load(recipe).restricted(selector_strings(model, layers), selector_strings(model, skip))
    if exportable:
        check_recipe(recipe, runtime)
    if recipe.needs_data and data is None:
        raise DataError(_NEEDS_DATA)
    if any(step.prune and step.prune.patterns for step in recipe.steps):
        announce(runtime.zeros_notice)
    earlier = ledger_of(model)
    origin = earlier.origin or describe(model)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        torch.manual_seed(seed)
        if data is not None and not isinstance(data, Spool):
            data = stack.enter_context(Spool(model, data, forward, samples))
        model = _run_steps(model, data, recipe, runtime, place, example)
    ledger = ledger_of(model)
    ledger.origin = origin
    ledger.recipe = recipe.to_dict()
    ledger.recipe["steps"][:0] = earlier.recipe["steps"] if earlier.recipe else []
    return model


def check_recipe(recipe: Recipe, target: Target) -> None:
    """Refuse what the target could not hold, and an order of steps that cannot work."""
    for step in recipe.steps:
        if step.quantize:
            check_target(step.quantize, target)
    for earlier, later in combinations(recipe.steps, 2):
        if earlier.quantize and later.prune and (later.prune.shapes or earlier.quantize.layers is None):
            raise RecipeError("Put the prune step before the quantize step.")


def _run_steps(
    model: nn.Module,
    data: Spool | None,
    recipe: Recipe,
    target: Target,
    device: torch.device | None,
    example: Batch | None,
) -> nn.Module:
    grids: dict[str, Format] = {}
    for step, following in zip_longest(recipe.steps, recipe.steps[1:]):
        if step.prune:
            if data is None and example is None and step.prune.shapes:
                example = example_for(model)
            rounding = following.quantize if following and "layers" not in step.prune.shapes else None
            grids = grids_for_one_sweep(model, rounding, target) if rounding and step.prune.patterns else {}
            model = prune_model(model, data, example, step.prune, target, device, grids)
        elif step.quantize:
            # The sweep that pruned may have rounded every layer already.
            with suppress(*[NothingToQuantize] * bool(grids)):
                model = quantize_model(model, data, step.quantize, target, device)
            grids = {}
    return model


def _device(name: str | torch.device | None) -> torch.device | None:
    try:
        return None if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RecipeError(f"The device '{name}' cannot be used here: {brief(error)}") from error
