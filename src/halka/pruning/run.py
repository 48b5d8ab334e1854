"""One prune step from start to end."""

import copy
from collections.abc import Mapping

import torch
from torch import nn

from halka.calibration import Batch, Spool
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
    attach_ledger,
    check_finite,
    detach_from,
    hiding,
    ledger_of,
    make_plain,
    pack_sparse,
    unpack_sparse,
    weight_names,
    working_copy,
)
from halka.numerics import Format
from halka.pruning.explicit import Atlas
from halka.pruning.shapes import cut_shapes
from halka.pruning.sparsify import add_zeros
from halka.pruning.state import NotCaptured, Run
from halka.pruning.trial import try_groups
from halka.spec import PruneStep, Target


def prune_model(
    model: nn.Module,
    batches: Spool | None,
    example: Batch | None,
    step: PruneStep,
    target: Target,
    device: torch.device | None = None,
    grids: Mapping[str, Format] | None = None,
    atlas: Atlas | None = None,
) -> nn.Module:
    """A pruned copy of `model`. Without `batches`, cutting shapes needs an `example` to trace.

    The layers in `grids` are rounded to those formats in the sweep that gives them their zeros. An `atlas`
    of the same model, batches and selection saves time, and changes nothing.
    """
    run = start_run(model, batches, example, step, target, device)
    ledger = run.ledger
    try:
        if step.explicit:
            (atlas or Atlas(run)).cut(run)
        elif step.shapes:
            cut_shapes(run)
    except NotCaptured as error:
        raise ModelError(f"{error} structure='weights' needs none.") from error
    for pattern in step.patterns:
        add_zeros(run, pattern, grids or {})
    work = pack_sparse(run.model, run.names(run.sparse))
    ledger.samples = max(ledger.samples, batches.samples if batches else 0)
    if batches and batches.cut_short:
        ledger.note(f"Calibration read the first {batches.samples} samples. Set samples= for more.")
    attach_ledger(work, ledger)
    work.eval()
    return work


def start_run(
    model: nn.Module,
    batches: Spool | None,
    example: Batch | None,
    step: PruneStep,
    target: Target,
    device: torch.device | None,
) -> Run:
    if isinstance(model, StaticModel):
        raise ModelError("This model is statically quantized. Prune first, and quantize afterwards.")
    work, sparse = unpack_sparse(working_copy(model))
    ledger = copy.deepcopy(ledger_of(model))
    plain = make_plain(working_copy(work))
    layers = [name for name, module in plain.named_modules() if weight_names(module)]
    selected = set(layers) if step.layers is None else matching(step.layers, layers, (work, plain), "layers")
    skipped = matching(step.skip, [name for name, _ in plain.named_modules()], (work, plain), "skip")
    selected -= skipped
    check_finite(plain)
    ledger.made_plain += [path for path in hiding(work, layers) if path not in ledger.made_plain]
    work = make_plain(work, ledger.made_plain).to(device)
    detach_from(work, model)

    if batches and (step.shapes or step.explicit):  # a graph takes lists of one length
        batches = batches.of_one_length()
    selected_modules, skipped_modules, sparse_modules = (
        set(map(work.get_submodule, names)) for names in (selected, skipped, sparse)
    )
    return Run(
        work, batches, example, step, target, ledger, selected_modules, skipped_modules, sparse_modules
    )


def survey_groups(model: nn.Module, example: Batch) -> list[ChannelGroup]:
    """Every channel group of a float model, each frozen one with its reason."""
    work = make_plain(unpack_sparse(working_copy(model))[0])
    inputs = without_cache(work, example.inputs)
    with torch.no_grad():
        groups = map_channels(to_static(work, [inputs], any_size=False).captured_graph).groups
        try_groups(work, [group for group in groups if not group.frozen and group.size > 1], inputs)
    return groups
