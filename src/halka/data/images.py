"""Images from folders and tables. They are checked when listed, and decoded only when used."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from halka.data.cells import text
from halka.data.columns import find_column, label_column, missing
from halka.data.folders import sample_folder
from halka.data.labels import Classes
from halka.data.media import Media, are_files_of, media_in, readable
from halka.data.options import MAX_IMAGE_PIXELS, ReadOptions
from halka.data.samples import Samples, sample
from halka.data.splits import tables_in
from halka.data.tables import Source, Table, is_file_of, is_folder, read_table
from halka.errors import DataError, brief, require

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

are_images = partial(are_files_of, SUFFIXES)


def read_images(path: Source, options: ReadOptions, classes: Classes | None) -> Samples:
    """Each input is something that `open_image` takes."""
    if is_folder(path) and not tables_in(path, SUFFIXES, options):
        samples = sample_folder(path, SUFFIXES, "images", options, bool(classes) and options.wants_labels)
    elif is_file_of(path, SUFFIXES):
        samples = Samples([path], 1, places=[path.name])
    else:
        samples = _listed(read_table(path, options), options, classes)
    check_images(samples.inputs)
    return samples


def check_images(sources: list[Media]) -> None:
    for source in sources:
        with _opened(source) as image:
            if _looks_cut_short(image):
                image.load()


def open_image(source: Media) -> Any:
    """The picture as a viewer shows it: upright, in 8-bit RGB, on white where it is transparent."""
    pillow = require("PIL.Image", "vision")
    with _opened(source) as file:
        image = require("PIL.ImageOps", "vision").exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to 255
            image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _looks_cut_short(image: Any) -> bool:
    """Whether the file lacks its end marker. Only decoding can tell that it is damaged."""
    image.fp.seek(max(0, image.fp.seek(0, os.SEEK_END) - 16))
    return _END_MARKERS.get(image.format, b"") not in image.fp.read()


@contextmanager
def _opened(source: Media) -> Iterator[Any]:
    pillow = require("PIL.Image", "vision")
    pillow.init()
    formats = [name for name in _FORMATS if name in pillow.OPEN]
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            pillow.open(readable(source), formats=formats) as image,
        ):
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
    inputs, labels, places = [], [], []
    for source, (line, cells) in media_in(table, rows, column, "image"):
        inputs.append(source)
        labels.append(("" if label is None else text(cells[label]), table.place(line)))
        places.append(table.position(line))
    return Samples(
        inputs,
        total,
        table.notes,
        None if label is None else labels,
        class_names=table.names_in(label),
        places=places,
    )
