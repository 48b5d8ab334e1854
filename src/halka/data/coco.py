"""COCO's JSON: images, and the boxes of the objects in them."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from halka.data.cells import listing
from halka.data.images import check_images
from halka.data.labels import Classes
from halka.data.media import locate
from halka.data.options import MAX_JSON_BYTES, ReadOptions
from halka.data.samples import Samples, spread
from halka.data.splits import folder_of_split
from halka.data.tables import Source, is_file_of, is_folder
from halka.data.textfile import open_text
from halka.errors import DataError, brief


class Box(NamedTuple):
    """`sides` are its left, top, width and height, as shares of the image's width and height."""

    label: int
    sides: tuple[float, ...]
    score: float = 1
    crowd: bool = False


def read_coco(
    source: Source, options: ReadOptions, classes: Classes
) -> tuple[Samples, dict[Path, list[Box]]] | None:
    """The images' paths, and the boxes of each if there are labels. None for other data."""
    if is_folder(source) and len(inside := list(folder_of_split(source, options).glob("*.json"))) == 1:
        source = inside[0]
    if not is_file_of(source, {".json"}) or (document := _document(source, options)) is None:
        return None
    split = source.stem.rpartition("_")[2]  # annotations/instances_val2017.json is for val2017/
    folders = [source.parent.parent / name for name in (split, "images", f"images/{split}")]
    try:
        chosen = [
            document["images"][at] for at in spread(len(document["images"]), options.limit, options.seed)
        ]
        places = [f"{source.name}, image {each['id']}" for each in chosen]
        names = (each["file_name"] for each in chosen)
        paths = [locate(name, source, at, "image", folders) for name, at in zip(names, places, strict=True)]
        boxes = _boxes(document, chosen, classes, source) if options.wants_labels else {}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise DataError(
            f"{source} is not in COCO's format ({brief(error)}). An image has an id, a file_name, a width "
            "and a height; an annotation has an image_id, a category_id and a bbox."
        ) from error
    check_images(list(paths))
    samples = Samples(paths, len(document["images"]), places=places)
    return samples, {path: boxes.get(x["id"], []) for path, x in zip(paths, chosen, strict=True) if boxes}


def _document(path: Path, options: ReadOptions) -> dict[str, Any] | None:
    try:
        found = json.loads("".join(open_text(path, options.encoding, MAX_JSON_BYTES).lines(MAX_JSON_BYTES)))
    except (ValueError, RecursionError):  # JSON Lines, or a fault that the reader of tables will name
        return None
    return found if isinstance(found, dict) and {"images", "categories"} <= found.keys() else None


def _boxes(document: dict[str, Any], images: list[Any], classes: Classes, path: Path) -> dict[Any, list[Box]]:
    """By an image's id. Categories count by their names, unless the model's have none."""
    sizes = {image["id"]: (image["width"], image["height"]) * 2 for image in images}
    names = {each["id"]: str(each["id" if classes.anonymous else "name"]) for each in document["categories"]}
    found = defaultdict(list)
    for each in (x for x in document.get("annotations", ()) if x["image_id"] in sizes):
        name = names[each["category_id"]]
        if len(labels := classes.candidates(name)) != 1 or labels[0] < 0:
            raise DataError(
                f"{path}, image {each['image_id']}: the category {name[:60]!r} is not a class of this model "
                f"({listing(classes.names or [], 6)}). Rename it, or measure agreement alone with "
                "--label-column none."
            )
        sides = tuple(float(x) / size for x, size in zip(each["bbox"], sizes[each["image_id"]], strict=True))
        if not all(map(math.isfinite, sides)):
            raise DataError(f"{path}, image {each['image_id']}: the box {each['bbox']} is not four numbers.")
        found[each["image_id"]].append(Box(labels[0], sides, crowd=bool(each.get("iscrowd"))))
    return found
