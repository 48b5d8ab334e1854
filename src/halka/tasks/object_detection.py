"""Detectors, such as DETR: boxes with a class and a score, judged by COCO's mean average precision."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halka.calibration import Batch
from halka.data import arrays, images
from halka.data.coco import Box, read_coco
from halka.data.labels import Classes
from halka.data.options import ReadOptions
from halka.data.tables import Source
from halka.errors import ModelError, require
from halka.tasks import reading
from halka.tasks.classification import NamedClasses
from halka.tasks.dataset import Dataset
from halka.tasks.display import Prediction
from halka.tasks.inputs import ModelInputs
from halka.tasks.intervals import jackknife
from halka.tasks.metrics import DIFFERENCES, Limit, Metric, Quality, linear_error, square_error
from halka.tasks.processors import TOKENS, ImageProcessor
from halka.tasks.tally import Sides, Tally, scored_first
from halka.tasks.task import SampleCounts, Served, is_model_with

CONFIDENT = 0.5  # transformers' own threshold on a box's score
_MOST_BOXES = 100  # in an image, as COCO has it
_GROUPS = 10  # for the jackknife, each of which goes through all boxes again

MAP = Metric(
    "map",
    "mAP",
    "{:.2f}",
    " points",
    floor=Limit(1, "mAP falls by {:.2f} points, where the floor allows {:g}", 2),
    error_for=linear_error(0.007),
)
SAME_BOXES = Metric(
    "same_boxes",
    "mAP on the original's boxes",
    floor=Limit(10, "mAP on the original's boxes is {:.1f} under 100, where the floor allows {:g}", 2),
    error_for=square_error(0.01),
    stands_alone=True,
)

Boxes = Sequence[Sequence[Box]]  # of each image


def average_precision(found: Boxes, truth: Boxes) -> Callable[[Tensor], float]:
    """COCO's mAP in percent, as a function of the numbers of the images that count."""
    with redirect_stdout(io.StringIO()):
        judge = require("pycocotools.cocoeval", "vision").COCOeval(_as_coco(truth), _as_coco(found), "bbox")
        judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [_MOST_BOXES]
        judge.evaluate()

    @cache
    def over(kept: frozenset[int]) -> float:
        chosen = copy(judge.params)
        chosen.imgIds = [
            image if image in kept else -1 for image in chosen.imgIds
        ]  # it reads them by position
        with redirect_stdout(io.StringIO()):
            judge.accumulate(chosen)
        precision = judge.eval["precision"]
        return 100 * float(precision[precision >= 0].mean()) if (precision >= 0).any() else 100

    return lambda rows: over(frozenset(rows.long().flatten().tolist()))


def _as_coco(boxes: Boxes) -> Any:
    """An overlap does not change when an image is stretched, so each is a unit square."""
    listed = [(image, box) for image, own in enumerate(boxes) for box in own]
    coco = require("pycocotools.coco", "vision").COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(boxes))],
        "categories": [{"id": label} for label in {box.label for _, box in listed}],
        "annotations": [
            {"id": number, "image_id": image, "category_id": box.label, "bbox": list(box.sides), "area": 1}
            | {"score": box.score, "iscrowd": int(box.crowd)}
            for number, (image, box) in enumerate(listed, 1)
        ],
    }
    coco.createIndex()
    return coco


def boxes_in(decode: Callable[..., Any], outputs: Sequence[Tensor]) -> list[list[Box]]:
    """`decode` is the image processor's, since each family of models scores its boxes in its own way."""
    given, found = SimpleNamespace(logits=outputs[0], pred_boxes=outputs[1]), []
    for each in decode(given, threshold=0, target_sizes=[(1, 1)] * len(outputs[0])):
        sides = torch.cat([each["boxes"][:, :2], each["boxes"][:, 2:] - each["boxes"][:, :2]], 1)
        boxes = map(Box, each["labels"].tolist(), map(tuple, sides.tolist()), each["scores"].tolist())
        found.append(sorted(boxes, key=lambda box: -box.score)[:_MOST_BOXES])
    return found


