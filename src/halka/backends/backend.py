"""`Backend`: one runtime. A new one is a package with a subclass of it, and a line in `table.py`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from halka.backends.encoder_decoder import EncoderDecoderRunner
from halka.backends.inventory import Inventory
from halka.backends.runner import Runner
from halka.backends.timing import Timings
from halka.calibration import Batch, Forward
from halka.decoders import Decoder
from halka.errors import ExportError, RecipeError
from halka.graph.kv_cache import generates, is_encoder_decoder
from halka.lifting import OnnxModel
from halka.numerics import Format
from halka.quantization.decoder.footprint import Footprint, Types
from halka.spec import Target
from halka.tasks import Task
from halka.tasks.processors import Tokenizer

Sampler = Callable[[str, int, int], list[str]]  # (prompt, texts, the most tokens of each) -> those texts


@dataclass(frozen=True)
class ExportInfo:
    files: list[Path]
    error: float  # the largest relative difference between an output of the file and of the model
    notes: list[str]
    operators: dict[str, int]  # what the runtime runs, after its own fusions
    facts: Sequence[str] = ()  # for the report's notes, and no cause for a warning


def _together(parts: Sequence[ExportInfo]) -> ExportInfo:
    return ExportInfo(
        [file for each in parts for file in each.files],
        max(each.error for each in parts),
        list(dict.fromkeys(note for each in parts for note in each.notes)),
        dict(sum((Counter(each.operators) for each in parts), Counter[str]())),
    )


class Storage(NamedTuple):
    """A layer's bytes in a file."""

    for_a_weight: float
    resident: float  # for a weight, in memory at the peak
    for_an_output: float
    fixed: float = 0


class Optimum(NamedTuple):
    """Its classes for one runtime."""

    module: str
    prefix: str  # of their names
    arguments: Mapping[str, Any] = {}  # with which they compute as halka measured


class Extent(NamedTuple):
    """The inputs that a file must take, for a runtime that sets memory aside for the largest."""

    rows: int | None = None
    length: int | None = None
    seen: Mapping[tuple[str, int], Collection[int]] = {}  # the data's sizes, by input and dimension


@dataclass(frozen=True)
class ExportOptions:
    """What a backend may need beside the model. Each reads its own."""

    original: nn.Module | None = None  # the model that was compressed, for files that hold no code
    extent: Extent = field(default_factory=Extent)
    forward: Forward | None = None
    cache: bool | None = None  # whether to write a KV cache; by default, if the weights are in block types
    title: str = ""
    tokenizer: Callable[[], Any] | None = None  # for a file that holds its own
    threads: int | None = None
    device: torch.device | None = None  # on which a language model's file is checked

    @classmethod
    def of(cls, task: Task, threads: int, extent: Extent | None = None) -> Self:
        processor = task.processor
        tokenizer = (lambda: processor.tokenizer) if isinstance(processor, Tokenizer) else None
        return cls(task.model, extent or Extent(), title=task.name, tokenizer=tokenizer, threads=threads)


