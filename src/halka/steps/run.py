"""Running a recipe on a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka.backends.backend import Backend, IntegerBackend
from halka.backends.table import get_backend
from halka.calibration import Batch, CalibrationData, Forward, check_same_data, iter_batches
from halka.calibration.cache import BatchCache, Recording
from halka.errors import DataError, ExportError, ModelError, RecipeError, brief, warn
from halka.graph import Selector, is_numbered, selector_strings
from halka.kernels import unannounced
from halka.layers import Manifest, manifest_of
from halka.numerics import Format
from halka.progress import announce
from halka.pruning import Prunables, prune_model, reshape_model
from halka.quantization import NothingToQuantize, check_target, grids_for_sparsegpt, quantize_model
from halka.spec import FinetuneStep, PruneStep, Recipe, Target
from halka.steps.block_types import check_block_recipe, quantize_blocks, takes_blocks
from halka.steps.example import example_for
from halka.steps.recover import prune_and_recover
from halka.tasks import describe
from halka.training import TrainingData, frozen, train_model

Selectors = Selector | Iterable[Selector] | None

_NEEDS_DATA = (
    "Static activations, factors, resizing, and pruning by anything but weights' sizes or chance, need "
    "calibration data. Without any, use activations='dynamic', or method='magnitude'."
)


def run_recipe(
    model: nn.Module,
    data: Any,
    recipe: Recipe,
    *,
    target: str | Backend = "onnx",
    layers: Selectors = None,
    skip: Selectors = None,
    forward: Forward | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    samples: float | None = None,
    exportable: bool = True,
    example: Batch | None = None,
    training_data: TrainingData | None = None,
    prunables: Prunables | None = None,
    state: Path | None = None,
) -> nn.Module:
    """A new model, with the steps applied. `exportable` first refuses what the target cannot hold.

    Unless `training_data` says otherwise, training is on `data`, and `model` is the teacher. A step that
    gives block types resumes from the folder `state`, and its result is mapped from there.
    """
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"Expected a torch.nn.Module, got {type(model).__name__}. halka.compress takes names."
        )
    model, backend, place = frozen(model), get_backend(target), checked_device(device)
    rules = backend.target
    training_data = training_data or TrainingData()
    recipe = restricted(Recipe.load(recipe), model, layers, skip)
    if exportable:
        check_recipe(recipe, rules)
    elif rules.export_warning:
        try:
            check_recipe(recipe, rules)
        except ExportError as error:
            warn(f"{rules.export_warning} {error}")
    else:
        check_block_recipe(recipe, rules, exportable=False)
    if recipe.needs_data and data is None:
        raise DataError("Training needs data." if recipe.training else _NEEDS_DATA)
    if training_data.loss is None and any(step.loss == "custom" for step in recipe.training):
        raise RecipeError(
            "This recipe was trained with a loss function, which a file cannot hold. Pass it to "
            "halka.finetune again, or change 'loss: custom' to 'loss: labels'."
        )
    for notice in rules.notices(step.cut for step in recipe.steps):
        announce(notice)
    earlier = manifest_of(model)
    origin = earlier.origin or describe(model)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(unannounced())
        torch.manual_seed(seed)
        calibrates = any(not step.finetune or step.finetune.cuts_shapes for step in recipe.steps)
        batches = data if isinstance(data, CalibrationData) else None
        if data is not None and batches is None and calibrates:
            batches = stack.enter_context(CalibrationData(model, data, forward, samples))
        check_same_data(batches or ())
        quantizes = any(step.quantize for step in recipe.steps)
        if isinstance(backend, IntegerBackend) and quantizes and batches and example is None:
            backend.check(model, batches[0])  # a session, which gives an example, has exported the original
        data = data if training_data.data is None else training_data.data
        if isinstance(data, Iterator) and batches is not None and recipe.training:
            data = Recording(batches, iter_batches(model, data, forward), stack.enter_context(BatchCache()))
        training_data = replace(
            training_data,
            data=data,
            teacher=model if training_data.teacher is None else training_data.teacher,
        )
        train = partial(train_model, training_data=training_data, forward=forward, device=place)
        model = _run_steps(model, batches, recipe, backend, place, example, train, prunables, state)
    _record(model, recipe, earlier, origin)
    return model


def restricted(recipe: Recipe, model: nn.Module, layers: Selectors, skip: Selectors) -> Recipe:
    """`recipe`, with a call's selectors in each of its steps."""
    chosen, skipped = selector_strings(model, layers), selector_strings(model, skip)
    renumbers = any(step.cut and "layers" in step.cut.shapes for step in recipe.steps[:-1])
    if renumbers and (numbered := next(filter(is_numbered, [*(chosen or ()), *(skipped or ())]), None)):
        raise RecipeError(
            f"This recipe removes layers and renumbers the rest, so '{numbered}' may mean another layer in "
            "its later steps. Put the selectors into the recipe's steps."
        )
    return recipe.restricted(chosen, skipped)


