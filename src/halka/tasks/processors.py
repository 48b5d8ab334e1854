"""A model's own preprocessing: raw samples in, a batch out. Each kind can be saved and restored."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from halka.errors import DataError, HalkaError, ModelError, brief, require
from halka.graph.kv_cache import TOKENS
from halka.models.hub import fetch, loading, quiet
from halka.tasks.dataset import Batch
from halka.tasks.portable import make_portable, write_ctc_tokenizer

SQUARE = 800, 800  # for a model that takes images of any shape
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates",
)


@dataclass
class Tokenizer:
    """Takes tuples of one text or two. Rows are padded on the right, so positions start at 0."""

    load: Callable[[bool], Any]  # takes `literal`
    max_length: int
    prompt: str = ""
    prompts: dict[str, str] = field(default_factory=dict)  # in its place, for a "query" and a "passage"
    lower_case: bool = False
    own_length: bool = False  # whether `max_length` overrules the tokenizer's limit
    literal: bool = False  # as in `load_tokenizer`
    source: str | Path | None = None  # the name or folder whose files `load` reads, if it reads any

    @cached_property
    def tokenizer(self) -> Any:
        return self.load(self.literal)

    def __call__(self, samples: Sequence[tuple[str, ...]], seq_len: int | None = None) -> Batch:
        most = self.length(seq_len)
        return self.pad([self.encode(texts, truncation=True, max_length=most) for texts in samples])

    def count(self, *texts: str) -> int:
        """The tokens of a text or a pair, before any are cut."""
        return len(self.encode(texts, verbose=False)[TOKENS])

    def encode(self, sample: tuple[str, ...], role: str = "", **options: Any) -> Any:
        first = self.prompts.get(role, self.prompt) + sample[0]
        return self.tokenizer(*(x.lower() if self.lower_case else x for x in (first, *sample[1:])), **options)

    def located(self, *texts: str, **options: Any) -> list[Any]:
        """Encodings, which know each token's characters: the first, and those that a cut left over."""
        if not (found := self.tokenizer(*texts, **options).encodings):
            raise ModelError("This task needs each token's place in its text, and so a tokenizer.json.")
        return [found[0], *found[0].overflowing]

    def batch_of(self, encodings: Sequence[Any]) -> Batch:
        types = "token_type_ids" in self.tokenizer.model_input_names
        return self.pad(
            [{TOKENS: x.ids} | ({"token_type_ids": x.type_ids} if types else {}) for x in encodings]
        )

    def length(self, seq_len: int | None) -> int:
        longest = (
            self.max_length if self.own_length else min(self.max_length, int(self.tokenizer.model_max_length))
        )
        return min(seq_len or longest, longest)

    def pad(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        if not all(len(row[TOKENS]) for row in rows):
            raise DataError("A text is empty, or has nothing that the tokenizer keeps.")
        rows = [{**row, "attention_mask": [1] * len(row[TOKENS])} for row in rows]
        ids = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        filler = {TOKENS: next(token for token in ids if token is not None)}
        return {
            name: pad_sequence(
                [torch.as_tensor(row[name], dtype=torch.long) for row in rows], True, filler.get(name, 0)
            )
            for name in rows[0]
        }

    def windows(self, blocks: list[str], size: int) -> list[np.ndarray]:
        """Running text as rows of `size` tokens, each begun as the tokenizer begins a text."""
        start = [token for token in self.tokenizer("a")[TOKENS][:1] if token == self.tokenizer.bos_token_id]
        parts = [np.zeros(0, np.int32)]
        for at in range(0, len(blocks), 64):  # a tokenizer takes some hundred bytes for each character
            encoded = self.tokenizer("".join(blocks[at : at + 64]), add_special_tokens=False, verbose=False)
            parts.append(np.array(encoded[TOKENS], np.int32))
        tokens, step = np.concatenate(parts), size - len(start)
        tokens = tokens[int(tokens[:1].tolist() == start != []) :]  # a chat's template has put it there
        rows = (np.insert(tokens[at : at + step], 0, start) for at in range(0, len(tokens), step))
        return [row for row in rows if len(row) > 1]

    def save(self, folder: Path) -> dict[str, Any]:
        names = {*_TOKENIZER_FILES, *self.tokenizer.vocab_files_names.values()}
        # A tokenizer keeps the settings of its last call, and would save them.
        _ship(self.tokenizer, lambda: self.load(self.literal), self.source, names, folder)
        if not (file := folder / "tokenizer.json").exists() and hasattr(self.tokenizer, "backend_tokenizer"):
            self.load(self.literal).backend_tokenizer.save(str(file))  # which applications read alone
        settings = {"max_length": self.max_length, "prompt": self.prompt, "lower_case": self.lower_case}
        rare = {"own_length": self.own_length, "prompts": self.prompts}
        return {"type": "tokenizer", **settings} | {name: value for name, value in rare.items() if value}


@dataclass
class ImageProcessor:
    """A transformers image processor."""

    load: Callable[[], Any]
    source: str | Path | None = None  # as a `Tokenizer`'s

    @cached_property
    def processor(self) -> Any:
        return self.load()

    @cached_property
    def keeps_shape(self) -> bool:
        """Whether the size of its output follows the image's, as a detector's does."""
        blank = require("PIL.Image", "vision").new
        shapes = {self._run([blank("RGB", size)])["pixel_values"].shape for size in ((64, 64), (96, 64))}
        return len(shapes) > 1

    def __call__(self, samples: Sequence[Any], seq_len: int | None = None) -> Batch:
        if self.keeps_shape:  # an exported model has one image size
            samples = [image.resize(SQUARE) for image in samples]
        return self._run(samples)

    def _run(self, images: Sequence[Any]) -> Batch:
        with quiet(bars=True):
            encoded = self.processor(images=list(images), return_tensors="pt")
        return {name: value for name, value in encoded.items() if isinstance(value, Tensor)}

    def save(self, folder: Path) -> dict[str, Any]:
        _ship(self.processor, self.load, self.source, _PROCESSOR_FILES, folder)
        return {"type": "image-processor"}


@dataclass
class AudioProcessor:
    """A transformers feature extractor, and the tokenizer that spells what the model hears."""

    source: str | Path
    trust: bool = False

    @cached_property
    def extractor(self) -> Any:
        folder = _folder(self.source, "feature extractor", self.trust)
        with loading(f"the feature extractor of {self.source}"):
            auto = require("transformers", "audio").AutoFeatureExtractor
            return auto.from_pretrained(folder, trust_remote_code=self.trust)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source, self.trust)

    @property
    def rate(self) -> int:
        return self.extractor.sampling_rate

    def __call__(self, samples: Sequence[np.ndarray], seq_len: int | None = None) -> Batch:
        """Waves of one length, at `rate`."""
        features = self.extractor(list(samples), sampling_rate=self.rate, return_tensors="pt")
        return {(name := self.extractor.model_input_names[0]): features[name]}

    def save(self, folder: Path) -> dict[str, Any]:
        names = {*_TOKENIZER_FILES, *self.tokenizer.vocab_files_names.values()}
        _ship(self.extractor, lambda: self.extractor, self.source, _PROCESSOR_FILES, folder)
        _ship(self.tokenizer, lambda: self.tokenizer, self.source, names, folder)
        if not (file := folder / "tokenizer.json").exists():
            if hasattr(self.tokenizer, "backend_tokenizer"):
                self.tokenizer.backend_tokenizer.save(str(file))
            elif getattr(self.tokenizer, "word_delimiter_token", None):
                write_ctc_tokenizer(self.tokenizer, file)
        return {"type": "audio-processor"}


