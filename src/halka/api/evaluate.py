"""`evaluate`: a model's quality, alone or against another's."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import numpy as np
import torch
from torch import nn

from halka.api import programs
from halka.api.models import check_counts
from halka.api.subjects import ExportedModel, Model, Subject, hold_alike, served, share_length
from halka.calibration import Batch, iter_batches
from halka.calibration.calling import torch_threads
from halka.data.in_memory import as_table
from halka.data.options import ReadOptions
from halka.errors import DataError, ModelError
from halka.graph.calls import named_parameter
from halka.progress import showing_in_notebooks, track
from halka.report.findings import Scores
from halka.scratch import long_work
from halka.tasks import Dataset, Task
from halka.tasks.causal_lm import CausalLM
from halka.tasks.decoders import with_literal_tokenizer
from halka.tasks.metrics import Quality
from halka.tasks.preparing import in_calls, is_path, is_raw, read_evaluation
from halka.tasks.tally import Tally

_NO_LABELS = (
    "has no labels to score {} on. To compare with another model, add --against (against= in Python)."
)


@long_work()
@showing_in_notebooks()
def evaluate(
    model: Model,
    data: Any,
    *,
    against: Model | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    threads: int | None = None,
    seed: int = 0,
    trust: bool = False,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    audio_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
) -> Scores:
    """Measure the scores that the labels allow and, `against` a reference, its scores and the agreement.

    Args:
        model, against: Each a module, a name or a folder, which runs in PyTorch; or a `Result` or an output
            folder, whose exported file runs in its own runtime.
        data: A path, a list of texts or records, a DataFrame, a `datasets.Dataset`, or batches.
        samples: The most to use. The other arguments are those of `compress`.
    """
    check_counts(samples=samples, batch_size=batch_size, seq_len=seq_len, threads=threads)
    if is_path(data) and not os.path.exists(os.path.expanduser(data)):
        raise DataError(f"There is no file or folder {data}.")
    options = ReadOptions(
        samples=samples,
        batch_size=batch_size,
        seq_len=seq_len,
        seed=seed,
        text_column=text_column,
        pair_column=pair_column,
        image_column=image_column,
        audio_column=audio_column,
        label_column=label_column,
        encoding=encoding,
    )
    data, subject = as_table(data, "data"), Subject.of(model)
    reference = None if against is None else Subject.of(against)
    with torch_threads(threads), torch.no_grad():
        if runner := programs.program_for(subject, threads):
            if not is_raw(data):
                raise DataError(f"{subject} is scored on text. Give a path or a list of texts, not batches.")
            kind, found = CausalLM.kind, programs.evaluate(runner, subject, reference, data, options, trust)
        else:
            tasks = _open([subject, reference] if reference else [subject], trust, threads, seq_len)
            held = hold_alike(tasks)
            kind, found = tasks[0].kind, (_on_raw if is_raw(data) else _on_batches)(tasks, data, options)
            found[1].extend(held)
    quality, notes = found
    return Scores(
        model=subject.name,
        against=reference.name if reference else None,
        task=kind,
        notes=notes,
        **asdict(quality),
    )


def _open(subjects: list[Subject], trust: bool, threads: int | None, seq_len: int | None) -> list[Task]:
    tasks = [subject.open(trust, threads) for subject in subjects]
    if (tasks[0].kind, tasks[0].modality) != (tasks[-1].kind, tasks[-1].modality):
        ours, theirs = (
            f"{x} ({task.kind}, {task.modality})" for x, task in zip(subjects, tasks, strict=True)
        )
        raise ModelError(f"{ours} and {theirs} do different tasks.")
    if any(subject.program for subject in subjects):
        tasks = list(map(with_literal_tokenizer, tasks))
    share_length(tasks, seq_len)
    columns, folders = (
        next(filter(None, (getattr(x, name) for x in tasks)), None) for name in ("columns", "folders")
    )
    for subject, task in zip(subjects, tasks, strict=True):
        # Only an output folder knows what its data's columns and classes were.
        task.columns, task.folders, task.name = task.columns or columns, task.folders or folders, subject.name
    return tasks


def _on_raw(tasks: list[Task], data: Any, options: ReadOptions) -> tuple[Quality, list[str]]:
    """Each model has its own preprocessing; the seed makes both draw the same samples."""
    ours = read_evaluation(tasks[0], data, options)
    others = [read_evaluation(x, data, replace(options, batch_size=ours.batch_size)) for x in tasks[1:]]
    if not (others or ours.scored):
        raise DataError(f"{data} {_NO_LABELS.format(tasks[0].name)}")
    if others and not _same_samples(ours, others[0]):
        raise ModelError(
            f"{tasks[0].name} and {tasks[1].name} split {data} differently, so they cannot be compared."
        )
    streams = [iter_batches(task.model, each) for task, each in zip(tasks, [ours, *others], strict=True)]
    tally = _run(
        tasks, tasks[0].tally(ours.side_data), track(zip(*streams, strict=True), "Evaluating", len(ours))
    )
    return tally.result(), [*ours.notes, *sorted(tally.notes)]


def _on_batches(tasks: list[Task], data: Any, options: ReadOptions) -> tuple[Quality, list[str]]:
    modules = (task.model for task in tasks if not isinstance(task.model, ExportedModel))
    tally, model = tasks[0].tally(), next(modules, _called_like(tasks[0]))

    def batches() -> Iterable[Sequence[Batch]]:
        for batch in track(iter_batches(model, in_calls(replace(tasks[0], model=model), data)), "Evaluating"):
            yield [batch] * len(tasks)
            if options.samples and tally.samples >= options.samples:
                break

    quality = _run(tasks, tally, batches()).result()
    if not quality.samples:
        raise DataError("The data has no batches.")
    if len(tasks) == 1 and not quality.scores:
        raise DataError(" ".join([f"The data {_NO_LABELS.format(tasks[0].name)}", *sorted(tally.notes)]))
    return quality, sorted(tally.notes)


def _run(tasks: list[Task], tally: Tally, batches: Iterable[Sequence[Batch]]) -> Tally:
    """`batches` has one for each task at a time."""
    predictors = [partial(task.drive, served(task)) for task in tasks]
    for each in batches:
        tally.add(each[0], *(predict(batch) for predict, batch in zip(predictors, each, strict=True)))
    return tally


def _called_like(task: Task) -> nn.Module:
    """A file has no `forward` to name a batch's items by, but its task knows the original's arguments."""
    defaults = (Parameter.empty if at < task.required else None for at in range(len(task.arguments)))
    module: Any = nn.Module()
    module.original_signature = Signature(list(map(named_parameter, task.arguments, defaults)))
    return module


def _same_samples(ours: Dataset, theirs: Dataset) -> bool:
    """Language models are compared token by token, so their windows must be the very same."""
    pairs = zip(ours.items, theirs.items, strict=True)
    return ours.samples == theirs.samples and all(
        np.array_equal(a, b) for a, b in pairs if isinstance(a, np.ndarray)
    )
