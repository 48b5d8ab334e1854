"""Retrieval with an embedding model: each query ranks all of the data's passages by their cosine."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.data.cells import NAMES, key
from halka.data.columns import text_columns
from halka.data.judgements import are_answers, are_queries, read_judgements, relevance_in
from halka.data.options import ReadOptions
from halka.data.tables import Source, read_table
from halka.data.texts import is_folder_of_texts
from halka.tasks import reading
from halka.tasks.dataset import Batch, Dataset
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import Limit, Metric, Quality, linear_error, mean_percent
from halka.tasks.processors import Tokenizer
from halka.tasks.tally import Tally

_DEPTH, _QUERIES_AT_ONCE = 10, 256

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


class Text(NamedTuple):
    """A query or a passage. `topic` is the passage that it is held out with."""

    text: str
    role: str
    topic: str
    relevant: Mapping[str, float] = {}  # a query's passages, with their gains


def ndcg(scores: Tensor, relevance: Tensor) -> float:
    """Of one query's passages, with linear gains. Passages that tie share their gains."""
    _, tie, counts = scores.unique(return_inverse=True, return_counts=True)
    shared = relevance.new_zeros(len(counts)).index_add_(0, tie, relevance) / counts
    discounts = 1 / torch.arange(2, 2 + min(_DEPTH, len(scores)), dtype=torch.float64).log2()
    found, ideal = shared[tie.sort(descending=True).values], relevance.sort(descending=True).values
    return float(found[:_DEPTH] @ discounts / (ideal[:_DEPTH] @ discounts))


def add_retrieval(tally: Tally, quality: Quality, vectors: Tensor, texts: Sequence[Text]) -> None:
    """vectors: [models, texts, width]"""
    rows = [row for row, each in enumerate(texts) if each.role == "passage"]
    places = {texts[row].text: place for place, row in enumerate(rows)}
    judged = [row for row, each in enumerate(texts) if each.relevant.keys() & places.keys()]
    if not judged:
        tally.notes.add("No query has a relevant passage, so nDCG was not measured.")
        return

    def gains(query: Text) -> Tensor:
        found = torch.zeros(len(rows), dtype=torch.float64)
        for passage in query.relevant.keys() & places.keys():
            found[places[passage]] = query.relevant[passage]
        return found

    def of_model(own: Tensor) -> list[float]:
        passages = own[rows].T
        scores = (each for part in own[judged].split(_QUERIES_AT_ONCE) for each in part @ passages)
        return [ndcg(each, gains(texts[row])) for row, each in zip(judged, scores, strict=True)]

    tally.conclude_score(quality, NDCG, torch.tensor(list(map(of_model, F.normalize(vectors, dim=-1)))))


def read_retrieval(task: ModelInputs, source: Source, options: ReadOptions) -> Dataset | None:
    """Each distinct query and passage is a sample. None for other data, such as pairs with a similarity."""
    if is_folder_of_texts(source, options) or not isinstance(tokenizer := task.processor, Tokenizer):
        return None
    table = read_table(source, options)
    similarity = NAMES["score"][0] & set(
        map(key, [options.label_column] if options.label_column else table.columns)
    )
    if similarity or not are_queries(table, columns := text_columns(table, options, pairs=True)):
        return None
    samples = read_judgements(table, columns, replace(options, samples=max(1, options.limit // 2)))
    gains = [1.0] * len(samples.inputs) if are_answers(samples, options) else relevance_in(samples)
    relevant: dict[str, dict[str, float]] = defaultdict(dict)
    for (query, passage), gain in zip(samples.inputs, gains or (), strict=False):
        if gain > 0:
            relevant[query][passage] = gain
    texts: dict[tuple[str, str], tuple[Text, str]] = {}
    for (query, passage), place in zip(samples.inputs, samples.places, strict=True):
        asked = Text(query, "query", next(iter(relevant[query]), passage), relevant[query])
        for each in (asked, Text(passage, "passage", passage)):
            texts.setdefault(each[:2], (each, place))
    items, most = [each for each, _ in texts.values()], tokenizer.length(options.seq_len)

    def collate(chosen: list[Text]) -> Batch:
        rows = [
            tokenizer.encode((each.text,), each.role, truncation=True, max_length=most) for each in chosen
        ]
        return task.complete(tokenizer.pad(rows))

    notes = samples.notes + reading.sampling_note(len(samples.inputs), samples.total, options)
    if gains and samples.labels is None:
        notes.append(
            "Each row's passage is taken to answer its query, and is ranked among all that were read."
        )
    dataset = reading.dataset_of_texts(task, source, items, collate, lambda each: len(each.text), options)
    task.raw = "texts"
    return replace(
        dataset,
        notes=notes,
        places=[place for _, place in texts.values()],
        aside=(lambda each: each) if gains else None,
        labelled_aside=bool(gains),
        group=attrgetter("topic"),
    )
