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
from halka.data.cells import checked, key, number, text
from halka.data.columns import find_column, text_columns
from halka.data.labels import numeric_labels
from halka.data.options import ReadOptions
from halka.data.samples import Samples, spread
from halka.data.tables import Table, read_table
from halka.data.texts import is_folder_of_texts, text_in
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
# The names of its column. One called "score" or "rank" is as likely a retriever's, and numbers may be ids.
_RELEVANCE = ("relevance", "relevant", "rel", "grade", "isselected", "label", "labels")
_MOST_PASSAGES = 100  # of a query, where a file has more samples than are wanted

_Row = tuple[int, tuple[str, ...], str]  # its line, its query and passage, and its label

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


def _lists_of(queries: Sequence[Hashable]) -> list[list[int]]:
    """The rows of each query that has several. None unless most rows are, as they are not in plain pairs."""
    rows = defaultdict(list)
    for row, query in enumerate(queries):
        rows[query].append(row)
    lists = [each for each in rows.values() if len(each) > 1]
    return lists if 2 * sum(map(len, lists)) > len(queries) else []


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
                self._relevance.append(label.flatten().double())

    def conclude(self, quality: Quality) -> None:
        if not (lists := _lists_of(self._queries)):
            if self._queries:
                self.notes.add("Few queries come with several passages, so their order was not measured.")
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
        ranks = bool(self._queries if self.side_data is None else _lists_of(self.side_data.tolist()))
        ordered = RANK_AGREEMENT.name in quality.agreement or (ranks and self.side_data is not None)
        return NDCG if ranks and self._relevance else None, [RANK_AGREEMENT if ordered else MATCH]

    def _add_ndcg(self, quality: Quality, scores: Tensor, relevance: Tensor, lists: list[list[int]]) -> None:
        labelled = ([row for row in each if relevance[row] >= 0] for each in lists)
        if not (judged := [each for each in labelled if len(each) > 1 and relevance[each].any()]):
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
        return _Lists(**vars(replace(dataset, targets=_relevance(samples))))

    def tally(self, side_data: Tensor | None = None) -> Tally:
        separator = None
        with suppress(HalkaError, AttributeError):  # a model made in Python may have no tokenizer
            separator = self.processor.tokenizer.sep_token_id  # type: ignore[union-attr]
        return RankingTally(self.metrics, side_data, separator)

    def fitted(self, given: str, longest: int | None) -> dict[str, Tensor]:
        """A tab parts the query from the passage."""
        texts = tuple(checked(given, "The text").split("\t", 1))
        return self.fitted_texts(texts, longest)


def _relevance(samples: Samples) -> list[float] | None:
    """As for classes, a blank or a negative number means no label."""
    if samples.labels is None or not any(value for value, _ in samples.labels):
        return None
    written = {"": "-1", "false": "0", "true": "1"}
    labels = [(written.get(value.lower(), value), place) for value, place in samples.labels]
    return numeric_labels(replace(samples, labels=labels), "relevance")


def _read_lists(table: Table, columns: list[int], options: ReadOptions) -> Samples:
    """One pass counts each query's passages, and a second reads those of the chosen queries."""
    label, keys = None, {key(name): name for name in table.columns}
    named = options.label_column or next((keys[name] for name in _RELEVANCE if name in keys), None)
    if options.wants_labels and named:
        label = find_column(table, "label", named, bool)
    elif options.wants_labels and len(keys) > len(columns):
        table.notes.append("No labels. If a column holds the relevance, say so with --label-column.")

    def rows() -> Iterator[_Row]:
        for line, cells in table.rows():
            texts = tuple(text_in(table, line, cells[column]) for column in columns)
            yield line, texts, "" if label is None else text(cells[label])

    passages = Counter(hash(texts[0]) if all(texts) else None for _, texts, _ in rows())
    skipped, limit = passages.pop(None, 0), options.limit
    most = limit if passages.total() <= limit else min(limit, max(_MOST_PASSAGES, limit // len(passages)))
    queries = _whole_queries(
        {query: min(count, most) for query, count in passages.items()}, limit, options.seed
    )
    lists: dict[str, list[_Row]] = defaultdict(list)
    for row in (row for row in rows() if all(row[1]) and hash(row[1][0]) in queries):
        (own := lists[row[1][0]]).append(row)
        if len(own) > 2 * most:
            own[:] = _most_relevant(own, most)
    chosen = sorted(row for own in lists.values() for row in _most_relevant(own, most))
    notes = table.notes + [f"Skipped {skipped:,} rows without text."] * bool(skipped)
    if any(passages[query] > most for query in queries):
        notes.append(f"Each query keeps {most:,} passages: the relevant ones, and then the first.")
    return Samples(
        [texts for _, texts, _ in chosen],
        passages.total(),
        notes,
        None if label is None else [(value, table.place(line)) for line, _, value in chosen],
        places=[table.position(line) for line, _, _ in chosen],
    )


def _most_relevant(rows: list[_Row], count: int) -> list[_Row]:
    return sorted(rows, key=lambda row: -(number(row[2]) or row[2].lower() == "true"))[:count]
