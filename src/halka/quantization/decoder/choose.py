"""A format for each matrix, from a recipe."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from halka.decoders import Decoder
from halka.errors import ModelError, RecipeError
from halka.graph import matching
from halka.layers import Manifest
from halka.layers.manifest import NOT_SELECTED
from halka.numerics import Format
from halka.numerics.blocks import BLOCK_TYPES, BlockType
from halka.numerics.format import as_format
from halka.quantization.decoder.footprint import Footprint, Types
from halka.quantization.decoder.type_errors import TypeErrors
from halka.spec import QuantizeStep, Settings, Target
from halka.spec.blocks import block_type, fitting, wants_padding

_SMALLEST_BLOCK = min(kind.block for kind in BLOCK_TYPES.values())
_HEAD_SHARE = 0.15  # of the other layers' error: the most that a head may add to save two bits
_LIKE_Q4_0 = Format("int4", group_size=32, scale_dtype="bf16")


class Choice(NamedTuple):
    """How one matrix is rounded. `activations` is the grid of its inputs, with a scale for each token."""

    kind: BlockType | Format
    gptq: bool = True
    activations: Format | None = None


def named(decoder: Decoder, selectors: Sequence[str], what: str) -> set[str]:
    """The matrices that the selectors name. A tied table answers to both of its names."""
    matrices = decoder.matrix_of | {decoder.output: decoder.head}
    layers = matching(selectors, matrices, [decoder.model, decoder.outline], what)
    found = {matrices[layer] for layer in layers}
    for name in found - {decoder.head}:
        if not layers.issuperset(decoder.layers[name]):
            raise RecipeError(
                f"A block's experts share one format, so name all of '{name}' in {what}, or none."
            )
    return found


def settings_of(
    decoder: Decoder, step: QuantizeStep, target: Target, manifest: Manifest
) -> dict[str, Settings]:
    """For each selected matrix whose rows allow a block type. The manifest is told of the others."""
    selected = set(decoder.matrices) if step.layers is None else named(decoder, step.layers, "layers")
    selected -= named(decoder, step.skip, "skip")
    overridden = [(override, named(decoder, override.layers, "overrides")) for override in step.overrides]
    found = {}
    for name, (_, columns) in decoder.matrices.items():
        settings = step.settings([override for override, names in overridden if name in names])
        if name not in selected:
            manifest.left_in_float[name] = NOT_SELECTED
        elif target.float_tables and name in (decoder.embedding, decoder.head):
            manifest.left_in_float[name] = target.float_tables
        elif columns % _SMALLEST_BLOCK == 0:
            found[name] = settings
        elif is_rounded(settings):
            manifest.left_in_float[name] = f"its rows of {columns} are no multiple of 32"
    if not found and is_rounded(step):
        raise ModelError("Nothing to quantize: no selected layer has rows that are a multiple of 32 long.")
    return found


def is_rounded(settings: Settings) -> bool:
    return settings.weights in BLOCK_TYPES or as_format(settings.weights).scaled


def footprint_for(
    footprints: Sequence[Footprint], step: QuantizeStep, settings: Mapping[str, Settings]
) -> Footprint:
    """The one with the step's padding. If it names none, 2 and 3-bit types get what makes them smallest."""
    if step.pad is not None:
        return max((x for x in footprints if set(x.pad) <= set(step.pad)), key=lambda each: len(each.pad))
    if not any(wants_padding(block_type(each.weights)) for each in settings.values()):
        return footprints[0]
    return min(footprints, key=lambda x: sum(x.bytes_of(*pair) for pair in _fitted(x, settings).items()))


def by_recipe(
    decoder: Decoder,
    footprint: Footprint,
    settings: Mapping[str, Settings],
    head_is_free: bool,
    errors: TypeErrors | None,
    manifest: Manifest,
) -> Types:
    """With `head_is_free`, the head gets 6 or 8 bits, since every logit passes through it unaveraged."""
    types, replaced, head = _fitted(footprint, settings), defaultdict(list), decoder.head
    for name, given in types.items():
        asked = block_type(settings[name].weights)
        if asked and asked.name != given and not (head_is_free and name == head):
            replaced[asked.name, given].append(name)
    for (wanted, given), names in replaced.items():
        manifest.note(f"{wanted} needs rows that are a multiple of 256 long, so these are {given}.", names)
    if head_is_free and head in types and types[head] != "q8_0":
        fits = "q6_k" in footprint.kinds(head)
        if fits and errors:
            others = sum(errors(name, kind) for name, kind in types.items() if name != head)
            fits = errors(head, "q6_k") <= _HEAD_SHARE * others
        types[head] = "q6_k" if fits else "q8_0"
    return types


def _fitted(footprint: Footprint, settings: Mapping[str, Settings]) -> Types:
    types = {}
    for name, each in settings.items():
        kind = fitting(block_type(each.weights), footprint.shapes[name][1])
        assert kind is not None
        types[name] = kind.name if kind.name in footprint.kinds(name) else "q3_k"
    return types


def in_formats(
    decoder: Decoder, settings: Mapping[str, Settings], target: Target, manifest: Manifest
) -> dict[str, Choice]:
    """For a target that has plain formats, with scales in bfloat16, and none of GGUF's types."""
    if not settings:
        raise RecipeError(f"With this recipe nothing is quantized. Use {target.advice}.")
    choices = {}
    for name, each in settings.items():
        mode = target.activations_for("linear", each.activations)
        weights = replace(target.weight_format(each.weights, "linear", mode), scale_dtype="bf16")
        activations = target.activation_format(each.activation_format, mode, weights) if mode else None
        if activations and activations.kind == "int" and len(decoder.layers[name]) > 1:
            activations = None
            manifest.note("The experts' inputs stay in float, since transformers loads no experts in W8A8.")
        if (columns := decoder.matrices[name][1]) % (weights.group_size or 1):
            raise RecipeError(
                f"'{name}' has rows of {columns}, which are no whole groups of {weights.group_size}."
            )
        # q4_0's solver also tries negative scales, with which a group's peak may take the code -8.
        kind = replace(BLOCK_TYPES["q4_0"], bfloat16_scales=True) if weights == _LIKE_Q4_0 else weights
        choices[name] = Choice(kind, each.method == "gptq", activations)
    return choices
