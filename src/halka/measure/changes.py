"""The evaluation samples whose answers changed most, gathered while the evaluation runs."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from halka.calibration import Batch
from halka.errors import HalkaError
from halka.tasks import Task
from halka.tasks.metrics import Outputs, class_ids, finite, label_of, scored_first
from halka.tasks.processors import TOKENS, ImageProcessor, TimmTransform

MOST = 12
_LONGEST_TEXT, _CONTEXT_TOKENS, _THUMBNAIL = 400, 40, 96
_LEAST_MOVE = 1e-5  # less is float rounding


class Answer(BaseModel):
    """A class or a token."""

    name: str
    probability: float
    correct: bool | None = None


class ChangedSample(BaseModel):
    number: int  # its place in the evaluation, from 1
    place: str | None = None  # in the user's files, such as "dev.tsv, line 17"
    text: str | None = None
    image: Annotated[str, Field(pattern=r"^data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+$")] | None = None
    label: str | None = None
    original: Answer | None = None
    compressed: Answer | None = None
    moved: float | None = None  # where the outputs are no answers: their relative error


# How much a row changed, the row, and the fields of its ChangedSample. Few are ever described.
_Candidate = tuple[float, int, Callable[[], dict[str, Any]]]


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
        for size, row, describe in sorted(self._candidates(batch, new, old), key=lambda each: -each[0]):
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

    def _candidates(self, batch: Batch, new: Tensor, old: Tensor) -> Iterator[_Candidate]:
        label, tokens = label_of(batch), batch.inputs.get(TOKENS)
        ids = None if label is None else class_ids(label, len(new))
        words = self.task.kind == "causal-lm" and self._include_samples  # its answers give its text away
        if words and isinstance(tokens, Tensor) and tokens.shape == new.shape[:-1]:
            return self._tokens(tokens.cpu(), batch.mask, new, old)
        if self.task.kind == "multi-label":
            return self._decisions(new, old)
        classifies = self.task.kind.endswith("classification") or (
            self.task.kind == "generic" and ids is not None
        )
        if classifies and new.ndim == 2 and new.shape[1] > 1:
            return self._classes(ids, new, old)
        return _moves(batch.mask, new, old)

    def _classes(self, ids: Tensor | None, new: Tensor, old: Tensor) -> Iterator[_Candidate]:
        names = dict(enumerate(self.task.labels or ()))
        for row in (new.argmax(-1) != old.argmax(-1)).nonzero()[:, 0].tolist():
            truth = None if ids is None or ids[row] < 0 else int(ids[row])
            size, describe = _answers(new[row], old[row], truth, lambda n: names.get(n, f"class {n}"))
            yield size, row, describe

    def _decisions(self, new: Tensor, old: Tensor) -> Iterator[_Candidate]:
        """In each row, the label that moved most among those whose decision changed."""
        moved = (new.sigmoid() - old.sigmoid()).abs() * ((new > 0) != (old > 0))
        for row in moved.any(1).nonzero()[:, 0].tolist():
            at = int(moved[row].argmax())
            label = self.task.labels[at] if self.task.labels else f"label {at}"
            answers = {
                side: Answer(name=label if x > 0 else f"not {label}", probability=float(x.abs().sigmoid()))
                for side, x in (("original", old[row, at]), ("compressed", new[row, at]))
            }
            yield float(moved[row, at]), row, answers.copy

    def _tokens(self, tokens: Tensor, mask: Tensor | None, new: Tensor, old: Tensor) -> Iterator[_Candidate]:
        """In each text, the place where the next token changed most."""
        real = (
            mask.cpu() if mask is not None and mask.shape == tokens.shape else torch.ones_like(tokens).bool()
        )
        differs = (new.argmax(-1) != old.argmax(-1)) & real
        for row in differs.any(1).nonzero()[:, 0].tolist():
            places = differs[row].nonzero()[:, 0]
            at = int(
                places[(new[row, places].softmax(-1) - old[row, places].softmax(-1)).abs().sum(-1).argmax()]
            )
            truth = int(tokens[row, at + 1]) if real[row, at + 1 : at + 2].any() else None
            size, describe = _answers(new[row, at], old[row, at], truth, self._token)
            context = tokens[row, : at + 1][real[row, : at + 1]]
            text = self._decoded(context[-_CONTEXT_TOKENS:])
            text = f"…{text}" if text and len(context) > _CONTEXT_TOKENS else text
            yield size, row, (describe() | {"text": text}).copy

    def _token(self, token: int) -> str:
        text = self._decoded([token])
        return (text.strip() or repr(text)) if text else f"token {token}"

    def _decoded(self, tokens: Tensor | list[int]) -> str | None:
        with suppress(HalkaError, LookupError, OverflowError):  # a model made in Python may have no tokenizer
            return self.task.decode(tokens)
        return None

    def _input(self, batch: Batch, row: int) -> dict[str, Any]:
        tokens, mask = batch.inputs.get(TOKENS), batch.mask
        if isinstance(tokens, Tensor) and tokens.ndim == 2:
            real = mask[row] if mask is not None and mask.shape == tokens.shape else slice(None)
            text = self._decoded(tokens[row][real].cpu())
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


def _answers(
    new: Tensor, old: Tensor, truth: int | None, name: Callable[[int], str]
) -> tuple[float, Callable[[], dict[str, Any]]]:
    """From two vectors of logits: how much probability moved, and a function that gives the fields."""
    after, before = new.softmax(-1), old.softmax(-1)

    def answer(logits: Tensor, shares: Tensor) -> Answer:
        top = int(logits.argmax())
        return Answer(
            name=name(top), probability=float(shares[top]), correct=None if truth is None else top == truth
        )

    return float((after - before).abs().sum()), lambda: {
        "label": None if truth is None else name(truth),
        "original": answer(old, before),
        "compressed": answer(new, after),
    }


def _moves(mask: Tensor | None, new: Tensor, old: Tensor) -> Iterator[_Candidate]:
    if mask is not None and new.ndim > 2 and new.shape[:2] == mask.shape:
        real = mask.cpu().view(*mask.shape, *[1] * (new.ndim - 2))
        new, old = new * real, old * real
    new, old = (x.reshape(len(x), -1).double() for x in (new, old))
    # One number for each sample may lie near zero by chance, so its error is against the batch's size.
    size = old.norm(dim=1) if old.shape[1] > 1 else old.square().mean().sqrt()
    for row, moved in enumerate(((new - old).norm(dim=1) / size.clamp(min=1e-12)).tolist()):
        if moved > _LEAST_MOVE:
            yield moved, row, {"moved": moved}.copy


def _thumbnail(pixels: Tensor) -> str:
    from PIL import Image  # matplotlib requires it

    image = Image.fromarray((pixels * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy())
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    kind, buffer = "png" if max(image.size) <= _THUMBNAIL // 2 else "jpeg", io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
