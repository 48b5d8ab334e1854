"""From a path to a Dataset: telling what it holds, and joining its samples to a model's preprocessing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from halka.data import arrays, calls, images
from halka.data.cells import LABELS, key
from halka.data.columns import are_words, top_cells
from halka.data.labels import Classes, with_indices
from halka.data.options import ReadOptions
from halka.data.samples import Samples
from halka.data.splits import tables_in
from halka.data.tables import Source, is_file_of, is_folder, read_table
from halka.errors import DataError
from halka.graph import accepts
from halka.tasks.dataset import Batch, Dataset
from halka.tasks.inputs import ModelInputs
from halka.tasks.processors import ImageProcessor, Plain, stack

_UNREAD = {
    "Save the sheet as CSV.": {".xlsx", ".xls", ".ods", ".numbers"},
    "Unpack it first.": {".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"},
    "Save the arrays with numpy.savez.": {".pt", ".pth", ".pkl", ".pickle", ".h5", ".hdf5", ".safetensors"},
    "Save it as Parquet.": {".arrow", ".feather"},
    "Save it as plain text.": {".pdf", ".doc", ".docx", ".rtf"},
}


def check_readable(path: Path) -> None:
    if not path.exists():
        raise DataError(f"There is no file or folder {path}.")
    for advice, suffixes in _UNREAD.items():
        if path.is_file() and path.suffix.lower() in suffixes:
            raise DataError(f"halka does not read {path.suffix} files as data ({path}). {advice}")


def content_of(
    task: ModelInputs, path: Source, options: ReadOptions
) -> Literal["texts", "images", "numbers"]:
    if task.modality == "text" and is_file_of(path, images.SUFFIXES):
        raise DataError(f"{path} is an image, and {task.name} takes text.")
    if not isinstance(task.processor, Plain):
        return "texts" if task.modality == "text" else "images"
    # A model of the user's own says nothing about its input, so the data decides.
    loose = is_folder(path) and not tables_in(path, images.SUFFIXES, options)
    if loose or is_file_of(path, images.SUFFIXES) or options.image_column:
        return "images"
    table = read_table(path, options)
    tops = top_cells(table)
    if any(map(images.are_images, tops)):
        return "images"
    labels = LABELS | {key(options.label_column or "")}
    inputs = [cells for name, cells in zip(table.columns, tops, strict=True) if key(name) not in labels]
    words = any(map(are_words, inputs))
    return "texts" if task.processor.source and (words or options.text_column) else "numbers"


def _dataset(
    task: ModelInputs,
    samples: Samples,
    options: ReadOptions,
    collate: Callable[[list[Any]], Batch],
    size: int,
) -> Dataset:
    samples.notes = samples.notes + sampling_note(len(samples.inputs), samples.total, options)
    task.folders = task.folders or samples.folders or None
    samples, targets = with_indices(samples, Classes(task.labels), task.folders)
    size = options.batch_size or size
    return Dataset(
        samples.inputs,
        collate,
        size,
        samples.total,
        samples.notes,
        samples.multi_hot or targets,
        places=samples.places,
    )


def sampling_note(count: int, total: int, options: ReadOptions) -> list[str]:
    return [f"Sampled {count:,} of {total:,}, evenly, with seed {options.seed}."] if count < total else []


def array_dataset(task: ModelInputs, path: Path, options: ReadOptions) -> Dataset:
    options = replace(options, labelled=options.labelled and task.classes is not None)
    samples = arrays.read_arrays(path, options, task.arguments, task.required)
    size = sum(values.size for row in samples.inputs[:1] for values in row.values())
    return _dataset(task, samples, options, task.collate, _fitting(size, task.rows_at_once))


def call_dataset(task: ModelInputs, files: list[Path], options: ReadOptions) -> Dataset:
    """For an ONNX file. Rows make a batch only if it is seen to take one."""
    ports, labelled = task.ports or {}, options.labelled and task.classes is not None
    samples = calls.read_calls(files, replace(options, labelled=labelled), ports)
    collate = partial(calls.joined, ports=ports)
    if not (calls.can_join(samples.inputs, ports) and accepts(task.model, collate(samples.inputs[:2]))):
        options = replace(options, batch_size=1)
    size = sum(values.size for values in samples.inputs[0].values())
    return _dataset(task, samples, options, collate, _fitting(size, task.rows_at_once))


def number_dataset(task: ModelInputs, path: Source, options: ReadOptions) -> Dataset:
    samples, columns = arrays.read_numbers(
        read_table(path, options), options, task.arguments[0], task.columns
    )
    task.columns = task.columns or columns
    return _dataset(task, samples, options, task.prepare, 32)


def image_dataset(
    task: ModelInputs, path: Source, options: ReadOptions, samples: Samples | None = None
) -> Dataset:
    """`samples` are for a task that has read them itself."""

    def collate(sources: list[Any]) -> Batch:
        # One at a time: a decoded photograph is far larger than what the model gets of it.
        rows = [task.prepare([images.open_image(source)]) for source in sources]
        return stack([{name: value[0] for name, value in row.items()} for row in rows], integers=True)

    samples = samples or images.read_images(path, options, task.classes)
    if not samples.inputs:
        raise DataError(f"{path} lists no images.")
    task.raw = "images"
    size = max(value.numel() for value in collate(samples.inputs[:1]).values())
    if isinstance(task.processor, ImageProcessor) and task.processor.keeps_shape:
        samples.notes.append("The model takes images of any shape; all were stretched to one square size.")
    return _dataset(
        task, samples, options, collate, _fitting(size, task.rows_at_once if task.modality == "image" else 8)
    )


def _fitting(values: int, most: int) -> int:
    """A batch size that keeps a batch near the size of eight 224 × 224 pictures."""
    return max(1, min(most, calls.MOST_VALUES // max(values, 1)))


def text_dataset(task: ModelInputs, path: Source, samples: Samples, options: ReadOptions) -> Dataset:
    """`samples` are tuples of one text or two."""

    def collate(items: list[tuple[str, ...]]) -> Batch:
        return task.prepare(items, options.seq_len)

    if not samples.inputs:
        raise DataError(" ".join([f"{path} holds no text.", *samples.notes]))
    size = _texts_at_once(task, collate([max(samples.inputs, key=_length)]))
    task.raw = "pairs" if len(samples.inputs[0]) == 2 else "texts"
    return replace(_dataset(task, samples, options, collate, size), length=_length)


def dataset_of_texts(
    task: ModelInputs,
    path: Source,
    items: list[Any],
    collate: Callable[[list[Any]], Batch],
    length: Callable[[Any], int],
    options: ReadOptions,
) -> Dataset:
    """For a task that tokenizes its own kind of item. `length` is about an item's characters."""
    if not items:
        raise DataError(f"{path} holds no text.")
    size = options.batch_size or _texts_at_once(task, collate([max(items, key=length)]))
    return Dataset(items, collate, size, len(items), [], length=length)


def _texts_at_once(task: ModelInputs, longest: Batch) -> int:
    tokens = max(value.numel() for value in longest.values())
    return max(1, min(16, task.tokens_at_once // max(tokens, 1)))


def _length(texts: tuple[str, ...]) -> int:
    return sum(map(len, texts))
