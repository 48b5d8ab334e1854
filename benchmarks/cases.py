"""The models, their data, and the samples that every method is given."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from halka.tasks import ReadOptions, Task

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    """`samples` caps the evaluation of every method, and `peer_samples` that of the peers.

    `skip` names the peers that are left out to save time.
    """

    model: str
    calibration: str
    evaluation: str
    calibration_samples: int
    transformer: bool
    samples: int | None = None
    peer_samples: int | None = None
    skip: tuple[str, ...] = ()


_IMAGES = ("imagenet/calibration", "imagenet/eval.csv")
CASES = {
    "resnet18": Case("timm/resnet18.a1_in1k", *_IMAGES, 256, transformer=False),
    "distilbert": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        *("sst2/train.tsv", "sst2/dev.tsv", 512),
        transformer=True,
    ),
    "resnet50": Case(
        "timm/resnet50.a1_in1k", *_IMAGES, 128, transformer=False, peer_samples=150, skip=("nncf",)
    ),
    "vit": Case(
        "google/vit-base-patch16-224",
        *_IMAGES,
        128,
        transformer=True,
        samples=250,
        peer_samples=50,
        skip=("nncf",),
    ),
    "minilm": Case(
        "sentence-transformers/all-MiniLM-L6-v2",
        *("sst2/train.tsv", "stsb/dev.csv", 512),
        transformer=True,
        peer_samples=1000,
    ),
}


def calibration_feeds(task: Task, case: Case, data: Path) -> list[Feed]:
    """The samples that `halka.compress` draws from the same file, one to a batch."""
    options = ReadOptions(samples=case.calibration_samples, batch_size=1, labelled=False)
    return [feed for batch in task.read(data / case.calibration, options) for feed in _rows(batch)]


def evaluation_feeds(task: Task, case: Case, data: Path) -> tuple[list[Feed], np.ndarray]:
    """The samples, one to a batch, and a class for each, or else a score for each consecutive pair."""
    dataset = task.read(data / case.evaluation, ReadOptions(batch_size=1))
    scores = dataset.pair_scores
    batches = case.samples and (case.samples if scores is None else case.samples // 2)
    feeds, classes = [], []
    for batch in islice(dataset, batches):
        feeds += _rows(batch)
        classes += batch["labels"].tolist() if "labels" in batch else []
    return feeds, np.array(classes) if scores is None else scores[:batches].numpy()


def timed_feed(task: Task) -> Feed:
    return _rows(task.example(1, 128))[0]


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
