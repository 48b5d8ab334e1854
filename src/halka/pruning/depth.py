"""Removing whole layers: residual blocks, and residual branches."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from halka.calibration import CalibrationData, Probe
from halka.errors import ModelError
from halka.graph import Bypass, ChannelMap, StaticModel, call, find_bypasses
from halka.graph.calls import Inputs
from halka.layers import Edit, Manifest, apply_edit
from halka.progress import stage, track
from halka.pruning.editing import edited, failure_with
from halka.pruning.kv_cache import cache_agrees, short_prompt

_REMEASURED = 4  # between removals, only so many of the cheapest are measured again
# Each block's trial runs all the others. So with more blocks than these, it gets fewer samples.
_PROBE_SAMPLES, _MANY_BLOCKS = 32, 32
_MOST_ROUNDS = 6  # of measuring again
_LAYER_INDEX = re.compile(r"layer_(idx|id|index|num|number)$")
_LAYER_COUNT = re.compile(
    r"^(n|num)_(hidden_|decoder_|encoder_)?(layers?|blocks)$|^depth$|^(en|de)coder_layers$"
)


def cut_depth(
    model: nn.Module,
    static: StaticModel,
    channels: ChannelMap,
    selected: Collection[str],
    example: Inputs,
    batches: CalibrationData | None,
    method: str,
    amount: float | None,
    keep_flops: float | None,
    exact: bool,
    generator: torch.Generator,
    manifest: Manifest,
    whole_blocks: bool,
) -> Edit:
    """Choose the layers to remove, by their effect on `batches` if there are any.

    Unless `exact`, it stops short of `keep_flops` rather than passing it.
    """
    bypasses = find_bypasses(static.captured_graph, static)
    if whole_blocks:
        bypasses = [each for each in bypasses if each.modules[-1].rpartition(".")[2].isdigit()]
    edits = removable(model, bypasses, selected, example, manifest)
    if not edits:
        if exact:
            raise ModelError(
                "No layers can be pruned: the selection has no residual block or branch to bypass."
            )
        return {}
    samples = _PROBE_SAMPLES * min(1, _MANY_BLOCKS / len(edits)) ** 2
    probe = Probe(model, batches, samples) if batches else None
    flops = {each: channels.flops_inside(each.modules) for each in edits}
    left, chosen = channels.flops(), list[Bypass]()
    goal = None if keep_flops is None else keep_flops * left
    most = min(len(edits) - 1 or 1, len(edits) if amount is None else max(1, round(amount * len(edits))))
    wanted = most if keep_flops is None else max(1, round((1 - keep_flops) * len(edits)))

    def price(candidate: Bypass) -> float:
        if method == "random":
            error = float(torch.rand((), generator=generator))
        elif probe is None:
            weights = [
                p for path in candidate.modules for p in model.get_submodule(path).parameters() if p.ndim > 1
            ]
            error = float(
                torch.cat([p.flatten().float() for p in weights]).abs().pow(1 if method == "l1" else 2).mean()
            )
        else:
            error = bypass_error(model, edits, [*chosen, candidate], probe) - so_far
        return error if goal is None or probe is None else error / max(flops[candidate], 1)

    so_far = 0.0
    with stage("Measuring each layer's effect"):
        prices = {candidate: price(candidate) for candidate in edits}
        while prices and len(chosen) < most and (goal is None or left > goal):
            if chosen and len(chosen) % -(-wanted // _MOST_ROUNDS) == 0 and probe and method != "random":
                so_far = bypass_error(model, edits, chosen, probe)
                prices |= {each: price(each) for each in sorted(prices, key=prices.__getitem__)[:_REMEASURED]}
            best = min(prices, key=prices.__getitem__)
            if not exact and goal is not None and left - flops[best] < goal:
                break
            chosen.append(best)
            left -= flops[best]
            del prices[best]
            prices = {
                each: cost for each, cost in prices.items() if not _empties_a_stack(model, each, chosen)
            }
    if exact and goal is not None and left > goal:
        manifest.note(f"{left / channels.flops():.1%} of the FLOPs are left: no more layers can be removed.")
    manifest.note("removed.", [each.modules[-1] for each in edits if each in chosen])
    return removal_edit(model, edits, chosen, example)


def bypass_error(model: nn.Module, edits: dict[Bypass, Edit], chosen: list[Bypass], probe: Probe) -> float:
    """The squared error of the output without these layers."""
    with _bypassing(model, _merged(edits, chosen)):
        return probe.error(model) ** 2


def removal_edit(model: nn.Module, edits: dict[Bypass, Edit], chosen: list[Bypass], example: Inputs) -> Edit:
    blocks = [each.modules[0] for each in chosen if each.is_block]
    return _closing_gaps(model, _merged(edits, chosen), blocks, example)


def _empties_a_stack(model: nn.Module, candidate: Bypass, chosen: list[Bypass]) -> bool:
    """Whether it is the last block of a list: a decoder without layers, say, would have no cache."""
    path = candidate.modules[0].rpartition(".")[0]
    stack = model.get_submodule(path)
    gone = sum(each.is_block and each.modules[0].rpartition(".")[0] == path for each in chosen)
    return candidate.is_block and isinstance(stack, nn.ModuleList) and 0 < gone == len(stack) - 1


def _selected(bypasses: list[Bypass], model: nn.Module, selected: Collection[str]) -> list[Bypass]:
    def layers(bypass: Bypass) -> set[str]:
        inside = (
            each for path in bypass.modules for each in model.get_submodule(path).named_modules(prefix=path)
        )
        return {name for name, module in inside if any(p.ndim > 1 for p in module.parameters(recurse=False))}

    return [
        each
        for each in bypasses
        if layers(each) & set(selected)
        and not {n for n in layers(each) if n not in selected and hasattr(model.get_submodule(n), "weight")}
    ]


def removable(
    model: nn.Module, bypasses: list[Bypass], selected: Collection[str], example: Inputs, manifest: Manifest
) -> dict[Bypass, Edit]:
    """The stand-ins for each selected bypass with which the model still runs. The others are reported."""
    bypasses = _selected(bypasses, model, selected)
    lengths: dict[str, int | None] = {}

    def record(path: str, module: nn.Module, args: Any, output: Any) -> None:
        lengths[path] = len(output) if isinstance(output, tuple | list) else None

    with ExitStack() as stack:
        for path in {path for each in bypasses for path in each.modules}:
            stack.enter_context(model.get_submodule(path).register_forward_hook(partial(record, path)))
        expected = call(model, example)
    prompt = short_prompt(model, example)
    edits = {
        each: {
            path: {"zeros": not each.is_block and path == each.modules[-1], "outputs": lengths.get(path)}
            for path in each.modules
        }
        for each in bypasses
    }

    def failure(suspects: list[Bypass]) -> str | None:
        edit = _merged(edits, suspects)
        reason = failure_with(model, {"bypassed": edit}, example, expected)
        if reason is None and prompt is not None:
            blocks = [each.modules[0] for each in suspects if each.is_block]
            closed = _closing_gaps(model, edit, blocks, prompt)
            reason = None if cache_agrees(edited(model, closed), prompt) else "cannot use its cache"
        return reason

    # Many are tried at once, and alone only if that fails. No two of them are neighbours.
    for suspects in track(
        [bypasses[start::3] for start in range(min(3, len(bypasses)))], "Trying each block"
    ):
        for each in suspects if failure(suspects) else ():
            if reason := failure([each]):
                manifest.frozen[each.modules[-1]] = f"the model {reason} without it"
                del edits[each]
    return edits


@contextmanager
def _bypassing(model: nn.Module, bypassed: Edit) -> Iterator[None]:
    """In place, since a copy takes longer than a pass."""
    modules = {path: model.get_submodule(path) for path in bypassed}
    try:
        apply_edit(model, {"bypassed": bypassed})
        yield
    finally:
        for path, module in modules.items():
            model.set_submodule(path, module)


def _merged(edits: dict[Bypass, Edit], chosen: list[Bypass]) -> Edit:
    return {path: options for each in chosen for path, options in edits[each].items()}


def _closing_gaps(model: nn.Module, bypassed: Edit, blocks: list[str], example: Inputs) -> Edit:
    """Delete the blocks from their lists, if that answers the same as bypassing them.

    A KV cache is indexed by layer, and must not have a gap, so the later layers are renumbered.
    """
    deleted: dict[str, list[int]] = defaultdict(list)
    for path in blocks:
        parent, _, position = path.rpartition(".")
        if isinstance(model.get_submodule(parent), nn.ModuleList):
            deleted[parent].append(int(position))
    attributes: dict[str, dict[str, Any]] = defaultdict(dict)
    for parent, positions in deleted.items():
        items = list(model.get_submodule(parent).children())
        kept = [index for index in range(len(items)) if index not in positions]
        for new, old in enumerate(kept):
            for path, module in items[old].named_modules(prefix=f"{parent}.{new}"):
                for name, value in vars(module).items():
                    if _LAYER_INDEX.match(name) and type(value) is int and value == old != new:
                        attributes[path][name] = new
        owner = parent.rpartition(".")[0]
        attributes[owner] |= _counts(model.get_submodule(owner), parent, len(items), kept)
    rest = {
        path: each
        for path, each in bypassed.items()
        if path.rpartition(".")[0] not in deleted or path not in blocks
    }
    closed = {"bypassed": rest, "deleted": dict(deleted), "attributes": dict(attributes)}
    expected = call(edited(model, {"bypassed": bypassed}), example)
    return (
        closed
        if failure_with(model, closed, example, expected, values=True) is None
        else {"bypassed": bypassed}
    )


def _counts(owner: nn.Module, path: str, length: int, kept: list[int]) -> dict[str, Any]:
    """New values for what the list's owner, and its configuration, say about the list."""
    changes: dict[str, Any] = {}
    for prefix, holder in (("", owner), ("config.", getattr(owner, "config", None))):
        for name, value in getattr(holder, "__dict__", {}).items():
            other_stack = any(side in name and side not in path for side in ("encoder", "decoder"))
            if _LAYER_COUNT.search(name) and value == length and not other_stack:
                changes[prefix + name] = len(kept)
            elif name == "layer_types" and isinstance(value, list) and len(value) == length:
                changes[prefix + name] = [value[index] for index in kept]
    return changes
