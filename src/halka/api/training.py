"""Winning accuracy back by training: in one call, or in the user's own loop."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from halka.api.models import check_module
from halka.api.transforms import finish
from halka.calibration import Forward
from halka.checkpoint import guard_save_pretrained
from halka.errors import RecipeError
from halka.graph import selector_strings
from halka.layers import uncompiled
from halka.progress import showing_on_stderr
from halka.scratch import long_work
from halka.spec import Recipe
from halka.steps.run import Selectors, run_recipe
from halka.training import Loss, TrainingData, freeze_model, trainable_copy


@long_work()
def finetune(
    model: nn.Module,
    data: Any,
    *,
    teacher: nn.Module | None = None,
    loss: Loss | Literal["labels"] | None = None,
    steps: int | None = None,
    time_limit: float | str | None = None,
    distill: float = 1.0,
    hidden: bool = False,
    retrain: bool = False,
    lr: float | None = None,
    batch_size: int | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    prune: Mapping[str, Any] | None = None,
    rounds: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    layers: Selectors = None,
    skip: Selectors = None,
    forward: Forward | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    inplace: bool = False,
) -> nn.Module:
    """Return a trained copy of `model`, in eval mode, with the same formats, zeros and shapes.

    Part of `data` is held back, and the state with the lowest loss on it is the one returned. That may be
    the model as it was given, and then a `HalkaWarning` says so. The arguments not listed are `quantize`'s.

    Args:
        data: any iterable of batches. It is read as often as the steps need.
        teacher: the model to distill from, usually the original. With it, no labels are needed.
        loss: `loss(output, label)`, or "labels" for cross-entropy (squared error for float labels). It is
            added to distillation. With no teacher, the default is "labels".
        steps, time_limit: training ends at whichever comes first; 1,000 steps if neither is given. The time
            is seconds, or a string such as "30m".
        distill: the weight of distillation beside `loss`.
        hidden: distill hidden states too.
        retrain: for a small float network that was cut far, and has minutes to learn anew: higher rates,
            BatchNorm's statistics learned too, and shifted and mixed samples for the teacher to label.
        lr: Adam's peak rate for all weights. By default each tensor's follows from its size and format.
        batch_size: the samples in a step. By default 32, or fewer large ones.
        precision: "bfloat16" does the products in that, which is faster on a GPU and on some CPUs.
        prune: `halka.prune`'s arguments, to prune while training. Zeros grow on a cubic schedule; shapes
            are cut in `rounds` (3), with training after each. With no teacher or loss, `model` teaches.
        checkpoint: a folder to save the run in. The same call then resumes from it.
        progress: show a bar on stderr.
        layers, skip: the layers to train.
    """
    check_module(model)
    if teacher is not None and not isinstance(teacher, nn.Module):
        raise RecipeError(f"teacher must be a torch.nn.Module, not {type(teacher).__name__}.")
    if not (loss is None or callable(loss) or loss == "labels"):
        raise RecipeError(f"loss must be a function, loss(output, label), or 'labels', not {loss!r}.")
    if teacher is None and loss is None:
        teacher, loss = (model, None) if prune else (None, "labels")
    if isinstance(prune, Mapping):
        prune = {k: selector_strings(model, v) if k in ("layers", "skip") else v for k, v in prune.items()}
    options = {
        "steps": steps,
        "time_limit": time_limit,
        "loss": "custom" if callable(loss) else loss,
        "distill": 0.0 if teacher is None else None if distill == 1 else distill,
        "hidden": hidden or None,
        "retrain": retrain or None,
        "lr": lr,
        "batch_size": batch_size,
        "precision": None if precision == "float32" else precision,
        "prune": prune,
        "rounds": rounds,
        "layers": selector_strings(model, layers),
        "skip": selector_strings(model, skip),
    }
    recipe = Recipe.load({"steps": [{"finetune": {k: v for k, v in options.items() if v is not None}}]})
    training_data = TrainingData(
        None, uncompiled(teacher), loss if callable(loss) else None, checkpoint_folder(checkpoint)
    )
    with showing_on_stderr() if progress else nullcontext():
        result = run_recipe(
            model,
            data,
            recipe,
            forward=forward,
            device=device,
            seed=seed,
            training_data=training_data,
        )
    return finish(model, result, inplace)


def checkpoint_folder(path: str | os.PathLike[str] | None) -> Path | None:
    if path is not None and Path(path).is_file():
        raise RecipeError(f"checkpoint names a folder, and {path} is a file.")
    return None if path is None else Path(path)


def make_trainable(model: nn.Module, *, layers: Selectors = None, skip: Selectors = None) -> nn.Module:
    """Return a copy of a compressed model, in train mode, for any optimizer and training loop.

    Its parameters are float master weights, which each call masks and rounds, and the step sizes of its
    grids. `freeze` packs it again. `layers` and `skip` choose the layers that train.
    """
    check_module(model)
    with torch.inference_mode(False):
        copy = trainable_copy(model, selector_strings(model, layers), selector_strings(model, skip) or [])
    return guard_save_pretrained(copy, trainable=True)


def freeze(model: nn.Module) -> nn.Module:
    """Return a packed copy of a trainable model, in eval mode, with exactly the codes that it uses."""
    check_module(model)
    return guard_save_pretrained(freeze_model(model))
