"""What the language benchmark compares."""

from typing import NamedTuple

SMOL, SMOL_360M = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
MODELS = {"135M": SMOL, "360M": SMOL_360M, "gpt2": GPT2}
TEXTS = "wikipedia", "chats", "code"


class Case(NamedTuple):
    """halka is given no data, unless `calibrated`: then it gets the windows that the peers do."""

    model: str
    options: tuple[str, ...]  # halka's. Without any, it gets the size of the peer's file as its limit
    peer: str  # llama-quantize's type
    goal: float | None  # the most KL divergence on each text, as a share of the peer's
    auto_round: tuple[int, ...] = ()  # the iterations with which that runs too, in the same type
    speed: float | None = None  # asked for, as a share of the peer's
    calibrated: bool = False


CASES = {
    "91.7MB": Case(SMOL, ("--max-size", "91.7MB"), "IQ4_NL", 1 / 3),
    "91.7MB-fast": Case(SMOL, ("--max-size", "91.7MB"), "IQ4_NL", 1 / 2, speed=0.9),
    "91.7MB-data": Case(SMOL, ("--max-size", "91.7MB"), "IQ4_NL", None, calibrated=True),
    "q4_0": Case(SMOL, ("--recipe", "q4_0"), "Q4_0", 1 / 2, auto_round=(0, 100)),
    "360M-q4_0": Case(SMOL_360M, ("--recipe", "q4_0"), "Q4_0", 1 / 2, auto_round=(0, 100)),
    "gpt2-q3_k_m": Case(GPT2, (), "Q3_K_M", 1 / 2, auto_round=(0, 100)),
    "gpt2-iq3_xxs": Case(GPT2, (), "IQ3_XXS", 1 / 2),
    "gpt2-iq2_m": Case(GPT2, (), "IQ2_M", 1 / 2),
}
W4A16_MOST_BYTES, W4A16_MOST_KL = 125e6, 0.07

# GPT-2's, on WikiText-2's validation split, by the script in the Transformers guide to perplexity.
PUBLISHED = {"perplexity": 31.04, "window": 1024, "source": "karpathy/llm.c, pull request 276"}

# Modules of Python's standard library, as a third kind of text.
CODE = "heapq", "textwrap", "shutil", "statistics", "dataclasses", "calendar"

SHAPES = {  # of models with random weights, for time and memory
    "tinyllama": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32000},
    "llama3-8b-cuda": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
}
