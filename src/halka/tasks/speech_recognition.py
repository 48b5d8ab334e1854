"""Speech recognition: by CTC, which gives a letter or none for each frame; or by an encoder-decoder."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from halka.calibration import Batch, to_batch
from halka.data import arrays, audio
from halka.data.audio import Clip
from halka.data.options import ReadOptions
from halka.data.tables import Source
from halka.errors import DataError, ModelError, require
from halka.tasks import reading
from halka.tasks.dataset import Dataset
from halka.tasks.display import Prediction
from halka.tasks.generating import Generating, are_sequences, spaced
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
from halka.tasks.task import Library, Served, has_head

_TIMED_SECONDS = 5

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
    figure=lambda rows: max(100 - 100 * float(rows[:, 0].sum()) / max(counted(rows), 1), 0),
    answers=counted,
    floor=Limit(5, "{:.1f}% of the words change, where the floor allows {:g}%", 2),
    error_for=square_error(0.03),
    stands_alone=True,
    of_classes=True,
)


def normalized(text: str) -> str:
    """`spaced`, and without punctuation."""
    kept = ("" if x in "'’" else " " if unicodedata.category(x)[0] == "P" else x for x in spaced(text))
    return " ".join("".join(kept).split())


def word_errors(heard: str, said: str) -> tuple[int, int]:
    """The errors, and the words that were said."""
    found = require("jiwer", "audio").process_words(normalized(said), normalized(heard))
    missed = found.substitutions + found.deletions
    return missed + found.insertions, missed + found.hits


class WordTally(Tally):
    """`side_data` has the `Clip`s. `hear` gives the text of a row of the first output, if it can."""

    def __init__(
        self, metrics: Sequence[Metric], side_data: Any, hear: Callable[[Tensor], str | None]
    ) -> None:
        super().__init__(metrics, side_data)
        self._hear, self._errors = hear, list[list[tuple[int, int]]]()  # by clip, and then by model
        self._pieces: list[list[str]] = []  # what was heard of a clip that goes on

    def count(self, batch: Batch, sides: Sides) -> None:
        if not are_sequences(sides[0][0]):
            self.add_differences(batch, sides)
        for row, clip in enumerate(self.aside(batch) or [None] * batch.size):
            if not (heard := [x for side in sides if (x := self._hear(side[0][row])) is not None]):
                return
            if len(heard) == 2:
                self.paired.add(SAME_WORDS, *torch.tensor([word_errors(*heard)]).T)
            if clip and clip.transcript is not None:
                self._pieces.append(heard)
                if not clip.goes_on:
                    whole, self._pieces = map(" ".join, zip(*self._pieces, strict=True)), []
                    self._errors.append([word_errors(own, clip.transcript) for own in whole])

    def conclude(self, quality: Quality) -> None:
        if SAME_WORDS.name in self.paired:
            quality.agreement[SAME_WORDS.name] = self.paired.value(SAME_WORDS.name)
        if self._errors:
            counts = torch.tensor(self._errors).transpose(0, 1)
            for scores, own in zip((quality.scores, quality.reference_scores), counts, strict=False):
                scores[WER.name] = mean_percent(own)
            self.paired.add(WER, counts[0, :, 0] - counts[-1, :, 0], counts[0, :, 1])

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        return WER if any(clip.transcript for clip in self.side_data or ()) else None, super().budget_metrics(
            quality
        )[1]


class SpeechRecognition(Generating):
    kind = "speech-recognition"
    needs = "jiwer", "audio"
    metrics = (WER, SAME_WORDS, *DIFFERENCES)
    usage = ("letters = output[0].argmax(-1)  # for each frame. The tokenizer's decode() makes the text",)

    @property
    def library(self) -> Library | None:
        model = "CTC" if self.decoder_start is None else "SpeechSeq2Seq"
        return Library(model, "automatic-speech-recognition", "'clip.wav'")

    @staticmethod
    def hears(classes: Sequence[str], main_input: str, generates: bool) -> bool:
        return has_head(classes, "ForCTC") or (generates and main_input in ("input_features", "input_values"))

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        """An older output folder has only the configuration to tell by."""
        named = (found.config or {}).get("architectures") or ()
        generates = found.decoder_start is not None and has_head(named, "ForConditionalGeneration")
        plain = isinstance(found.processor, Plain) and not found.processor.source
        older = not classes and plain and cls.hears(named, found.arguments[0], generates)
        return older or isinstance(found.processor, AudioProcessor)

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

    @property
    def speller(self) -> Any:
        return self.audio.tokenizer

    def read_raw(self, path: Source, options: ReadOptions) -> Dataset:
        """A batch is one clip: most of these models take no mask, and padding would change what they hear."""
        samples = audio.read_audio(path, options)
        pieces = list(map(self._pieces, samples.inputs))
        clips = [clip for each in pieces for clip in each]
        return Dataset(
            clips,
            lambda clips: self.prepare([audio.decode(clip, self.audio.rate) for clip in clips]),
            1,
            samples.total,
            samples.notes + reading.sampling_note(len(samples.inputs), samples.total, options),
            places=[place for place, each in zip(samples.places, pieces, strict=True) for _ in each],
            aside=lambda clip: clip,
            group=attrgetter("name") if any(clip.goes_on for clip in clips) else None,
            excerpt=Clip.excerpt if self.decoder_start is None else None,
            labelled_aside=any(clip.transcript for clip in clips),
        )

    def example(self, batch_size: int = 1, seq_len: int | None = None) -> dict[str, Tensor] | None:
        with suppress(ModelError):  # a model made in Python may have no feature extractor
            noise = np.random.default_rng(0).normal(0, 0.1, (batch_size, _TIMED_SECONDS * self.audio.rate))
            return self.with_timed_tokens(self.prepare(list(noise.astype(np.float32))))
        return super().example(batch_size) if self.shapes else None

    def tally(self, side_data: Any = None) -> Tally:
        return WordTally(self.metrics, side_data, self._heard)

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        if (path := Path(given).expanduser()).suffix.lower() in arrays.SUFFIXES:
            yield from super().predict(model, given)
            return
        if not path.is_file():
            raise DataError(f"There is no file {path}. This model takes paths of audio files.")
        clips = (piece for clip in audio.clips_of(path, given) for piece in self._pieces(clip))
        batches = (to_batch(self.model, self.prepare([audio.decode(x, self.audio.rate)])) for x in clips)
        outputs = (next(iter(self.drive(model, batch).values())) for batch in batches)
        heard = " ".join(self._heard(output[0]) or "" for output in outputs)
        yield {"text": heard}, [heard]

    def _pieces(self, clip: Clip) -> list[Clip]:
        """Whisper's feature extractor would drop what is past its window."""
        window = getattr(self.audio.extractor, "chunk_length", None)
        return clip.pieces(window) if window else [clip]

    def _heard(self, row: Tensor) -> str | None:
        """Of generated tokens, or of a CTC model's logits."""
        if row.ndim == 1:
            return self.spelled(row)
        return self.speller.decode(row.argmax(-1)) if self.decoder_start is None and self.spells else None
