"""Numbers: npy and npz files, which are mapped and never loaded whole, and numeric tables."""

import re
import shutil
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from halka.data.cells import LABELS, ROW_NUMBERS, key, listing, number, text
from halka.data.columns import are_words, find_column, top_cells
from halka.data.options import MAX_BINARY_BYTES, ReadOptions, check_size
from halka.data.samples import Samples, sample, spread
from halka.data.tables import Table
from halka.errors import DataError, brief
from halka.scratch import scratch_folder

SUFFIXES = {".npy", ".npz"}
_LABELS = LABELS | {"targets", "classes"}
_SPLITS = {"train", "test", "val", "valid", "validation", "dev"}


def read_arrays(path: Path, options: ReadOptions, arguments: list[str], required: int) -> Samples:
    """Each input maps the model's `arguments`, of which the first `required` must be there, to one row."""
    arrays = open_arrays(path)
    label = label_name(path, arrays, options, arguments, required)
    if split := _words(label or "") & _SPLITS:  # y_test goes with x_test
        arrays = {name: array for name, array in arrays.items() if _words(name) & _SPLITS <= split}
    inputs = _inputs(path, {name: a for name, a in arrays.items() if name != label}, arguments, required)
    if label is not None and options.wants_labels:
        inputs[""] = arrays[label]
    if any(array.ndim == 0 for array in inputs.values()) or len(set(map(len, inputs.values()))) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise DataError(f"{path}: the first axis of every array must count the same samples; got {shapes}.")
    targets = inputs.pop("", None)
    total = len(next(iter(inputs.values())))
    chosen = spread(total, options.limit, options.seed)
    rows = [{name: array[index] for name, array in inputs.items()} for index in chosen]
    for index, row in zip(chosen, rows, strict=True):
        if not all(np.isfinite(values).all() for values in row.values()):
            raise DataError(f"{path}: the sample at index {index} holds NaN or infinity.")
    samples = Samples(rows, total, places=[f"{path.name}, index {index}" for index in chosen])
    if targets is None:
        return samples
    return labelled(samples, str(label), [(targets[at], f"{path}, {label}[{at}]") for at in chosen])


def labelled(samples: Samples, name: str, targets: list[tuple[Any, str]]) -> Samples:
    """`targets` are arrays, each with its place."""
    classes = [_class(target) for target, _ in targets]
    if None not in classes:
        return replace(samples, labels=[(str(x), at) for x, (_, at) in zip(classes, targets, strict=True)])
    if all(x.shape == targets[0][0].shape and x.ndim == 1 and np.isin(x, (0, 1)).all() for x, _ in targets):
        return replace(samples, multi_hot=[x.astype(int).tolist() for x, _ in targets])
    return replace(samples, notes=[*samples.notes, f"No labels: {name!r} does not hold classes."])


def read_numbers(
    table: Table, options: ReadOptions, argument: str, order: list[str] | None = None
) -> tuple[Samples, list[str] | None]:
    """Each row is one vector: every column of numbers but the label's and the row number's.

    Where the table names its columns, they come in `order`, if there is one, and their names are returned.
    """
    label = find_column(table, "label", _label_flag(options, table.columns))
    tops = top_cells(table)
    others = [i for i, cells in enumerate(tops) if i != label and (cells or table.columns[i])]
    features = [i for i in others if key(table.columns[i]) not in ROW_NUMBERS and not are_words(tops[i])]
    if not features:
        raise DataError(
            f"{table.path} has no columns of numbers, only {listing(table.columns)}. For text, the model "
            "needs a tokenizer: give its name or folder, or a function that returns (model, preprocess)."
        )
    features = _in_order(table, others, order) if order and table.named else features
    rows, total = sample(table.rows, options.limit, options.seed)
    samples, labels = Samples([], total, list(table.notes)), []
    for line, cells in rows:
        place = table.place(line)
        values = [_numbers(cells[i], f"{place}, column {table.columns[i]!r}") for i in features]
        samples.inputs.append(
            {argument: values[0] if len(values) == 1 else np.concatenate(values, axis=None)}
        )
        samples.places.append(table.position(line))
        labels.append((None if label is None else cells[label], place))
    if unused := [table.columns[i] for i in others if i not in features]:
        samples.notes.append(f"Left out the columns {listing(unused)}, which are not among the inputs.")
    if label is not None and options.wants_labels:
        if all(isinstance(cell, list) for cell, _ in labels):
            samples = labelled(samples, table.columns[label], [(_numbers(*x), x[1]) for x in labels])
        elif all((number(text(cell)) or 0.0).is_integer() for cell, _ in labels):
            samples.labels = [(text(cell), place) for cell, place in labels]
        else:
            samples.notes.append(f"No labels: {table.columns[label]!r} does not hold classes.")
    return samples, [table.columns[i] for i in features] if table.named else None


