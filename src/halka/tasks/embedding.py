"""Models that give a vector for each text."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.calibration import Batch, to_batch
from halka.calibration.calling import Outputs
from halka.data.labels import numeric_labels
from halka.data.options import ReadOptions
from halka.data.tables import Source
from halka.data.texts import read_texts
from halka.errors import ModelError
from halka.models.embedding import SentenceEmbedder, pooled
from halka.models.embedding_files import write_modules
from halka.tasks import reading
from halka.tasks.dataset import Dataset
from halka.tasks.display import Prediction, preview
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import (
    COSINE,
    Limit,
    Metric,
    Quality,
    linear_error,
    mean_percent,
    spearman,
    square_error,
)
from halka.tasks.processors import Tokenizer
from halka.tasks.retrieval import NDCG, add_retrieval, read_retrieval
from halka.tasks.tally import Sides, Tally
from halka.tasks.task import Library, Served, Task

_NEIGHBOURS, _ROWS_AT_ONCE = 10, 512


def _spearman_drop(rows: Tensor) -> float:
    ours, reference, scores = rows.T
    return 100 * (spearman(reference, scores) - spearman(ours, scores))


SPEARMAN = Metric(
    "spearman",
    "Spearman × 100",
    "{:.2f}",
    " points",
    figure=_spearman_drop,
    floor=Limit(1, "Spearman's correlation falls by {:.2f} points, where the floor allows {:g}", 1),
    error_for=linear_error(0.06),
)
NEIGHBOURS = Metric(
    "neighbours",
    "Nearest neighbours kept",
    figure=mean_percent,
    answers=lambda rows: len(rows) * _NEIGHBOURS,
    error_for=square_error(0.015),
)


class EmbeddingTally(Tally):
    """`side_data` scores the pairs, which arrive as a0, b0, a1, b1, ...; or it has retrieval's `Text`s."""

    def __init__(self, metrics: Sequence[Metric], side_data: Any = None) -> None:
        super().__init__(metrics, side_data)
        self._vectors: list[Tensor] = []  # [models, batch, width]

    def count(self, batch: Batch, sides: Sides) -> None:
        self._vectors.append(vectors := torch.stack([side[0] for side in sides]))
        if len(sides) == 2:
            self.add_mean(COSINE.name, F.cosine_similarity(vectors[0], vectors[1], dim=-1))

    def conclude(self, quality: Quality) -> None:
        if not self._vectors:
            return
        vectors = torch.cat(self._vectors, 1)
        if len(vectors) == 2 and vectors.shape[1] > 2:
            self.paired.add(NEIGHBOURS, neighbours_kept(*vectors))
            quality.agreement[NEIGHBOURS.name] = self.paired.value(NEIGHBOURS.name)
        if isinstance(self.side_data, list) and vectors.shape[1] == len(self.side_data):
            add_retrieval(self, quality, vectors, self.side_data)
        elif isinstance(self.side_data, Tensor) and vectors.shape[1] == 2 * len(self.side_data):
            self._add_spearman(quality, vectors)

    def _add_spearman(self, quality: Quality, vectors: Tensor) -> None:
        similarities = F.cosine_similarity(vectors[:, 0::2], vectors[:, 1::2], dim=-1)
        for scores, own in zip((quality.scores, quality.reference_scores), similarities, strict=False):
            scores[SPEARMAN.name] = 100 * spearman(own, self.side_data)
        if len(vectors) == 2:
            self.paired.add(SPEARMAN, *similarities, self.side_data)

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        score = NDCG if isinstance(self.side_data, list) else SPEARMAN
        return None if self.side_data is None else score, [NEIGHBOURS]


class Embedding(Task):
    kind = "embedding"
    metrics = (SPEARMAN, NDCG, COSINE, NEIGHBOURS)
    tally_class = EmbeddingTally

    @property
    def library(self) -> Library | None:
        return Library("SentenceTransformer")

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        return isinstance(found.model, SentenceEmbedder) or bool(found.pooling)

    def drive(self, model: Served, batch: Batch) -> Outputs:
        """An ONNX file may give a vector for each token, which its application pools."""
        outputs = model(batch)
        if not self.pooling:
            return outputs
        if (
            vectors := next(
                (x for x in outputs.values() if x.ndim == 2 and "pooler_output" not in outputs), None
            )
        ) is None:
            states = next(iter(outputs.values())).float()
            vectors = pooled(
                states, torch.ones(states.shape[:2]) if batch.mask is None else batch.mask, self.pooling
            )
        return {"output": vectors}

    def read_texts(self, path: Source, options: ReadOptions) -> Dataset:
        """Each sentence of a pair is a sample of its own."""
        if (searched := read_retrieval(self, path, options)) is not None:
            return searched
        samples = read_texts(path, options, None, scored=True)
        if not samples.inputs or len(samples.inputs[0]) == 1:
            return reading.text_dataset(self, path, samples, options)
        texts = reading.text_dataset(self, path, replace(samples, labels=None), options)
        self.raw = "texts"
        return replace(
            texts,
            collate=lambda pairs: texts.collate([(text,) for pair in pairs for text in pair]),
            total=2 * samples.total,
            notes=samples.notes + reading.sampling_note(2 * len(samples.inputs), 2 * samples.total, options),
            targets=numeric_labels(samples, "score"),
            paired=True,
        )

    def save_assets(self, folder: str | os.PathLike[str], small: nn.Module | None = None) -> None:
        super().save_assets(folder)
        model, tokenizer = small or self.model, self.processor
        if isinstance(model, SentenceEmbedder) and isinstance(tokenizer, Tokenizer):
            with suppress(ModelError):  # a model made in Python may have no tokenizer that halka can find
                write_modules(model, Path(folder), tokenizer.length(None), tokenizer.lower_case)

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        batch = to_batch(self.model, self.fitted(given, model.longest))
        for vector in next(iter(self.drive(model, batch).values())).float():
            yield {"embedding": vector.tolist()}, [preview("embedding", vector)]


def neighbours_kept(ours: Tensor, reference: Tensor) -> Tensor:
    """[samples, width] each -> for each sample, the share of its nearest neighbours that are still so.

    It has ten, or one for every ten samples. One that ties with the last of them counts as well.
    """
    ours, reference = F.normalize(ours.flatten(1)), F.normalize(reference.flatten(1))
    count, shares = max(1, min(_NEIGHBOURS, len(ours) // 10)), []
    for rows in torch.arange(len(ours)).split(_ROWS_AT_ONCE):
        now, before = ((x[rows] @ x.T).scatter(1, rows[:, None], -2) for x in (ours, reference))
        farthest = before.topk(count).values[:, -1:]
        shares.append((before.gather(1, now.topk(count).indices) >= farthest - 1e-6).double().mean(1))
    return torch.cat(shares)
