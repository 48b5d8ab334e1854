"""Structured pruning: choose what goes, cut it out, and repair the rest."""

from collections.abc import Mapping

import torch
from torch import nn

from halka.calibration import Probe
from halka.errors import ModelError
from halka.graph import (
    call,
    map_channels,
    same_outputs,
)
from halka.layers import (
    Edit,
    apply_edit,
)
from halka.pruning.depth import cut_depth
from halka.pruning.repair import Repair
from halka.pruning.state import Run
from halka.pruning.study import NOT_STUDIED, Study
from halka.pruning.widths import TRIALS_PER_GROUP, cut_widths, wanted_groups

_DEPTH_SHARE = 1 / 3  # of the FLOPs to remove, when layers and widths are both pruned
_DEPTH_PROBE_SAMPLES = 32


def cut_shapes(run: Run) -> None:
    step, keep = run.step, run.step.keep_flops
    widths = [name for name in step.shapes if name != "layers"]
    original = run.snapshot()
    try:
        static = run.capture(original)
    except ModelError as error:
        raise ModelError(
            f"Changing shapes needs the model's graph, which was not captured: {error}. "
            "structure='weights' needs none."
        ) from error
    example = run.calls()[0]
    expected, flops = call(run.model, example), map_channels(static.captured_graph).flops()
    if "layers" in step.shapes:
        probe = run.batches and Probe(original, run.batches, _DEPTH_PROBE_SAMPLES)
        by_effect = step.method not in ("magnitude", "l1", "l2")
        share = keep and 1 - (1 - keep) * (_DEPTH_SHARE if widths else 1)
        edit = cut_depth(
            original, static, run.names(run.selected), example, probe if by_effect and probe else None,
            step.method or "magnitude", step.amount, share, not widths, run.generator, run.ledger,
        )  # fmt: skip
        study = run.batches and Study(static.lift(fold=False), run.batches, 0, run.generator)
        if edit.get("bypassed") or edit.get("deleted"):
            _apply(run, edit, study or None)
        original = run.snapshot()
        static = run.capture(original) if widths else static
    if widths:
        channels = map_channels(static.captured_graph)
        wanted = wanted_groups(channels, widths, run.names(run.selected))
        trials = TRIALS_PER_GROUP * sum(not group.frozen for group in wanted)
        study = run.batches and Study(static.lift(fold=False), run.batches, trials, run.generator)
        share = keep and min(1, keep * flops / channels.flops())
        edit = cut_widths(
            original,
            channels,
            wanted,
            example,
            study or None,
            step,
            share,
            run.target,
            run.generator,
            run.ledger,
        )
        _apply(run, edit, study or None)
    for name, module in run.model.named_modules():
        if module in run.selected and isinstance(module, nn.RNNBase | nn.RNNCellBase):
            run.ledger.frozen[name] = "a recurrent layer keeps its shape; structure='weights' can prune it"
    if not same_outputs(call(run.model, example), expected, values=False):
        raise ModelError("The cut model's outputs have other shapes than the original's.")


def _apply(run: Run, edit: Edit, study: Study | None) -> None:
    old_paths = {module: name for name, module in run.model.named_modules()}
    apply_edit(run.model, edit)
    run.ledger.edits.append(edit | {"made_plain": run.ledger.made_plain})
    run.ledger.made_plain = []
    if study is None or not run.step.repair:
        return
    cuts = {name.removesuffix(".weight"): dict(dims) for name, dims in edit.get("tensors", {}).items()}
    device = next(run.model.parameters()).device
    kept = {
        n: torch.tensor(edit["kept"][dims[0]]["positions"], device=device)
        for n, dims in cuts.items()
        if 0 in dims
    }
    readers = [name for name, dims in cuts.items() if 1 in dims]
    old_names = {name: old_paths[m] for name, m in run.model.named_modules() if m in old_paths}
    missed = [name for name in readers if name in old_names and old_names[name] not in study.layers]
    run.ledger.note(f"not refitted: {NOT_STUDIED}.", missed)
    repair = Repair(study, {*run.names(run.selected), *readers}, old_names=old_names, kept_outputs=kept)
    repair.run(run.capture(run.model).lift(fold=False), readers or _after_removal(study, old_names))
    run.reestimate_norms(study)


def _after_removal(study: Study, old_names: Mapping[str, str]) -> list[str]:
    """The new names of the layers that run after the first one that was removed."""
    order, remaining = list(study.layers), set(old_names.values())
    first = next((index for index, name in enumerate(order) if name not in remaining), len(order))
    return [new for new, old in old_names.items() if old in order[first:]]
