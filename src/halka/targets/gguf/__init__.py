"""GGUF files for llama.cpp: writing them, running them, and checking that they are the model."""

from halka.spec import get_target
from halka.targets.gguf.llama_cpp import LlamaCpp
from halka.targets.gguf.programs import HOW_TO_INSTALL
from halka.targets.gguf.settings import check_decoder
from halka.targets.gguf.tensors import tensor_bytes
from halka.targets.gguf.verify import verify_gguf
from halka.targets.gguf.vocabulary import Vocabulary, vocabulary_of
from halka.targets.gguf.write import file_bytes, write_gguf

GGUF_FILE = get_target("gguf").file_name

__all__ = [
    "GGUF_FILE",
    "HOW_TO_INSTALL",
    "LlamaCpp",
    "Vocabulary",
    "check_decoder",
    "file_bytes",
    "tensor_bytes",
    "verify_gguf",
    "vocabulary_of",
    "write_gguf",
]