class Backend(ABC):
    """Attributes:
    usage: how any of its files is opened.
    eager: whether it is PyTorch itself.
    program: whether its runners are `ProgramRunner`s.
    bounded: whether its files are for certain sizes, so that it needs the data's in `Extent.seen`.
    kv_cache: whether a language model's file can have one.
    standalone: whether a file works without its folder.
    takes_onnx: whether it writes a model that came from an ONNX file.
    halves: the names of an encoder's file and its decoder's, if it traces models with their KV cache.
    predicts_time: whether it has `timings` and `storage`, the cost model that a search for speed needs.
    process_seconds: that measuring a file's memory takes, whatever its size.
    """

    target: Target
    usage: str
    eager = program = bounded = kv_cache = takes_onnx = False
    halves: tuple[str, ...] = ()
    optimum: Optimum | None = None
    predicts_time = standalone = True
    process_seconds = 0.0

    @property
    @abstractmethod
    def label(self) -> str:
        """Its name and version."""

    @property
    @abstractmethod
    def versions(self) -> dict[str, str]:
        """Of its libraries."""

    @property
    def handicap(self) -> str | None:
        """Why times taken here would say nothing about the files, if so."""
        return None

    @property
    def missing(self) -> str | None:
        """For a program that is not installed: how to get it. Its files are then written unverified."""
        return None

    @property
    def unknown_memory(self) -> str | None:
        """Why a file's memory cannot be measured here, if so."""
        return self.missing

    def start(self, threads: int) -> int:
        """Returns the threads that it can have. Raises HalkaError if it is missing, or does not work."""
        return threads

    def check_source(self, model: nn.Module) -> None:
        if isinstance(model, OnnxModel) and not self.takes_onnx:
            raise ExportError(
                f"The target {self.target.name} starts from a PyTorch model. An ONNX file can be "
                "compressed for the targets onnx, openvino and litert."
            )

    def with_template(self, path: Path) -> "Backend":
        """One that takes the layout of its files from this one."""
        raise RecipeError(f"A template is a GGUF file, for the target gguf and not {self.target.name}.")

    def check_class(self, name: str, settings: dict[str, Any]) -> None:  # noqa: B027
        """Refuse a language model by its class and its settings, before its weights are fetched."""

    def footprints(self, decoder: Decoder) -> list[Footprint]:
        """The ways in which a language model can lie in its files. The first has no padding."""
        return [Footprint.of_module(decoder)]

    def longest(self, decoder: Decoder) -> int:
        """The most tokens that a language model's file takes."""
        return decoder.context

    def accept(self, task: Task) -> None:  # noqa: B027
        """Refuse at once a model that it cannot hold, and fit the task's inputs to what its files take."""

    @abstractmethod
    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        """One graph's file, once it has been run and has answered like `model`. Raises ExportError."""

    @abstractmethod
    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> Runner: ...

    def write_generating(self, model: nn.Module, folder: Path, example: Batch) -> list[ExportInfo]:
        """If it has `halves`: a decoder with its KV cache, and its encoder if it has one."""
        raise NotImplementedError

    def settings_for(self, folder: Path, model: nn.Module) -> dict[str, Any]:
        """The entries of config.json to replace, for a library to call the folder's files rightly."""
        return {}

    def path_in(self, folder: Path) -> Path:
        """Of a model that is one file."""
        return folder / self.target.file_name

    def paths_in(self, folder: Path) -> list[Path]:
        """Of the one file or the two halves that a folder holds, if it holds any."""
        choices = [self.path_in(folder)], [folder / name for name in self.halves]
        return next((paths for paths in choices if paths and all(path.is_file() for path in paths)), [])

    def names_for(self, task: Task | None) -> list[str]:
        """Of the files that it may write for a task, or for any."""
        in_halves = task is not None and is_encoder_decoder(task.model)
        return [self.path_in(Path()).name, *(self.halves if in_halves else ())]

    def export(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> ExportInfo:
        """A model that generates gets a KV cache, if the runtime has one and its code can be traced so."""
        path, notes = self.path_in(folder), []
        if self.halves and task.generates_from(example) and generates(model):
            try:
                return _together(self.write_generating(model, folder, example))
            except ExportError as error:
                notes.append(f"The file has no KV cache, so each new token runs the whole model. {error}")
                options = replace(options, cache=False)
        info = self.write(model, path, example, options)
        return replace(info, notes=[*notes, *info.notes])

    def export_reference(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> Callable[[], Runner]:
        """A model that is only measured beside the result. Returns a function that opens it."""
        self.export(task, model, folder, example, options)
        return partial(self.open, folder, options.threads, options.original)

    def open(self, folder: Path, threads: int | None, original: nn.Module | None) -> Runner:
        paths = self.paths_in(folder) or [self.path_in(folder)]
        runners: list[Any] = [self.load(path, threads, original) for path in paths]
        if isinstance(original, OnnxModel):
            runners[0].held = original.lifted.held
        return EncoderDecoderRunner(*runners) if len(runners) > 1 else runners[0]

    def timings(self, machine: str, threads: int) -> Timings:
        """`machine` is whatever tells this computer from another that shares the cache."""
        raise NotImplementedError

    def storage(self, grid: Format, role: str, activations: str | None, columns: int) -> Storage:
        raise NotImplementedError


class IntegerBackend(Backend):
    """One for microcontrollers. Its files take one sample, and their shapes give their costs exactly."""

    bounded = takes_onnx = True
    predicts_time = False

    @abstractmethod
    def check(self, model: nn.Module, example: Batch) -> None:
        """Refuse a float model that its files cannot hold."""

    @abstractmethod
    def inventory(self, model: nn.Module, example: Batch) -> Inventory:
        """Of a float model, once it is quantized."""


class BlockBackend(Backend):
    """One whose files mix block types. A file's size is known exactly before its weights are."""

    @abstractmethod
    def footprint(self, decoder: Decoder) -> Footprint:
        """That of a decoder which has its types."""

    @abstractmethod
    def header_bytes(self, decoder: Decoder, options: ExportOptions) -> int:
        """What a file has beside its tensors."""

    @abstractmethod
    def metadata(self, decoder: Decoder, options: ExportOptions) -> object:
        """What the file holds beside the weights, such as the tokenizer."""

    @abstractmethod
    def mix_types(self, decoder: Decoder, name: str) -> Types:
        """Those that the runtime's own quantizer gives under the name of a mix."""

    @abstractmethod
    def sampling(self, decoder: Decoder, options: ExportOptions) -> AbstractContextManager[Sampler]:
        """Lets a float model write texts in the runtime, from a plainly rounded file."""
