"""The samples that every method is given."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from cases import Case

from halka.tasks import Dataset, ReadOptions, Task

Feed = dict[str, np.ndarray]


def calibration_batches(task: Task, case: Case, data: Path) -> Dataset:
    if case.fewest_words:
        return training_texts(task, case, data).split(case.calibration_samples)[1]
    return task.read(data / case.calibration, ReadOptions(samples=case.calibration_samples, labelled=False))


def training_texts(task: Task, case: Case, data: Path) -> Dataset:
    """All that are long enough, without labels."""
    texts = task.read(data / case.calibration, ReadOptions(labelled=False))
    return replace(texts, items=[x for x in texts.items if len(x[0].split()) >= case.fewest_words])


def evaluation_batches(
    task: Task, case: Case, data: Path, batch_size: int | None = None
) -> tuple[list[Feed], np.ndarray]:
    """Padded batches of samples from all over the file, and a class for each sample."""
    batches = task.read(data / case.evaluation, ReadOptions(samples=case.samples, batch_size=batch_size))
    feeds = [{name: value.numpy() for name, value in batch.items()} for batch in batches]
    return feeds, np.concatenate([feed.pop("labels") for feed in feeds])


def calibration_feeds(task: Task, case: Case, data: Path) -> list[Feed]:
    """The samples that `halka.compress` draws from the same file, one to a batch."""
    options = ReadOptions(samples=case.calibration_samples, batch_size=1, labelled=False)
    return [feed for batch in task.read(data / case.calibration, options) for feed in _rows(batch)]


def evaluation_feeds(task: Task, case: Case, data: Path) -> tuple[list[Feed], np.ndarray]:
    """The samples, one to a batch, and a class for each, or else a score for each consecutive pair."""
    dataset = task.read(data / case.evaluation, ReadOptions(batch_size=1))
    scores = dataset.side_data
    feeds, classes = [], []
    for batch in dataset:
        feeds += _rows(batch)
        classes += batch["labels"].tolist() if "labels" in batch else []
    return feeds, np.array(classes) if scores is None else scores.numpy()


def timed_feed(task: Task) -> Feed:
    return _rows(task.example(1, 128))[0]


def shape_of(feed: dict) -> list[int]:
    return list(next(iter(feed.values())).shape)


def _rows(batch: dict) -> list[Feed]:
    """Each sample alone and without padding, so that no method's answer depends on its neighbours."""
    inputs = {name: value.numpy() for name, value in batch.items() if name != "labels"}
    mask = inputs.get("attention_mask")
    return [
        {
            name: np.ascontiguousarray(value[row] if mask is None else value[row, mask[row] > 0])[None]
            for name, value in inputs.items()
        }
        for row in range(len(next(iter(inputs.values()))))
    ]
