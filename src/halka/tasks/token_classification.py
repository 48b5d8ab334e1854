"""Taggers, such as those that find named entities: a class for each word."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from halka.calibration import Batch
from halka.data.labels import Classes
from halka.data.options import ReadOptions
from halka.data.tables import Source
from halka.data.tagged import Sentence, read_tagged
from halka.errors import require
from halka.tasks import reading
from halka.tasks.classification import UNFIT_LABELS, NamedClasses, class_names
from halka.tasks.dataset import Dataset
from halka.tasks.display import Change, Prediction, changed_answer
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import (
    DIFFERENCES,
    KL,
    Limit,
    Metric,
    Quality,
    exact_share,
    linear_error,
    mean_percent,
    square_error,
)
from halka.tasks.processors import TOKENS, Tokenizer
from halka.tasks.tally import Sides, Tally, label_of
from halka.tasks.task import Library, Served, is_model_with

_IGNORED = -100  # the label of a token that begins no word, as transformers has it

Entity = tuple[str, int, int]  # its type, and its first and last word


def _f1(counts: Tensor) -> float:
    """counts: [sentences, 2], twice the entities that two taggings share, and the sum of their numbers."""
    return mean_percent(counts) if counts[:, 1].any() else 100


F1 = Metric(
    "entity_f1",
    "Entity F1",
    "{:.2f}",
    " points",
    figure=lambda rows: _f1(rows[:, 2:]) - _f1(rows[:, :2]),
    answers=lambda rows: float(rows[:, 3].sum()) / 2,
    floor=Limit(1, "entity F1 falls by {:.2f} points, where the floor allows {:g}", 2),
    error_for=linear_error(0.007),
    of_classes=True,
)
SAME_ENTITIES = Metric(
    "same_entities",
    "Same entities, by F1",
    figure=_f1,
    answers=lambda rows: float(rows[:, 1].sum()) / 2,
    floor=Limit(2, "{:.1f}% of the entities change, where the floor allows {:g}%", 2),
    error_for=square_error(0.03),
    stands_alone=True,
    of_classes=True,
)
SAME_TAGS = Metric(
    "same_tags",
    "Sentences with all tags kept",
    figure=mean_percent,
    exact_interval=exact_share,
)


class Scheme:
    """What tags mean. With no prefixes, a run of one tag is an entity; with no "O" either, each word is."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._entities = require("seqeval.metrics.sequence_labeling", "text").get_entities
        prefixes = {"B-": "B-", "I-": "I-", "E-": "E-", "S-": "S-", "L-": "E-", "U-": "S-"}
        usual = "I-" if "O" in labels else "S-"
        self._tags = [
            prefixes[x[:2]] + x[2:] if x[:2] in prefixes else x if x == "O" else usual + x for x in labels
        ]

    def entities(self, tags: Sequence[int]) -> set[Entity]:
        return set(self._entities([self._tags[tag] for tag in tags]))

    def overlap(self, ours: Tensor, theirs: Tensor) -> tuple[int, int]:
        """A row for `_f1`."""
        found, wanted = self.entities(ours.tolist()), self.entities(theirs.tolist())
        return 2 * len(found & wanted), len(found) + len(wanted)


class TagTally(Tally):
    """`side_data` has the first token of each word. Without it, labels tell those, or all tokens count."""

    def __init__(self, metrics: Sequence[Metric], side_data: Any, labels: Sequence[str]) -> None:
        super().__init__(metrics, side_data)
        self._scheme, self._classes, self._counts = Scheme(labels), len(labels), list[list[int]]()

    def count(self, batch: Batch, sides: Sides) -> None:
        self.add_differences(batch, sides)
        logits = torch.stack([side[0] for side in sides])  # [models, batch, tokens, classes]
        if logits.ndim != 4 or logits.shape[3] != self._classes:
            return
        label = _tags_in(batch, logits[0])
        if label is None and label_of(batch) is not None:
            self.notes.add(UNFIT_LABELS)
        words, tags = _words(batch, logits[0], self.aside(batch)), logits.argmax(-1)
        if len(sides) == 2:
            self.add_divergence(logits[0][words], logits[1][words])
            rows = [self._scheme.overlap(*tags[:, row, own]) for row, own in enumerate(words)]
            self.paired.add(SAME_ENTITIES, *torch.tensor(rows).T)
            self.paired.add(SAME_TAGS, ((tags[0] == tags[1]) | ~words).all(1))
        for row, truth in enumerate(() if label is None else label):
            known = truth >= 0
            self._counts.append(
                [n for own in tags for n in self._scheme.overlap(own[row, known], truth[known])]
            )

    def conclude(self, quality: Quality) -> None:
        for metric in (SAME_ENTITIES, SAME_TAGS):
            if metric.name in self.paired:
                quality.agreement[metric.name] = self.paired.value(metric.name)
        if self._counts:
            counts = torch.tensor(self._counts)
            for scores, own in zip(
                (quality.scores, quality.reference_scores), counts.split(2, 1), strict=False
            ):
                scores[F1.name] = _f1(own)
            if quality.reference_scores:
                self.paired.add(F1, *counts.T)


def _tags_in(batch: Batch, logits: Tensor) -> Tensor | None:
    label = label_of(batch)
    if label is None or label.shape != logits.shape[:2] or label.is_floating_point():
        return None
    label = label if batch.mask is None else label.masked_fill(~batch.mask.cpu(), _IGNORED)
    return label if label.max() < logits.shape[2] else None


