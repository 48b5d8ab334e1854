"""The quantize step that gives a language model GGUF's block types."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from halka.calibration import Batch
from halka.calibration.windows import windows_of
from halka.decoders import Decoder
from halka.errors import RecipeError
from halka.numerics.blocks import BLOCK_TYPES
from halka.quantization.decoder.run import Solver
from halka.scratch import scratch_folder
from halka.spec import QuantizeStep, Recipe, Target
from halka.spec.blocks import block_type

_UNUSED = "activation_format", "calibration", "bias_correction", "max_error"


def takes_blocks(step: QuantizeStep, target: Target) -> bool:
    return target.only_blocks or any(each.weights in BLOCK_TYPES for each in step.variants)


def check_block_recipe(recipe: Recipe, target: Target, exportable: bool = True) -> None:
    """Refuse what cannot be done with block types, or in llama.cpp."""
    for number, step in enumerate(recipe.steps, 1):
        if target.uniform and (cut := step.cut) and (cut.patterns or "heads" in cut.shapes or cut.widths):
            raise RecipeError(
                f"{target.kernels} runs dense blocks of one shape, so prune the structure 'neurons' or "
                "'layers', by amount or keep_flops."
            )
        if not step.quantize or not takes_blocks(step.quantize, target):
            continue
        if not target.block_types:
            raise RecipeError(
                f"{target.kernels} has none of GGUF's types. Use the recipe int8 or int4-dynamic."
            )
        if any(other.cut and other.cut.patterns for other in recipe.steps):
            raise RecipeError("GGUF's types cannot hold zeros apart. Prune 'neurons' or 'layers' instead.")
        if number < len(recipe.steps):
            raise RecipeError("The step that gives a model GGUF's types must be the recipe's last.")
        for settings in step.quantize.variants:
            kind = block_type(settings.weights)
            if settings.activations == "static":
                raise RecipeError(
                    "GGUF's types take no static activations. Use a recipe such as q8_0 or q4_0."
                )
            if given := [
                name for name in _UNUSED if getattr(settings, name) != getattr(QuantizeStep(), name)
            ]:
                raise RecipeError(f"{given[0]} has no meaning for GGUF's types. Leave it out.")
            if kind and kind.offsets and exportable and not target.block_offsets:
                raise RecipeError(
                    f"{target.kernels} cannot hold {kind.name}. Use q4_0, or the target 'gguf'."
                )


def quantize_blocks(
    model: nn.Module,
    batches: Iterable[Batch] | None,
    step: QuantizeStep,
    device: torch.device | None,
    state: Path | None,
) -> nn.Module:
    """The work is kept in `state`, and the same work resumes there."""
    decoder, home = Decoder(model, device), next(model.parameters()).device
    windows = None if batches is None else windows_of(batches, decoder)
    with scratch_folder() as scratch:
        solver = Solver(decoder, windows, step, state or scratch, torch.initial_seed())
        small = solver.solve(solver.recipe_types())
    return small if state else small.to(device or home)
