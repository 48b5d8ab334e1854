"""One step that prunes or reshapes, from start to end."""

import copy
from collections.abc import Mapping

import torch
from torch import nn

from halka.calibration import Batch, CalibrationData
from halka.errors import ModelError
from halka.graph import (
    ChannelGroup,
    StaticModel,
    map_channels,
    matching,
    to_static,
    without_cache,
)
from halka.layers import (
    attach_manifest,
    check_finite,
    detach_from,
    hiding,
    make_plain,
    manifest_of,
    pack_sparse,
    unpack_sparse,
    weight_names,
    working_copy,
)
from halka.numerics import Format
from halka.pruning.depth import cut_depth
from halka.pruning.explicit import Prunables
from halka.pruning.group_edits import try_groups
from halka.pruning.low_rank import factor_layers
from halka.pruning.resolution import resize_input
from halka.pruning.sparsify import add_zeros
from halka.pruning.state import NotCaptured, Run
from halka.pruning.statistics import LayerStatistics
from halka.pruning.tokens import merge_tokens
from halka.pruning.widths import TRIALS_PER_GROUP, cut_widths, wanted_groups
from halka.spec import FactorStep, MergeStep, PruneStep, Target
from halka.spec.steps import Reshaping

_DEPTH_SHARE = 1 / 3  # of the FLOPs to remove, when layers and widths are both pruned


def prune_model(
    model: nn.Module,
    batches: CalibrationData | None,
    example: Batch | None,
    step: PruneStep,
    target: Target,
    device: torch.device | None = None,
    grids: Mapping[str, Format] | None = None,
    prunables: Prunables | None = None,
) -> nn.Module:
    """A pruned copy of `model`. Without `batches`, cutting shapes needs an `example` to trace.

    The layers in `grids` are rounded to those formats as they get their zeros, as in SparseGPT. `prunables`
    of the same model, batches and selection save time, and change nothing.
    """
    run = start_run(model, batches, example, step, target, device)
    run.check_unmerged()
    try:
        if step.explicit:
            (prunables or Prunables(run)).cut(run)
        elif step.shapes:
            cut_shapes(run)
    except NotCaptured as error:
        raise ModelError(f"{error} structure='weights' needs none.") from error
    for pattern in step.patterns:
        add_zeros(run, pattern, grids or {})
    return _finished(run)


def reshape_model(
    model: nn.Module,
    batches: CalibrationData | None,
    example: Batch | None,
    step: Reshaping,
    target: Target,
    device: torch.device | None = None,
) -> nn.Module:
    """A copy of `model` with low-rank factors, fewer tokens or fewer pixels."""
    if isinstance(step, MergeStep) and batches:  # it learns nothing from them
        example, batches = batches[0], None
    selection = step.model_dump(include={"layers", "skip"})
    run = start_run(model, batches, example, PruneStep(amount=0.5, **selection), target, device)
    if isinstance(step, FactorStep):
        factor_layers(run, step)
    elif isinstance(step, MergeStep):
        merge_tokens(run, step)
    else:
        resize_input(run, step)
    return _finished(run)


def _finished(run: Run) -> nn.Module:
    manifest, batches = run.manifest, run.batches
    work = pack_sparse(run.model, run.names(run.sparse))
    manifest.samples = max(manifest.samples, batches.samples if batches else 0)
    if batches and batches.cut_short:
        manifest.note(f"Calibration read the first {batches.samples} samples. Set samples= for more.")
    attach_manifest(work, manifest)
    work.eval()
    return work


def start_run(
    model: nn.Module,
    batches: CalibrationData | None,
    example: Batch | None,
    step: PruneStep,
    target: Target,
    device: torch.device | None,
) -> Run:
    if isinstance(model, StaticModel):
        raise ModelError("This model is statically quantized. Prune first, and quantize afterwards.")
    work, sparse = unpack_sparse(working_copy(model))
    manifest = copy.deepcopy(manifest_of(model))
    plain = make_plain(working_copy(work))
    layers = [name for name, module in plain.named_modules() if weight_names(module)]
    selected = set(layers) if step.layers is None else matching(step.layers, layers, (work, plain), "layers")
    skipped = matching(step.skip, [name for name, _ in plain.named_modules()], (work, plain), "skip")
    selected -= skipped
    check_finite(plain)
    manifest.made_plain += [path for path in hiding(work, layers) if path not in manifest.made_plain]
    work = make_plain(work, manifest.made_plain).to(device)
    detach_from(work, model)

    if batches and (step.shapes or step.explicit):  # a graph takes lists of one length
        batches = batches.of_one_length()
    selected_modules, skipped_modules, sparse_modules = (
        set(map(work.get_submodule, names)) for names in (selected, skipped, sparse)
    )
    return Run(
        work, batches, example, step, target, manifest, selected_modules, skipped_modules, sparse_modules
    )


def find_groups(model: nn.Module, example: Batch) -> list[ChannelGroup]:
    """Every channel group of a float model, each frozen one with its reason."""
    work = make_plain(unpack_sparse(working_copy(model))[0])
    inputs = without_cache(work, example.inputs)
    with torch.no_grad():
        groups = map_channels(to_static(work, [inputs], any_size=False).captured_graph).groups
        try_groups(work, [group for group in groups if not group.frozen and group.size > 1], inputs)
    return groups


def cut_shapes(run: Run) -> None:
    step, keep = run.step, run.step.keep_flops
    widths = [name for name in step.shapes if name != "layers"]
    original = run.snapshot()
    static = run.capture_to_cut(original)
    example = run.calls()[0]
    channels = map_channels(static.captured_graph)
    flops = channels.flops()
    if "layers" in step.shapes:
        by_effect = step.method not in ("magnitude", "l1", "l2")
        share = keep and 1 - (1 - keep) * (_DEPTH_SHARE if widths else 1)
        edit = cut_depth(
            original,
            static,
            channels,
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
        if widths:
            original = run.snapshot()
            static = run.capture(original)
            channels = map_channels(static.captured_graph)
    if widths:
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
