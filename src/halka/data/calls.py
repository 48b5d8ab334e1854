"""Arrays that are named after an ONNX file's inputs, as calls of that file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halka.data import arrays
from halka.data.cells import key, listing
from halka.data.options import ReadOptions
from halka.data.samples import Samples, spread
from halka.data.splits import folder_of_split, walk
from halka.errors import DataError
from halka.lifting import Port, Ports

MOST_VALUES = 1_250_000  # in a batch: about eight pictures of 224 × 224

Call = dict[str, np.ndarray]


class _Cut(NamedTuple):
    """An array as parts along an axis, which goes if `step` is 0. A lone part serves every call."""

    axis: int = 0
    step: int | None = None
    parts: int = 1

    def part(self, array: Any, index: int) -> Any:
        if self.step is None:
            return array
        at = index % self.parts
        place = slice(at * self.step, (at + 1) * self.step) if self.step else at
        return array[(*[slice(None)] * self.axis, place, ...)]


@dataclass
class Calls:
    """The calls that some arrays make. They may be NumPy's or PyTorch's."""

    arrays: Mapping[str, Any]
    cuts: dict[str, _Cut]

    def __len__(self) -> int:
        return max(cut.parts for cut in self.cuts.values())

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: cut.part(self.arrays[name], index) for name, cut in self.cuts.items()}


def calls_in(given: Mapping[str, Any], ports: Ports, by_row: bool) -> Calls:
    """Arrays that fit the inputs as they are make one call, unless they are to be taken `by_row`."""
    given = {
        name: given[name][None] if _lacks_batch(given[name], port) else given[name]
        for name, port in ports.items()
    }
    whole = Calls(given, dict.fromkeys(ports, _Cut()))
    fits = all(port.takes(given[name].shape) for name, port in ports.items())
    if fits and not by_row:
        return whole
    cuts = {
        name: _cut(name, given[name].shape, port, at == 0) for at, (name, port) in enumerate(ports.items())
    }
    if len({cut.parts for cut in cuts.values()} - {1}) <= 1:
        return Calls(given, cuts)
    if fits:
        return whole
    counts = ", ".join(f"{cut.parts} of {name!r}" for name, cut in cuts.items())
    raise DataError(f"The arrays hold different numbers of samples: {counts}.")


def _lacks_batch(array: Any, port: Port) -> bool:
    return bool(port.shape) and not port.takes(array.shape) and port.takes((1, *array.shape))


def _cut(name: str, shape: tuple[int, ...], port: Port, first: bool) -> _Cut:
    if 0 in shape[:1]:
        return _Cut()
    if port.takes(shape):
        axis = 0 if port.shape is None and shape else port.batch_axis
        return _Cut() if axis is None else _Cut(axis, 1, shape[axis])
    if shape and port.takes(shape[1:]):
        return _Cut(0, 0, shape[0])
    for axis, rows in enumerate(port.shape or ()):  # a state may have its one row along a later axis
        may_count = isinstance(rows, int) and (axis == 0 or (rows == 1 and not first))
        if (
            may_count
            and port.takes((*shape[:axis], int(rows), *shape[axis + 1 :]))
            and axis < len(shape)
            and shape[axis] > int(rows)
        ):
            return _Cut(axis, int(rows), shape[axis] // int(rows))
    raise DataError(f"The data does not fit the file's input {name!r}: it takes {port}, not {list(shape)}.")


def array_files(path: Path, options: ReadOptions) -> list[Path]:
    """The file itself, or those of a folder that holds arrays."""
    names = walk(folder_of_split(path, options)) if path.is_dir() else [str(path)]
    return [Path(name) for name in names if Path(name).suffix.lower() in arrays.SUFFIXES]


def read_calls(files: list[Path], options: ReadOptions, ports: Ports) -> Samples:
    """Each input is one call. Among several files, each is one call, unless it is large."""
    chosen = [files[at] for at in spread(len(files), options.limit, options.seed)]
    samples, labels = Samples([], 0), list[tuple[Any, str]]()
    for file in chosen:
        found = arrays.open_arrays(file, mapped=len(files) == 1)
        label = arrays.label_name(file, found, options, list(ports), len(ports))
        given = _named(file, {name: array for name, array in found.items() if name != label}, ports)
        by_row = len(files) == 1 or max(array.size for array in given.values()) > MOST_VALUES
        try:
            calls = calls_in(given, ports, by_row)
        except DataError as error:
            raise DataError(f"{file}: {error}") from None
        samples.total += len(calls)
        targets = found[label] if label is not None and options.wants_labels else None
        for index in spread(len(calls), math.ceil(options.limit / len(chosen)), options.seed):
            place = file.name + f", index {index}" * (len(calls) > 1)
            samples.inputs.append(_typed(calls[index], ports, place))
            samples.places.append(place)
            if targets is not None and len(np.atleast_1d(targets)) == len(calls):
                labels.append((np.atleast_1d(targets)[index], f"{place}, {label}"))
        if targets is not None and len(np.atleast_1d(targets)) != len(calls):
            samples.notes = [f"No labels: {label!r} does not have one for each call of the file."]
    samples.total = samples.total * len(files) // len(chosen)
    return arrays.labelled(samples, str(label), labels) if len(labels) == len(samples.inputs) else samples


def _named(file: Path, found: dict[str, np.ndarray], ports: Ports) -> Call:
    """A lone array needs no name."""
    if len(found) == len(ports) == 1:
        return dict(zip(ports, found.values(), strict=True))
    alike = {key(name): array for name, array in found.items()}
    if absent := [name for name in ports if name not in found and key(name) not in alike]:
        takes = "; ".join(f"{name!r}, {port}" for name, port in ports.items())
        raise DataError(
            f"{file} has no array {listing(absent)}, only {listing(list(found))}. Name the arrays after the "
            f"model's inputs: {takes}."
        )
    return {name: found[name] if name in found else alike[key(name)] for name in ports}


def _typed(call: Call, ports: Ports, place: str) -> Call:
    """As they are, if each can be given as its input's type."""
    for name, array in call.items():
        port = ports[name]
        if array.dtype.kind not in "biuf":
            raise DataError(f"{place}: {name!r} is an array of {array.dtype}, not of real numbers.")
        if not np.isfinite(array).all() and not (
            "mask" in name and np.isfinite(array[array != -np.inf]).all()
        ):
            raise DataError(f"{place}: {name!r} holds NaN or infinity.")
        if not port.is_float and not np.array_equal(array.astype(port.dtype), array):
            raise DataError(
                f"{place}: {name!r} has {array.dtype} values that its input, {port}, cannot take."
            )
    return call


def can_join(calls: list[Call], ports: Ports) -> bool:
    """Whether they are single rows of one shape, which agree in the inputs that have no batch axis."""
    first = calls[0]

    def joins(name: str, axis: int | None) -> bool:
        if axis is None:
            return all(np.array_equal(call[name], first[name]) for call in calls)
        return first[name].shape[axis] == 1 and all(call[name].shape == first[name].shape for call in calls)

    axes = {name: port.batch_axis for name, port in ports.items()}
    return next(iter(axes.values())) == 0 and all(joins(name, axis) for name, axis in axes.items())


def joined(calls: list[Call], ports: Ports) -> dict[str, Tensor]:
    """In the inputs' types, but with every float as float32."""
    batch = {}
    for name, port in ports.items():
        parts, axis = [call[name] for call in calls], port.batch_axis
        whole = parts[0] if axis is None else np.concatenate(parts, axis)
        batch[name] = torch.from_numpy(
            np.array(whole, np.float32 if port.is_float else port.dtype, order="C")
        )
    return batch
