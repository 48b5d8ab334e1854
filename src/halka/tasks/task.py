"""`Task`: one kind of model. A subclass says how it is recognised, fed, driven, scored and shown."""

import dataclasses
import os
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from torch import Tensor, nn

from halka.calibration import Batch, to_batch
from halka.calibration.calling import Outputs, Predictor, cached_steps, run_module
from halka.data import arrays
from halka.data.calls import array_files
from halka.data.cells import checked
from halka.data.options import ReadOptions
from halka.data.splits import walking_once
from halka.data.tables import Source, Table, is_file_of
from halka.data.texts import read_texts
from halka.errors import DataError, ModelError, brief, warn
from halka.graph import named_outputs
from halka.graph.kv_cache import DECODER_TOKENS, Step
from halka.models.hub import write_json
from halka.tasks import reading
from halka.tasks.dataset import Dataset
from halka.tasks.display import Change, Prediction, moves, preview
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import DIFFERENCES, Metric
from halka.tasks.processors import TOKENS, Tokenizer
from halka.tasks.tally import Tally

TASK_FILE = "halka_task.json"
VERSION = 1
SAVED_FIELDS = "name", "kind", "modality", "arguments", "required", "labels", "decoder_start", "shapes"
OPTIONAL_FIELDS = "columns", "folders", "origin", "activation", "ports", "pooling"
GENERATION_FILE = "generation_config.json"


class SampleCounts(NamedTuple):
    calibration: int
    held_out: int
    evaluation: int


_SAMPLES = {
    "image": SampleCounts(256, 256, 2000),
    "text": SampleCounts(512, 512, 5000),
    "audio": SampleCounts(64, 64, 500),
    "array": SampleCounts(512, 256, 5000),
}


class Library(NamedTuple):
    """How the library that a model came from runs its exported files."""

    model: str  # a class of sentence-transformers, or what follows `ORTModelFor` in one of Optimum
    pipeline: str = ""  # of transformers
    example: str = "'Your text here.'"  # the arguments of a call


class Served(Protocol):
    """A model, or its exported files, as `halka predict` runs it."""

    @property
    def longest(self) -> int | None:
        """The most tokens that it takes, if that is fewer than the model may."""

    @property
    def longest_answer(self) -> int | None:
        """The same for an encoder-decoder's decoder."""

    def __call__(self, batch: Batch) -> Outputs: ...

    def steps(self, batch: Batch) -> Step | None:
        """A generation with its KV cache, if it has one. The batch's tokens for the decoder are not read."""


@dataclasses.dataclass
class InPyTorch:
    """A module as it is `Served`."""

    model: nn.Module
    longest = longest_answer = None

    def __call__(self, batch: Batch) -> Outputs:
        return named_outputs(run_module(self.model, batch))

    def steps(self, batch: Batch) -> Step | None:
        return cached_steps(self.model, batch)


