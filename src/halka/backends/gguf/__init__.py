"""GGUF files for llama.cpp: writing them, running them, and checking that they are the model."""

from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.programs import HOW_TO_INSTALL
from halka.backends.gguf.settings import check_decoder
from halka.backends.gguf.tensors import tensor_bytes
from halka.backends.gguf.verify import verify_gguf
from halka.backends.gguf.vocabulary import Vocabulary, vocabulary_of
from halka.backends.gguf.write import file_bytes, write_gguf
from halka.spec import get_target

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
