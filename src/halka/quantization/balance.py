"""Equalizing the channels between convolutions. The gains fold into their weights, and so cost nothing."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import Batch, ChannelStatistics, Watcher, observe
from halka.graph import StaticModel, place_edges, scalable_streams
from halka.quantization.jobs import Job
from halka.solvers import smoothquant_scales


def balance(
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
            for name in stream.writers:
                _scale_outputs(convs[name].layer, gain)
            for name in stream.readers:
                _scale_inputs(convs[name].layer, 1 / gain)


def _as_linear(conv: Any) -> Tensor:
    """[outputs, input channels]: each kernel's size, with the sign of its sum. Each output counts alike."""
    kernels = conv.weight.detach().float().flatten(2)
    matrix = kernels.norm(dim=2).copysign(kernels.sum(2))
    return torch.block_diag(*nn.functional.normalize(matrix).chunk(conv.groups))


def _scale_outputs(conv: Any, gain: Tensor) -> None:
    conv.weight = _scaled(conv.weight, gain)
    if conv.bias is not None:
        conv.bias = _scaled(conv.bias, gain)


def _scale_inputs(conv: Any, gain: Tensor) -> None:
    conv.weight = _scaled(
        conv.weight, gain.view(conv.groups, -1).repeat_interleave(conv.out_channels // conv.groups, 0)
    )


def _scaled(parameter: Tensor, gain: Tensor) -> nn.Parameter:
    """A new parameter, since the old one's memory may be the caller's. `gain` spans its first dimensions."""
    gain = gain.view(*gain.shape, *[1] * (parameter.ndim - gain.ndim))
    return nn.Parameter((parameter.detach() * gain).to(parameter.dtype))
