"""Evaluating, timing and predicting, where a subject's runtime is a program."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from halka.api.subjects import Subject, served
from halka.backends.backend import Backend, ExportOptions
from halka.backends.runner import Logits, ProgramRunner
from halka.calibration import Batch
from halka.calibration.windows import predictions
from halka.data.options import ReadOptions
from halka.decoders import Decoder, Streamed
from halka.errors import HalkaError, ModelError, warn
from halka.measure.machine import this_machine
from halka.measure.programs import PROMPT_TOKENS, of_one_length, tally_of, time_programs
from halka.measure.results import Timing
from halka.report.findings import Benched, Benchmark
from halka.scratch import scratch_folder
from halka.tasks import Task
from halka.tasks.causal_lm import WINDOW, CausalLM
from halka.tasks.decoders import load_decoder, with_literal_tokenizer
from halka.tasks.metrics import Quality
from halka.tasks.preparing import read_evaluation
from halka.tasks.processors import TOKENS


def program_for(subject: Subject, threads: int | None) -> ProgramRunner | None:
    """Without the program, a folder's checkpoint stands in for its file."""
    if subject.program is None:
        return None
    backend, file = subject.program
    if backend.missing and subject.folder is None:
        raise HalkaError(f"{subject} cannot be run. {backend.missing}")
    if backend.missing:
        warn(f"The same weights ran in PyTorch. {backend.missing}")
        return None
    runner = backend.load(file, threads)
    assert isinstance(runner, ProgramRunner)
    return runner


def evaluate(
    runner: ProgramRunner,
    model: Subject,
    against: Subject | None,
    data: Any,
    options: ReadOptions,
    trust: bool,
) -> tuple[Quality, list[str]]:
    tasks, reference = [model.open(trust)] if model.folder else [], None
    if against is not None:
        task, reference = _reference(against, trust, runner.threads)
        tasks.append(task)
    if not tasks:
        raise ModelError(f"To read text for {model}, halka needs its original: add --against.")
    tokenizers = [task.tokenizer for task in tasks if isinstance(task, CausalLM)]
    if (
        len(tokenizers) < len(tasks)
        or tokenizers[0].tokenizer.get_vocab() != tokenizers[-1].tokenizer.get_vocab()
    ):
        raise ModelError(f"{model} and {against} have different tokens, so they cannot be compared.")
    if (count := (tasks[-1].config or {}).get("vocab_size", runner.vocabulary)) != runner.vocabulary:
        raise ModelError(f"{model} knows {runner.vocabulary:,} tokens and {against} {count:,}.")
    length = min(options.seq_len or WINDOW, *(each.length(runner.longest) for each in tokenizers))
    dataset = read_evaluation(tasks[0], data, replace(options, seq_len=length, batch_size=1))
    tally = tally_of(runner, of_one_length([batch[TOKENS][0] for batch in dataset]), reference)
    hint = [] if against else ["For KL divergence and top-token agreement, add --against with the original."]
    return tally.result(), [*dataset.notes, *tally.notes, *hint]


def _decoder(subject: Subject, trust: bool) -> Task:
    return load_decoder(subject.source, trust) if isinstance(subject.source, str) else subject.open(trust)


def _reference(subject: Subject, trust: bool, threads: int | None) -> tuple[Task, Logits]:
    if subject.folder is None and subject.program is None:
        task = with_literal_tokenizer(_decoder(subject, trust))
        return task, partial(predictions, Streamed(Decoder(task.model)))
    task = subject.open(trust, threads)

    def logits(windows: Sequence[Tensor], start: int) -> Iterator[Tensor]:
        for window in windows:
            inputs = task.complete({TOKENS: window[None], "attention_mask": window.new_ones(1, len(window))})
            yield served(task)(Batch(inputs))["logits"][0, start:]

    return task, logits


def bench(
    backend: Backend, models: list[Subject], seq_len: int | None, threads: int, trust: bool
) -> Benchmark:
    """A float model is timed as a float file."""
    if backend.handicap:
        raise HalkaError(backend.handicap)
    if backend.missing:
        raise HalkaError(f"These files are timed in their runtime. {backend.missing}")
    if others := [subject for subject in models if subject.folder and not subject.program]:
        raise ModelError(
            f"{others[0]} is for another runtime than {backend.target.kernels}. Bench it on its own."
        )
    with scratch_folder() as scratch:
        runners = [
            program_for(subject, threads)
            or _in_float(backend, subject, scratch / str(number), threads, trust)
            for number, subject in enumerate(models)
        ]
        prompt = min(filter(None, [seq_len or PROMPT_TOKENS, *(runner.longest for runner in runners)]))
        measurements = time_programs(runners, prompt)
    timing = Timing(inputs={TOKENS: [1, prompt]}, threads=threads, runtime=backend.label)
    rows = [
        Benched(model=x.name, timing=timing, **dict(each))
        for x, each in zip(models, measurements, strict=True)
    ]
    return Benchmark(models=rows, machine=this_machine(backend))


def _in_float(backend: Backend, subject: Subject, folder: Path, threads: int, trust: bool) -> ProgramRunner:
    backend.accept(task := _decoder(subject, trust))
    runner = backend.export_reference(task, task.model, folder, Batch({}), ExportOptions.of(task, threads))()
    assert isinstance(runner, ProgramRunner)
    return runner
