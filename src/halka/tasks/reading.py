"""From a path to a Dataset: choosing the reader, and joining its samples to a model's preprocessing."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from halka.data import arrays, images
from halka.data.cells import LABELS, key, number
from halka.data.columns import are_words, top_cells
from halka.data.labels import Classes, with_indices
from halka.data.options import ReadOptions
from halka.data.samples import Samples, spread
from halka.data.splits import tables_in
from halka.data.tables import read_table
from halka.data.texts import read_corpus, read_texts
from halka.errors import DataError, require
from halka.tasks.dataset import Batch, Dataset
from halka.tasks.processors import TOKENS, ImageProcessor, Plain, Tokenizer, stack

if TYPE_CHECKING:
    from halka.tasks.task import Task

WINDOW = 512
_CORPUS_CHARACTERS = 4_000_000, 64_000_000  # always read up to the first, never more than the second
_UNREAD = {
    "Save the sheet as CSV.": {".xlsx", ".xls", ".ods", ".numbers"},
    "Unpack it first.": {".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"},
    "Save the arrays with numpy.savez.": {".pt", ".pth", ".pkl", ".pickle", ".h5", ".hdf5", ".safetensors"},
    "Save it as Parquet.": {".arrow", ".feather"},
    "Save it as plain text.": {".pdf", ".doc", ".docx", ".rtf"},
}


def read(task: "Task", path: Path, options: ReadOptions) -> Dataset:
    if not path.exists():
        raise DataError(f"There is no file or folder {path}.")
    for advice, suffixes in _UNREAD.items():
        if path.is_file() and path.suffix.lower() in suffixes:
            raise DataError(f"halka does not read {path.suffix} files as data ({path}). {advice}")
    dataset = _reader(task, path, options)(task, path, options)
    if not dataset.items:
        raise DataError(f"{path} holds no samples.")
    return dataset


def collate_arrays(task: "Task", rows: list[dict[str, np.ndarray]]) -> Batch:
    """Arrays are the model's inputs as they are, except 8-bit pictures, which still need preprocessing."""
    if isinstance(task.processor, Plain):
        return task.prepare(rows)
    first = rows[0][task.arguments[0]]
    if task.modality == "image" and first.dtype == np.uint8 and first.ndim in (2, 3):
        return task.prepare([_picture(row[task.arguments[0]]) for row in rows])
    return task.complete(stack(rows, integers=task.modality == "text"))


def _picture(pixels: np.ndarray) -> Any:
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        raise DataError(f"An 8-bit image has 1, 3 or 4 channels; this array's rows have {pixels.shape[-1]}.")
    grey = pixels.ndim == 3 and pixels.shape[-1] == 1
    return require("PIL.Image", "vision").fromarray(pixels[..., 0] if grey else pixels).convert("RGB")


def _reader(task: "Task", path: Path, options: ReadOptions) -> Callable[["Task", Path, ReadOptions], Dataset]:
    if path.suffix.lower() in arrays.SUFFIXES:
        return _arrays
    if task.kind == "causal-lm":
        return _windows
    if task.modality == "text" and path.suffix.lower() in images.SUFFIXES:
        raise DataError(f"{path} is an image, and {task.name} takes text.")
    if not isinstance(task.processor, Plain):
        return _texts if task.modality == "text" else _images
    # A model of the user's own says nothing about its input, so the data decides.
    loose = path.is_dir() and not tables_in(path, images.SUFFIXES, options)
    if loose or path.suffix.lower() in images.SUFFIXES or options.image_column:
        return _images
    table = read_table(path, options)
    tops = top_cells(table)
    if any(map(images.are_images, tops)):
        return _images
    labels = LABELS | {key(options.label_column or "")}
    inputs = [cells for name, cells in zip(table.columns, tops, strict=True) if key(name) not in labels]
    words = any(map(are_words, inputs))
    return _texts if task.processor.source and (words or options.text_column) else _numbers


def _dataset(
    task: "Task", samples: Samples, options: ReadOptions, collate: Callable[[list[Any]], Batch], size: int
) -> Dataset:
    samples.notes = samples.notes + _sampled(len(samples.inputs), samples.total, options)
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


def _sampled(count: int, total: int, options: ReadOptions) -> list[str]:
    return [f"Sampled {count:,} of {total:,}, evenly, with seed {options.seed}."] if count < total else []


def _classes(task: "Task") -> Classes | None:
    """None for a model whose answers are not classes, so that labels mean nothing to it."""
    classifies = task.kind.endswith("classification") or isinstance(task.processor, Plain)
    return Classes(task.labels) if classifies and task.kind != "multi-label" else None


