"""What the report and the search ask of a runtime. GGUF has a path of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halka.backends.memory import Memory
from halka.backends.timing import Timings
from halka.calibration import Batch
from halka.numerics import Format
from halka.spec import Target

OTHER = "(other)"  # in a profile, the key of the time that belongs to no layer

InputShapes = dict[str, list[int | str]]


@dataclass(frozen=True)
class ExportInfo:
    files: list[Path]
    error: float  # the largest relative difference between an output of the file and of the model
    notes: list[str]
    operators: dict[str, int]  # what the runtime runs, after its own fusions


class LayerRun(NamedTuple):
    ms: float
    outputs: int  # the values that it gives in the file, which may be fewer than in the model; 0 if unknown


class Storage(NamedTuple):
    """A layer's bytes in a file."""

    for_a_weight: float
    resident: float  # for a weight, in memory at the peak
    for_an_output: float
    fixed: float = 0


class Preparation(NamedTuple):
    """Python that makes a model's inputs, as NumPy arrays."""

    imports: list[str]
    lines: list[str]
    inputs: dict[str, str]  # an expression for each
    tokens: bool = False  # whether all are int64


class Extent(NamedTuple):
    """The inputs that a file must take, for a runtime that sets memory aside for the largest."""

    rows: int | None = None
    length: int | None = None
    seen: Mapping[tuple[str, int], Collection[int]] = {}  # the data's sizes, by input and dimension


OWN_INPUTS = "# Put your own inputs here, preprocessed as for the original model."


@dataclass(eq=False)
class Runner(ABC):
    """An exported file. It is read when it is first needed, and stays in memory as long as this does."""

    path: Path
    threads: int | None

    @property
    def files(self) -> list[Path]:
        """All that count toward its size."""
        return [self.path]

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Of the inputs, if the file says."""
        return {}

    @property
    def longest(self) -> int | None:
        """The most tokens that it takes, if that is fewer than the model may."""
        return None

    @property
    def notes(self) -> list[str]:
        return []

    @abstractmethod
    def shapes(self, example: Batch) -> InputShapes:
        """Of the inputs. An axis that may change has a name, and that of the samples is "batch"."""

    @abstractmethod
    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """The outputs by name."""

    @abstractmethod
    def timed(self, batch: Batch) -> Callable[[], object]:
        """One call, with nothing left to convert."""

    def timed_step(self, batch: Batch) -> Callable[[], object] | None:
        """For a file with a KV cache: the batch's last token alone, after those before it."""
        return None

    @abstractmethod
    def memory(self, batch: Batch) -> Memory | None:
        """Of a new process that opens the file and runs it; None if that is not known."""

    @abstractmethod
    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        """The time of each of `layers` that runs in one call, and the rest as `OTHER`."""

    @abstractmethod
    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> str:
        """Python that runs the file from its folder, on `prepared` inputs if it takes them or else on some
        like `batch`. The lines of `ending` find the first output as `output`.
        """


class Backend(ABC):
    """`architecture` is always the model that was compressed, for files that hold no code of their own."""

    target: Target
    usage: str  # Python that opens any of its files
    eager = False  # whether it is PyTorch itself
    bounded = False  # whether its files have an `Extent`
    process_seconds = 0.0  # that measuring a file's memory takes, whatever its size

    @property
    def file_name(self) -> str:
        return self.target.file_name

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

    def start(self, threads: int) -> int:
        """Returns the threads that it can have. Raises HalkaError if it is missing, or does not work."""
        return threads

    @abstractmethod
    def export(
        self, model: nn.Module, path: Path, example: Batch, architecture: nn.Module, extent: Extent
    ) -> ExportInfo:
        """Write the file, once it has been run and has answered like `model`. Raises ExportError."""

    @abstractmethod
    def open(self, path: Path, threads: int | None, architecture: nn.Module | None = None) -> Runner: ...

    @abstractmethod
    def timings(self, machine: str, threads: int) -> Timings:
        """`machine` is whatever tells this computer from another that shares the cache."""

    @abstractmethod
    def storage(self, grid: Format, role: str, activations: str | None, columns: int) -> Storage: ...


def owner_of(path: str, layers: Collection[str]) -> str:
    """In a profile: the layer itself, or the module that it was made plain from."""
    while path not in layers:
        if not (path := path.rpartition(".")[0]):
            return OTHER
    return path


def torch_inputs(batch: Batch, prepared: Preparation | None) -> Preparation:
    """As tensors: the `prepared` inputs if the model takes them, or else some like `batch`."""
    if prepared is not None and batch.tensors.keys() <= prepared.inputs.keys():
        return prepared._replace(inputs={key: f"torch.as_tensor({x})" for key, x in prepared.inputs.items()})
    ones = {name: f"torch.ones({tuple(x.shape)}, dtype={x.dtype})" for name, x in batch.tensors.items()}
    return Preparation([], [OWN_INPUTS], ones)


def script(imports: list[str], body: list[str]) -> str:
    numpy = ["import numpy as np"] * any("np." in line for line in body)
    return "\n".join([*numpy, *imports, "", *body]) + "\n"
