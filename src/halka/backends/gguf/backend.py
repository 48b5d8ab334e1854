"""The backend for llama.cpp."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka.backends.backend import BlockBackend, ExportInfo, ExportOptions, Sampler
from halka.backends.gguf.arrange import arrange, paddings
from halka.backends.gguf.families import check_family
from halka.backends.gguf.layout import Layout, block_types
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.mixes import mix_types
from halka.backends.gguf.runner import MISSING, GgufRunner, Unwritten
from halka.backends.gguf.template import Template
from halka.backends.gguf.timing import measure_products
from halka.backends.gguf.verify import run_beside, verify_gguf
from halka.backends.gguf.vocabulary import Vocabulary, vocabulary_of
from halka.backends.gguf.write import header_bytes, write_gguf
from halka.backends.runner import Runner
from halka.backends.timing import Timings
from halka.calibration import Batch, to_batch
from halka.calibration.windows import windows_of
from halka.decoders import Decoder
from halka.errors import ExportError, ModelError, require
from halka.files import staged_file
from halka.quantization.decoder.footprint import Footprint, Types
from halka.quantization.decoder.run import Solver
from halka.scratch import scratch_folder
from halka.spec import QuantizeStep, Target
from halka.tasks import Task
from halka.tasks.decoders import with_literal_tokenizer
from halka.tasks.processors import Tokenizer, load_tokenizer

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
    blockwise=True,
)
_USAGE = f"""# to chat, with a model that has a chat template
llama-cli -m {TARGET.file_name}

# to continue a text, with any model
llama-completion -m {TARGET.file_name} -no-cnv -n 32 -p "Once upon a time"

