"""evaluate, bench and predict, where a subject is a GGUF file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Group
from rich.text import Text
from torch import Tensor

from halka.backends.gguf import HOW_TO_INSTALL, LlamaCpp, vocabulary_of, write_gguf
from halka.backends.gguf.header import read_header
from halka.backends.gguf.llama_cpp import Logits
from halka.calibration import Batch
from halka.cli.screen import Answer
from halka.cli.subjects import gguf_file, open_subject, output_folder
from halka.decoders import Streamed
from halka.errors import HalkaError, ModelError, warn
from halka.measure.generation import (
    NEW_TOKENS,
    PROMPT_TOKENS,
    SECOND_HALVES,
    of_one_length,
    quality_in_llama,
    time_files,
)
from halka.measure.machine import this_machine
from halka.measure.quality import module_predictor
from halka.measure.results import Timing
from halka.report.terminal import machine_text, render_throughput
from halka.scratch import scratch_folder
from halka.tasks import ReadOptions, Task
from halka.tasks.decoders import open_decoder
from halka.tasks.metrics import Quality
from halka.tasks.preparing import read_evaluation
from halka.tasks.processors import TOKENS, Tokenizer
from halka.tasks.reading import WINDOW


def runtime_for(subject: str) -> tuple[LlamaCpp, Path] | None:
    """llama.cpp and the subject's GGUF file. Without llama.cpp, a folder's checkpoint stands in for it."""
    if (file := gguf_file(subject)) is None:
        return None
    if llama := LlamaCpp.find():
        return llama, file
    if output_folder(subject) is None:
        raise HalkaError(f"{subject} runs in llama.cpp, which was not found. {HOW_TO_INSTALL}")
    warn(f"llama.cpp was not found, so the same weights ran in PyTorch. {HOW_TO_INSTALL}")
    return None


def evaluate(
    llama: LlamaCpp,
    file: Path,
    model: str,
    against: str | None,
    data: Path,
    options: ReadOptions,
    threads: int,
    trust: bool,
) -> tuple[Quality, list[str]]:
    tasks, reference = [open_subject(model, trust)] if output_folder(model) else [], None
    if against is not None:
        task, reference = _reference(against, trust, threads)
        tasks.append(task)
    if not tasks:
        raise ModelError(f"To read text for {model}, halka needs its original: add --against.")
    tokenizers = [task.processor for task in tasks if isinstance(task.processor, Tokenizer)]
    header = read_header(file)
    if (
        tasks[-1].kind != "causal-lm"
        or tokenizers[0].tokenizer.get_vocab() != tokenizers[-1].tokenizer.get_vocab()
    ):
        raise ModelError(f"{model} and {against} have different tokens, so they cannot be compared.")
    if (count := (tasks[-1].config or {}).get("vocab_size", header.vocabulary)) != header.vocabulary:
        raise ModelError(f"{model} knows {header.vocabulary:,} tokens and {against} {count:,}.")
    length = min(options.seq_len or WINDOW, header.context, *(each.length(None) for each in tokenizers))
    dataset = read_evaluation(tasks[0], data, replace(options, seq_len=length, batch_size=1))
    windows = of_one_length([batch[TOKENS][0] for batch in dataset])
    hint = [] if against else ["For KL divergence and top-token agreement, add --against with the original."]
    return quality_in_llama(llama, file, windows, reference, threads), [*dataset.notes, SECOND_HALVES, *hint]


def _reference(subject: str, trust: bool, threads: int) -> tuple[Task, Logits]:
    if output_folder(subject) is None and gguf_file(subject) is None:
        task, decoder = open_decoder(subject, trust, None)
        return task, Streamed(decoder).logits
    task = open_subject(subject, trust, threads)

    def logits(windows: Sequence[Tensor], start: int) -> Iterator[Tensor]:
        for window in windows:
            batch = Batch(
                task.complete({TOKENS: window[None], "attention_mask": window.new_ones(1, len(window))})
            )
            yield module_predictor(task.model)(batch)["logits"][0, start:]

    return task, logits


def bench(models: list[str], seq_len: int | None, threads: int, trust: bool) -> Answer:
    """A float model is timed as an F16 file."""
    if (llama := LlamaCpp.find()) is None:
        raise HalkaError(f"GGUF files are timed in llama.cpp, which was not found. {HOW_TO_INSTALL}")
    if others := [subject for subject in models if output_folder(subject) and not gguf_file(subject)]:
        raise ModelError(f"{others[0]} is for another runtime than llama.cpp. Bench it on its own.")
    with scratch_folder() as scratch:
        files = [
            gguf_file(subject) or _in_f16(subject, scratch / f"{n}.gguf", trust)
            for n, subject in enumerate(models)
        ]
        prompt = min(seq_len or PROMPT_TOKENS, *(read_header(file).context for file in files))
        measurements = time_files(llama, files, threads, prompt)
    machine = this_machine()
    machine.versions["llama.cpp"] = llama.version
    timing = Timing(inputs={TOKENS: [1, prompt]}, threads=threads).model_dump()
    rows = [
        {"model": name, **each.model_dump(), "pytorch_latency": None, "timing": timing}
        for name, each in zip(models, measurements, strict=True)
    ]
    method = f"Timed on {prompt} given tokens and {NEW_TOKENS} new ones, in {machine_text(machine, threads)}."
    view = Group(render_throughput(models, measurements), "", Text(method))
    return Answer({"models": rows, "machine": machine.model_dump()}, view)


def _in_f16(subject: str, file: Path, trust: bool) -> Path:
    task, decoder = open_decoder(subject, trust, None)
    assert isinstance(task.processor, Tokenizer)
    write_gguf(file, decoder, vocabulary_of(task.processor.tokenizer, decoder), task.name)
    return file
