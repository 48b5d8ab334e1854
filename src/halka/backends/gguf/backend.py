"""The backend for llama.cpp."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halka.backends.backend import BlockBackend, ExportInfo, ExportOptions
from halka.backends.gguf.header import Header, read_header
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.programs import HOW_TO_INSTALL
from halka.backends.gguf.settings import check_decoder
from halka.backends.gguf.tensors import block_stores, tensor_bytes
from halka.backends.gguf.verify import verify_gguf
from halka.backends.gguf.vocabulary import Vocabulary, vocabulary_of
from halka.backends.gguf.write import file_bytes, write_gguf
from halka.backends.memory import Memory
from halka.backends.runner import Logits, ProgramRunner, Runner, Speed
from halka.calibration import Batch, to_batch
from halka.calibration.windows import windows_of
from halka.decoders import Decoder
from halka.errors import ExportError, HalkaError, ModelError
from halka.files import staged_file
from halka.spec import Target
from halka.tasks import Task
from halka.tasks.causal_lm import NEW_TOKENS, WindowScores
from halka.tasks.decoders import with_literal_tokenizer
from halka.tasks.processors import TOKENS, Tokenizer, load_tokenizer

TARGET = Target(
    name="gguf",
    kernels="llama.cpp",
    file_name="model.gguf",
    default_recipe="q8_0",
    # K-quants need multiples of 256, which is too coarse a step for a narrow layer.
    width_multiple=lambda width: 256 if width >= 2048 and width % 256 == 0 else 32,
    last_resorts=("fp16",),
    zeros_notice="llama.cpp stores and multiplies zeros like any other weight.",
    uniform=True,
    only_blocks=True,
)
_USAGE = f"""llama-cli -m {TARGET.file_name}

# or with Ollama
echo "FROM ./{TARGET.file_name}" > Modelfile && ollama create small && ollama run small
"""
_MISSING = f"llama.cpp was not found. {HOW_TO_INSTALL}"


class GgufRunner(ProgramRunner):
    @cached_property
    def _header(self) -> Header:
        return read_header(self.path)

    @cached_property
    def _llama(self) -> LlamaCpp:
        if (found := LlamaCpp.find()) is None:
            raise HalkaError(f"GGUF files run in llama.cpp. {_MISSING}")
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
        return Memory(found.peak_bytes or 0, found.working_bytes) if found.working_bytes else None

    def complete(self, text: str, tokens: int) -> str:
        return self._llama.generate(self.path, text, tokens, self._threads)


class _Reference(GgufRunner):
    """Its size is known beforehand, so the file is written only if it is to run."""

    def __init__(self, path: Path, decoder: Decoder, options: ExportOptions) -> None:
        super().__init__(path, options.threads)
        self._decoder, self._vocabulary, self._title = decoder, _vocabulary(decoder, options), options.title

    @cached_property
    def bytes(self) -> int:
        types = {name: store.kind.name for name, store in block_stores(self._decoder).items()}
        return file_bytes(self._decoder, self._vocabulary, self._title, types)

    @cached_property
    def _header(self) -> Header:
        write_gguf(self.path, self._decoder, self._vocabulary, self._title)
        return read_header(self.path)


class GgufBackend(BlockBackend):
    target, usage, program, kv_cache, predicts_time = TARGET, _USAGE, True, True, False

    @property
    def label(self) -> str:
        return " ".join([TARGET.kernels, *self.versions.values()])

    @property
    def versions(self) -> dict[str, str]:
        return {"llama.cpp": llama.version} if (llama := LlamaCpp.find()) else {}

    @property
    def missing(self) -> str | None:
        return None if LlamaCpp.find() else _MISSING

    def accept(self, task: Task) -> None:
        check_decoder(decoder := Decoder(task.model))
        if not isinstance(processor := task.processor, Tokenizer):
            raise ModelError(
                f"A GGUF file holds its tokenizer, so have {task.name} return (model, tokenizer)."
            )
        if processor.source == "":
            raise ModelError(
                "A GGUF file holds its tokenizer, and this model names none. Save both to a folder and pass "
                "that, or use halka.quantize and then halka.export with tokenizer=."
            )
        with_literal_tokenizer(task)
        processor.max_length = min(processor.max_length, decoder.context)
        vocabulary_of(processor.tokenizer, decoder)

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        """`error` is the KL divergence of llama.cpp's predictions from the module's; NaN without it."""
        decoder = Decoder(model)
        batches = [] if example is None else [to_batch(model, example, options.forward)]
        windows, tokenizer = windows_of(batches, decoder), _tokenizer(decoder, options)
        threads = options.threads or torch.get_num_threads()
        with staged_file(path) as scratch, torch.no_grad():
            notes = write_gguf(scratch, decoder, vocabulary_of(tokenizer, decoder), options.title)
            verdict = verify_gguf(scratch, decoder, tokenizer, windows, LlamaCpp.find(), threads)
        return ExportInfo(
            [path], math.nan if verdict.kl is None else verdict.kl, [*verdict.notes, *notes], {}
        )

    def export_reference(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> Callable[[], Runner]:
        runner = _Reference(self.path_in(folder), Decoder(model), options)
        return lambda: runner

    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> GgufRunner:
        return GgufRunner(path, threads)

    def layer_bytes(self, decoder: Decoder, layer: str, kind: str | None) -> int:
        return tensor_bytes(decoder, layer, kind)

    def file_bytes(self, decoder: Decoder, types: Mapping[str, str], options: ExportOptions) -> int:
        return file_bytes(decoder, _vocabulary(decoder, options), options.title, types)

    def metadata(self, decoder: Decoder, options: ExportOptions) -> object:
        return options.title, vars(_vocabulary(decoder, options))


def _tokenizer(decoder: Decoder, options: ExportOptions) -> Any:
    """By default, that of the place which the model was loaded from."""
    given = options.tokenizer() if options.tokenizer else decoder.config.name_or_path
    if isinstance(given, str) and not given:
        raise ExportError("A GGUF file holds its tokenizer, and this model names none. Pass tokenizer=.")
    if isinstance(given, str | os.PathLike):
        return load_tokenizer(os.path.expanduser(given), literal=True)
    return given


def _vocabulary(decoder: Decoder, options: ExportOptions) -> Vocabulary:
    return vocabulary_of(_tokenizer(decoder, options), decoder)
