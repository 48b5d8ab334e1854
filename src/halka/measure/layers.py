"""What a model is made of: its layers with their FLOPs, and the groups of channels that pruning can cut."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import nn

from halka.calibration import Batch, count_flops
from halka.calibration.calling import as_exported, inferring
from halka.errors import reason
from halka.graph import ChannelGroup
from halka.layers import Edit, LayerSummary, make_plain, summarize, working_copy
from halka.measure.results import GroupSummary
from halka.progress import stage
from halka.pruning import find_groups


def list_layers(model: nn.Module, batch: Batch) -> list[LayerSummary]:
    """Each layer, with its FLOPs for one sample of `batch`."""
    # A module such as nn.MultiheadAttention calls no layer; its plain form does, under names of its own.
    plain, names = make_plain(working_copy(model, temporary=True)), dict(model.named_modules())
    flops: Counter[str] = Counter()
    with inferring(plain):
        for name, count in count_flops(plain, as_exported(plain, batch)).items():
            while name not in names:
                name = name.rpartition(".")[0]
            flops[name] += count
    return summarize(model, flops)


def summarize_groups(
    model: nn.Module, batch: Batch, edits: Sequence[Edit] | None = None
) -> tuple[list[GroupSummary] | None, list[str]]:
    """A float model's groups, with what `edits` left of each; or None, and a note that says why."""
    try:
        with stage("Finding the prunable groups"), inferring(model):
            groups = find_groups(model, batch)
    except Exception as error:  # a listing is not worth losing a finished compression for
        return None, [f"The prunable groups are not known: the graph was not captured ({reason(error)})."]
    summaries = [
        GroupSummary(
            kind=group.kind,
            units=group.size,
            kept=None if edits is None else _kept(group, edits),
            writers=group.writers,
            readers=list(dict.fromkeys(weight.rpartition(".")[0] for weight in group.readers)),
            frozen=group.frozen,
        )
        for group in groups
    ]
    return summaries, []


def _kept(group: ChannelGroup, edits: Sequence[Edit]) -> int | None:
    """Follow one of the group's tensors through the cuts. Removing layers renames it, so that gives None."""
    if any(edit.get("deleted") or edit.get("bypassed") for edit in edits):
        return None
    if not group.slots:
        return group.size
    (tensor, axis), units = max(group.slots.items(), key=lambda slot: _count(slot[1]))
    for edit in edits:
        for dim, index in edit.get("tensors", {}).get(tensor, []):
            units = units[edit["kept"][index]["positions"]] if dim == axis else units
    return _count(units)


def _count(units: np.ndarray) -> int:
    return len(np.unique(units[units >= 0]))
