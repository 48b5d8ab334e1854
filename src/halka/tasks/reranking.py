"""Cross-encoders that score a passage for a query, so that passages can be ranked."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halka.calibration import Batch
from halka.data.cells import checked, key, text
from halka.data.columns import find_column, text_columns
from halka.data.labels import numeric_labels
from halka.data.options import ReadOptions
from halka.data.samples import Samples, spread
from halka.data.tables import Table, read_table
from halka.data.texts import are_numbers, is_folder_of_texts, text_in
from halka.errors import HalkaError
from halka.tasks import reading
from halka.tasks.classification import TextClassification, class_names
from halka.tasks.dataset import Dataset
from halka.tasks.generic import Generic, GenericTally
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import (
    DIFFERENCES,
    MATCH,
    Limit,
    Metric,
    Quality,
    counted,
    linear_error,
    mean_percent,
    square_error,
)
from halka.tasks.processors import TOKENS, Tokenizer
from halka.tasks.tally import Sides, Tally, label_of
from halka.tasks.task import Task, has_head

_DEPTH = 10
_RELEVANCE = ("relevance", "relevant", "rel", "grade", "isselected")  # names of its column, beside a score's

NDCG = Metric(
    "ndcg",
    f"nDCG@{_DEPTH} × 100",
    "{:.2f}",
    " points",
    figure=mean_percent,
    answers=len,
    floor=Limit(1, "nDCG falls by {:.2f} points, where the floor allows {:g}", 2),
    error_for=linear_error(0.015),
)
RANK_AGREEMENT = Metric(
    "rank_agreement",
    "Passages in the same order",
    figure=mean_percent,
    answers=counted,
    floor=Limit(5, "{:.1f}% of the pairs of passages change their order, where the floor allows {:g}%", 2),
    error_for=square_error(0.02),
)


def ndcg(scores: Tensor, relevance: Tensor) -> float:
    """Of one query's passages, with linear gains. Passages that tie share their gains."""
    _, tie, counts = scores.unique(return_inverse=True, return_counts=True)
    shared = relevance.new_zeros(len(counts)).index_add_(0, tie, relevance) / counts
    discounts = 1 / torch.arange(2, 2 + min(_DEPTH, len(scores)), dtype=torch.float64).log2()
    found, ideal = shared[tie.sort(descending=True).values], relevance.sort(descending=True).values
    return float(found[:_DEPTH] @ discounts / (ideal[:_DEPTH] @ discounts))


def pairs_in_order(scores: Tensor, reference: Tensor) -> tuple[float, int]:
    """How many of the pairs that `reference` orders keep their order, and of how many. A tie is half."""
    ordered = reference[:, None] > reference
    return float(((scores[:, None] - scores).sign()[ordered].double() + 1).sum() / 2), int(ordered.sum())


class RankingTally(GenericTally):
    """`side_data` numbers each sample's query. Without it, a query is the tokens of a sample's first text."""

    def __init__(self, metrics: Sequence[Metric], side_data: Tensor | None, separator: int | None) -> None:
        super().__init__(metrics, side_data)
        self._separator, self._queries = separator, list[Hashable]()
        self._scores: list[Tensor] = []  # [models, batch]
        self._relevance: list[Tensor] = []

    def count(self, batch: Batch, sides: Sides) -> None:
        self.add_differences(batch, sides)
        if self.side_data is None:
            queries = self._first_texts(batch)
        else:
            queries = self.side_data[self.samples - batch.size : self.samples].tolist()
        if queries and sides[0][0].numel() == batch.size:
            self._queries += queries
            self._scores.append(torch.stack([side[0].flatten() for side in sides]))
            if (label := label_of(batch)) is not None and label.numel() == batch.size:
                self._relevance.append(label.flatten().double().clamp(min=0))

    def conclude(self, quality: Quality) -> None:
        rows = defaultdict(list)
        for row, query in enumerate(self._queries):
            rows[query].append(row)
        if not (lists := [each for each in rows.values() if len(each) > 1]):
            if self._queries:
                self.notes.add("No query comes with two passages, so their order was not measured.")
            return
        scores = torch.cat(self._scores, 1)
        if len(scores) == 2:
            kept, pairs = torch.tensor([pairs_in_order(*scores[:, each]) for each in lists]).T
            if pairs.any():
                self.paired.add(RANK_AGREEMENT, kept, pairs)
                quality.agreement[RANK_AGREEMENT.name] = self.paired.value(RANK_AGREEMENT.name)
        if sum(map(len, self._relevance)) == scores.shape[1]:
            self._add_ndcg(quality, scores, torch.cat(self._relevance), lists)

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        ranks = bool(self._queries)
        if self.side_data is not None:
            ranks = len(self.side_data.unique()) < len(self.side_data)
        ordered = RANK_AGREEMENT.name in quality.agreement or (ranks and self.side_data is not None)
        return NDCG if ranks and self._relevance else None, [RANK_AGREEMENT if ordered else MATCH]

    def _add_ndcg(self, quality: Quality, scores: Tensor, relevance: Tensor, lists: list[list[int]]) -> None:
        if not (judged := [each for each in lists if relevance[each].any()]):
            self.notes.add("No query has a relevant passage, so nDCG was not measured.")
            return
        found = torch.tensor([[ndcg(side[each], relevance[each]) for each in judged] for side in scores])
        for figures, own in zip((quality.scores, quality.reference_scores), found, strict=False):
            figures[NDCG.name] = 100 * float(own.mean())
        self.paired.add(NDCG, found[-1] - found[0])

    def _first_texts(self, batch: Batch) -> list[Hashable]:
        """Empty if the samples are no pairs."""
        tokens, types = batch.inputs.get(TOKENS), batch.inputs.get("token_type_ids")
        if not isinstance(tokens, Tensor):
            return []
        real = torch.ones_like(tokens, dtype=torch.bool) if batch.mask is None else batch.mask
        if isinstance(types, Tensor) and types.any():
            first = real & (types == 0)
        elif self._separator is not None:
            separators = (tokens == self._separator) & real
            first = real & (separators.cumsum(1) == 0) & (separators.sum(1, keepdim=True) > 1)
        else:
            return []
        return (
            [tuple(row[own].tolist()) for row, own in zip(tokens, first, strict=True)] if first.any() else []
        )


