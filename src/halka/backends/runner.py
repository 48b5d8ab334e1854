"""An exported file in its runtime, which is a library in this process or a program of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from halka.backends.memory import Memory
from halka.backends.usage import Preparation
from halka.calibration import Batch
from halka.calibration.calling import Outputs
from halka.graph.kv_cache import MASK, TOKENS, Step
from halka.lifting.held import Held
from halka.memory import release_memory
from halka.tasks.causal_lm import WindowScores

OTHER = "(other)"  # in a profile, the key of the time that belongs to no layer
SHORTEST_WINDOW = 3  # in which a program scores one token

InputShapes = dict[str, list[int | str]]
LIKE_UNCACHED: InputShapes = {name: ["batch", "sequence"] for name in (TOKENS, MASK)}  # of a decoder
Logits = Callable[[Sequence[Tensor], int], Iterable[Tensor]]  # as `predictions`


class LayerRun(NamedTuple):
    ms: float
    outputs: int  # the values that it gives in the file, which may be fewer than in the model; 0 if unknown


class Speed(NamedTuple):
    """One run of a program: tokens a second, and its bytes of memory where they are known."""

    prompt: float
    generation: float
    peak_bytes: int | None
    working_bytes: int | None


@dataclass(eq=False)
class Runner(ABC):
    """The file is read when it is first needed, into the cached property `opened`."""

    path: Path
    threads: int | None

    @property
    def files(self) -> list[Path]:
        """All that count toward its size."""
        return [self.path]

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def longest(self) -> int | None:
        """The most tokens that it takes, if that is fewer than the model may."""
        return None

    @property
    def multiplications(self) -> int | None:
        """For one sample, if they stand for its time. It is then not timed."""
        return None

    @property
    def notes(self) -> list[str]:
        return []

    def close(self) -> None:
        """Let go of the file's memory. It is read again if it is needed."""
        for name in ("opened", "holding"):
            vars(self).pop(name, None)
        release_memory()

    @abstractmethod
    def memory(self, batch: Batch) -> Memory | None:
        """Of a new process that opens the file and runs it; None if that is not known."""

    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        """The time of each of `layers` that runs in one call, and the rest as `OTHER`. Empty if unknown."""
        return {}


class LibraryRunner(Runner):
    """It takes and gives tensors. With `held` values, its answers are those of a copy that takes them."""

    held: Held | None = None

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Of the inputs, if the file says."""
        return {}

    @property
    def caches(self) -> bool:
        """Whether it has a KV cache."""
        return False

    @property
    def longest_answer(self) -> int | None:
        """The most tokens that an encoder-decoder's decoder takes, if that is fewer than the model's may."""
        return None

    @abstractmethod
    def shapes(self, example: Batch) -> InputShapes:
        """Of the inputs. An axis that may change has a name, and that of the samples is "batch"."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Outputs: ...

    @abstractmethod
    def timed(self, batch: Batch) -> Callable[[], object]:
        """One call, with nothing left to convert."""

    def timed_step(self, batch: Batch) -> Callable[[], object] | None:
        """For a file with a KV cache: the batch's last token alone, after those before it."""
        return None

    def steps(self, batch: Batch) -> Step | None:
        """For a file with a KV cache: a generation, of whose batch the decoder's tokens are not read."""
        return None

    @abstractmethod
    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> str | None:
        """Python that runs the file from its folder, on `prepared` inputs if it takes them or else on some
        like `batch`. The lines of `ending` find the first output as `output`. None if it takes a library.
        """


class ProgramRunner(Runner):
    """A language model whose runtime gives no tensors, and so scores and times it by itself."""

    device = torch.device("cpu")  # for one that is built on PyTorch

    @property
    @abstractmethod
    def vocabulary(self) -> int: ...

    @abstractmethod
    def score(self, windows: Sequence[Tensor], reference: Logits | None) -> WindowScores:
        """On the second half of each window. All have one length."""

    @abstractmethod
    def speed(self, prompt_tokens: int) -> Speed: ...

    @abstractmethod
    def complete(self, text: str, tokens: int) -> str:
        """The greedy continuation."""


def owner_of(path: str, layers: Collection[str]) -> str:
    """In a profile: the layer itself, or the module that it was made plain from."""
    while path not in layers:
        if not (path := path.rpartition(".")[0]):
            return OTHER
    return path
