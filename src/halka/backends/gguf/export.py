"""Exporting a module as it is: write the file, and check it before letting it stand."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halka.backends.backend import ExportInfo
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.verify import verify_gguf
from halka.backends.gguf.vocabulary import vocabulary_of
from halka.backends.gguf.write import write_gguf
from halka.decoders import Decoder
from halka.files import staged_file


def export_gguf(
    decoder: Decoder, path: Path, tokenizer: Any, windows: Sequence[Tensor], name: str
) -> ExportInfo:
    """`error` is the KL divergence of llama.cpp's predictions from the module's; NaN without llama.cpp."""
    with staged_file(path) as scratch, torch.no_grad():
        notes = write_gguf(scratch, decoder, vocabulary_of(tokenizer, decoder), name)
        verdict = verify_gguf(scratch, decoder, tokenizer, windows, LlamaCpp.find(), torch.get_num_threads())
    return ExportInfo([path], torch.nan if verdict.kl is None else verdict.kl, [*notes, *verdict.notes], {})
