"""Running a recipe, or keeping to a size, on a language model that gets GGUF's block types."""

from collections.abc import Iterable
from functools import cache, partial

import torch
from torch import nn

from halka.backends.gguf import Vocabulary, file_bytes, tensor_bytes
from halka.calibration import Batch
from halka.decoders import Decoder
from halka.errors import BudgetError, RecipeError
from halka.numerics.blocks import BLOCK_TYPES
from halka.quantization.decoder.choose import Types, by_size, smallest
from halka.quantization.decoder.run import Solver, windows_of
from halka.scratch import scratch_folder
from halka.spec import QuantizeStep, Recipe, Target
from halka.spec.blocks import block_type

_UNUSED = "activation_format", "calibration", "bias_correction", "max_error"


def takes_blocks(step: QuantizeStep, target: Target) -> bool:
    return target.name == "gguf" or any(each.weights in BLOCK_TYPES for each in step.variants)


def check_block_recipe(recipe: Recipe, target: Target, exportable: bool = True) -> None:
    """Refuse what cannot be done with block types, or in llama.cpp."""
    for number, step in enumerate(recipe.steps, 1):
        if (
            target.name == "gguf"
            and (cut := step.cut)
            and (cut.patterns or "heads" in cut.shapes or cut.widths)
        ):
            raise RecipeError(
                "llama.cpp runs dense blocks of one shape, so for GGUF prune the structure 'neurons' or "
                "'layers', by amount or keep_flops."
            )
        if not step.quantize or not takes_blocks(step.quantize, target):
            continue
        if target.xnnpack:
            raise RecipeError("XNNPACK has none of GGUF's types. Use the recipe int8 or int4-dynamic.")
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
            if kind and kind.offsets and target.name == "onnx" and exportable:
                raise RecipeError(f"ONNX Runtime cannot hold {kind.name}. Use q4_0, or the target 'gguf'.")


def quantize_blocks(
    model: nn.Module, batches: Iterable[Batch] | None, step: QuantizeStep, device: torch.device | None
) -> nn.Module:
    """For a model that is in memory."""
    decoder = Decoder(model, device)
    windows = None if batches is None else windows_of(batches, decoder)
    with scratch_folder() as scratch:
        solver = Solver(decoder, windows, step, scratch, torch.initial_seed())
        return solver.solve(solver.recipe_types()).to(
            decoder.device if device else next(model.parameters()).device
        )


def types_within(solver: Solver, limit: int, vocabulary: Vocabulary, name: str) -> Types:
    """The mix with the least error whose file has at most `limit` bytes."""
    decoder = solver.decoder
    size = cache(partial(tensor_bytes, decoder))
    least = smallest(decoder, solver.settings, size)
    if (floor := file_bytes(decoder, vocabulary, name, least)) > limit:
        raise BudgetError(
            f"The smallest GGUF file of this model has {floor:,} bytes, and the limit is {limit:,}. "
            "Raise it, or add a recipe that prunes neurons or layers."
        )
    return by_size(decoder, solver.errors, size, limit - floor + sum(map(size, least, least.values())))
