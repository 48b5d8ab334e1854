"""Cross-encoders that score a passage for a query, so that passages can be ranked."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from halka.calibration import Batch
from halka.data.bm25 import best_matches
from halka.data.cells import checked
from halka.data.columns import text_columns
from halka.data.judgements import are_answers, are_queries, read_judgements, relevance_in
from halka.data.options import ReadOptions
from halka.data.samples import Samples, spread
from halka.data.tables import Source, read_table
from halka.data.texts import is_folder_of_texts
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
    mean_percent,
    square_error,
)
from halka.tasks.processors import TOKENS, Tokenizer
from halka.tasks.retrieval import NDCG, ndcg
from halka.tasks.tally import Sides, Tally, label_of
from halka.tasks.task import Library, Task, is_model_with

_CANDIDATES = 10  # for a query that comes with its answer alone

RANK_AGREEMENT = Metric(
    "rank_agreement",
    "Passages in the same order",
    figure=mean_percent,
    answers=counted,
    floor=Limit(5, "{:.1f}% of the pairs of passages change their order, where the floor allows {:g}%", 2),
    error_for=square_error(0.02),
)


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
    """`side_data` has each sample's query. Without it, a query is the tokens of a sample's first text."""

    def __init__(self, metrics: Sequence[Metric], side_data: Any, separator: int | None) -> None:
        super().__init__(metrics, side_data)
        self._separator, self._queries = separator, list[Hashable]()
        self._scores: list[Tensor] = []  # [models, batch]
        self._relevance: list[Tensor] = []

    def count(self, batch: Batch, sides: Sides) -> None:
        self.add_differences(batch, sides)
        queries = self.aside(batch) or self._first_texts(batch)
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
        ranks = bool(self._queries if self.side_data is None else _lists_of(self.side_data))
        ordered = RANK_AGREEMENT.name in quality.agreement or (ranks and self.side_data is not None)
        return NDCG if ranks and self._relevance else None, [RANK_AGREEMENT if ordered else MATCH]

    def _add_ndcg(self, quality: Quality, scores: Tensor, relevance: Tensor, lists: list[list[int]]) -> None:
        labelled = ([row for row in each if relevance[row] >= 0] for each in lists)
        if not (judged := [each for each in labelled if len(each) > 1 and relevance[each].any()]):
            self.notes.add("No query has a relevant passage, so nDCG was not measured.")
            return
        found = torch.tensor([[ndcg(side[each], relevance[each]) for each in judged] for side in scores])
        self.conclude_score(quality, NDCG, found)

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


class Reranking(Generic):
    """On single texts, such a model is measured like any other."""

    kind = "reranking"
    metrics = (NDCG, RANK_AGREEMENT, *DIFFERENCES)
    usage = ("# Score each passage with its query, and sort by the output: the highest is the best.",)
    tokens_at_once = Task.tokens_at_once

    @property
    def library(self) -> Library | None:
        return Library("CrossEncoder", example="'Your query.', 'A passage.'")

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        one = len(class_names(found)) == 1 and (found.config or {}).get("problem_type") != "regression"
        return one and is_model_with(TextClassification.head, Tokenizer, found, classes)

    def read_texts(self, path: Source, options: ReadOptions) -> Dataset:
        table = None if is_folder_of_texts(path, options) else read_table(path, options)
        if table is None or len(columns := text_columns(table, options, pairs=True)) < 2:
            return super().read_texts(path, options)
        samples = read_judgements(table, columns, options)
        if are_queries(table, columns) and are_answers(samples, options):
            samples = _among_rivals(samples, options)
        dataset = reading.text_dataset(self, path, replace(samples, labels=None), options)
        return replace(dataset, targets=relevance_in(samples), aside=itemgetter(0), group=itemgetter(0))

    def tally(self, side_data: Any = None) -> Tally:
        separator = None
        with suppress(HalkaError, AttributeError):  # a model made in Python may have no tokenizer
            separator = self.processor.tokenizer.sep_token_id  # type: ignore[union-attr]
        return RankingTally(self.metrics, side_data, separator)

    def fitted(self, given: str, longest: int | None) -> dict[str, Tensor]:
        """A tab parts the query from the passage."""
        texts = tuple(checked(given, "The text").split("\t", 1))
        return self.fitted_texts(texts, longest)


def _among_rivals(samples: Samples, options: ReadOptions) -> Samples:
    """Each query with its answers, and with those of the others that a first stage would hand on."""
    answers, places = defaultdict(set), {}
    for (query, passage), place in zip(samples.inputs, samples.places, strict=True):
        answers[query].add(passage)
        places[query] = place
    passages = list(dict.fromkeys(passage for _, passage in samples.inputs))
    count, queries = min(_CANDIDATES, len(passages)), list(answers)
    queries = [queries[at] for at in spread(len(queries), max(1, options.limit // count), options.seed)]
    pairs = []
    for query, best in zip(queries, best_matches(queries, passages, count), strict=True):
        own = sorted(answers[query])
        pairs += [
            (query, passage)
            for passage in list(dict.fromkeys([*own, *(passages[at] for at in best)]))[:count]
        ]
    note = f"Each row's passage is taken to answer its query, and is ranked among BM25's best {count}."
    return Samples(
        pairs,
        count * samples.total,
        [*samples.notes, note],
        [(str(int(passage in answers[query])), places[query]) for query, passage in pairs],
        places=[places[query] for query, _ in pairs],
    )
