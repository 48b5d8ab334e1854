"""The order in which a group's units should go, and what removing them costs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from halka.calibration import HessianAccumulator, in_chunks
from halka.graph import ChannelGroup
from halka.layers import weight_matrix
from halka.pruning.statistics import REFIT_DAMPING, LayerStatistics
from halka.solvers import Reader, damped, removal_order, ridge, without_columns

# (the layers' own error after each number of removals, a way to measure the error after one) -> the error
Curve = Callable[[np.ndarray, Callable[[int], float]], np.ndarray]


@dataclass
class Ranking:
    order: np.ndarray  # units, the first to go first
    error: np.ndarray | None = None  # to the model's output, after each number of removals


def rank_without_data(
    model: nn.Module, group: ChannelGroup, method: str, generator: torch.Generator
) -> Ranking:
    if method == "random":
        return Ranking(torch.randperm(group.size, generator=generator).numpy())
    power, scores = 1 if method == "l1" else 2, torch.zeros(group.size)
    parameters = dict(model.named_parameters())
    for (name, dim), units in group.slots.items():
        if name in parameters and parameters[name].ndim > 1:
            sizes = parameters[name].detach().float().abs().pow(power).transpose(0, dim).flatten(1).sum(1)
            scores += _by_unit(sizes, units, group.size)
    return Ranking(scores.argsort(stable=True).numpy())


def _by_unit(values: Tensor, units: np.ndarray, count: int) -> Tensor:
    own = torch.from_numpy(units >= 0)
    return torch.zeros(count).index_add_(0, torch.from_numpy(units)[own], values.cpu()[own])


def _readers_of(stats: LayerStatistics, group: ChannelGroup) -> list[str]:
    """The group's readers whose inputs have statistics."""
    names = (name.removesuffix(".weight") for name in group.readers)
    return [name for name in names if name in stats.layers]


def in_passes(
    stats: LayerStatistics, groups: Iterable[ChannelGroup]
) -> Iterator[tuple[list[ChannelGroup], list[str]]]:
    """Runs of groups whose readers' statistics fit in memory together, each with those readers."""
    for chunk in in_chunks(groups, lambda group: sum(map(stats.hessian_bytes, _readers_of(stats, group)))):
        yield chunk, list(dict.fromkeys(name for group in chunk for name in _readers_of(stats, group)))


def rank(
    stats: LayerStatistics,
    group: ChannelGroup,
    seen: Mapping[str, HessianAccumulator],
    method: str,
    most: int,
    curve: Curve | None,
    repair: bool,
) -> Ranking:
    """Rank `most` units, and find the error of removing them by `curve`."""
    readers = {
        name: reader
        for name in _readers_of(stats, group)
        if name in seen and (reader := _reader(stats, group, name, seen[name])) is not None
    }
    order = None
    if method in ("activation", "taylor") and readers:
        order = sum(_scores(stats, group, name, seen[name], method) for name in readers).argsort(stable=True)  # type: ignore[union-attr]
    elif method != "second-order" or not readers:
        order = torch.from_numpy(rank_without_data(stats.model, group, method, stats.generator).order)
    if not readers or (order is not None and curve is None):
        assert order is not None
        return Ranking(order.numpy())
    device = next(iter(readers.values())).weight.device
    order, errors = removal_order(
        list(readers.values()), group.size, most, None if order is None else order.to(device)
    )

    def measure(count: int) -> float:
        matrices = {}
        for name, reader in readers.items():
            columns = reader.columns[torch.isin(reader.units, order[:count])].flatten()
            weight = weight_matrix(stats.layers[name]).view(reader.weight.shape)
            fitted = (
                without_columns(weight, reader.hessian, columns)
                if repair
                else weight.index_fill(2, columns, 0)
            )
            matrices[name] = fitted.flatten(0, 1)
        return stats.error(matrices, seen if repair else {})

    return Ranking(order.cpu().numpy(), None if curve is None else curve(errors.double().numpy(), measure))


def _reader(
    stats: LayerStatistics, group: ChannelGroup, name: str, seen: HessianAccumulator
) -> Reader | None:
    """None if the units have unequal numbers of the layer's columns."""
    weight, hessian = weight_matrix(stats.layers[name]), seen.hessian(stats.has_intercept(name))
    channels = torch.from_numpy(group.slots[f"{name}.weight", 1]).to(weight.device)
    owners, columns = channels.repeat_interleave(weight.shape[1] // len(channels)).sort(stable=True)
    units, counts = owners[owners >= 0].unique_consecutive(return_counts=True)
    if len(counts.unique()) > 1:
        return None
    weighted = (weight * stats.importance(name).sqrt()[:, None]).view(len(hessian), -1, weight.shape[1])
    hessian = damped(hessian, ridge(hessian, seen.rows, REFIT_DAMPING))
    return Reader(weighted, hessian, units, columns[owners >= 0].view(len(units), -1))


def _scores(
    stats: LayerStatistics, group: ChannelGroup, name: str, seen: HessianAccumulator, method: str
) -> Tensor:
    units = group.readers[f"{name}.weight"]
    found = stats.sensitivity.get(name)
    if method == "taylor" and found is not None and isinstance(found.taylor, Tensor):
        return _by_unit(found.taylor, units, group.size)
    # The size of what each input channel adds to the layer's outputs.
    energy = seen.hessian(centred=False).diagonal(dim1=1, dim2=2)
    weight = weight_matrix(stats.layers[name]).view(len(energy), -1, energy.shape[1])
    return _by_unit((weight.square().sum(1) * energy).view(len(units), -1).sum(1), units, group.size)
