"""The calls that take a model and return a smaller one."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from halka.backends.table import get_target
from halka.calibration import Forward
from halka.checkpoint import guard_save_pretrained
from halka.errors import RecipeError, warn
from halka.layers import by_reason, manifest_of, name_some, uncompiled
from halka.layers.functions import rebind_functions
from halka.layers.manifest import NOT_SELECTED
from halka.numerics import Calibration, Format
from halka.scratch import long_work
from halka.spec import PruneStep, QuantizeStep, Recipe, validated
from halka.spec.steps import Method
from halka.steps.run import Selectors, run_recipe


@long_work()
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

    On a CPU, with Numba, it runs on halka's kernels; `export` makes a file for another runtime.
    Fallbacks, and layers left in float, are reported as `HalkaWarning`.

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
    if recipe is None and get_target(target).all_integer:
        activations = activations or "static"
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
    return finish(model, result, inplace)


@long_work()
def prune(
    model: nn.Module,
    data: Any = None,
    *,
    structure: str | Sequence[str] = "channels",
    amount: float | None = None,
    keep_flops: float | None = None,
    method: Method | None = None,
    target: str = "onnx",
    spread: Literal["measured", "even", "global"] | None = None,
    repair: bool = True,
    layers: Selectors = None,
    skip: Selectors = None,
    forward: Forward | None = None,
    samples: float | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    inplace: bool = False,
) -> nn.Module:
    """Return a pruned model, in eval mode, that is called like `model`.

    What could not be cut is reported as `HalkaWarning`. The arguments not listed here are `quantize`'s.

    Args:
        data: a few hundred unlabelled samples. With them, what remains is refitted to the original's outputs.
        structure: one of, or a list of: "channels" (of convolutions, and neurons), "neurons", "heads" and
            "layers", which change shapes and gain speed; "weights", N:M such as "2:4" and blocks such as
            "1x4" (outputs × inputs), which make zeros and gain size, and in PyTorch speed too.
        amount: the share of those units to remove.
        keep_flops: the share of the model's FLOPs to keep, in place of `amount`.
        method: "second-order" (the default with data), "magnitude" (the default without; "l2"), "l1" or
            "random"; for shapes also "activation" and "taylor"; for zeros also "wanda" and "sweep".
        spread: "measured" shares the cut out by each layer's effect on the output (the default with data);
            "even" gives each the same share; "global" takes the smallest weights of all layers.
        repair: with data, refit the remaining weights and biases.
        layers, skip: the layers that may lose outputs or get zeros. Their readers lose inputs regardless.
    """
    options = {"amount": amount, "keep_flops": keep_flops, "method": method, "spread": spread}
    given = {name: value for name, value in options.items() if value is not None}
    step = validated(PruneStep, {"structure": structure, **given, **({} if repair else {"repair": False})})
    result = run_recipe(
        model,
        data,
        Recipe.load({"steps": [{"prune": step}]}),
        target=target,
        layers=layers,
        skip=skip,
        forward=forward,
        device=device,
        seed=seed,
        samples=samples,
    )
    return finish(model, result, inplace)


def finish(model: nn.Module, result: nn.Module, inplace: bool) -> nn.Module:
    """Say what is new in the result's manifest, and move the result into `model` if asked to."""
    before, after = manifest_of(model := uncompiled(model)), manifest_of(result)
    tables = {
        "Left in float": (before.left_in_float, after.left_in_float),
        "Not pruned": (before.frozen, after.frozen),
    }
    for heading, (old, new) in tables.items():
        fresh = ((name, why) for name, why in new.items() if why not in (NOT_SELECTED, old.get(name)))
        for reason, names in by_reason(fresh).items():
            warn(f"{heading}: {name_some(names)} ({reason}).")
    for note in after.notes[len(before.notes) :]:
        warn(note)
    if not inplace:
        return guard_save_pretrained(result)
    vars(model).clear()
    vars(model).update(vars(result))
    model.__class__ = type(result)
    rebind_functions(model, {id(result): model})
    return guard_save_pretrained(model)
