"""Turning a choice of units into an edit, and finding by experiment which groups a model lets go of.

A graph shows `view(batch, tokens, 12, 64)` whether the 12 was an attribute, a tensor's size or a literal.
So each group is cut once on a copy, and the copy must answer like the model with those units masked.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import nn

from halka.errors import brief
from halka.graph import ChannelGroup, call, map_tensors, same_outputs
from halka.graph.calls import Inputs
from halka.layers import TRANSPOSED_CONVS, Edit, name_some, working_copy
from halka.pruning.editing import edited

Removal = Mapping[ChannelGroup, np.ndarray]  # the units to remove from each group

# Which of a module's integer attributes follow a size that it spells out, tried in this order.
_NEVER = re.compile(
    r"(?<!all_)head_?(dim|size)$|dim_head|d_kv|d_head|per_head|groups|idx|index|window|kernel|stride"
)
_USUAL = re.compile(r"^(n|num)_?.*heads?$|^heads$|all_head|^(inner|attn)_dim$|split_size")
POLICIES = (_USUAL, re.compile(r"head|dim|size|width|chan|feat|embd"), re.compile(r""))


def edit_for(model: nn.Module, removal: Removal, policies: Mapping[ChannelGroup, re.Pattern[str]]) -> Edit:
    gone: dict[tuple[str, int], np.ndarray] = {}
    sizes: dict[str, dict[str, int]] = defaultdict(dict)
    for group, units in removal.items():
        for key, owners in group.slots.items():
            gone[key] = np.isin(owners, units) | gone.get(key, False)
        for path, changes in _resized(group, units).items():
            for name, value in vars(model.get_submodule(path)).items():
                follows = policies[group].search(name) and (group.kind != "heads" or not _NEVER.search(name))
                if type(value) is int and value in changes and follows and not name.startswith("_"):
                    sizes[path][name] = sizes[path].get(name, value) - changes[value]
    kept: dict[tuple[int, ...], int] = {}
    tensors = defaultdict(list)
    for (name, dim), mask in gone.items():
        if mask.any():
            entry = (len(mask), *np.flatnonzero(~mask).tolist())
            tensors[name].append([dim, kept.setdefault(entry, len(kept))])
    return {
        "tensors": dict(tensors),
        "kept": [{"of": size, "positions": positions} for size, *positions in kept],
        "attributes": dict(sizes),
    }


def _resized(group: ChannelGroup, units: np.ndarray) -> dict[str, dict[int, int]]:
    """For each module that spells out sizes: each size that it may hold, and by how much that falls."""
    result: dict[str, dict[int, int]] = defaultdict(dict)
    for path, owners in group.sized:
        for each in (owners, *(group.slots.values() if group.kind == "heads" else ())):
            result[path].setdefault(len(each), int(np.isin(each, units).sum()))
    return result


def masked(model: nn.Module, removal: Removal) -> nn.Module:
    """A copy in which nothing reads the removed units."""
    copy = working_copy(model)
    for group, units in removal.items():
        for name in group.readers:
            weight = copy.get_parameter(name)
            dim = 0 if isinstance(copy.get_submodule(name.rpartition(".")[0]), TRANSPOSED_CONVS) else 1
            positions = torch.from_numpy(np.flatnonzero(np.isin(group.slots[name, dim], units)))
            weight.data = weight.data.index_fill(dim, positions.to(weight.device), 0)
    return copy


def _subsets(groups: list[ChannelGroup]) -> Iterator[list[ChannelGroup]]:
    """All the groups, then subsets that part every two: those that share a size can only be cut alike."""
    yield groups
    for bit in range((len(groups) - 1).bit_length() if groups[0].sized else 0):
        yield [group for index, group in enumerate(groups) if index >> bit & 1]


def try_groups(
    model: nn.Module, groups: list[ChannelGroup], example: Inputs
) -> dict[ChannelGroup, re.Pattern[str]]:
    """The way to update attributes for each group that can be cut. The others are frozen, with the reason."""

    def run(module: nn.Module) -> object:
        return call(module, map_tensors(example, lambda _, x: x.clone()))

    def failure(suspects: list[ChannelGroup], policy: re.Pattern[str]) -> str | None:
        # Scattered units, so that indices which were followed wrongly cannot come out right.
        random = np.random.default_rng(0)
        removal = {g: random.permutation(g.size)[: max(1, g.size * 2 // 5)] for g in suspects}
        try:
            cut = edited(model, edit_for(model, removal, dict.fromkeys(suspects, policy)))
            same = same_outputs(run(cut), run(masked(model, removal)), values=not suspects[0].mixed)
        except Exception as error:
            return f"a trial cut fails ({brief(error)})"
        return None if same else "a trial cut answers wrongly"

    policies: dict[ChannelGroup, re.Pattern[str]] = {}
    kinds = defaultdict(list)
    for group in groups:
        kinds[group.mixed, group.kind, bool(group.sized)].append(group)
    pending = list(kinds.values())
    while pending:
        suspects = pending.pop()
        reason = None
        for policy in POLICIES if suspects[0].sized else POLICIES[:1]:
            found = next(filter(None, (failure(subset, policy) for subset in _subsets(suspects))), None)
            reason = found and (reason or found)  # the first policy's failure tells the most
            if reason is None:
                policies |= dict.fromkeys(suspects, policy)
                break
        if reason and len(suspects) > 1:
            pending += [suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]]
        elif reason:
            places = name_some(list(dict.fromkeys(path for path, _ in suspects[0].sized)))
            cause = f"a literal size in a view, reshape or split of {places}: " if places else ""
            suspects[0].frozen = cause + reason
    return policies
