"""The calls that take a model and return a smaller one."""

import os
from typing import Any, Literal

import torch
from torch import nn

from halka.calibration import Forward
from halka.errors import RecipeError, warn
from halka.layers import ledger_of, name_some
from halka.layers.ledger import NOT_SELECTED
from halka.numerics import Calibration, Format
from halka.pipeline.run import Selectors, run_recipe
from halka.spec import QuantizeStep, Recipe, validated


def quantize(
    model: nn.Module,
    data: Any = None,
    *,
    weights: str | Format = "int8",
    activations: Literal["dynamic", "static"] | None = None,
    calibration: Calibration = "mse",
    target: str = "onnx",
    activation_format: str | Format = "int8",
    method: Literal["gptq", "round"] = "gptq",
    equalize: bool = True,
    bias_correction: bool = True,
    max_error: float | Literal["auto"] | None = "auto",
    recipe: str | os.PathLike[str] | Recipe | None = None,
    layers: Selectors = None,
    skip: Selectors = None,
    forward: Forward | None = None,
    samples: float | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    inplace: bool = False,
) -> nn.Module:
    """Return a quantized model, in eval mode, that is called like `model`.

    It computes in float with the values of its integer codes, so it is small but not fast; `export`
    makes the fast file. Fallbacks, and layers left in float, are reported as `HalkaWarning`.

    Args:
        data: batches to calibrate on. Static activations need them, and the rest gains from them.
        weights: a format's name, which means the target's best grid of that kind, or an exact `Format`.
        activations: None leaves them in float; "dynamic" scales each token as it comes; "static" uses
            calibrated ranges.
        calibration: "minmax", "percentile", "mse", "entropy" or a fixed (low, high). It sets the range
            of the activations where they are static, and otherwise that of the weights.
        activation_format: as `weights`, for the activations.
        method: with data, "gptq" lets each weight make up for the rounding of others; "round" does not.
        equalize: move outlier input channels into the weights, where that measurably helps.
        bias_correction: restore each layer's mean output.
        max_error: the share by which one layer may move the model's output before it backs off toward
            float. "auto" is 0.05 for int8, and no limit for other formats.
        recipe: a recipe, its name or its file, in place of the options above.
        layers, skip: names, globs, types or modules.
        forward: `lambda model, batch: ...`, for batches that cannot simply be passed to the model.
        samples: stop reading `data` after this many. The default is about 450 images or 130,000 tokens.
        inplace: turn `model` itself into the result, once that is complete.
    """
    options = {
        "weights": weights,
        "activations": activations,
        "calibration": calibration,
        "activation_format": activation_format,
        "method": method,
        "equalize": equalize,
        "bias_correction": bias_correction,
        "max_error": max_error,
    }
    given = {
        name: value for name, value in options.items() if value != QuantizeStep.model_fields[name].default
    }
    if recipe is not None and given:
        raise RecipeError(f"Give either recipe= or {', '.join(given)}, not both.")
    if recipe is None:
        recipe = Recipe.load({"steps": [{"quantize": validated(QuantizeStep, {"weights": weights} | given)}]})
    result = run_recipe(
        model,
        data,
        Recipe.load(recipe),
        target=target,
        layers=layers,
        skip=skip,
        forward=forward,
        device=device,
        seed=seed,
        samples=samples,
        exportable=False,
    )
    return _finish(model, result, inplace)


def _finish(model: nn.Module, result: nn.Module, inplace: bool) -> nn.Module:
    """Say what is new in the result's ledger, and move the result into `model` if asked to."""
    before, after = ledger_of(model), ledger_of(result)
    by_reason: dict[str, list[str]] = {}
    for name, reason in after.left_in_float.items():
        if reason not in (NOT_SELECTED, before.left_in_float.get(name)):
            by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        warn(f"Left in float: {name_some(names)} ({reason}).")
    for note in after.notes[len(before.notes) :]:
        warn(note)
    if not inplace:
        return result
    vars(model).clear()
    vars(model).update(vars(result))
    model.__class__ = type(result)
    return model