class Task(ModelInputs):
    """Attributes:
    kind: its name in reports and in the task file.
    metrics: in the order in which they are shown. A budget is about the first that the data gives.
    needs: the module that its metrics import, and its extra. A run checks for it before any work.
    usage: the last lines of the Python that runs an exported file, which find its first `output`.
    outputs_line_up: whether an output keeps its meaning under a small error. If not, the default has no
        float fallback, which compares them one by one, and the floor alone decides.
    """

    kind: ClassVar[str]
    outputs_line_up: ClassVar[bool] = True
    metrics: ClassVar[tuple[Metric, ...]] = DIFFERENCES
    needs: ClassVar[tuple[str, str] | None] = None
    tally_class: ClassVar[type[Tally]] = Tally
    usage: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        """`classes` are the names of the model's class and its bases; none if it is from an output folder."""
        return False

    @classmethod
    def of(cls, found: ModelInputs) -> Self:
        return cls(**{each.name: getattr(found, each.name) for each in dataclasses.fields(found)})

    @property
    def library(self) -> Library | None:
        return None

    @property
    def default_samples(self) -> SampleCounts:
        return _SAMPLES[self.modality]

    def read(self, path: str | os.PathLike[str] | Table, options: ReadOptions = ReadOptions()) -> Dataset:  # noqa: B008
        """The samples of a file, a folder or a table. docs/data.md has the formats and their rules."""
        place = path if isinstance(path, Table) else Path(os.path.expanduser(path))
        try:
            if isinstance(place, Path):
                reading.check_readable(place)
            with walking_once():
                if isinstance(place, Path) and self.takes_calls and (files := array_files(place, options)):
                    dataset = reading.call_dataset(self, files, options)
                elif is_file_of(place, arrays.SUFFIXES):
                    dataset = reading.array_dataset(self, place, options)
                else:
                    dataset = self.read_raw(place, options)
                    dataset = dataclasses.replace(dataset, batch_size=self.fixed_rows or dataset.batch_size)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"Cannot read {path}: {brief(error)}") from error
        if not dataset.items:
            raise DataError(f"{place} holds no samples.")
        self.shapes = {
            name: {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape[1:])}
            for name, value in next(iter(dataset)).items()
            if name != "labels"
        }
        return dataset

    def read_raw(self, path: Source, options: ReadOptions) -> Dataset:
        """Anything but a file of arrays."""
        content = reading.content_of(self, path, options)
        if content == "texts":
            return self.read_texts(path, options)
        return (reading.image_dataset if content == "images" else reading.number_dataset)(self, path, options)

    def read_texts(self, path: Source, options: ReadOptions) -> Dataset:
        return reading.text_dataset(self, path, read_texts(path, options, self.classes), options)

    def taught(self, dataset: Dataset) -> Dataset:
        """The data as it is calibrated and trained on."""
        return dataset

    def generates_from(self, batch: Batch) -> bool:
        """Whether files with a KV cache could take such a batch."""
        return DECODER_TOKENS in batch.inputs and batch.tensors.keys() <= batch.inputs.keys()

    def drive(self, model: Served, batch: Batch) -> Outputs:
        """What is judged of a module or of files: the answer of one call, or a generation."""
        return model(batch)

    def predictor(self, model: nn.Module) -> Predictor:
        return partial(self.drive, InPyTorch(model))

    def tally(self, side_data: Any = None) -> Tally:
        return self.tally_class(self.metrics, side_data)

    @property
    def floor_metrics(self) -> Sequence[Metric]:
        return self.metrics

    def changes(self, batch: Batch, new: Tensor, old: Tensor, may_quote: bool) -> Iterator[Change]:
        """The rows whose first outputs differ. Unless it `may_quote` them, none gives its input away."""
        return moves(batch.mask, new, old)

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        """`given` is a text, or the path of an image or an array."""
        outputs = self.answer(model, self.fitted(given, model.longest))
        if self.activation:
            outputs["score"] = next(iter(outputs.values())).sigmoid()
        lines = [preview(name, tensor) for name, tensor in outputs.items()]
        first = next(iter(outputs.values()))
        if first.ndim == 2 and first.shape[1] > 1 and first.is_floating_point():
            lines.append(preview("index of the highest", first.argmax(-1)))
        yield {"outputs": {name: tensor.tolist() for name, tensor in outputs.items()}}, lines

    def fitted(self, given: str, longest: int | None) -> dict[str, Tensor]:
        """One input as a batch."""
        if isinstance(self.processor, Tokenizer):
            return self.fitted_texts((checked(given, "The text"),), longest)
        return self.encode([given])

    def fitted_texts(self, texts: tuple[str, ...], longest: int | None) -> dict[str, Tensor]:
        """A text, or a pair, is cut only where the original model would have it cut."""
        inputs = self.prepare([texts])
        count, kept = self.tokenizer.count(*texts), inputs[TOKENS].shape[1]
        if longest and kept > longest:
            raise DataError(
                f"The text has {count:,} tokens, and the file takes at most {longest:,}. Shorten it, or "
                "compress the model with a larger --seq-len."
            )
        if kept < count:
            self.on_long_text(count, kept)
        return inputs

    def on_long_text(self, count: int, kept: int) -> None:
        warn(f"A text of {count:,} tokens was cut to {kept:,}, the most that the model reads.")

    def answer(self, model: Served, inputs: dict[str, Tensor]) -> Outputs:
        if not (outputs := model(to_batch(self.model, inputs))):
            raise ModelError("The model returns no tensor, so there is nothing to show.")
        return outputs

    def first_output(self, model: Served, given: str) -> Tensor:
        return next(iter(self.answer(model, self.fitted(given, model.longest)).values())).float()

    def save_assets(self, folder: str | os.PathLike[str], small: nn.Module | None = None) -> None:
        """Write all that `load_assets` needs, and that the library needs beside the files of `small`."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            processor = self.processor.save(folder)
        except ModelError:  # a model made in Python may have no tokenizer that halka can find
            processor = None
        saved = {"version": VERSION, "processor": processor} | {n: getattr(self, n) for n in SAVED_FIELDS}
        saved |= {name: value for name in OPTIONAL_FIELDS if (value := getattr(self, name))}
        files = {TASK_FILE: saved, "config.json": self.config, GENERATION_FILE: self.generation}
        for name, content in (files | self.library_files).items():
            if content is not None:
                write_json(folder / name, content)


def has_head(classes: Sequence[str], head: str) -> bool:
    return any(head in name for name in classes)


def is_model_with(head: str, processor: type, found: ModelInputs, classes: Sequence[str]) -> bool:
    """For a task that is newer than some output folders, whose configuration then tells the class."""
    named = classes or (found.config or {}).get("architectures") or ()
    return has_head(named, head) and isinstance(found.processor, processor)
