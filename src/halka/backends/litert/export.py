"""Exporting a model: capture, lower, write, and run the file before letting it stand."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halka.backends.backend import ExportInfo, Extent
from halka.backends.inventory import Inventory
from halka.backends.litert.flatbuffer import to_bytes
from halka.backends.litert.lower import Traced, lower
from halka.backends.litert.network import Grid, Network
from halka.backends.litert.target import ACTIVATIONS, refusal
from halka.backends.litert.trial import (
    LITE,
    MICRO,
    MOST_CODES,
    arena_of,
    check_operators,
    oracle_name,
    try_file,
)
from halka.backends.tracing import example_batch, in_float32
from halka.backends.verify import outputs_of, verify
from halka.calibration import Batch, Forward
from halka.errors import ExportError, ModelError
from halka.files import staged_file
from halka.graph import StaticModel, accepts, tensors_of, to_static, without_cache
from halka.graph.calls import Inputs
from halka.graph.integer import SUPPORTED, whole_placement
from halka.layers import CompressedLayer, make_plain, stores_of, unpack_sparse, working_copy
from halka.layers.quantizer import activation_quantizers
from halka.text import size_text

_SAMPLES = 8  # that a file is checked on, at the most
_SAME, _TIPPED = 2e-3, 0.05  # relative differences from float rounding; and where that tips some codes
_ADVICE = 'This would work: halka.quantize(model, data, target="litert").'


@torch.no_grad()
def export_tflite(
    model: nn.Module, path: Path, example: Any, extent: Extent, forward: Forward | None = None
) -> ExportInfo:
    """In int8 if the model was quantized for this target, and in float if it was not quantized."""
    model = in_float32(working_copy(model, temporary=True))
    samples = _samples(model, example_batch(model, example, forward), extent)
    traced = _traced(model, samples)
    lowering = lower(traced, grids := _grids(traced.model))
    network, tensors = lowering.network, list(map(tensors_of, samples))
    inputs = [np.stack([port.encode(x[port.name].numpy()) for x in tensors]) for port in network.inputs]
    trial = try_file(file := to_bytes(network), network, inputs)
    answers = [trial.tensors[port.array] for port in network.outputs]
    notes, facts = [], []
    if grids:
        check_operators(traced, lowering, trial, tensors)
        facts = [_agreement(model, network, samples, answers), _peak(network)]
    tolerance = _tolerance(network, answers)
    error = verify(oracle_name(), _replayed(network, answers), model, samples, tolerance)
    try:
        if isinstance(trial.lite, str):
            raise ExportError(f"{LITE} does not run the file: {trial.lite}")
        verify(LITE, _replayed(network, trial.lite), model, samples, tolerance)
    except ExportError as failure:
        notes.append(f"The file is not fit for Android or Wear OS. {failure}")
    if trial.arena is None:
        notes.append(f"The file is NOT VERIFIED in {MICRO}, whose package is for x86-64 Linux alone.")
    with staged_file(path) as scratch:
        scratch.write_bytes(file)
    return ExportInfo([path], error, notes, network.counts, facts)


@torch.no_grad()
def check_model(model: nn.Module, example: Batch) -> None:
    lower(_traced_on(model, example), {})


@torch.no_grad()
def take_inventory(model: nn.Module, example: Batch) -> Inventory:
    """From a file in int8 whose grids are made up. They change neither its size nor its arena."""
    traced = _traced_on(model, example)
    placement = traced.graph.placement()
    grids = {address: Grid(1 / (at + 99), 0) for at, address in enumerate(placement.owners)}
    for address, ends in placement.ranges.items():
        if not isinstance(ends, str):
            grids[address] = Grid(scale := (ends[1] - ends[0]) / 255, round(-ends[0] / scale) - 128)
    network = lower(traced, {address: grids[own] for address, own in placement.edges.items()}).network
    arena = arena_of(file := to_bytes(network), network) or network.estimated_arena()
    return Inventory(
        network.multiplications, len(file), arena, network.layer_costs(), network.alive_by_layer()
    )


def _traced_on(model: nn.Module, example: Batch) -> Traced:
    model = in_float32(working_copy(model, temporary=True))
    return _traced(model, _samples(model, example_batch(model, example, None), Extent())[:1])


def _samples(model: nn.Module, batch: Batch, extent: Extent) -> list[Inputs]:
    for name, x in batch.tensors.items():
        if not x.is_floating_point():
            raise ExportError(
                f"An all-integer file rounds floats to its inputs, and '{name}' is {x.dtype}. Give the model "
                "floats, and take the conversion out of it."
            )
        if x.shape[:1] != (batch.size,):
            raise ExportError(f"The file takes one sample, so '{name}' needs the batch on its first axis.")
    for (name, dim), sizes in extent.seen.items():
        if dim and len(sizes) > 1:
            raise ExportError(
                f"The file takes one size, and the data's '{name}' has {min(sizes)} to {max(sizes)} in "
                f"dimension {dim}. Pad or cut the samples to the size that the device will have."
            )
    rows = range(min(batch.size, _SAMPLES))
    samples = [without_cache(model, batch.map(lambda x, row=row: x[row, None]).inputs) for row in rows]  # type: ignore[misc]
    _check_rows_apart(model, without_cache(model, batch.map(lambda x: x[:_SAMPLES]).inputs), samples)
    return samples


def _check_rows_apart(model: nn.Module, together: Inputs, samples: list[Inputs]) -> None:
    if not accepts(model, samples[0]):
        raise ExportError("The file takes one sample at a time, and the model fails on a batch of one.")
    alone = [outputs_of(model, each) for each in samples]
    most = _TIPPED if activation_quantizers(model) else _SAME
    for name, wanted in outputs_of(model, together).items():
        found, wanted = torch.cat([each[name].flatten() for each in alone]), wanted.flatten().double()
        if found.shape != wanted.shape or (found - wanted).norm() > most * wanted.norm():
            raise ExportError(
                f"The file takes one sample at a time, and the model's '{name}' is then not what it is in a "
                "batch. Keep the batch on the first axis, and take no mean or softmax over it."
            )


def _traced(model: nn.Module, samples: list[Inputs]) -> Traced:
    if not (isinstance(model, StaticModel) and model.call_interface.tensors):
        model = make_plain(unpack_sparse(model)[0])
        if any(map(stores_of, model.modules())):
            raise ExportError(f"This model has layers or activations that are not in int8. {_ADVICE}")
        try:
            model = to_static(model, samples, any_size=False).lift().fold_affine()
        except ModelError as error:
            raise ExportError(
                f"An all-integer file needs the model's graph, but {error}. {SUPPORTED}"
            ) from error
    return Traced(model, samples[0])


def _grids(model: StaticModel) -> dict[str, Grid]:
    """By address. Refuses a model that the file could hold only by rounding it again."""
    layers = [model.get_submodule(str(x.target)) for x in model.captured_graph.find_nodes(op="call_module")]
    if not any(map(stores_of, layers)):
        return {}
    quantizers: dict[str, Any] = dict(model.edge_quantizers.items())
    fit = (
        isinstance(x, CompressedLayer)
        and x.gain is None
        and x.input_quantizer in quantizers.values()
        and not refusal(ACTIVATIONS, "static", x.store.format)
        for x in layers
    )
    if not (
        whole_placement(model) and all(fit) and all(x.format == ACTIVATIONS for x in quantizers.values())
    ):
        raise ExportError(f"This model has layers or activations that are not in LiteRT's int8. {_ADVICE}")
    return {address: Grid(float(x.scale), int(x.zero_point) - 128) for address, x in quantizers.items()}


def _replayed(network: Network, answers: Sequence[np.ndarray]) -> Callable[[Inputs], dict[str, Tensor]]:
    """Gives the outputs of each sample in turn."""
    rows = zip(*answers, strict=True)
    return lambda _: {
        port.name: torch.as_tensor(port.decode(x))
        for port, x in zip(network.outputs, next(rows), strict=True)
    }


def _tolerance(network: Network, answers: Sequence[np.ndarray]) -> float:
    """One code of each output, as a share of its size. The model's own rounding may be less by chance."""
    pairs = [(x.array.grid, y) for x, y in zip(network.outputs, answers, strict=True) if x.array.grid]
    return max(
        (1 / max(float(np.std(y) ** 2 + (y.mean() - x.zero_point) ** 2) ** 0.5, 1) for x, y in pairs),
        default=0,
    )


def _agreement(
    model: nn.Module, network: Network, samples: list[Inputs], answers: Sequence[np.ndarray]
) -> str:
    most = max(
        int(np.abs(port.encode(ours.numpy()).astype(int) - theirs[row]).max())
        for row, sample in enumerate(samples)
        for port, ours, theirs in zip(
            network.outputs, outputs_of(model, sample).values(), answers, strict=True
        )
    )
    return (
        f"In {oracle_name()}, each operator agrees with halka's simulation within {MOST_CODES} codes. End to "
        f"end, the outputs of the checked samples differ by at most {most}."
    )


def _peak(network: Network) -> str:
    size, position = network.peak()
    layers = [each.layer for each in network.operators[: position + 1] if each.layer]
    where = (
        f"{'in' if network.operators[position].layer else 'after'} {layers[-1]}" if layers else "at the input"
    )
    shapes = " and ".join("×".join(map(str, x.shape[1:] or x.shape)) for x in network.alive()[position])
    return f"The activations peak {where}, with {size_text(size)} alive together: {shapes}."
