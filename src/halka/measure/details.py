"""What the page shows beyond the totals: each layer's width, error and time, and the changed samples."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import nn

from halka.backends.runner import OTHER, LibraryRunner
from halka.calibration import Batch
from halka.calibration.calling import as_exported
from halka.calibration.probe import few_samples
from halka.errors import reason
from halka.layers import make_plain, manifest_of, stores_of, working_copy
from halka.layers.store import drop_packed
from halka.measure.changes import ChangedSample
from halka.measure.drift import Origin, follow, measure_drift
from halka.measure.usage import usage_lines
from halka.memory import release_memory
from halka.progress import stage
from halka.quantization.diagnosis import WORST
from halka.tasks import Task

_WIDTHS = (
    ("in_features", "out_features"),
    ("in_channels", "out_channels"),
    ("num_embeddings", "embedding_dim"),
    ("input_size", "hidden_size"),
    ("nx", "nf"),  # GPT-2's Conv1D
)


class Histogram(BaseModel):
    """Equal bins from `low` to `high`."""

    low: float
    high: float
    counts: list[int]
    clip: tuple[float, float] | None = None
    clipped: float = 0.0  # the share of the values beyond `clip`


class LayerDetails(BaseModel):
    width: tuple[int, int] | None = None  # inputs and outputs
    original_width: tuple[int, int] | None = None
    original_name: str | None = None  # if it was renumbered
    error: float | None = None  # that it adds itself, by being quantized
    error_of: Literal["outputs", "weights"] | None = None
    drift: float | None = None  # of its outputs from the original's, all causes together
    ms: float | None = None
    original_ms: float | None = None
    weights: Histogram | None = None
    inputs: Histogram | None = None


class Details(BaseModel):
    """docs/reference.md says how each figure is measured."""

    layers: dict[str, LayerDetails] = {}
    removed: list[str] = []  # blocks, by their names in the original
    other_ms: float | None = None  # spent outside the layers
    drift_samples: int = 0
    changed: list[ChangedSample] = []
    usage: str | None = None  # with the runtime alone
    library_usage: str | None = None
    notes: list[str] = []  # on what could not be measured


def gather_details(
    task: Task,
    small: nn.Module,
    file: LibraryRunner,
    batches: Iterable[Batch] | None,
    timed: Batch,
    changed: Sequence[ChangedSample] = (),
    original_file: LibraryRunner | None = None,
    seq_len: int | None = None,
) -> Details:
    """`small` was made from `task.model` and exported as `file`. A part that fails becomes a note.

    `seq_len` is what texts were cut to, if the user said.
    """
    details = Details(changed=list(changed))
    for name, module in small.named_modules():
        if stores_of(module) or next(module.parameters(recurse=False), None) is not None:
            details.layers[name] = LayerDetails(width=_width(module))
    origins: dict[str, Origin] = {}
    with stage("Describing the layers"), torch.random.fork_rng(devices=[]):
        with _noting(details, "The layers' own errors"):
            _add_diagnosis(details, manifest_of(small).diagnosis)
        with _noting(details, "The layers' original widths and their drift"):
            original = make_plain(working_copy(task.model))
            edits = manifest_of(small).edits[len(manifest_of(task.model).edits) :]
            origins, details.removed = follow(original, edits)
            for name in origins.keys() & details.layers.keys():
                layer, was = details.layers[name], origins[name].name
                layer.original_width = _width(original.get_submodule(was))
                layer.original_name = None if was == name else was
            if batches is not None:
                _add_drift(
                    details, original, make_plain(working_copy(small, temporary=True)), origins, batches
                )
        drop_packed(small)
        release_memory()
        with _noting(details, "The lines that load the file"):
            details.usage = usage_lines(task, file, timed, seq_len)
        with _noting(details, "The layers' times"):
            if file.multiplications is None:
                _add_times(details, file, timed)
                if original_file is not None:
                    _add_original_times(details, original_file, timed)
    return details


@contextmanager
def _noting(details: Details, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a detail is not worth losing a finished compression for
        details.notes.append(f"{what} are missing ({reason(error)}).")


def _width(layer: nn.Module) -> tuple[int, int] | None:
    sizes = ((getattr(layer, inputs, None), getattr(layer, outputs, None)) for inputs, outputs in _WIDTHS)
    return next(((a, b) for a, b in sizes if isinstance(a, int) and isinstance(b, int)), None)


def _add_diagnosis(details: Details, diagnosis: dict[str, dict[str, Any]]) -> None:
    names = sorted(
        (name for name in diagnosis if name in details.layers and "error" in diagnosis[name]),
        key=lambda x: -diagnosis[x]["error"],
    )
    # Several quantize steps each leave their worst.
    worst = [name for name in names if "weights" in diagnosis[name]][:WORST]
    for name in names:
        layer, found = details.layers[name], diagnosis[name]
        layer.error, layer.error_of = found["error"], found["of"]
        if name in worst:
            layer.weights, layer.inputs = (
                Histogram(**found[key]) if found.get(key) else None for key in ("weights", "inputs")
            )


def _add_drift(
    details: Details,
    original: nn.Module,
    small: nn.Module,
    origins: dict[str, Origin],
    batches: Iterable[Batch],
) -> None:
    samples = few_samples(small, (as_exported(original, each) for each in batches))
    details.drift_samples = sum(batch.size for batch in samples)
    for name, drift in measure_drift(original, small, origins, samples).items():
        if name in details.layers:
            details.layers[name].drift = drift


def _add_times(details: Details, file: LibraryRunner, batch: Batch) -> None:
    runs = file.profile(batch, details.layers)
    details.other_ms = runs.pop(OTHER).ms
    for name, run in runs.items():
        details.layers[name].ms = run.ms


def _add_original_times(details: Details, file: LibraryRunner, batch: Batch) -> None:
    layers = {
        each.original_name or name: each for name, each in details.layers.items() if each.original_width
    }
    for name, run in file.profile(batch, layers).items():
        if name != OTHER:
            layers[name].original_ms = run.ms