def _arrays(task: "Task", path: Path, options: ReadOptions) -> Dataset:
    options = replace(options, labelled=options.labelled and _classes(task) is not None)
    samples = arrays.read_arrays(path, options, task.arguments, task.required)
    size = sum(values.size for row in samples.inputs[:1] for values in row.values())
    most = {"text": 1 if task.kind == "causal-lm" else 16, "image": 8, "array": 32}[task.modality]
    return _dataset(task, samples, options, lambda rows: collate_arrays(task, rows), _fitting(size, most))


def _numbers(task: "Task", path: Path, options: ReadOptions) -> Dataset:
    samples, columns = arrays.read_numbers(
        read_table(path, options), options, task.arguments[0], task.columns
    )
    task.columns = task.columns or columns
    return _dataset(task, samples, options, task.prepare, 32)


def _images(task: "Task", path: Path, options: ReadOptions) -> Dataset:
    def collate(sources: list[Any]) -> Batch:
        # One at a time: a decoded photograph is far larger than what the model gets of it.
        rows = [task.prepare([images.open_image(source)]) for source in sources]
        return stack([{name: value[0] for name, value in row.items()} for row in rows], integers=True)

    samples = images.read_images(path, options, _classes(task))
    if not samples.inputs:
        raise DataError(f"{path} lists no images.")
    task.raw = "images"
    size = max(value.numel() for value in collate(samples.inputs[:1]).values())
    if isinstance(task.processor, ImageProcessor) and task.processor.keeps_shape:
        samples.notes.append("The model takes images of any shape; all were stretched to one square size.")
    return _dataset(task, samples, options, collate, _fitting(size, 8))


def _fitting(values: int, most: int) -> int:
    """A batch size that keeps a batch near the size of eight 224 × 224 pictures."""
    return max(1, min(most, 1_250_000 // max(values, 1)))


def _texts(task: "Task", path: Path, options: ReadOptions) -> Dataset:
    def collate(items: list[tuple[str, ...]]) -> Batch:
        return task.prepare(items, options.seq_len)

    embedding = task.kind == "embedding"
    samples = read_texts(path, options, _classes(task), scored=embedding)
    if not samples.inputs:
        raise DataError(" ".join([f"{path} holds no text.", *samples.notes]))
    tokens = max(value.numel() for value in collate([max(samples.inputs, key=_length)]).values())
    # A model of no known kind may answer with a whole vocabulary for each token.
    size = max(1, min(16, (512 if task.kind == "generic" else 4096) // max(tokens, 1)))
    if embedding and len(samples.inputs[0]) == 2:
        scores = _scores(samples)
        notes = samples.notes + _sampled(2 * len(samples.inputs), 2 * samples.total, options)
        dataset = Dataset(
            samples.inputs,
            lambda pairs: collate([(text,) for pair in pairs for text in pair]),
            options.batch_size or size,
            2 * samples.total,
            notes,
            scores,
            paired=True,
            places=samples.places,
        )
    else:
        dataset = _dataset(task, samples, options, collate, size)
        task.raw = "pairs" if len(samples.inputs[0]) == 2 else "texts"
    return replace(dataset, length=_length)


def _length(texts: tuple[str, ...]) -> int:
    return sum(map(len, texts))


def _scores(samples: Samples) -> list[float | None] | None:
    if samples.labels is None or not any(value for value, _ in samples.labels):
        return None
    for value, place in samples.labels:
        if number(value) is None:
            raise DataError(
                f"{place}: the score {value[:60]!r} is not a number. Correct it, or measure agreement "
                "alone with --label-column none."
            )
    return [number(value) for value, _ in samples.labels]


def _windows(task: "Task", path: Path, options: ReadOptions) -> Dataset:
    tokenizer = task.processor
    assert isinstance(tokenizer, Tokenizer)
    size = tokenizer.length(options.seq_len or WINDOW)
    least, most = _CORPUS_CHARACTERS
    corpus = read_corpus(path, options, min(max(least, 8 * size * options.limit), most))
    windows = tokenizer.windows(corpus.inputs, size) if any(map(str.strip, corpus.inputs)) else []
    total = len(windows) * corpus.total // max(len(corpus.inputs), 1)  # an estimate if some text was not read
    indices = spread(len(windows), options.limit, options.seed)
    chosen = [windows[index] for index in indices]
    whole = len(corpus.inputs) == corpus.total
    places = [f"{path.name}, window {index + 1}" for index in indices] if whole else []
    notes = corpus.notes + _sampled(len(chosen), total, options)
    if size < (options.seq_len or 0):
        notes.append(f"Windows have {size} tokens, the most that the model takes.")

    def collate(rows: list[np.ndarray]) -> Batch:
        batch = tokenizer.pad([{TOKENS: row} for row in rows])
        labels = batch[TOKENS].masked_fill(batch["attention_mask"] == 0, -100)
        return task.complete(batch) | ({"labels": labels} if options.labelled else {})

    batch_size = options.batch_size or max(1, WINDOW // size)
    return Dataset(chosen, collate, batch_size, total, notes, self_labelled=options.labelled, places=places)
