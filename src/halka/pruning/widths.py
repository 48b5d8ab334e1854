"""Removing channels, neurons and heads."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from halka.errors import ModelError
from halka.graph import ChannelGroup, ChannelMap
from halka.graph.calls import Inputs
from halka.graph.channels import ONE_UNIT, OUTPUT, WIDTH
from halka.layers import Edit, Manifest
from halka.progress import stage, track
from halka.pruning.group_edits import edit_for, try_groups
from halka.pruning.ranking import Ranking, in_passes, rank, rank_without_data
from halka.pruning.statistics import LayerStatistics
from halka.solvers import allocate, through_measurements
from halka.spec import PruneStep, Target

TRIALS_PER_GROUP = 2


def wanted_groups(
    channels: ChannelMap, structures: Collection[str], selected: Collection[str]
) -> list[ChannelGroup]:
    kinds = {*structures, *(["neurons"] if "channels" in structures else [])}
    wide = (g for g in channels.groups if g.size > 1 or g.frozen == ONE_UNIT)
    return [g for g in wide if g.kind in kinds and set(g.writers) <= set(selected)]


def cuttable(
    model: nn.Module, wanted: list[ChannelGroup], example: Inputs, target: Target, manifest: Manifest
) -> tuple[dict[ChannelGroup, np.ndarray], dict[ChannelGroup, re.Pattern[str]]]:
    """The numbers of units that each group may lose, and how to edit it. The rest are reported."""
    with stage("Trying each group"):
        policies = try_groups(model, [group for group in wanted if not group.frozen], example)
    # Nobody who asks for neurons means the outputs or a transformer's width, so those are not news.
    manifest.frozen |= {g.name: g.frozen for g in wanted if g.frozen and g.frozen not in (OUTPUT, WIDTH)}
    levels = {
        group: each for group in wanted if group in policies and len(each := _levels(group, target)) > 1
    }
    return levels, policies


def cut_widths(
    model: nn.Module,
    channels: ChannelMap,
    wanted: list[ChannelGroup],
    example: Inputs,
    stats: LayerStatistics | None,
    step: PruneStep,
    keep_flops: float | None,
    target: Target,
    generator: torch.Generator,
    manifest: Manifest,
) -> Edit:
    """Choose the units to remove. `model` stays as it is."""
    levels, policies = cuttable(model, wanted, example, target, manifest)
    if not levels:
        raise ModelError(_nothing_to_prune(channels, wanted, step))
    groups = list(levels)

    # Each budget is (some groups, their cost when so many units are gone, the limit).
    budgets = list(_budgets(channels, groups, step, keep_flops))
    even: dict[ChannelGroup, int] = {}
    for members, cost, limit in budgets:
        shares = allocate(
            [levels[g] for g in members],
            [(levels[g] / g.size) ** 2 * _worth(members, cost, g) for g in members],
            cost,
            limit,
        )
        even |= dict(zip(members, shares.astype(int), strict=True))
    method = step.method or ("second-order" if stats else "magnitude")
    if target.uniform:  # the runtime would pad the narrower ones again
        even = {group: max(even[other] for other in groups if other.size == group.size) for group in groups}
    measure = stats is not None and step.spread != "even" and len(groups) > 1 and not target.uniform
    rankings = _rankings(model, stats, levels, even, method, measure, step.repair, generator)

    counts = dict(even)
    for members, cost, limit in budgets:
        known = [group for group in members if rankings[group].error is not None]
        if known and not target.uniform:  # a group whose error cannot be measured keeps its even share
            options = [levels[g] if g in known else np.array([even[g]]) for g in members]
            error = [rankings[g].error[levels[g]] if g in known else np.zeros(1) for g in members]  # type: ignore[index]
            counts |= dict(zip(members, allocate(options, error, cost, limit).astype(int), strict=True))
        reached, whole = cost(np.array([counts[g] for g in members])), cost(np.zeros(len(members)))
        if reached > limit + 1e-9 * whole:
            what = "FLOPs" if keep_flops else members[0].kind
            manifest.note(
                f"{reached / whole:.1%} of the {what} are left, not the {limit / whole:.1%} asked for: "
                "every layer that can be cut is at its least width."
            )
    return edit_for(
        model, {group: rankings[group].order[: counts[group]] for group in groups if counts[group]}, policies
    )


def _worth(members: list[ChannelGroup], cost: Callable[[np.ndarray], float], group: ChannelGroup) -> float:
    """What the whole group costs. Error in proportion to it makes `allocate` cut each by the same share."""
    nothing = np.zeros(len(members))
    return (cost(nothing) - cost(nothing + [each is group for each in members])) * group.size


def _levels(group: ChannelGroup, target: Target) -> np.ndarray:
    """The numbers of units that may go, so that what is left is a width that the target runs fast."""
    step = 1
    if group.kind != "heads":
        width = min(int((units >= 0).sum()) for units in group.readers.values())
        multiple = target.width_multiple(width)
        step = multiple // math.gcd(multiple, max(1, width // group.size))
    return np.array([0, *(group.size - left for left in range((group.size - 1) // step * step, 0, -step))])


def _budgets(
    channels: ChannelMap, groups: list[ChannelGroup], step: PruneStep, keep_flops: float | None
) -> Iterator[tuple[list[ChannelGroup], Callable[[np.ndarray], float], float]]:
    if keep_flops is not None:
        spread = np.array([[group is other for other in groups] for group in channels.groups], dtype=float)
        yield groups, lambda removed: channels.flops(spread @ removed), keep_flops * channels.flops()
        return
    assert step.amount is not None
    for heads in (True, False):
        members = [group for group in groups if (group.kind == "heads") == heads]
        sizes = np.array([group.size for group in members])
        # A unit of a grouped convolution is several channels.
        widths = np.array(
            [1 if heads else min((u >= 0).sum() for u in g.slots.values()) / g.size for g in members]
        )
        if members:
            total = float(sizes @ widths)
            yield members, partial(_units_left, sizes, widths), total - round(step.amount * total)


def _units_left(sizes: np.ndarray, widths: np.ndarray, removed: np.ndarray) -> float:
    return float((sizes - removed) @ widths)


def _rankings(
    model: nn.Module,
    stats: LayerStatistics | None,
    levels: dict[ChannelGroup, np.ndarray],
    even: dict[ChannelGroup, int],
    method: str,
    measure: bool,
    repair: bool,
    generator: torch.Generator,
) -> dict[ChannelGroup, Ranking]:
    if stats is None or not (measure or method in ("second-order", "activation", "taylor")):
        return {group: rank_without_data(model, group, method, generator) for group in levels}
    rankings = {}
    for chunk, readers in in_passes(stats, levels):
        seen = stats.gather(readers, measure)
        for group in track(chunk, "Ranking units"):
            most = int(levels[group][-1]) if measure else even[group]
            first = max(even[group], int(levels[group][1]))
            curve = partial(_through, sorted({first, (first + most + 1) // 2})) if measure else None
            rankings[group] = rank(stats, group, seen, method, most, curve, repair)
    return rankings


def _through(trials: list[int], estimate: np.ndarray, measure: Callable[[int], float]) -> np.ndarray:
    return through_measurements(estimate, trials, [measure(count) for count in trials])


def _nothing_to_prune(channels: ChannelMap, wanted: list[ChannelGroup], step: PruneStep) -> str:
    reasons = [f"{group.name}: {group.frozen or 'it is at the least width'}" for group in wanted]
    free = sorted({group.kind for group in channels.groups if not group.frozen and group not in wanted})
    hint = f" Outside what was asked for, the model has {' and '.join(free)} to prune." if free else ""
    return (
        f"No {' or '.join(step.structure)} can be pruned. "
        + "".join(f"{why}. " for why in reasons[:4])
        + hint.strip()
    )
