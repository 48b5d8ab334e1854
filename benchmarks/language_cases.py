"""What the language benchmark compares."""

from typing import NamedTuple

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


class Case(NamedTuple):
    model: str
    options: tuple[str, ...]  # halka's
    peers: tuple[str, ...]  # llama-quantize's type, and any options for it
    goal: float | None = None  # the most KL divergence


CASES = {
    "q4_0": Case(SMOL, ("--recipe", "q4_0"), ("Q4_0",), 0.085),
    "91.7MB": Case(SMOL, ("--max-size", "91.7MB"), ("IQ4_NL",), 0.055),
    "105.4MB": Case(SMOL, ("--max-size", "105.4MB"), ("Q4_K_M",), 0.024),
    "gpt2": Case(GPT2, ("--recipe", "q4_0"), ("Q4_0", "Q4_0 --token-embedding-type q8_0")),
}

# Modules of Python's standard library, as a second kind of text.
CODE = "heapq", "textwrap", "shutil", "statistics", "dataclasses", "calendar"

TINYLLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
