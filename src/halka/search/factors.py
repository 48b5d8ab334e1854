"""What low-rank factors in place of each large layer would do to a model's outputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halka.calibration import Batch, Probe
from halka.layers import replace_modules
from halka.pruning.low_rank import Factors, factorable, find_factors
from halka.pruning.state import Run

_LEAST_SIDE, _LEAST_SHARE = 64, 0.004  # of a layer's weight; and of all the model's weights
_OF_A_LAYER = (0.7, 0.5, 0.35, 0.2)  # the shares of its weights that a linear layer's factors may have
_OF_A_TABLE = ((0.6, 0.15), (0.45, 0.15), (0.33, 0.15), (0.33, 0.07), (0.2, 0.1), (0.125, 0.07))  # rank, rows
_RANK_MULTIPLE = 16
_STRANGE = 0.15  # of the tokens, in the texts that stand for those with words that calibration lacks


class Ranks(NamedTuple):
    rank: int
    rows: int
    error: float


def measure_factors(
    run: Run, batches: Sequence[Batch], classes: bool, tables: bool
) -> Iterator[tuple[str, list[Ranks]]]:
    """Embeddings save only bytes, so they are left out unless `tables`. The errors are on `batches`."""
    least = _LEAST_SHARE * sum(x.numel() for x in run.model.parameters())
    names = [
        name
        for name, layer in factorable(run).items()
        if min((weight := layer.get_parameter("weight")).shape) >= _LEAST_SIDE and weight.numel() >= least
        if not isinstance(layer, nn.Embedding) or (tables and len(weight) > 4 * weight.shape[1])
    ]
    probe = names and Probe(run.model, batches, torch.inf, centred=True, classes=classes)
    for name, factors in find_factors(run, names):
        assert isinstance(probe, Probe)
        yield name, (_of_linear if factors.counts is None else _of_table)(run.model, factors, probe)


def _of_linear(model: nn.Module, factors: Factors, probe: Probe) -> list[Ranks]:
    """One is measured, and the others follow the layer's own error."""
    rows, columns = factors.layer.weight.shape
    ranks = list(dict.fromkeys(_rank(share * rows * columns / (rows + columns)) for share in _OF_A_LAYER))
    own, tried = factors.subspace.errors.tolist(), ranks[len(ranks) // 2]
    gain = _error(model, factors, tried, 0, probe) / max(own[tried], 1e-30)
    return [Ranks(rank, 0, gain * own[rank]) for rank in ranks]


def _of_table(model: nn.Module, factors: Factors, probe: Probe) -> list[Ranks]:
    """The error is the greater of that on the data, and that where some of its words are any at all."""
    count, width = factors.layer.weight.shape

    def with_strangers(table: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        index = args[0]
        seed = torch.Generator().manual_seed(int(index.sum()))
        chosen = torch.rand(index.shape, generator=seed) < _STRANGE
        strangers = torch.randint(count, index.shape, generator=seed).to(index)
        return (strangers.where(chosen.to(index.device), index), *args[1:])

    sizes = dict.fromkeys((_rank(rank * width), round(rows * count)) for rank, rows in _OF_A_TABLE)
    usual = [_error(model, factors, *size, probe) for size in sizes]
    with factors.layer.register_forward_pre_hook(with_strangers):  # the factors take over its hooks
        strange = Probe(model, probe.batches, torch.inf, centred=True, classes=probe.classes)
        rare = [_error(model, factors, *size, strange) for size in sizes]
    return [Ranks(*size, max(errors)) for size, *errors in zip(sizes, usual, rare, strict=True)]


def _error(model: nn.Module, factors: Factors, rank: int, rows: int, probe: Probe) -> float:
    module = factors.at(rank, rows)
    replace_modules(model, {factors.layer: module})
    try:
        return min(probe.error(model), 1e3) ** 2
    finally:
        replace_modules(model, {module: factors.layer})


def _rank(wanted: float) -> int:
    return max(1, round(wanted / _RANK_MULTIPLE)) * _RANK_MULTIPLE
