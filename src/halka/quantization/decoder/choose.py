"""A block type for each layer, from a recipe."""

from collections import defaultdict
from collections.abc import Mapping

from halka.decoders import HEAD, Decoder
from halka.errors import ModelError
from halka.graph import matching
from halka.layers import Manifest
from halka.layers.manifest import NOT_SELECTED
from halka.numerics.blocks import BLOCK_TYPES
from halka.spec import QuantizeStep, Settings
from halka.spec.blocks import block_type, fitting

Types = dict[str, str]  # layer -> block type; a layer that is absent stays in float
Errors = Mapping[str, Mapping[str, float]]  # layer -> block type -> KL divergence

_SMALLEST_BLOCK = min(kind.block for kind in BLOCK_TYPES.values())
_HEAD_SHARE = 0.15  # of the other layers' error: the most that a head may add to save two bits


def settings_of(decoder: Decoder, step: QuantizeStep, manifest: Manifest) -> dict[str, Settings]:
    """For each selected layer whose rows allow a block type. The manifest is told of the others."""
    paths = {name: decoder.paths[name] for name in decoder.matrices}
    # A tied table answers to both of its names.
    aliases = {path: name for name, path in paths.items()} | {decoder.family.outer[HEAD]: decoder.head}

    def named(selectors: list[str], what: str) -> set[str]:
        return {aliases[path] for path in matching(selectors, aliases, [decoder.model], what)}

    selected = (set(paths) if step.layers is None else named(step.layers, "layers")) - named(
        step.skip, "skip"
    )
    overridden = [(override, named(override.layers, "overrides")) for override in step.overrides]
    found = {}
    for name, (_, columns) in decoder.matrices.items():
        settings = step.settings([override for override, names in overridden if name in names])
        if name not in selected:
            manifest.left_in_float[paths[name]] = NOT_SELECTED
        elif columns % _SMALLEST_BLOCK == 0:
            found[name] = settings
        elif block_type(settings.weights):
            manifest.left_in_float[paths[name]] = f"its rows of {columns} are no multiple of 32"
    if not found and block_type(step.weights):
        raise ModelError("Nothing to quantize: no selected layer has rows that are a multiple of 32 long.")
    return found


def by_recipe(
    decoder: Decoder,
    settings: Mapping[str, Settings],
    head_is_free: bool,
    errors: Errors,
    manifest: Manifest,
) -> Types:
    """With `head_is_free`, the head gets 6 or 8 bits, since every logit passes through it unaveraged."""
    types, replaced = {}, defaultdict(list)
    for name, each in settings.items():
        wanted = block_type(each.weights)
        kind = fitting(wanted, decoder.matrices[name][1])
        assert wanted and kind
        types[name] = kind.name
        if kind is not wanted and not (head_is_free and name == decoder.head):
            replaced[wanted.name, kind.name].append(decoder.paths[name])
    for (asked, given), paths in replaced.items():
        manifest.note(f"{asked} needs rows that are a multiple of 256 long, so these are {given}.", paths)
    if head_is_free and (head := decoder.head) in types and types[head] != "q8_0":
        others = sum(errors[name][kind] for name, kind in types.items() if errors and name != head)
        harmless = not errors or errors[head]["q6_k"] <= _HEAD_SHARE * others
        types[head] = "q6_k" if harmless and decoder.matrices[head][1] % 256 == 0 else "q8_0"
    return types
