"""Encoder-decoders that answer a text with a text: translation, summaries, instructions."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from halka.calibration import Batch, to_batch
from halka.data.options import ReadOptions
from halka.data.tables import Source
from halka.data.texts import read_sources
from halka.errors import require
from halka.tasks import reading
from halka.tasks.dataset import Dataset
from halka.tasks.display import Prediction
from halka.tasks.generating import Generating, are_sequences, spaced
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import DIFFERENCES, Limit, Metric, Quality, linear_error, mean_percent, square_error
from halka.tasks.processors import Tokenizer
from halka.tasks.tally import Sides, Tally, label_of
from halka.tasks.task import Library, SampleCounts, Served


@cache
def _scorer() -> Any:
    return require("sacrebleu.metrics", "text").CHRF()


def _ngram_counts(texts: Sequence[str], references: Sequence[str]) -> Tensor:
    """[texts, counts]: what chrF sums over a corpus."""
    return torch.tensor(_scorer()._extract_corpus_statistics(texts, [references]))


def _chrf(counts: Tensor) -> float:
    return _scorer()._compute_score_from_stats(counts.sum(0).tolist()).score


def _rouge_l(text: str, reference: str) -> float:
    """Of words in any script. The usual ones are runs of a to z and digits."""
    score = require("torchmetrics.functional.text", "text").rouge_score
    found = score(
        text, reference, normalizer=spaced, tokenizer=re.compile(r"[^\W_]+").findall, rouge_keys="rougeL"
    )
    return float(found["rougeL_fmeasure"])


CHRF = Metric(
    "chrf",
    "chrF",
    "{:.2f}",
    " points",
    figure=lambda rows: _chrf(rows.chunk(2, 1)[1]) - _chrf(rows.chunk(2, 1)[0]),
    floor=Limit(1, "chrF falls by {:.2f} points, where the floor allows {:g}", 1),
    error_for=linear_error(0.007),
)
ROUGE_L = Metric("rouge_l", "ROUGE-L", "{:.2f}", " points", figure=mean_percent)
SAME_TEXT = Metric(
    "same_text",
    "chrF against the original",
    "{:.2f}",
    figure=lambda rows: _chrf(rows) if rows.any() else 100,
    floor=Limit(25, "chrF against the original's texts is {:.1f} under 100, where the floor allows {:g}", 2),
    error_for=square_error(0.003),
    stands_alone=True,
)


class TextTally(Tally):
    """`side_data` has each source's target, or None. Batches of the user's own have theirs as labels."""

    def __init__(self, metrics: Sequence[Metric], side_data: Any, spell: Callable[[Tensor], str]) -> None:
        super().__init__(metrics, side_data)
        self._spell, self._texts, self._targets = spell, list[list[str]](), list[str | None]()

    def count(self, batch: Batch, sides: Sides) -> None:
        if not are_sequences(sides[0][0]):
            self.add_differences(batch, sides)
            return
        label = label_of(batch)
        given = [None] * batch.size if label is None or label.ndim != 2 else [self._spell(x) for x in label]
        self._targets += self.aside(batch) or given
        self._texts += [[self._spell(side[0][row]) for side in sides] for row in range(batch.size)]

    def conclude(self, quality: Quality) -> None:
        if self._texts and len(self._texts[0]) == 2:
            self.paired.add(SAME_TEXT, *_ngram_counts(*zip(*self._texts, strict=True)).T)
            quality.agreement[SAME_TEXT.name] = self.paired.value(SAME_TEXT.name)
        if scored := [
            (target, *own) for own, target in zip(self._texts, self._targets, strict=True) if target
        ]:
            targets, *sides = zip(*scored, strict=True)
            counts = [_ngram_counts(texts, targets) for texts in sides]
            for scores, own in zip((quality.scores, quality.reference_scores), counts, strict=False):
                scores[CHRF.name] = _chrf(own)
            self.paired.add(CHRF, *counts[0].T, *counts[-1].T)
            found = [list(map(_rouge_l, texts, targets)) for texts in sides]
            self.conclude_score(quality, ROUGE_L, torch.tensor(found))

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        score, agreements = super().budget_metrics(quality)
        return CHRF if any(self.side_data or ()) else score, agreements


class TextToText(Generating):
    kind = "text-to-text"
    needs = "sacrebleu", "text"
    metrics = (CHRF, ROUGE_L, SAME_TEXT, *DIFFERENCES)
    tokens_at_once = 1024  # the decoder answers with a whole vocabulary for each token

    @property
    def library(self) -> Library | None:
        return Library("Seq2SeqLM", "text2text-generation")

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        named = classes or (found.config or {}).get("architectures") or ()
        writes = any(
            name.endswith(("ForConditionalGeneration", "MTModel", "EncoderDecoderModel")) for name in named
        )
        return writes and "decoder_input_ids" in found.arguments and isinstance(found.processor, Tokenizer)

    @property
    def default_samples(self) -> SampleCounts:
        return SampleCounts(256, 256, 1000)

    def read_texts(self, path: Source, options: ReadOptions) -> Dataset:
        samples = read_sources(path, options)
        texts = reading.text_dataset(self, path, replace(samples, labels=None), options)
        targets = [target or None for target, _ in samples.labels or [("", "")] * len(texts.items)]
        return replace(
            texts,
            items=list(zip(texts.items, targets, strict=True)),
            collate=lambda items: texts.collate([source for source, _ in items]),
            length=lambda item: sum(map(len, item[0])),
            aside=itemgetter(1),
            labelled_aside=any(targets),
        )

    def tally(self, side_data: Any = None) -> Tally:
        return TextTally(self.metrics, side_data, self.spelled)

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        batch = to_batch(self.model, self.fitted(given, model.longest))
        text = self.spelled(self.drive(model, batch)["sequences"][0])
        yield {"text": text}, [text]