@dataclass
class TimmTransform:
    """timm's resizing, cropping and normalization for evaluation."""

    config: dict[str, Any]

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: tuple(v) if isinstance(v, list) else v for name, v in self.config.items()}

    @cached_property
    def transform(self) -> Any:
        with quiet():
            return require("timm.data", "vision").create_transform(**self.arguments)

    def __call__(self, samples: Sequence[Any], seq_len: int | None = None) -> Batch:
        channels = self.config["input_size"][0]
        mode = {1: "L", 3: "RGB"}.get(channels)
        if mode is None:
            raise DataError(f"The model takes {channels} channels, not pictures. Give it an npy or npz file.")
        return {"x": torch.stack([self.transform(image.convert(mode)) for image in samples])}

    def save(self, folder: Path) -> dict[str, Any]:
        return {"type": "timm", "config": self.config}


@dataclass
class Plain:
    """For a model of the user's own: their function applied to each sample, or a plain conversion."""

    argument: str
    integers: bool = False  # whole numbers stay whole: the model looks them up
    grey: bool = False
    source: str | None = None  # the package.module:function that returns the model and its preprocessing
    load: Callable[[], Callable[[Any], Any]] | None = field(default=None, repr=False)

    @cached_property
    def function(self) -> Callable[[Any], Any] | None:
        return self.load() if self.load else None

    def __call__(self, samples: Sequence[Any], seq_len: int | None = None) -> Batch:
        return stack([self._one(sample) for sample in samples], self.integers)

    def _one(self, sample: Any) -> Mapping[str, Any]:
        if self.function is None:
            if isinstance(sample, dict):
                return sample
            pixels = np.atleast_3d(sample.convert("L" if self.grey else "RGB"))
            return {self.argument: pixels.transpose(2, 0, 1) / np.float32(255)}
        if isinstance(sample, dict):
            sample = tuple(np.array(values) for values in sample.values())
        try:
            result = self.function(*sample) if isinstance(sample, tuple) else self.function(sample)
        except HalkaError:
            raise
        except Exception as error:
            raise DataError(
                f"The preprocessing of {self.source} failed on a sample: {brief(error)}"
            ) from error
        return result if isinstance(result, Mapping) else {self.argument: result}

    def save(self, folder: Path) -> dict[str, Any]:
        settings = {"argument": self.argument, "integers": self.integers, "grey": self.grey}
        return {"type": "plain", **settings, "source": self.source}


