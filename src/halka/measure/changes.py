"""The evaluation samples whose answers changed most, gathered while the evaluation runs."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from halka.calibration import Batch
from halka.calibration.calling import Outputs
from halka.errors import HalkaError
from halka.tasks import Task
from halka.tasks.display import Answer
from halka.tasks.processors import TOKENS, ImageProcessor, TimmTransform
from halka.tasks.tally import finite, scored_first

MOST = 12
_LONGEST_TEXT, _THUMBNAIL = 400, 96


class ChangedSample(BaseModel):
    number: int  # its place in the evaluation, from 1
    place: str | None = None  # in the user's files, such as "dev.tsv, line 17"
    text: str | None = None
    image: Annotated[str, Field(pattern=r"^data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+$")] | None = None
    label: str | None = None
    original: Answer | None = None
    compressed: Answer | None = None
    moved: float | None = None  # where the outputs are no answers: their relative error


class Changes:
    """Keeps the dozen samples that changed most. `add` takes what `Tally.add` takes."""

    def __init__(self, task: Task, include_samples: bool = False, places: Sequence[str] = ()) -> None:
        """Unless `include_samples`, only their positions are kept. `places` has one for each, or none."""
        self.task, self._include_samples, self._places = task, include_samples, places
        self._seen = 0
        self._kept: list[tuple[float, ChangedSample]] = []

    def add(self, batch: Batch, outputs: Outputs, reference: Outputs) -> None:
        first, self._seen = self._seen + 1, self._seen + batch.size
        if not outputs or not reference:
            return
        new, old = (finite(scored_first(side)[0]) for side in (outputs, reference))
        if new.shape != old.shape or not new.numel() or new.shape[:1] != (batch.size,):
            return
        changes = self.task.changes(batch, new, old, self._include_samples)
        for size, row, describe in sorted(changes, key=lambda each: -each[0]):
            if len(self._kept) == MOST and size <= self._kept[-1][0]:
                break
            fields = describe()
            if self._include_samples and "text" not in fields:
                fields |= self._input(batch, row)
            place = self._places[first + row - 1] if self._places else None
            sample = ChangedSample(number=first + row, place=place, **fields)
            self._kept = sorted([*self._kept, (size, sample)], key=lambda each: -each[0])[:MOST]

    def result(self) -> list[ChangedSample]:
        """The largest change first."""
        return [sample for _, sample in self._kept]

    def _input(self, batch: Batch, row: int) -> dict[str, Any]:
        tokens, mask = batch.inputs.get(TOKENS), batch.mask
        if isinstance(tokens, Tensor) and tokens.ndim == 2:
            real = mask[row] if mask is not None and mask.shape == tokens.shape else slice(None)
            text = self.task.decoded(tokens[row][real].cpu())
            return {"text": f"{text[:_LONGEST_TEXT]}…" if text and len(text) > _LONGEST_TEXT else text}
        x = next(iter(batch.tensors.values()), torch.empty(0))
        if x.ndim == 4 and x.shape[1] in (1, 3) and min(x.shape[2:]) > 1:
            return {"image": _thumbnail(self._pixels(x[row].detach().cpu().float().nan_to_num(0, 0, 0)))}
        return {}

    def _pixels(self, x: Tensor) -> Tensor:
        """[channels, height, width] within 0..1: the normalization undone, or else stretched to fit."""
        processor, mean, std = self.task.processor, None, None
        with suppress(HalkaError, AttributeError, KeyError):
            if isinstance(processor, TimmTransform):
                mean, std = processor.config["mean"], processor.config["std"]
            elif isinstance(processor, ImageProcessor):
                mean, std = processor.processor.image_mean, processor.processor.image_std
        if isinstance(mean, list | tuple) and len(mean) == len(x):
            undone = x * torch.tensor(std).view(-1, 1, 1) + torch.tensor(mean).view(-1, 1, 1)
            if undone.min() > -0.1 and undone.max() < 1.1:
                return undone.clamp(0, 1)
        return (x - x.min()) / (x.max() - x.min()).clamp(min=1e-12)


def _thumbnail(pixels: Tensor) -> str:
    from PIL import Image  # matplotlib requires it

    image = Image.fromarray((pixels * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy())
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    kind, buffer = "png" if max(image.size) <= _THUMBNAIL // 2 else "jpeg", io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
