"""evaluate, bench and predict, where a subject's runtime is a program."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.console import Group
from rich.text import Text
from torch import Tensor

from halka.backends.backend import Backend, ExportOptions
from halka.backends.runner import Logits, ProgramRunner
from halka.calibration import Batch
from halka.calibration.windows import predictions
from halka.cli.screen import Answer
from halka.cli.subjects import open_subject, output_folder, program_file, served
from halka.data.options import ReadOptions
from halka.decoders import Decoder, Streamed
from halka.errors import HalkaError, ModelError, warn
from halka.measure.machine import this_machine
from halka.measure.programs import PROMPT_TOKENS, of_one_length, tally_of, time_programs
from halka.measure.results import Timing
from halka.report.terminal import machine_text, render_throughput
from halka.scratch import scratch_folder
from halka.tasks import Task
from halka.tasks.causal_lm import NEW_TOKENS, WINDOW, CausalLM
from halka.tasks.decoders import load_decoder, with_literal_tokenizer
from halka.tasks.metrics import Quality
from halka.tasks.preparing import read_evaluation
from halka.tasks.processors import TOKENS


def program_for(subject: str, threads: int | None) -> ProgramRunner | None:
    """Without the program, a folder's checkpoint stands in for its file."""
    if (found := program_file(subject)) is None:
        return None
    backend, file = found
    if backend.missing and output_folder(subject) is None:
        raise HalkaError(f"{subject} cannot be run. {backend.missing}")
    if backend.missing:
        warn(f"The same weights ran in PyTorch. {backend.missing}")
        return None
    runner = backend.load(file, threads)
    assert isinstance(runner, ProgramRunner)
    return runner


def evaluate(
    runner: ProgramRunner, model: str, against: str | None, data: Path, options: ReadOptions, trust: bool
) -> tuple[Quality, list[str]]:
    tasks, reference = [open_subject(model, trust)] if output_folder(model) else [], None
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


def _reference(subject: str, trust: bool, threads: int | None) -> tuple[Task, Logits]:
    if output_folder(subject) is None and program_file(subject) is None:
        task = with_literal_tokenizer(load_decoder(subject, trust))
        return task, partial(predictions, Streamed(Decoder(task.model)))
    task = open_subject(subject, trust, threads)

    def logits(windows: Sequence[Tensor], start: int) -> Iterator[Tensor]:
        for window in windows:
            inputs = task.complete({TOKENS: window[None], "attention_mask": window.new_ones(1, len(window))})
            yield served(task)(Batch(inputs))["logits"][0, start:]

    return task, logits


def bench(backend: Backend, models: list[str], seq_len: int | None, threads: int, trust: bool) -> Answer:
    """A float model is timed as a float file."""
    if backend.missing:
        raise HalkaError(f"These files are timed in their runtime. {backend.missing}")
    if others := [subject for subject in models if output_folder(subject) and not program_file(subject)]:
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
    machine, timing = (
        this_machine(backend),
        Timing(inputs={TOKENS: [1, prompt]}, threads=threads, runtime=backend.label),
    )
    rows = [
        {"model": name, **each.model_dump(), "pytorch_latency": None, "timing": timing.model_dump()}
        for name, each in zip(models, measurements, strict=True)
    ]
    where = machine_text(machine, threads, timing.runtime)
    method = Text(f"Timed on {prompt} given tokens and {NEW_TOKENS} new ones, in {where}.")
    view = Group(render_throughput(models, measurements), "", method)
    return Answer({"models": rows, "machine": machine.model_dump()}, view)


def _in_float(backend: Backend, subject: str, folder: Path, threads: int, trust: bool) -> ProgramRunner:
    backend.accept(task := load_decoder(subject, trust))
    runner = backend.export_reference(task, task.model, folder, Batch({}), ExportOptions.of(task, threads))()
    assert isinstance(runner, ProgramRunner)
    return runner