# or with Ollama
echo "FROM ./{TARGET.file_name}" > Modelfile && ollama create small && ollama run small
"""
_TO_SAMPLE = QuantizeStep(weights="q4_0")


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
        return None if LlamaCpp.find() else MISSING

    def start(self, threads: int) -> int:
        require("gguf", "gguf")
        return threads

    def with_template(self, path: Path) -> "GgufBackend":
        return _Templated(Template(path))

    def check_class(self, name: str, settings: dict[str, Any]) -> None:
        check_family(name, settings)

    def accept(self, task: Task) -> None:
        config = getattr(task.model, "config", None)
        self.check_class(type(task.model).__name__, config.to_dict() if hasattr(config, "to_dict") else {})  # type: ignore[union-attr]
        decoder = Decoder(task.model)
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
        self._check(decoder, processor.tokenizer)
        processor.max_length = min(processor.max_length, self.longest(decoder))

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        """`error` is the KL divergence of llama.cpp's predictions from the module's; NaN without it."""
        layout = self.layout(decoder := Decoder(model, options.device))
        batches = [] if example is None else [to_batch(model, example, options.forward)]
        windows, tokenizer = windows_of(batches, decoder), _tokenizer(decoder, options)
        threads = options.threads or torch.get_num_threads()
        with staged_file(path) as scratch, torch.no_grad():
            write_gguf(scratch, layout, self._vocabulary(decoder, tokenizer), options.title)
            verdict = verify_gguf(scratch, layout, tokenizer, windows, LlamaCpp.find(), threads)
        return ExportInfo([path], verdict.kl, verdict.notes + layout.notes, {})

    def export_reference(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> Callable[[], Runner]:
        runner = self._unwritten(Decoder(model), folder, options)
        return lambda: runner

    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> GgufRunner:
        return GgufRunner(path, threads)

    def timings(self, machine: str, threads: int) -> Timings:
        llama = LlamaCpp.find()
        assert llama is not None
        identity = TARGET.name, llama.version, str(llama.folder), machine, threads
        return Timings(identity, lambda product: product, partial(measure_products, llama, threads))

    def layouts(self, decoder: Decoder) -> Iterator[Layout]:
        """With ever more padding."""
        return (arrange(decoder, pad) for pad in paddings(decoder))

    def layout(self, decoder: Decoder) -> Layout:
        """The first in which the decoder's own types fit."""
        types = block_types(decoder)
        fitting = (layout for layout in self.layouts(decoder) if layout.footprint.takes(types))
        return next(fitting, None) or next(self.layouts(decoder))

    def footprints(self, decoder: Decoder) -> list[Footprint]:
        return [layout.footprint for layout in self.layouts(decoder)]

    def footprint(self, decoder: Decoder) -> Footprint:
        return self.layout(decoder).footprint

    def longest(self, decoder: Decoder) -> int:
        return min(decoder.context, next(self.layouts(decoder)).context)

    def mix_types(self, decoder: Decoder, name: str) -> Types:
        """llama-quantize gives narrow rows 4 bits or more. Its lower mixes get padding if that is smaller."""
        layouts = islice(self.layouts(decoder), None if name.startswith(("iq", "q2")) else 1)
        choices = ((layout.footprint, mix_types(layout, name)) for layout in layouts)
        return min(choices, key=lambda each: each[0].total(each[1]))[1]

    def header_bytes(self, decoder: Decoder, options: ExportOptions) -> int:
        vocabulary = self._vocabulary(decoder, _tokenizer(decoder, options))
        return header_bytes(next(self.layouts(decoder)), vocabulary, options.title)

    def metadata(self, decoder: Decoder, options: ExportOptions) -> object:
        vocabulary = self._vocabulary(decoder, _tokenizer(decoder, options))
        return options.title, vocabulary and vars(vocabulary), next(self.layouts(decoder)).metadata

    @contextmanager
    def sampling(self, decoder: Decoder, options: ExportOptions) -> Iterator[Sampler]:
        with scratch_folder() as scratch:
            rounded = Solver(
                decoder, None, _TO_SAMPLE, TARGET, self.footprints(decoder), scratch, 0
            ).by_recipe()
            yield self._unwritten(Decoder(rounded), scratch, options).sample

    def _unwritten(self, decoder: Decoder, folder: Path, options: ExportOptions) -> Unwritten:
        vocabulary = self._vocabulary(decoder, _tokenizer(decoder, options))
        return Unwritten(
            self.path_in(folder), options.threads, self.layout(decoder), vocabulary, options.title
        )

    def _check(self, decoder: Decoder, tokenizer: Any) -> None:
        self._vocabulary(decoder, tokenizer)

    def _vocabulary(self, decoder: Decoder, tokenizer: Any) -> Vocabulary | None:
        return vocabulary_of(tokenizer, decoder)


class _Templated(GgufBackend):
    """For one model, which it must `accept` first. The template stands for its family and vocabulary."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def check_class(self, name: str, settings: dict[str, Any]) -> None:
        """Any will do."""

    def layouts(self, decoder: Decoder) -> Iterator[Layout]:
        yield replace(self._matched, decoder=decoder)

    def _check(self, decoder: Decoder, tokenizer: Any) -> None:
        self._matched = self._template.layout(decoder)
        if llama := LlamaCpp.find():
            try:
                with torch.no_grad():
                    run_beside(
                        self._template.parts[0], decoder, tokenizer, [], llama, torch.get_num_threads()
                    )
            except ExportError as error:
                raise ModelError(f"The template does not work as this model. {error}") from error

    def _vocabulary(self, decoder: Decoder, tokenizer: Any) -> None:
        return None


def _tokenizer(decoder: Decoder, options: ExportOptions) -> Any:
    """By default, that of the place which the model was loaded from."""
    given = options.tokenizer() if options.tokenizer else decoder.config.name_or_path
    if isinstance(given, str) and not given:
        raise ExportError("A GGUF file holds its tokenizer, and this model names none. Pass tokenizer=.")
    if isinstance(given, str | os.PathLike):
        return load_tokenizer(os.path.expanduser(given), literal=True)
    return given
