"""Speech recognition by CTC, as in wav2vec 2.0: the model gives a letter, or none, for each frame."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from halka.calibration import Batch
from halka.data import arrays, audio
from halka.data.options import ReadOptions
from halka.data.tables import Source
from halka.errors import DataError, ModelError, require
from halka.tasks import reading
from halka.tasks.dataset import Dataset
from halka.tasks.display import Prediction
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import (
    DIFFERENCES,
    Limit,
    Metric,
    Quality,
    counted,
    linear_error,
    mean_percent,
    square_error,
)
from halka.tasks.processors import AudioProcessor, Plain
from halka.tasks.tally import Sides, Tally
from halka.tasks.task import Served, Task, is_model_with

_TIMED_SECONDS = 5
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, kana and Han

WER = Metric(
    "wer",
    "Word error rate",
    unit=" points",
    rises=True,
    figure=mean_percent,
    answers=counted,
    floor=Limit(1, "the word error rate rises by {:.2f} points, where the floor allows {:g}", 2),
    error_for=linear_error(0.007),
    of_classes=True,
)
SAME_WORDS = Metric(
    "same_words",
    "Same words",
    figure=lambda rows: 100 - 100 * float(rows[:, 0].sum()) / max(counted(rows), 1),
    answers=counted,
    floor=Limit(5, "{:.1f}% of the words change, where the floor allows {:g}%", 2),
    error_for=square_error(0.03),
    stands_alone=True,
    of_classes=True,
)


def normalized(text: str) -> str:
    """Without case or punctuation. In a script that has no spaces, each character is a word."""
    text = _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text).casefold())
    kept = ("" if x in "'’" else " " if unicodedata.category(x)[0] == "P" else x for x in text)
    return " ".join("".join(kept).split())


def word_errors(heard: str, said: str) -> tuple[int, int]:
    """The errors, and the words that were said."""
    found = require("jiwer", "audio").process_words(normalized(said), normalized(heard))
    missed = found.substitutions + found.deletions
    return missed + found.insertions, missed + found.hits


class WordTally(Tally):
    """`side_data` has each clip's transcript, or None. Without a `tokenizer`, outputs alone are compared."""

    def __init__(self, metrics: Sequence[Metric], side_data: Any, tokenizer: Any) -> None:
        super().__init__(metrics, side_data)
        self._tokenizer, self._errors = tokenizer, list[list[tuple[int, int]]]()  # by clip, and then by model

    def count(self, batch: Batch, sides: Sides) -> None:
        self.add_differences(batch, sides)
        for row, said in enumerate(self.aside(batch) or [None] * batch.size) if self._tokenizer else ():
            heard = [self._tokenizer.decode(side[0][row].argmax(-1)) for side in sides]
            if len(heard) == 2:
                self.paired.add(SAME_WORDS, *torch.tensor([word_errors(*heard)]).T)
            if said is not None:
                self._errors.append([word_errors(own, said) for own in heard])

    def conclude(self, quality: Quality) -> None:
        if SAME_WORDS.name in self.paired:
            quality.agreement[SAME_WORDS.name] = self.paired.value(SAME_WORDS.name)
        if self._errors:
            counts = torch.tensor(self._errors).transpose(0, 1)
            for scores, own in zip((quality.scores, quality.reference_scores), counts, strict=False):
                scores[WER.name] = mean_percent(own)
            self.paired.add(WER, counts[0, :, 0] - counts[-1, :, 0], counts[0, :, 1])

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        return WER if any(self.side_data or ()) else None, super().budget_metrics(quality)[1]


class SpeechRecognition(Task):
    kind, head = "speech-recognition", "ForCTC"
    metrics = (WER, SAME_WORDS, *DIFFERENCES)
    usage = ("letters = output[0].argmax(-1)  # for each frame. The tokenizer's decode() makes the text",)

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        """An older output folder has only the configuration to tell by."""
        older = not classes and is_model_with(cls.head, Plain, found, classes)
        return isinstance(found.processor, AudioProcessor) or (
            older and not getattr(found.processor, "source", None)
        )

    @classmethod
    def of(cls, found: ModelInputs) -> Self:
        task = super().of(found)
        if isinstance(task.processor, Plain):
            task.processor, task.modality = AudioProcessor(""), "audio"
        return task

    @property
    def audio(self) -> AudioProcessor:
        assert isinstance(self.processor, AudioProcessor)
        return self.processor

    def read_raw(self, path: Source, options: ReadOptions) -> Dataset:
        """A batch is one clip: most of these models take no mask, and padding would change what they hear."""
        samples = audio.read_audio(path, options)
        return Dataset(
            samples.inputs,
            lambda clips: self.prepare([audio.decode(clip, self.audio.rate) for clip in clips]),
            1,
            samples.total,
            samples.notes + reading.sampling_note(len(samples.inputs), samples.total, options),
            places=samples.places,
            aside=attrgetter("transcript"),
            excerpt=audio.Clip.excerpt,
            labelled_aside=any(clip.transcript for clip in samples.inputs),
        )

    def example(self, batch_size: int = 1, seq_len: int | None = None) -> dict[str, Tensor] | None:
        with suppress(ModelError):  # a model made in Python may have no feature extractor
            noise = np.random.default_rng(0).normal(0, 0.1, (batch_size, _TIMED_SECONDS * self.audio.rate))
            return self.prepare(list(noise.astype(np.float32)))
        return super().example(batch_size) if self.shapes else None

    def tally(self, side_data: Any = None) -> Tally:
        with suppress(ModelError):
            return WordTally(self.metrics, side_data, self.audio.tokenizer)
        return WordTally(self.metrics, None, None)

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        if (path := Path(given).expanduser()).suffix.lower() in arrays.SUFFIXES:
            yield from super().predict(model, given)
            return
        if not path.is_file():
            raise DataError(f"There is no file {path}. This model takes paths of audio files.")
        inputs = (self.prepare([audio.decode(clip, self.audio.rate)]) for clip in audio.clips_of(path, given))
        logits = (next(iter(self.answer(model, each).values()))[0] for each in inputs)
        heard = " ".join(self.audio.tokenizer.decode(each.argmax(-1)) for each in logits)
        yield {"text": heard}, [heard]