class BoxTally(Tally):
    """`side_data` has each image's true boxes."""

    def __init__(self, metrics: Sequence[Metric], side_data: Any, decode: Callable[..., Any]) -> None:
        super().__init__(metrics, side_data)
        self._decode, self._found = decode, list[tuple[list[Box], ...]]()  # by image, and then by model

    def count(self, batch: Batch, sides: Sides) -> None:
        self.add_differences(batch, sides)
        self._found += zip(*(boxes_in(self._decode, side) for side in sides), strict=True)

    def conclude(self, quality: Quality) -> None:
        found, everything = list(zip(*self._found, strict=True)), torch.arange(self.samples)
        if len(found) == 2:
            confident = [[box for box in own if box.score > CONFIDENT] for own in found[1]]
            if any(confident):
                self._add(SAME_BOXES, average_precision(found[0], confident))
                quality.agreement[SAME_BOXES.name] = self.paired.value(SAME_BOXES.name)
            else:
                self.notes.add(
                    "The original is sure of no object in these images, so no boxes were compared."
                )
        if self.side_data is not None and any(truth := self.side_data[: self.samples]):
            by_model = [average_precision(own, truth) for own in found]
            for scores, figure in zip((quality.scores, quality.reference_scores), by_model, strict=False):
                scores[MAP.name] = figure(everything)
            self._add(MAP, lambda rows: by_model[-1](rows) - by_model[0](rows))

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        return None if self.side_data is None else MAP, super().budget_metrics(quality)[1]

    def _add(self, metric: Metric, figure: Callable[[Tensor], float]) -> None:
        """mAP is no sum over images, so an image's row is only its number."""

        def interval(rows: Tensor, confidence: float) -> Any:
            return jackknife(lambda kept: figure(rows[kept]), len(rows), confidence, 0, _GROUPS)

        self.paired.add(replace(metric, figure=figure, exact_interval=interval), torch.arange(self.samples))


class ObjectDetection(NamedClasses):
    kind = "object-detection"
    needs = "pycocotools", "vision"
    outputs_line_up = False  # its queries trade objects, and most of them find none
    metrics = (MAP, SAME_BOXES, *DIFFERENCES)
    usage = (
        "# That scores each box's classes, and the second output has the boxes. The processor's",
        "# post_process_object_detection takes the two, as the attributes logits and pred_boxes.",
    )

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        detects = is_model_with("ForObjectDetection", ImageProcessor, found, classes)
        return detects and TOKENS not in found.arguments

    @property
    def default_samples(self) -> SampleCounts:
        """An image has a dozen times the pixels of a classifier's."""
        return SampleCounts(32, 64, 500)

    @property
    def rows_at_once(self) -> int:
        return 2

    @property
    def decode_boxes(self) -> Callable[..., Any]:
        assert isinstance(self.processor, ImageProcessor)
        if not hasattr(self.processor.processor, "post_process_object_detection"):
            raise ModelError(f"The image processor of {self.name} cannot turn its outputs into boxes.")
        return self.processor.processor.post_process_object_detection

    def read_raw(self, path: Source, options: ReadOptions) -> Dataset:
        if (coco := read_coco(path, options, Classes(self.labels))) is None:
            return super().read_raw(path, options)
        samples, boxes = coco
        dataset = reading.image_dataset(self, path, options, samples)
        return replace(dataset, aside=boxes.__getitem__, labelled_aside=True) if boxes else dataset

    def tally(self, side_data: Any = None) -> Tally:
        with suppress(ModelError):  # a model made in Python may have no image processor
            return BoxTally(self.metrics, side_data, self.decode_boxes)
        return Tally(self.metrics)

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        """Each box is its left, top, right and bottom, in the pixels of the upright image."""
        if (path := Path(given).expanduser()).suffix.lower() in arrays.SUFFIXES:
            yield from super().predict(model, given)
            return
        outputs = scored_first(self.answer(model, self.fitted(given, model.longest)))
        size, objects = np.tile(images.open_image(path).size, 2), list[dict[str, Any]]()
        for label, (left, top, width, height), score, _ in boxes_in(self.decode_boxes, outputs)[0]:
            if score > CONFIDENT:
                box = (size * [left, top, left + width, top + height]).tolist()
                objects.append({"label": (self.labels or [])[label], "probability": score, "box": box})
        lines = [
            f"{x['probability']:6.1%}  {x['label']}  {[round(side) for side in x['box']]}" for x in objects
        ]
        yield {"objects": objects}, lines or ["No objects."]