Processor = Tokenizer | ImageProcessor | AudioProcessor | TimmTransform | Plain


def _ship(
    loaded: Any, unused: Callable[[], Any], source: str | Path | None, names: Iterable[str], folder: Path
) -> None:
    """Copy a preprocessor's files as they came, but for `make_portable`.

    One that has no files, or brings code of its own, is saved by its library.
    """
    before = set(folder.iterdir())
    if source and type(loaded).__module__.startswith("transformers."):
        home = _folder(source, "preprocessing", trust=False)
        for path in (home / name for name in names if (home / name).exists()):
            copy = (
                partial(shutil.copytree, copy_function=shutil.copyfile) if path.is_dir() else shutil.copyfile
            )
            copy(path, folder / path.name)
    else:
        with quiet():
            unused().save_pretrained(folder)
    for file in (path for path in set(folder.iterdir()) - before if path.name.endswith("_config.json")):
        make_portable(file)


def stack(rows: Sequence[Mapping[str, Any]], integers: bool) -> Batch:
    """Rows as a batch of float32 and int64. Rows of token ids are padded with zeros."""
    batch = {}
    for name in rows[0]:
        tensors = [_tensor(row[name], integers) for row in rows]
        shapes = sorted({tuple(tensor.shape) for tensor in tensors})
        if len(shapes) == 1:
            batch[name] = torch.stack(tensors)
        elif all(tensor.ndim == 1 and not tensor.is_floating_point() for tensor in tensors):
            batch[name] = pad_sequence(tensors, batch_first=True)
        else:
            raise DataError(
                f"Samples differ in shape: {shapes[0]} and {shapes[-1]}. Give them one size, or have "
                "package.module:function return (model, preprocess)."
            )
    return batch


def _tensor(values: Any, integers: bool) -> Tensor:
    if isinstance(values, Tensor):
        return values.float() if values.is_floating_point() else values
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise DataError(
            f"Preprocessing must give a tensor or a dict of tensors, not {type(values).__name__}."
        )
    whole = integers and array.dtype.kind in "iu"
    return torch.from_numpy(array.astype(bool if array.dtype == bool else np.int64 if whole else np.float32))


def load_tokenizer(source: str | Path, trust: bool = False, literal: bool = False) -> Any:
    """`literal` follows tokenizer.json. AutoTokenizer may drop steps, such as SmolLM's split of digits."""
    folder = _folder(source, "tokenizer", trust)
    with loading(f"the tokenizer of {source}"):
        transformers = require("transformers", "text")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        if literal and (folder / "tokenizer.json").is_file():  # only the class may know the special tokens
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
                folder, **tokenizer.special_tokens_map
            )
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)) + 1:
        raise ModelError(f"{source} has no tokenizer files. Add them with tokenizer.save_pretrained(folder).")
    return tokenizer


def load_image_processor(source: str | Path, trust: bool) -> Any:
    folder = _folder(source, "image processor", trust)
    if not any(folder.glob("*processor_config.json")):
        raise ModelError(f"{source} has no preprocessor_config.json. Add it with processor.save_pretrained.")
    with loading(f"the image processor of {source}"):
        auto = require("transformers", "vision").AutoImageProcessor
        return auto.from_pretrained(folder, trust_remote_code=trust)


def _folder(source: str | Path, what: str, trust: bool) -> Path:
    if not source:
        raise ModelError(
            f"This model was not loaded by name, or was compressed without its {what}, so that is unknown. "
            f"Pass arrays or batches instead, or start from a folder that has the model and its {what}."
        )
    return Path(source) if Path(source).is_dir() else fetch(str(source), weights=False, trust=trust)
