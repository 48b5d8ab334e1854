"""Structured pruning: choose what goes, cut it out, and reconstruct the rest."""

from torch import nn

from halka.graph import (
    map_channels,
)
from halka.pruning.depth import cut_depth
from halka.pruning.state import Run
from halka.pruning.statistics import LayerStatistics
from halka.pruning.widths import TRIALS_PER_GROUP, cut_widths, wanted_groups

_DEPTH_SHARE = 1 / 3  # of the FLOPs to remove, when layers and widths are both pruned


def cut_shapes(run: Run) -> None:
    step, keep = run.step, run.step.keep_flops
    widths = [name for name in step.shapes if name != "layers"]
    original = run.snapshot()
    static = run.capture_to_cut(original)
    example = run.calls()[0]
    flops = map_channels(static.captured_graph).flops()
    if "layers" in step.shapes:
        by_effect = step.method not in ("magnitude", "l1", "l2")
        share = keep and 1 - (1 - keep) * (_DEPTH_SHARE if widths else 1)
        edit = cut_depth(
            original,
            static,
            selected=run.names(run.selected),
            example=example,
            batches=run.batches if by_effect else None,
            method=step.method or "magnitude",
            amount=step.amount,
            keep_flops=share,
            exact=not widths,
            generator=run.generator,
            manifest=run.manifest,
            whole_blocks=run.target.uniform,
        )
        stats = run.batches and LayerStatistics(static.lift(fold=False), run.batches, 0, run.generator)
        if edit.get("bypassed") or edit.get("deleted"):
            run.apply([edit], stats or None)
        original = run.snapshot()
        static = run.capture(original) if widths else static
    if widths:
        channels = map_channels(static.captured_graph)
        wanted = wanted_groups(channels, widths, run.names(run.selected))
        trials = TRIALS_PER_GROUP * sum(not group.frozen for group in wanted)
        stats = run.batches and LayerStatistics(static.lift(fold=False), run.batches, trials, run.generator)
        share = keep and min(1, keep * flops / max(channels.flops(), 1))
        edit = cut_widths(
            original,
            channels,
            wanted,
            example,
            stats or None,
            step,
            share,
            run.target,
            run.generator,
            run.manifest,
        )
        run.apply([edit], stats or None)
    for name, module in run.model.named_modules():
        if module in run.selected and isinstance(module, nn.RNNBase | nn.RNNCellBase):
            run.manifest.frozen[name] = "a recurrent layer keeps its shape; structure='weights' can prune it"
