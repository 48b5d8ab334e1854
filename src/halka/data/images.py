"""Images from folders and tables. They are checked when listed, and decoded only when used."""

import io
import os
import tempfile
import unicodedata
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from halka.data.cells import text
from halka.data.columns import find_column, label_column, missing
from halka.data.folders import sample_folder
from halka.data.labels import Classes
from halka.data.options import MAX_IMAGE_PIXELS, ReadOptions
from halka.data.samples import Samples, sample
from halka.data.splits import tables_in
from halka.data.tables import Source, Table, is_file_of, is_folder, read_table
from halka.errors import DataError, brief, require
from halka.scratch import temporary_folder, writing_in

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
}
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"
_END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}


@dataclass(frozen=True)
class Embedded:
    """An image stored inside a table."""

    place: str
    read: Callable[[], bytes]

    def __str__(self) -> str:
        return self.place


def read_images(path: Source, options: ReadOptions, classes: Classes | None) -> Samples:
    """Each input is something that `open_image` takes."""
    if is_folder(path) and not tables_in(path, SUFFIXES, options):
        samples = sample_folder(path, SUFFIXES, "images", options, bool(classes) and options.wants_labels)
    elif is_file_of(path, SUFFIXES):
        samples = Samples([path], 1, places=[path.name])
    else:
        samples = _listed(read_table(path, options), options, classes)
    for source in samples.inputs:
        with _opened(source) as image:
            if _looks_cut_short(image):
                image.load()
    return samples


def open_image(source: Path | Embedded) -> Any:
    """The picture as a viewer shows it: upright, in 8-bit RGB, on white where it is transparent."""
    pillow = require("PIL.Image", "vision")
    with _opened(source) as file:
        image = require("PIL.ImageOps", "vision").exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to 255
            image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def are_images(cells: list[Any]) -> bool:
    def is_image(cell: Any) -> bool:
        if isinstance(cell, dict):
            return "bytes" in cell or "path" in cell
        return isinstance(cell, bytes) or os.path.splitext(text(cell))[1].lower() in SUFFIXES

    return sum(map(is_image, cells)) > len(cells) / 2


def _looks_cut_short(image: Any) -> bool:
    """Whether the file lacks its end marker. Only decoding can tell that it is damaged."""
    image.fp.seek(max(0, image.fp.seek(0, os.SEEK_END) - 16))
    return _END_MARKERS.get(image.format, b"") not in image.fp.read()


@contextmanager
def _opened(source: Path | Embedded) -> Iterator[Any]:
    pillow = require("PIL.Image", "vision")
    pillow.init()
    formats = [name for name in _FORMATS if name in pillow.OPEN]
    try:
        file = io.BytesIO(source.read()) if isinstance(source, Embedded) else source
        with warnings.catch_warnings(action="ignore"), pillow.open(file, formats=formats) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise pillow.DecompressionBombError
            yield image
    except pillow.DecompressionBombError as error:
        raise DataError(f"{source} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DataError(
            f"{source} is not a readable image ({brief(error)}). Remove or replace it."
        ) from error


def _listed(table: Table, options: ReadOptions, classes: Classes | None) -> Samples:
    column = find_column(table, "image", options.image_column, are_images)
    if column is None:
        raise missing(table, "image")
    label = None if classes is None else label_column(table, options, [column], classes.knows)
    rows, total = sample(lambda: (row for row in table.rows() if row[1][column]), options.limit, options.seed)
    embedded_files = _EmbeddedFiles()
    inputs: list[Path | Embedded] = []
    labels, places = [], []
    for line, cells in rows:
        cell, place = cells[column], table.place(line)
        if isinstance(cell, dict):  # as Hugging Face's data sets store images
            cell = cell.get("bytes") or cell.get("path")
        embedded = isinstance(cell, bytes)
        inputs.append(
            Embedded(place, embedded_files.add(cell)) if embedded else _locate(text(cell), table.path, place)
        )
        labels.append(("" if label is None else text(cells[label]), place))
        places.append(table.position(line))
    return Samples(
        inputs,
        total,
        table.notes,
        None if label is None else labels,
        class_names=table.names_in(label),
        places=places,
    )


def _locate(name: str, table: Path, place: str) -> Path:
    """Look beside the table, in the folder named like it or "images", then in the current folder."""
    spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    for root in (table.parent, table.with_suffix(""), table.parent / "images", Path()):
        for spelling in spellings:
            if os.path.isfile(path := root / os.path.expanduser(spelling)):
                return path
    raise DataError(f"{place}: there is no image {name[:200]!r}. Paths start from the table's folder.")


class _EmbeddedFiles:
    """Bytes kept on disk for as long as something can ask for them."""

    def __init__(self) -> None:
        self._file: Any = None

    def add(self, data: bytes) -> Callable[[], bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(0, os.SEEK_END)
        with writing_in(temporary_folder()):
            self._file.write(data)
        return partial(self._read, start, len(data))

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)
