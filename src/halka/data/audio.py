"""Audio from folders and tables. Clips are checked when listed, and decoded only when used."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from halka.data.cells import checked, text
from halka.data.columns import find_column, missing
from halka.data.folders import sample_folder
from halka.data.media import Embedded, Media, are_files_of, media_in, readable
from halka.data.options import MAX_CLIP_SECONDS, ReadOptions
from halka.data.samples import Samples, sample, spread
from halka.data.splits import folder_of_split, tables_in
from halka.data.tables import READERS, Source, Table, is_file_of, is_folder, read_table
from halka.errors import DataError, brief, require

SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus"}
_LEAST_SECONDS, _EXCERPT_SECONDS, _PIECE_SECONDS = 0.1, 3, 30
_BLOCK = 1 << 16  # frames


class Clip(NamedTuple):
    """The frames of a file from `start` to `stop`. `name` says where it is, in a message."""

    source: Media
    name: str
    rate: int
    start: int
    stop: int
    transcript: str | None = None
    goes_on: bool = False  # in the next clip, whose transcript covers both

    def pieces(self, seconds: float) -> list["Clip"]:
        """Of equal lengths, and no longer than that."""
        frames = self.stop - self.start
        count = math.ceil(frames / (seconds * self.rate))
        ends = [self.start + frames * n // count for n in range(count + 1)]
        return [
            self._replace(start=start, stop=stop, goes_on=stop < self.stop and self.transcript is not None)
            for start, stop in pairwise(ends)
        ]

    def excerpt(self) -> "Clip":
        """Its middle, to calibrate on: a few seconds of many voices say more than minutes of a few."""
        spare = max(0, self.stop - self.start - _EXCERPT_SECONDS * self.rate) // 2
        return self._replace(start=self.start + spare, stop=self.stop - spare, transcript=None)


def read_audio(source: Source, options: ReadOptions) -> Samples:
    """Each input is a `Clip`."""
    if is_folder(source):  # the datasets library keeps the transcripts there
        tables = (folder_of_split(source, options) / f"metadata{suffix}" for suffix in READERS)
        source = next((table for table in tables if table.is_file()), source)
    if is_folder(source) and not tables_in(source, SUFFIXES, options):
        samples = sample_folder(source, SUFFIXES, "audio files", options, labelled=False)
        samples.inputs = [clips_of(path, str(path)) for path in samples.inputs]
    elif is_file_of(source, SUFFIXES):
        samples = Samples([clips_of(source, str(source))], 1, places=[source.name])
    else:
        samples = _listed(read_table(source, options), options)
    found = [
        (clip, place) for clips, place in zip(samples.inputs, samples.places, strict=True) for clip in clips
    ]
    if len(found) > len(samples.inputs):
        samples.notes.append(f"Long recordings were cut into pieces of at most {_PIECE_SECONDS} s.")
    chosen = [found[at] for at in spread(len(found), options.limit, options.seed)]
    total = samples.total * len(found) // max(len(samples.inputs), 1)
    return Samples([clip for clip, _ in chosen], total, samples.notes, places=[place for _, place in chosen])


def clips_of(source: Media, name: str, transcript: str | None = None) -> list[Clip]:
    """One, unless a recording is too long and has no transcript to keep it whole."""
    with _opened(source, name) as file:
        seconds, frames, rate = file.frames / file.samplerate, file.frames, file.samplerate
        file.seek(max(0, frames - _BLOCK))
        file.read()  # which fails if the file was cut short
    if seconds < _LEAST_SECONDS:
        raise DataError(
            f"{name} has {seconds:.2f} s of sound, and a model needs {_LEAST_SECONDS}. Remove it."
        )
    if seconds > MAX_CLIP_SECONDS and transcript is not None:
        raise DataError(
            f"{name} lasts {seconds:,.0f} s; with a transcript, the limit is {MAX_CLIP_SECONDS}. "
            "Cut it, or measure agreement alone with --label-column none."
        )
    clip = Clip(source, name, rate, 0, frames, transcript)
    return clip.pieces(_PIECE_SECONDS) if seconds > MAX_CLIP_SECONDS else [clip]


def decode(clip: Clip, rate: int) -> np.ndarray:
    """[samples]: the mean of its channels, at that rate."""
    with _opened(clip.source, clip.name) as file:
        file.seek(clip.start)
        wave = file.read(clip.stop - clip.start, "float32", always_2d=True).mean(1)
    if len(wave) < _LEAST_SECONDS * clip.rate or not np.isfinite(wave).all():
        raise DataError(f"{clip.name} is damaged: it ends early, or holds NaN. Remove or replace it.")
    return require("scipy.signal", "audio").resample_poly(wave, rate, clip.rate)


@contextmanager
def _opened(source: Media, name: str) -> Iterator[Any]:
    soundfile = require("soundfile", "audio")
    try:
        with soundfile.SoundFile(readable(source)) as file:
            yield file
    except soundfile.SoundFileError as error:
        why = getattr(error, "error_string", None) or brief(error)
        raise DataError(
            f"{name} is not readable WAV, FLAC, MP3 or Ogg ({why}). Remove or replace it."
        ) from error


def _listed(table: Table, options: ReadOptions) -> Samples:
    """Each input is a row's clips."""
    if (column := find_column(table, "audio", options.audio_column, partial(are_files_of, SUFFIXES))) is None:
        raise missing(table, "audio")
    named = options.label_column or options.text_column
    label = find_column(table, "transcript", named, taken=[column]) if options.wants_labels else None
    rows, total = sample(lambda: (row for row in table.rows() if row[1][column]), options.limit, options.seed)
    samples = Samples([], total, table.notes)
    for source, (line, cells) in media_in(table, rows, column, "clip"):
        place = table.place(line)
        transcript = None if label is None else checked(text(cells[label]), place) or None
        name = place if isinstance(source, Embedded) else f"{place}: {source.name}"
        samples.inputs.append(clips_of(source, name, transcript))
        samples.places.append(table.position(line))
    return samples
