"""Equalization: scaling a tensor's channels, and its readers' weights the other way, so both round better.

SmoothQuant's scales go before linear layers, and between convolutions as cross-layer equalization. AWQ's go
between a decoder's layers. Where a layer writes the channels the scales fold into it, and cost nothing.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import Batch, ChannelStatistics, Watcher, observe
from halka.graph import StaticModel, place_edges, scalable_streams
from halka.layers import weight_matrix
from halka.quantization.jobs import Job
from halka.solvers import smoothquant_scales


def fold_scales(
    gain: Tensor, writers: Iterable[Any], readers: Iterable[Any], sources: Tensor | None = None
) -> None:
    """Multiply the writers' last outputs by `gain`, and divide the readers' inputs by it.

    sources: [the readers' inputs], the channel that each is in proportion to, if it is not its own.
    """
    for layer in writers:
        factors = row_factors(gain, len(layer.weight))
        layer.weight = _scaled(layer.weight, factors)
        if getattr(layer, "bias", None) is not None:
            layer.bias = _scaled(layer.bias, factors)
    for layer in readers:
        inverse = 1 / (gain if sources is None else gain[sources])
        groups = getattr(layer, "groups", 1)
        by_row = inverse.view(groups, -1).repeat_interleave(
            len(layer.weight) // groups if groups > 1 else 1, 0
        )
        layer.weight = _scaled(layer.weight, by_row)


def row_factors(gain: Tensor, rows: int) -> Tensor:
    """[rows]. In a layer that gives queries, keys and values together, the values come last."""
    return torch.cat([gain.new_ones(rows - len(gain)), gain])


def smooth_linear(group: Sequence[Job], seen: ChannelStatistics) -> None:
    """Give linear layers that share an input the gain that each multiplies it by."""
    leader = group[0]
    assert leader.activation_format is not None
    weight = torch.cat([weight_matrix(job.layer) for job in group])
    static = leader.activations == "static"
    gain = smoothquant_scales(weight, seen.halves, leader.weights, leader.activation_format, static)
    for job in group:
        # Rounded as the layer will hold it, so that the weights are divided by exactly that.
        job.gain = None if gain is None else gain.to(job.layer.get_parameter("weight").dtype).float()


def equalize_convolutions(
    model: StaticModel, batches: Iterable[Batch], jobs: list[Job], generator: torch.Generator
) -> None:
    """Rewrite the float weights so that the model computes the same with more even channels."""
    convs = {job.name: job for job in jobs if job.is_integer_conv and job.may_equalize}
    quantized = place_edges(model.captured_graph, convs).edges
    streams = scalable_streams(model.captured_graph, {name: job.layer for name, job in convs.items()})
    statistics = [ChannelStatistics(generator) for _ in streams]

    def watch(seen: ChannelStatistics, x: Tensor, *_: object) -> None:
        seen.update(x.movedim(1, -1).flatten(0, -2))

    watchers: dict[nn.Module, Watcher] = {}
    for stream, seen in zip(streams, statistics, strict=True):
        for address in quantized.keys() & stream.addresses:
            model.edge_quantizers[address] = nn.Identity()
            watchers[model.edge_quantizers[address]] = partial(watch, seen)
    if watchers:
        observe(model, batches, watchers, "Equalizing channels")
    model.edge_quantizers.clear()

    for stream, seen in zip(streams, statistics, strict=True):
        reader = convs[stream.readers[0]]
        assert reader.activation_format is not None
        weight = torch.cat([_as_linear(convs[name].layer) for name in stream.readers])
        gain = smoothquant_scales(weight, seen.halves, reader.weights, reader.activation_format, static=True)
        if gain is not None:
            rounded = [float(f"{value:.4g}") for value in gain.tolist()]
            model.stream_gains.append({"addresses": stream.addresses, "gain": rounded})
            writers, readers = ([convs[name].layer for name in x] for x in (stream.writers, stream.readers))
            fold_scales(gain, writers, readers)


def _as_linear(conv: Any) -> Tensor:
    """[outputs, input channels]: each kernel's size, with the sign of its sum. Each output counts alike."""
    kernels = conv.weight.detach().float().flatten(2)
    matrix = kernels.norm(dim=2).copysign(kernels.sum(2))
    return torch.block_diag(*nn.functional.normalize(matrix).chunk(conv.groups))


def _scaled(parameter: Tensor, gain: Tensor) -> nn.Parameter:
    """A new parameter, since the old one's memory may be the caller's. `gain` spans its first dimensions."""
    gain = gain.view(*gain.shape, *[1] * (parameter.ndim - gain.ndim))
    return nn.Parameter((parameter.detach() * gain).to(parameter.dtype), parameter.requires_grad)