def _in_order(table: Table, columns: list[int], order: list[str]) -> list[int]:
    """A name means the column that is spelled so, or else the first that is alike but for case and spaces."""
    left, found = list(columns), []
    for name in order:
        alike = [index for index in left if key(table.columns[index]) == key(name)]
        if not alike:
            raise DataError(
                f"{table.path} has no column {name!r}. The model's inputs are the columns {listing(order)} "
                f"of the data that it was calibrated on, and this file has {listing(table.columns)}."
            )
        found.append(next((index for index in alike if table.columns[index] == name), alike[0]))
        left.remove(found[-1])
    return found


def open_arrays(path: Path, mapped: bool = True) -> dict[str, np.ndarray]:
    """The arrays by name. Those of an npz file are unpacked to disk. If `mapped`, each keeps a file open."""

    def read(name: Path | str) -> np.ndarray:
        return np.array(np.lib.format.open_memmap(name, mode="r"), copy=not mapped)

    check_size(path, path.stat().st_size, MAX_BINARY_BYTES)
    try:
        if not zipfile.is_zipfile(path):
            return {"arr_0": read(path)}
        with (
            zipfile.ZipFile(path) as archive,
            scratch_folder() as scratch,
        ):
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            check_size(f"{path}, unpacked,", sum(member.file_size for member in members), MAX_BINARY_BYTES)
            arrays = {}
            for index, member in enumerate(members):
                with archive.open(member) as packed, (scratch / str(index)).open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
                arrays[member.filename[:-4]] = read(unpacked.name)
            return arrays
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} is not a readable NumPy file ({brief(error)}). Save plain arrays with numpy.save or "
            "numpy.savez; arrays of Python objects are pickles, which halka does not read as data."
        ) from error


def _words(name: str) -> set[str]:
    return {key(name), *re.split(r"[\W_]", name.lower())}


def _label_flag(options: ReadOptions, names: Iterable[str]) -> str | None:
    """The name given for the labels. Calibration data need not have it."""
    given = options.label_column
    if given is None or key(given) == "none":
        return None
    return given if options.labelled or given.isdecimal() or key(given) in map(key, names) else None


def label_name(
    path: Path, arrays: dict[str, np.ndarray], options: ReadOptions, arguments: list[str], required: int
) -> str | None:
    if given := _label_flag(options, arrays):
        found = [name for name in arrays if key(name) == key(given)]
        if not found:
            raise DataError(
                f"{path} has no array {given!r} (--label-column). It has {listing(list(arrays))}."
            )
    elif list(arrays) == [f"arr_{index}" for index in range(required + 1)]:
        found = [f"arr_{required}"]
    else:
        others = [name for name in arrays if name not in arguments[:required]]
        found = [name for name in others if _words(name) & _LABELS]
    if len(found) > 1:
        raise DataError(
            f"{path}: the labels could be any of {listing(found)}. "
            f"Choose one, as in --label-column {found[0]}."
        )
    return found[0] if found else None


def _inputs(
    path: Path, arrays: dict[str, np.ndarray], arguments: list[str], required: int
) -> dict[str, np.ndarray]:
    by_key = {key(name): array for name, array in arrays.items()}
    inputs = {name: by_key[key(name)] for name in arguments if key(name) in by_key}
    if not inputs.keys() >= set(arguments[:required]):
        in_order = len(arrays) == 1 or all(name.startswith("arr_") for name in arrays)
        if not in_order or len(arrays) != required:
            raise DataError(
                f"{path} has the arrays {listing(list(arrays))}, and the model takes "
                f"{listing(arguments[:required])}. Name the arrays after the model's arguments; "
                "--label-column names the one with the labels."
            )
        inputs = dict(zip(arguments, arrays.values(), strict=False))
    for array in inputs.values():
        if array.dtype.kind not in "biuf":
            raise DataError(f"{path} holds an array of {array.dtype}, not of real numbers.")
    return inputs


def _class(target: Any) -> str | None:
    """A label's text; the position of the one in a one-hot row; None for what is no class."""
    if target.size != 1:
        one_hot = target.ndim == 1 and np.count_nonzero(target) == 1 and target.max() == 1
        return str(target.argmax()) if one_hot else None
    value = target.item()
    if isinstance(value, float) and text(value) and not value.is_integer():
        return None
    return text(value.decode(errors="replace") if isinstance(value, bytes) else value)


def _numbers(cell: Any, place: str) -> np.ndarray:
    """A cell's number, or the nested list of numbers that JSON and Parquet can hold."""
    if isinstance(cell, str) and re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell):
        raise DataError(
            f"{place}: the comma in {cell!r} may mark decimals or thousands. Use a decimal point."
        )
    try:
        values = np.array(cell if isinstance(cell, list | bool) else [number(cell)], np.float32, ndmin=1)
    except (ValueError, TypeError):
        values = np.array([np.nan])
    if not np.isfinite(values).all():
        raise DataError(
            f"{place}: {text(cell)[:60]!r} is not a finite number. "
            "If this column holds the labels, name it with --label-column."
        )
    return values
