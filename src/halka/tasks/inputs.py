"""A model with the preprocessing that makes its inputs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.data import arrays, calls, images
from halka.data.cells import checked
from halka.data.labels import Classes
from halka.data.options import ReadOptions
from halka.errors import DataError, HalkaError, ModelError, require
from halka.graph import accepts
from halka.lifting import Port, Ports, check_inputs
from halka.lifting.examples import fillers, made_up
from halka.tasks.dataset import Batch
from halka.tasks.processors import TOKENS, Plain, Processor, Tokenizer, stack

Modality = Literal["image", "text", "audio", "array"]
_USUAL_SIZES = 224, 256, 64, 48, 32, 1  # to try for the free axes of an ONNX file


@dataclass(eq=False)
class ModelInputs:
    """`model(**batch)` works on every batch made here, once "labels" is taken out of it."""

    tokens_at_once: ClassVar[int] = 4096  # in a batch of texts

    model: nn.Module = field(repr=False)
    name: str
    modality: Modality
    processor: Processor = field(repr=False)
    arguments: list[str]  # of `forward`, the main input first
    required: int = 1  # how many of them must be given
    labels: list[str] | None = field(default=None, repr=False)
    decoder_start: int | None = None  # the token that begins a decoder's input, if the model needs one
    shapes: dict[str, Any] | None = None  # the dtype and shape of one sample's inputs, once data was read
    config: dict[str, Any] | None = field(default=None, repr=False)  # saved as config.json
    generation: dict[str, Any] | None = field(default=None, repr=False)  # as generation_config.json
    library_files: dict[str, Any] = field(default_factory=dict, repr=False)  # more JSON to save, by name
    columns: list[str] | None = None  # of a numeric table, in the order of the model's input
    folders: list[str] | None = field(default=None, repr=False)  # of the first data that had some
    origin: str | None = None  # for a function in a file elsewhere: the key to that file's place
    activation: Literal["sigmoid"] | None = None  # that turns a cross-encoder's output into its score
    raw: Literal["images", "texts", "pairs"] | None = None  # what was last read from a path, but for arrays
    ports: Ports | None = None  # the inputs of the ONNX file that the model is, or came from
    pooling: list[str] | None = None  # how to judge such a file, if it gives an embedding for each token

    def __post_init__(self) -> None:
        self.ports = self.ports and {
            name: Port(*port) for name, port in self.ports.items()
        }  # or JSON's lists

    @property
    def takes_calls(self) -> bool:
        """Whether arrays go to an ONNX file as they are."""
        return bool(self.ports) and not (isinstance(self.processor, Plain) and self.processor.source)

    @property
    def fixed_rows(self) -> int | None:
        """The one size of batch that an ONNX file takes, if so."""
        first = next(iter(self.ports.values())) if self.ports else None
        rows = first.shape[0] if first and first.shape and first.batch_axis is None else None
        return rows if isinstance(rows, int) else None

    @property
    def classes(self) -> Classes | None:
        """None for a model whose answers are not classes, so that labels mean nothing to it."""
        return None

    @property
    def tokenizer(self) -> Tokenizer:
        """Of a task that is recognised only with one."""
        assert isinstance(self.processor, Tokenizer)
        return self.processor

    @property
    def rows_at_once(self) -> int:
        """In a batch of arrays."""
        return {"text": 16, "image": 8, "audio": 1, "array": 32}[self.modality]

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
        if self.ports and self.takes_calls and all(x.suffix.lower() in arrays.SUFFIXES for x in paths):
            found = calls.read_calls(paths, ReadOptions(labelled=False), self.ports).inputs
            if len(found) > 1 and not calls.can_join(found, self.ports):
                raise DataError(f"{paths[0]} holds {len(found)} calls of the file. Give one at a time.")
            return calls.joined(found, self.ports)
        if all(path.suffix.lower() in arrays.SUFFIXES for path in paths):
            return self.collate([row for path in paths for row in self._rows(path)])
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
        if self.ports:
            made = (made_up(self.ports, batch_size, size) for size in (seq_len, *_USUAL_SIZES) if size)
            return next((batch for batch in made if accepts(self.model, batch)), None)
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

    def decoded(self, ids: Tensor | Sequence[int]) -> str | None:
        with suppress(HalkaError, LookupError, OverflowError):  # a model made in Python may have no tokenizer
            return self.decode(ids)
        return None

    def prepare(self, samples: Sequence[Any], seq_len: int | None = None) -> Batch:
        """Preprocess tuples of texts, Pillow images or dicts of arrays."""
        return self.complete(self.processor(samples, seq_len))

    def collate(self, rows: list[dict[str, np.ndarray]]) -> Batch:
        """Arrays are the model's inputs as they are, except 8-bit pictures, which need preprocessing."""
        if isinstance(self.processor, Plain):
            return self.prepare(rows)
        first = rows[0][self.arguments[0]]
        if self.modality == "image" and first.dtype == np.uint8 and first.ndim in (2, 3):
            return self.prepare([_picture(row[self.arguments[0]]) for row in rows])
        return self.complete(stack(rows, integers=self.modality == "text"))

    def complete(self, batch: Batch) -> Batch:
        """Add a decoder's input, and keep what `forward` takes, in its order."""
        if self.decoder_start is not None and "decoder_input_ids" not in batch:
            # With no target text to hand, the decoder reads the source, one step behind.
            start = torch.full((len(next(iter(batch.values()))), 1), self.decoder_start)
            rest = [batch[TOKENS][:, :-1]] if TOKENS in batch else []
            batch = batch | {"decoder_input_ids": torch.cat([start, *rest], dim=1)}
        if self.ports and TOKENS in batch:
            if (
                TOKENS in self.ports
                and (length := self.ports[TOKENS].fixed_length)
                and isinstance(self.processor, Tokenizer)
            ):
                missing, filler = (
                    max(0, length - batch[TOKENS].shape[1]),
                    {TOKENS: self.processor.tokenizer.pad_token_id},
                )
                batch = {name: F.pad(x, (0, missing), value=filler.get(name)) for name, x in batch.items()}
            batch = fillers(self.ports, *batch[TOKENS].shape) | batch
        absent = [name for name in self.arguments[: self.required] if name not in batch]
        if absent:
            raise DataError(f"{self.name} takes {absent}, but the data gives {list(batch)}.")
        check_inputs(self.ports or {}, batch)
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


def _picture(pixels: np.ndarray) -> Any:
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        raise DataError(f"An 8-bit image has 1, 3 or 4 channels; this array's rows have {pixels.shape[-1]}.")
    grey = pixels.ndim == 3 and pixels.shape[-1] == 1
    return require("PIL.Image", "vision").fromarray(pixels[..., 0] if grey else pixels).convert("RGB")