def _record(model: nn.Module, recipe: Recipe, earlier: Manifest, origin: dict[str, Any] | None) -> None:
    """`recipe` made `model` from one whose manifest is `earlier`."""
    manifest = manifest_of(model)
    manifest.origin = origin
    manifest.recipe = recipe.to_dict()
    if manifest.settled:
        manifest.recipe["steps"][-1]["quantize"] |= manifest.settled
        manifest.settled = {}
    manifest.recipe["steps"][:0] = earlier.recipe["steps"] if earlier.recipe else []


def check_recipe(recipe: Recipe, target: Target) -> None:
    """Refuse what the target could not hold, and an order of steps that cannot work."""
    check_block_recipe(recipe, target)
    for step in recipe.steps:
        if step.quantize and not takes_blocks(step.quantize, target):
            check_target(step.quantize, target)
    for earlier, later in combinations(recipe.steps, 2):
        shapes = later.cut and later.cut.shapes
        if earlier.quantize and (shapes or (later.prune and earlier.quantize.layers is None)):
            raise RecipeError("Put the prune step before the quantize step.")
        if earlier.merge and later.cut:
            raise RecipeError("Put the prune step before the merge step.")
        if earlier.quantize and later.reshaping:
            raise RecipeError("Put the steps factor, merge and resize before the quantize step.")
    if target.uniform and any(step.reshaping for step in recipe.steps):
        raise RecipeError(
            f"{target.kernels} runs a model's blocks as they are, so it takes no factor, merge or resize."
        )


def _run_steps(
    model: nn.Module,
    batches: CalibrationData | None,
    recipe: Recipe,
    backend: Backend,
    device: torch.device | None,
    example: Batch | None,
    train: Callable[[nn.Module, FinetuneStep], nn.Module],
    prunables: Prunables | None,
    state: Path | None,
) -> nn.Module:
    target = backend.target

    def prune(model: nn.Module, cut: PruneStep) -> nn.Module:
        return prune_model(model, batches and batches.head(cut.samples), example, cut, target, device)

    grids: dict[str, Format] = {}
    for step, following in zip_longest(recipe.steps, recipe.steps[1:]):
        torch.manual_seed(torch.initial_seed())  # so that steps give the same whether run together or apart
        data = batches and batches.head(getattr(step.action, "samples", None))
        if step.prune:
            if data is None and example is None and step.prune.shapes:
                example = example_for(model)
            rounding = following.quantize if following and "layers" not in step.prune.shapes else None
            # Zeros that are named come from a search, which ran its steps apart.
            shared = step.prune.patterns and not step.prune.zeros
            jointly = rounding and shared and not takes_blocks(rounding, target)
            grids = grids_for_sparsegpt(model, rounding, target) if rounding and jointly else {}
            model = prune_model(model, data, example, step.prune, target, device, grids, prunables)
        elif step.reshaping:
            example = example_for(model) if data is None and example is None else example
            model = reshape_model(model, data, example, step.reshaping, target, device)
        elif step.quantize and takes_blocks(step.quantize, target):
            model = quantize_blocks(model, data, step.quantize, backend, device, state)
        elif step.quantize:
            try:
                model = quantize_model(model, data, step.quantize, target, device)
            except NothingToQuantize:
                if not grids:  # or SparseGPT has rounded every layer already
                    raise
            grids = {}
        elif step.finetune and step.finetune.cuts_shapes:
            model = prune_and_recover(model, step.finetune, prune, train)
        elif step.finetune:
            model = train(model, step.finetune)
    return model


def checked_device(name: str | torch.device | None) -> torch.device | None:
    try:
        return None if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RecipeError(f"The device '{name}' cannot be used here: {brief(error)}") from error
