"""A model together with what it is for and how its inputs are made."""

import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from halka.data import arrays, images
from halka.data.cells import checked
from halka.data.options import ReadOptions
from halka.errors import DataError, ModelError, brief, require
from halka.tasks import reading
from halka.tasks.dataset import Batch, Dataset
from halka.tasks.processors import TOKENS, Plain, Processor, Tokenizer

Kind = Literal[
    "image-classification", "text-classification", "multi-label", "embedding", "causal-lm", "generic"
]
Modality = Literal["image", "text", "array"]

TASK_FILE = "halka_task.json"
VERSION = 1
SAVED_FIELDS = "name", "kind", "modality", "arguments", "required", "labels", "decoder_start", "shapes"
OPTIONAL_FIELDS = "columns", "folders", "origin", "activation"


@dataclass(eq=False)
class Task:
    """`model(**batch)` works on every batch made here, once "labels" is taken out of it."""

    model: nn.Module = field(repr=False)
    name: str
    kind: Kind
    modality: Modality
    processor: Processor = field(repr=False)
    arguments: list[str]  # of `forward`, the main input first
    required: int = 1  # how many of them must be given
    labels: list[str] | None = field(default=None, repr=False)
    decoder_start: int | None = None  # the token that begins a decoder's input, if the model needs one
    shapes: dict[str, Any] | None = None  # the dtype and shape of one sample's inputs, once data was read
    config: dict[str, Any] | None = field(default=None, repr=False)  # saved as config.json
    columns: list[str] | None = None  # of a numeric table, in the order of the model's input
    folders: list[str] | None = field(default=None, repr=False)  # of the first data that had some
    origin: str | None = None  # for a function in a file elsewhere: the key to that file's place
    activation: Literal["sigmoid"] | None = None  # that turns a cross-encoder's output into its score
    raw: Literal["images", "texts", "pairs"] | None = None  # what was last read from a path, but for arrays

    def read(self, path: str | os.PathLike[str], options: ReadOptions = ReadOptions()) -> Dataset:  # noqa: B008
        """The samples of a file or folder. docs/data.md has the formats and the rules for columns."""
        try:
            dataset = reading.read(self, Path(os.path.expanduser(path)), options)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"Cannot read {path}: {brief(error)}") from error
        self.shapes = {
            name: {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape[1:])}
            for name, value in next(iter(dataset)).items()
            if name != "labels"
        }
        return dataset

    def encode(self, inputs: list[str], seq_len: int | None = None) -> Batch:
        """One batch from texts, or from the paths of images or NumPy files."""
        if not inputs:
            raise DataError("There is no input.")
        own_function = isinstance(self.processor, Plain) and self.processor.source
        files = all(Path(each).suffix.lower() in arrays.SUFFIXES | images.SUFFIXES for each in inputs)
        if self.modality == "text" or (own_function and not files):
            return self.prepare([(checked(text, "The text"),) for text in inputs], seq_len)
        paths = [Path(os.path.expanduser(each)) for each in inputs]
        for path in paths:
            if not os.path.isfile(path):
                raise DataError(f"There is no file {path}. This model takes paths of images or npy files.")
        if all(path.suffix.lower() in arrays.SUFFIXES for path in paths):
            return reading.collate_arrays(self, [row for path in paths for row in self._rows(path)])
        return self.prepare([images.open_image(path) for path in paths])

    def example(self, batch_size: int = 1, seq_len: int | None = None) -> Batch | None:
        """A made-up batch, the same each time; None if the shape of the model's input is not known."""
        generator = torch.Generator().manual_seed(0)
        if isinstance(self.processor, Tokenizer):
            length = self.processor.length(seq_len or 128)
            words = "the film is a very good one . " * length
            return self.prepare([(words,)] * batch_size, length)
        if self.shapes is None and not isinstance(self.processor, Plain):
            pixels = torch.randint(256, (batch_size, 256, 256, 3), generator=generator, dtype=torch.uint8)
            return self.prepare([require("PIL.Image", "vision").fromarray(each) for each in pixels.numpy()])
        if self.shapes is None:
            return None
        batch = {}
        for name, spec in self.shapes.items():
            shape, dtype = (batch_size, *spec["shape"]), getattr(torch, spec["dtype"])
            values = torch.rand(shape, generator=generator) if dtype.is_floating_point else torch.ones(shape)
            batch[name] = values.to(dtype)
        return batch

    def decode(self, ids: Tensor | Sequence[int]) -> str:
        if not isinstance(self.processor, Tokenizer):
            raise ModelError(f"{self.name} has no tokenizer.")
        tokens = torch.as_tensor(ids, dtype=torch.long).flatten().tolist()
        return self.processor.tokenizer.decode(tokens, skip_special_tokens=True)

    def save_assets(self, folder: str | os.PathLike[str]) -> None:
        """Write all that `load_assets` needs, and no weights."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            processor = self.processor.save(folder)
        except ModelError:  # a model made in Python may have no tokenizer that halka can find
            processor = None
        saved = {"version": VERSION, "processor": processor} | {n: getattr(self, n) for n in SAVED_FIELDS}
        saved |= {name: value for name in OPTIONAL_FIELDS if (value := getattr(self, name))}
        for name, content in ((TASK_FILE, saved), ("config.json", self.config)):
            if content is not None:
                (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    def prepare(self, samples: Sequence[Any], seq_len: int | None = None) -> Batch:
        """Preprocess tuples of texts, Pillow images or dicts of arrays."""
        return self.complete(self.processor(samples, seq_len))

    def complete(self, batch: Batch) -> Batch:
        """Add a decoder's input, and keep what `forward` takes, in its order."""
        if self.decoder_start is not None and "decoder_input_ids" not in batch:
            # With no target text to hand, the decoder reads the source, one step behind.
            start = torch.full((len(next(iter(batch.values()))), 1), self.decoder_start)
            rest = [batch[TOKENS][:, :-1]] if TOKENS in batch else []
            batch = batch | {"decoder_input_ids": torch.cat([start, *rest], dim=1)}
        absent = [name for name in self.arguments[: self.required] if name not in batch]
        if absent:
            raise DataError(f"{self.name} takes {absent}, but the data gives {list(batch)}.")
        return {name: batch[name] for name in self.arguments if name in batch}

    def _rows(self, path: Path) -> list[dict[str, np.ndarray]]:
        """A file's samples. It may hold a single one without the axis that counts them."""
        rows = arrays.read_arrays(path, ReadOptions(labelled=False), self.arguments, self.required).inputs
        if not rows:
            raise DataError(f"{path} holds no samples.")
        whole = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        first = whole[self.arguments[0]]
        if self.modality == "image":
            single = first.ndim < 4
        else:
            single = list(first.shape) == (self.shapes or {}).get(self.arguments[0], {}).get("shape")
        return [whole] if single else rows