def _words(batch: Batch, logits: Tensor, starts: list[list[int]] | None = None) -> Tensor:
    """[batch, tokens], true for the tokens whose tags are read."""
    words = torch.zeros(logits.shape[:2], dtype=torch.bool)
    if starts is not None:
        for row, own in enumerate(starts):
            words[row, own] = True
        return words
    if (label := _tags_in(batch, logits)) is not None:
        return label >= 0
    return ~words if batch.mask is None else batch.mask.cpu()


def _first_tokens(encoding: Any, words: Sequence[str] | None) -> dict[int, int]:
    """By a word's number. Without `words`, those are the tokenizer's. A word that was cut off has none."""
    found: dict[int, int] = {}
    ends, word = list(accumulate(len(each) + 1 for each in words or ())), 0
    for token, (own, (start, _)) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
        if own is not None:
            while word + 1 < len(ends) and start >= ends[word] - 1:  # a token may begin with the space before
                word += 1
            found.setdefault(own if words is None else word, token)
    return found


class TokenClassification(NamedClasses):
    kind = "token-classification"
    needs = "seqeval", "text"
    metrics = (F1, SAME_ENTITIES, SAME_TAGS, KL, *DIFFERENCES)
    usage = ("tags = output.argmax(-1)  # for each token, its number in the id2label of config.json",)

    @property
    def library(self) -> Library | None:
        return Library("TokenClassification", "token-classification")

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        several = (found.config or {}).get("problem_type") == "multi_label_classification"
        tags = len(class_names(found)) > 1 and not several
        return tags and is_model_with("ForTokenClassification", Tokenizer, found, classes)

    def read_texts(self, path: Source, options: ReadOptions) -> Dataset:
        """Words are joined by spaces, so that the model gets them as it gets a text."""
        most = self.tokenizer.length(options.seq_len)

        def encoded(text: str, words: Sequence[str] | None = None) -> tuple[Any, dict[int, int]]:
            encoding = self.tokenizer.located(text, truncation=True, max_length=most)[0]
            return encoding, _first_tokens(encoding, words)

        if (samples := read_tagged(path, options, Classes(self.labels))) is None:
            texts = super().read_texts(path, options)
            return (
                replace(texts, aside=lambda x: [*encoded(*x)[1].values()]) if self.raw == "texts" else texts
            )
        labelled, self.raw = any(sentence.tags for sentence in samples.inputs), "texts"

        def collate(sentences: list[Sentence]) -> dict[str, Tensor]:
            found = [encoded(sentence.text, sentence.words) for sentence in sentences]
            batch = self.complete(self.tokenizer.batch_of([encoding for encoding, _ in found]))
            labels = torch.full_like(batch[TOKENS], _IGNORED)
            for row, (sentence, (_, first)) in enumerate(zip(sentences, found, strict=True)):
                for word, tag in enumerate(sentence.tags or ()):
                    if tag >= 0 and word in first:
                        labels[row, first[word]] = tag
            return batch | {"labels": labels} if labelled else batch

        return replace(
            reading.dataset_of_texts(self, path, samples.inputs, collate, lambda x: len(x.text), options),
            total=samples.total,
            notes=samples.notes + reading.sampling_note(len(samples.inputs), samples.total, options),
            places=samples.places,
            self_labelled=labelled,
            aside=lambda sentence: [*encoded(sentence.text, sentence.words)[1].values()],
        )

    def tally(self, side_data: Any = None) -> Tally:
        return TagTally(self.metrics, side_data, self.labels or [])

    def changes(self, batch: Batch, new: Tensor, old: Tensor, may_quote: bool) -> Iterator[Change]:
        """In each sentence, the token whose tag changed most."""
        if new.ndim != 3:
            return
        label, names = _tags_in(batch, new), dict(enumerate(self.labels or ()))
        changed = (new.argmax(-1) != old.argmax(-1)) & _words(batch, new)
        moved = (new.softmax(-1) - old.softmax(-1)).abs().sum(-1) * changed
        for row in changed.any(1).nonzero()[:, 0].tolist():
            at = int(moved[row].argmax())
            truth = None if label is None else int(label[row, at])
            size, describe = changed_answer(new[row, at], old[row, at], truth, lambda n: names.get(n, str(n)))
            yield size, row, describe

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        """A word has the tag of its first token."""
        shares = self.first_output(model, given)[0].softmax(-1)
        encoding = self.tokenizer.located(given, truncation=True, max_length=len(shares))[0]
        first = _first_tokens(encoding, None)
        words, (sure, tags) = list(first), shares[list(first.values())].max(-1)
        entities = []
        for kind, begin, last in sorted(
            Scheme(self.labels or []).entities(tags.tolist()), key=lambda x: x[1]
        ):
            start, end = encoding.word_to_chars(words[begin])[0], encoding.word_to_chars(words[last])[1]
            start = end - len(given[start:end].lstrip())
            probability = float(sure[begin : last + 1].mean())
            entities.append(
                {
                    "label": kind,
                    "text": given[start:end],
                    "start": start,
                    "end": end,
                    "probability": probability,
                }
            )
        lines = [f"{each['probability']:6.1%}  {each['label']}  {each['text']}" for each in entities]
        yield {"entities": entities}, lines or ["No entities."]
