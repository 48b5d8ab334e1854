"""`Backend`: one runtime. A new one is a package with a subclass of it, and a line in `table.py`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import nn

from halka.backends.runner import Graphs, LibraryRunner, Runner
from halka.backends.timing import Timings
from halka.backends.verify import verify
from halka.calibration import Batch, Forward
from halka.decoders import Decoder
from halka.files import staged_file
from halka.layers.source import source_of
from halka.numerics import Format
from halka.spec import Target
from halka.tasks import Task
from halka.tasks.processors import Tokenizer
from halka.tasks.task import MAIN


@dataclass(frozen=True)
class ExportInfo:
    files: list[Path]
    error: float  # the largest relative difference between an output of the file and of the model
    notes: list[str]
    operators: dict[str, int]  # what the runtime runs, after its own fusions


class Storage(NamedTuple):
    """A layer's bytes in a file."""

    for_a_weight: float
    resident: float  # for a weight, in memory at the peak
    for_an_output: float
    fixed: float = 0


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
    bounded: whether its files have an `Extent`.
    kv_cache: whether a language model's file can have one.
    predicts_time: whether it has `timings` and `storage`, the cost model that a search for speed needs.
    process_seconds: that measuring a file's memory takes, whatever its size.
    """

    target: Target
    usage: str
    eager = program = bounded = kv_cache = False
    predicts_time = True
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

    def start(self, threads: int) -> int:
        """Returns the threads that it can have. Raises HalkaError if it is missing, or does not work."""
        return threads

    def accept(self, task: Task) -> None:  # noqa: B027
        """Refuse at once a model that it cannot hold, and fit the task's inputs to what its files take."""

    @abstractmethod
    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        """One graph's file, once it has been run and has answered like `model`. Raises ExportError."""

    @abstractmethod
    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> Runner: ...

    def path_in(self, folder: Path, graph: str = MAIN) -> Path:
        path = folder / self.target.file_name
        return path if graph == MAIN else path.with_stem(graph)

    def names_in(self, graph: str) -> list[str]:
        """Of the files that it always writes for a graph."""
        return [self.path_in(Path(), graph).name]

    def export(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> ExportInfo:
        """A file for each of the task's graphs."""
        examples, found = task.examples(model, example), []
        originals = task.graphs(options.original) if options.original is not None else {}
        for name, graph in task.graphs(model).items():
            path = self.path_in(folder, name)
            write = self._write_back if path.suffix in source_of(graph).writes else self.write
            found.append(write(graph, path, examples[name], replace(options, original=originals.get(name))))
        return ExportInfo(
            [file for each in found for file in each.files],
            max(each.error for each in found),
            [note for each in found for note in each.notes],
            dict(sum((Counter(each.operators) for each in found), Counter[str]())),
        )

    def export_reference(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> Callable[[], Runner]:
        """A model that is only measured beside the result. Returns a function that opens it."""
        self.export(task, model, folder, example, options)
        return partial(self.open, task, folder, options.threads, options.original)

    def open(self, task: Task, folder: Path, threads: int | None, original: nn.Module | None) -> Runner:
        originals = task.graphs(original) if original is not None else {}
        runners = {
            name: self.load(self.path_in(folder, name), threads, originals.get(name))
            for name in task.graph_names
        }
        libraries = {name: each for name, each in runners.items() if isinstance(each, LibraryRunner)}
        return Graphs(task, libraries) if libraries else runners[MAIN]

    def timings(self, machine: str, threads: int) -> Timings:
        """`machine` is whatever tells this computer from another that shares the cache."""
        raise NotImplementedError

    def storage(self, grid: Format, role: str, activations: str | None, columns: int) -> Storage:
        raise NotImplementedError

    def _write_back(self, model: nn.Module, path: Path, example: Batch, options: ExportOptions) -> ExportInfo:
        """By the model's source, with the same check."""
        with staged_file(path) as scratch:
            source_of(model).write(model, scratch)
            runner = self.load(scratch, options.threads, options.original)
            assert isinstance(runner, LibraryRunner)
            error = verify(self.label, lambda inputs: runner(Batch(inputs)), model, [example.inputs])
            files = [path.with_name(file.name) for file in runner.files]
        return ExportInfo(files, error, [], {})


class BlockBackend(Backend):
    """One whose target has `only_blocks`. A file's size is known exactly before its weights are."""

    @abstractmethod
    def layer_bytes(self, decoder: Decoder, layer: str, kind: str | None) -> int:
        """What one of `decoder.matrices` adds to the file in a block type, or in float."""

    @abstractmethod
    def file_bytes(self, decoder: Decoder, types: Mapping[str, str], options: ExportOptions) -> int: ...

    @abstractmethod
    def metadata(self, decoder: Decoder, options: ExportOptions) -> object:
        """What the file holds beside the weights and the configuration, such as the tokenizer."""
