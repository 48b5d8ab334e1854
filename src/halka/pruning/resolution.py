"""Lowering the resolution that a model reads its images at."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import Batch, HessianAccumulator, run_checked
from halka.calibration.probe import matching_gain
from halka.errors import ModelError, RecipeError
from halka.graph import signature_of
from halka.graph.calls import Inputs
from halka.layers import Edit, role_of, weight_names
from halka.lifting import OnnxModel
from halka.progress import track
from halka.pruning.editing import failure_with
from halka.pruning.reconstruction import HELD_ONE_IN, refit_layer, ridge_strength
from halka.pruning.state import Run
from halka.spec import ResizeStep

LEAST_SIDE = 16


def images_of(model: nn.Module, example: Inputs) -> str:
    """The argument that holds the images. Raises ModelError."""
    if isinstance(model, OnnxModel):
        raise ModelError("Resizing needs a PyTorch model. For an ONNX file, feed it smaller images.")
    found = [name for name, x in example.items() if isinstance(x, Tensor) and x.ndim == 4]
    if len(found) != 1 or found[0] not in signature_of(model).parameters:
        raise ModelError("Resizing needs a model with one argument of [batch, channels, height, width].")
    if not example[found[0]].is_floating_point() or min(example[found[0]].shape[2:]) <= LEAST_SIDE:
        raise ModelError(f"Resizing needs images of floats, with more than {LEAST_SIDE} pixels on each side.")
    return found[0]


def resizing(model: nn.Module, example: Inputs, size: int, crop: bool) -> Edit:
    """The edit that gives the example's images a shorter side of `size`. Raises ModelError."""
    argument = images_of(model, example)
    if not LEAST_SIDE <= size < (side := min(example[argument].shape[2:])):
        raise RecipeError(
            f"The images' shorter side is {side}, so size is {LEAST_SIDE} to {side - 1}, not {size}."
        )
    edit = {"resized": {"argument": argument, "size": size, "of": side, "crop": crop}}
    if reason := failure_with(model, edit, example):
        raise ModelError(f"At {size} pixels, the model {reason}.")
    return edit


def resize_input(run: Run, step: ResizeStep) -> None:
    original = run.snapshot()
    run.apply([resizing(run.model, run.calls()[0], step.size, step.crop)], None)
    if run.batches and step.repair:
        _refit_head(run, original)


def _refit_head(run: Run, original: nn.Module) -> None:
    """The feature maps have no counterpart at the old size, but what is pooled from them has."""
    assert run.batches is not None
    linear = [name for name, x in run.model.named_modules() if weight_names(x) and role_of(x) == "linear"]
    first = _calls(run.model, linear, run.batches[0])
    name = next(reversed(first), "")
    if name not in run.names(run.selected) or len(first.get(name, ())) != 1 or first[name][0][0].ndim != 2:
        return
    seen, held, outputs = HessianAccumulator(), HessianAccumulator(), []
    for number, batch in enumerate(track(run.batches, "Refitting the last layer")):
        [(x, now)], [(_, y)] = (_calls(model, [name], batch)[name] for model in (run.model, original))
        if len(x) != len(y):
            return
        (held if number % HELD_ONE_IN == 1 else seen).update(x[None].float(), y[None].float())
        outputs.append((now, y))
    layer = run.model.get_submodule(name)
    # A mean over fewer positions dilutes an object less, so all scores grow by one factor.
    layer.get_parameter("weight").mul_(matching_gain(*map(torch.cat, zip(*outputs, strict=True))))
    strength = ridge_strength(layer, seen, held, normed=False)
    seen.merge(held)
    refit_layer(run.model, name, seen, None, strength)


def _calls(model: nn.Module, names: list[str], batch: Batch) -> dict[str, list[tuple[Tensor, Tensor]]]:
    """The input and the output of each call of these layers, in the order in which they first ran."""
    found: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def record(name: str, layer: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
        found.setdefault(name, []).append(((*args, *kwargs.values())[0].clone(), y.clone()))

    with ExitStack() as stack:
        for name in names:
            hook = partial(record, name)
            stack.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        run_checked(model, batch, 1)
    return found