class _Lists(Dataset):
    """Pairs of a query and a passage. A query's passages stay together."""

    @property
    def side_data(self) -> Tensor:
        numbers: dict[str, int] = {}
        queries = (self.items[index][0] for batch in self._batches() for index in batch)
        return torch.tensor([numbers.setdefault(query, len(numbers)) for query in queries])

    def split(self, n: int, seed: int = 0) -> tuple[Dataset, Dataset]:
        held = _whole_queries(Counter(query for query, _ in self.items), n, seed)
        rest, chosen = (
            [i for i, pair in enumerate(self.items) if (pair[0] in held) == x] for x in (False, True)
        )
        return (self._subset(rest), self._subset(chosen)) if rest else super().split(n, seed)


def _whole_queries(passages: Mapping[Any, int], samples: int, seed: int) -> set[Any]:
    """An even choice of queries that have about so many passages between them."""
    queries = list(passages)
    count = max(1, samples * len(queries) // max(sum(passages.values()), 1))
    return {queries[index] for index in spread(len(queries), count, seed)}


class Reranking(Generic):
    """On single texts, such a model is measured like any other."""

    kind = "reranking"
    metrics = (NDCG, RANK_AGREEMENT, *DIFFERENCES)
    usage = ("# Score each passage with its query, and sort by the output: the highest is the best.",)
    tokens_at_once = Task.tokens_at_once

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        config = found.config or {}
        scores = has_head(classes or config.get("architectures") or (), TextClassification.head)
        one = len(class_names(found)) == 1 and config.get("problem_type") != "regression"
        return scores and one and isinstance(found.processor, Tokenizer)

    def read_texts(self, path: Path, options: ReadOptions) -> Dataset:
        table = None if is_folder_of_texts(path, options) else read_table(path, options)
        if table is None or len(columns := text_columns(table, options, pairs=True)) < 2:
            return super().read_texts(path, options)
        samples = _read_lists(table, columns, options)
        dataset = reading.text_dataset(self, path, replace(samples, labels=None), options)
        return _Lists(**vars(replace(dataset, targets=numeric_labels(samples, "relevance"))))

    def tally(self, side_data: Tensor | None = None) -> Tally:
        separator = None
        with suppress(HalkaError, AttributeError):  # a model made in Python may have no tokenizer
            separator = self.processor.tokenizer.sep_token_id  # type: ignore[union-attr]
        return RankingTally(self.metrics, side_data, separator)

    def fitted(self, given: str, longest: int | None) -> dict[str, Tensor]:
        """A tab parts the query from the passage."""
        query, tab, passage = checked(given, "The text").partition("\t")
        return self.prepare([(query, passage)]) if tab else super().fitted(given, longest)


def _read_lists(table: Table, columns: list[int], options: ReadOptions) -> Samples:
    """One pass counts each query's passages, and a second reads those of the chosen queries."""
    label = None
    if options.wants_labels:
        named = options.label_column or next((x for x in table.columns if key(x) in _RELEVANCE), None)
        label = find_column(table, "score", named, are_numbers, columns)

    def rows() -> Iterator[tuple[int, tuple[str, ...], str]]:
        for line, cells in table.rows():
            texts = tuple(text_in(table, line, cells[column]) for column in columns)
            yield line, texts, "" if label is None else text(cells[label])

    passages = Counter(hash(texts[0]) if all(texts) else None for _, texts, _ in rows())
    skipped = passages.pop(None, 0)
    queries = _whole_queries(passages, options.limit, options.seed)
    chosen = [row for row in rows() if all(row[1]) and hash(row[1][0]) in queries]
    return Samples(
        [texts for _, texts, _ in chosen],
        passages.total(),
        table.notes + [f"Skipped {skipped:,} rows without text."] * bool(skipped),
        None if label is None else [(value, table.place(line)) for line, _, value in chosen],
        places=[table.position(line) for line, _, _ in chosen],
    )
