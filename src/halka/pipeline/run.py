"""Running a recipe on a model."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from halka.calibration import Forward, Spool
from halka.errors import ModelError, RecipeError, brief
from halka.graph import Selector, selector_strings
from halka.layers import ledger_of
from halka.quantization import check_target, quantize_model
from halka.spec import Recipe, get_target
from halka.tasks import describe

Selectors = Selector | Iterable[Selector] | None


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
) -> nn.Module:
    """A new model, with the steps applied. `exportable` first refuses what the target cannot hold."""
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"Expected a torch.nn.Module, got {type(model).__name__}. halka.compress takes names."
        )
    runtime, place = get_target(target), _device(device)
    recipe = Recipe.load(recipe).restricted(selector_strings(model, layers), selector_strings(model, skip))
    if exportable:
        for step in recipe.steps:
            check_target(step.quantize, runtime)
    earlier = ledger_of(model)
    origin = earlier.origin or describe(model)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        torch.manual_seed(seed)
        if data is not None and not isinstance(data, Spool):
            data = stack.enter_context(Spool(model, data, forward, samples))
        for step in recipe.steps:
            model = quantize_model(model, data, step.quantize, runtime, place)
    ledger = ledger_of(model)
    ledger.origin = origin
    ledger.recipe = recipe.to_dict()
    ledger.recipe["steps"][:0] = earlier.recipe["steps"] if earlier.recipe else []
    return model


def _device(name: str | torch.device | None) -> torch.device | None:
    try:
        return None if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RecipeError(f"The device '{name}' cannot be used here: {brief(error)}") from error
