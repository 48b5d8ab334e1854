"""Measuring GGUF files in llama.cpp."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from halka.backends.gguf import LlamaCpp
from halka.backends.gguf.divergence import SHORTEST
from halka.backends.gguf.llama_cpp import Logits
from halka.calibration import Batch
from halka.decoders import Decoder, Streamed
from halka.errors import DataError
from halka.measure.results import Latency, Measurement, Throughput
from halka.tasks.metrics import Quality, Tally

PROMPT_TOKENS, NEW_TOKENS = 128, 32
SECOND_HALVES = "Quality is measured as llama-perplexity does it, on the second half of each window."


def time_files(
    llama: LlamaCpp, files: Sequence[Path], threads: int, prompt: int = PROMPT_TOKENS
) -> list[Measurement]:
    """The latency is that of one generated token."""
    measurements = []
    for file, speed in zip(files, llama.speed(files, threads, prompt, NEW_TOKENS), strict=True):
        times = [1000 / rate for rate in speed.generation]
        measurements.append(
            Measurement(
                bytes=file.stat().st_size,
                latency=Latency(median_ms=median(times), low_ms=min(times), high_ms=max(times)),
                peak_memory_bytes=speed.peak_bytes,
                tokens_per_second=Throughput(
                    prompt=median(speed.prompt), generation=median(speed.generation)
                ),
            )
        )
    return measurements


def of_one_length(windows: Sequence[Tensor]) -> list[Tensor]:
    """llama.cpp scores windows of one length, so shorter texts are joined, and a remainder is dropped."""
    size = min(max([SHORTEST, *map(len, windows)]), sum(map(len, windows)))
    if size < SHORTEST:
        raise DataError(f"The evaluation data has {size} tokens, too few to measure on.")
    short = torch.cat([torch.zeros(0, dtype=torch.long), *(x.cpu() for x in windows if len(x) < size)])
    return [x.cpu() for x in (*windows, *short.split(size)) if len(x) == size]


def quality_in_llama(
    llama: LlamaCpp, file: Path, windows: Sequence[Tensor], reference: Logits | None, threads: int
) -> Quality:
    found = llama.compare(file, windows, reference, threads)
    quality = Quality(len(windows), {"perplexity": found.perplexity})
    if found.reference_perplexity is not None and found.kl is not None and found.top_token is not None:
        quality.reference_scores["perplexity"] = found.reference_perplexity
        quality.agreement |= {"top_token": found.top_token, "kl": found.kl}
    return quality


def quality_in_pytorch(small: Decoder, windows: Sequence[Tensor], reference: Logits) -> Quality:
    """The same figures, from the file's weights."""
    tally, start = Tally("causal-lm"), len(windows[0]) // 2
    with torch.no_grad():
        for window, *sides in zip(
            windows, Streamed(small).logits(windows, start), reference(windows, start), strict=True
        ):
            tally.add(Batch({"input_ids": window[None, start:]}), *({"logits": side[None]} for side in sides))
    return tally.result()
