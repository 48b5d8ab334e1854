"""A GGUF file in llama.cpp."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from halka.backends.gguf.header import Header, read_header
from halka.backends.gguf.layout import Layout, block_types
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.programs import HOW_TO_INSTALL
from halka.backends.gguf.vocabulary import Vocabulary
from halka.backends.gguf.write import header_bytes, write_gguf
from halka.backends.memory import Memory
from halka.backends.runner import Logits, ProgramRunner, Speed
from halka.calibration import Batch
from halka.errors import HalkaError
from halka.tasks.causal_lm import NEW_TOKENS, WindowScores
from halka.tasks.processors import TOKENS

MISSING = f"llama.cpp was not found. {HOW_TO_INSTALL}"


class GgufRunner(ProgramRunner):
    @cached_property
    def _header(self) -> Header:
        return read_header(self.path)

    @cached_property
    def _llama(self) -> LlamaCpp:
        if (found := LlamaCpp.find()) is None:
            raise HalkaError(f"GGUF files run in llama.cpp. {MISSING}")
        return found

    @property
    def _threads(self) -> int:
        return self.threads or torch.get_num_threads()

    @property
    def longest(self) -> int:
        return self._header.context

    @property
    def vocabulary(self) -> int:
        return self._header.vocabulary

    def score(self, windows: Sequence[Tensor], reference: Logits | None) -> WindowScores:
        return self._llama.compare(self.path, windows, reference, self._threads)

    def speed(self, prompt_tokens: int) -> Speed:
        lengths = min(prompt_tokens, self.longest), min(NEW_TOKENS, self.longest)
        return self._llama.speed(self.path, self._threads, *lengths)

    def memory(self, batch: Batch) -> Memory | None:
        found = self.speed(batch.tensors[TOKENS].shape[1])
        return Memory(found.peak_bytes, found.working_bytes) if found.working_bytes else None

    def complete(self, text: str, tokens: int) -> str:
        return self._llama.generate(self.path, text, tokens, self._threads)

    def sample(self, text: str, count: int, tokens: int) -> list[str]:
        return self._llama.sample(self.path, text, count, min(tokens, self.longest), self._threads)


class Unwritten(GgufRunner):
    """Its size is known beforehand, so the file is written only if it is to run."""

    def __init__(
        self, path: Path, threads: int | None, layout: Layout, vocabulary: Vocabulary | None, title: str
    ) -> None:
        super().__init__(path, threads)
        self._parts = layout, vocabulary, title

    @cached_property
    def bytes(self) -> int:
        layout = self._parts[0]
        return header_bytes(*self._parts) + layout.footprint.total(block_types(layout.decoder))

    @cached_property
    def _header(self) -> Header:
        write_gguf(self.path, *self._parts)
        return read_header(self.path)
