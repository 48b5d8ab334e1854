"""The quantize step that solves a language model one block at a time."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from halka.backends.backend import Backend, BlockBackend
from halka.calibration import Batch
from halka.calibration.windows import windows_of
from halka.decoders import Decoder
from halka.errors import RecipeError
from halka.numerics.blocks import BLOCK_TYPES
from halka.quantization.decoder.run import Solver
from halka.scratch import scratch_folder
from halka.spec import QuantizeStep, Recipe, Settings, Target
from halka.spec.blocks import block_type

_UNUSED = "calibration", "bias_correction", "max_error"
_ONLY_FOR_BLOCKS = "pad", "tune"


def takes_blocks(step: QuantizeStep, target: Target) -> bool:
    return target.blockwise or _names_types(step)


def _names_types(step: QuantizeStep) -> bool:
    return bool(step.mix) or any(each.weights in BLOCK_TYPES for each in step.variants)


def check_block_recipe(recipe: Recipe, target: Target, exportable: bool = True) -> None:
    """Refuse what cannot be done a block at a time, or in a runtime of language models."""
    for number, step in enumerate(recipe.steps, 1):
        if target.uniform and (cut := step.cut) and (cut.patterns or "heads" in cut.shapes or cut.widths):
            raise RecipeError(
                f"{target.kernels} runs dense blocks of one shape, so prune the structure 'neurons' or "
                "'layers', by amount or keep_flops."
            )
        if not (quantize := step.quantize):
            continue
        if not takes_blocks(quantize, target):
            if given := [name for name in _ONLY_FOR_BLOCKS if getattr(quantize, name) is not None]:
                raise RecipeError(f"{given[0]} is for GGUF's types. Leave it out.")
            continue
        if _names_types(quantize) and not target.block_types:
            raise RecipeError(
                f"{target.kernels} has none of GGUF's types. Use a recipe such as int8, or the target 'gguf'."
            )
        if quantize.mix and not target.blockwise:
            raise RecipeError(f"{quantize.mix} is one of llama.cpp's mixes of types. Use the target 'gguf'.")
        if any(other.cut and other.cut.patterns for other in recipe.steps):
            raise RecipeError("GGUF's types cannot hold zeros apart. Prune 'neurons' or 'layers' instead.")
        if number < len(recipe.steps):
            raise RecipeError("The step that gives a model these formats must be the recipe's last.")
        for settings in quantize.variants:
            unused = (*_UNUSED, "activation_format") if target.block_types else _UNUSED
            if given := [name for name in unused if getattr(settings, name) != getattr(Settings(), name)]:
                raise RecipeError(f"{given[0]} has no meaning for these formats. Leave it out.")
            if target.block_types:
                _check_type(settings, target, exportable)
            elif why := target.refusal_of(settings):
                raise RecipeError(f"{why}. Use {target.advice}.")


def _check_type(settings: Settings, target: Target, exportable: bool) -> None:
    kind = block_type(settings.weights)
    if settings.activations == "static":
        raise RecipeError("GGUF's types take no static activations. Use a recipe such as q8_0 or q4_0.")
    if kind and kind.offsets and exportable and not target.block_offsets:
        raise RecipeError(f"{target.kernels} cannot hold {kind.name}. Use q4_0, or the target 'gguf'.")


def quantize_blocks(
    model: nn.Module,
    batches: Iterable[Batch] | None,
    step: QuantizeStep,
    backend: Backend,
    device: torch.device | None,
    state: Path | None,
) -> nn.Module:
    """The work is kept in `state`, and the same work resumes there."""
    decoder, home = Decoder(model, device), next(model.parameters()).device
    footprints = backend.footprints(decoder)
    windows = None if batches is None else windows_of(batches, decoder)
    with scratch_folder() as scratch:
        solver = Solver(
            decoder, windows, step, backend.target, footprints, state or scratch, torch.initial_seed()
        )
        if step.mix:
            assert isinstance(backend, BlockBackend)
            small = solver.by_mix(backend.mix_types(decoder, step.mix))
        else:
            small = solver.by_recipe()
    return small if state else small.to(device or home)
