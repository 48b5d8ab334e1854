"""halka evaluate"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Group
from rich.text import Text

from halka.calibration import iter_batches
from halka.calibration.calling import torch_threads
from halka.cli import programs
from halka.cli.screen import Answer
from halka.cli.subjects import open_subject, program_file, served, share_length
from halka.errors import DataError, ModelError
from halka.progress import track
from halka.report.terminal import bullets, quality_rows, quality_text, table
from halka.tasks import Dataset, ReadOptions
from halka.tasks.causal_lm import CausalLM
from halka.tasks.decoders import with_literal_tokenizer
from halka.tasks.metrics import Quality
from halka.tasks.preparing import read_evaluation


def run(
    model: str, data: Path, against: str | None, threads: int | None, trust: bool, **reading: Any
) -> Answer:
    if not data.expanduser().exists():
        raise DataError(f"There is no file or folder {data}.")
    options = ReadOptions(**reading)
    if runner := programs.program_for(model, threads):
        with torch_threads(threads), torch.no_grad():
            quality, notes = programs.evaluate(runner, model, against, data, options, trust)
        return _answer(model, against, CausalLM.kind, quality, notes)
    subjects = [model] if against is None else [model, against]
    tasks = [open_subject(subject, trust, threads) for subject in subjects]
    if (tasks[0].kind, tasks[0].modality) != (tasks[-1].kind, tasks[-1].modality):
        kinds = [f"{task.kind}, {task.modality}" for task in tasks]
        raise ModelError(f"{model} ({kinds[0]}) and {against} ({kinds[1]}) do different tasks.")
    if any(map(program_file, subjects)):
        tasks = list(map(with_literal_tokenizer, tasks))
    share_length(tasks, options.seq_len)
    columns, folders = (
        next(filter(None, (getattr(x, name) for x in tasks)), None) for name in ("columns", "folders")
    )
    for task in tasks:  # only an output folder knows what its data's columns and classes were
        task.columns, task.folders = task.columns or columns, task.folders or folders
    # Each model has its own preprocessing; the seed makes both draw the same samples.
    datasets = [read_evaluation(tasks[0], data, options)]
    if against is not None:
        options = replace(options, batch_size=datasets[0].batch_size)
        datasets.append(read_evaluation(tasks[1], data, options))
    elif datasets[0].targets is None and not datasets[0].self_labelled:
        raise DataError(
            f"{data} has no labels to score {model} on. To compare with another model, add --against."
        )
    if not _same_samples(datasets[0], datasets[-1]):
        raise ModelError(f"{model} and {against} split {data} differently, so they cannot be compared.")

    tally = tasks[0].tally(datasets[0].side_data)
    predictors = list(map(served, tasks))
    streams = [iter_batches(task.model, dataset) for task, dataset in zip(tasks, datasets, strict=True)]
    with torch_threads(threads):
        for batches in track(zip(*streams, strict=True), "Evaluating", len(datasets[0])):
            tally.add(
                batches[0], *(predict(batch) for predict, batch in zip(predictors, batches, strict=True))
            )
    return _answer(model, against, tasks[0].kind, tally.result(), [*datasets[0].notes, *sorted(tally.notes)])


def _same_samples(ours: Dataset, theirs: Dataset) -> bool:
    """Language models are compared token by token, so their windows must be the very same."""
    windows = zip(ours.items, theirs.items, strict=True) if ours.self_labelled else ()
    return ours.samples == theirs.samples and all(np.array_equal(a, b) for a, b in windows)


def _answer(model: str, against: str | None, kind: str, quality: Quality, notes: list[str]) -> Answer:
    rows = quality_rows(quality)
    if against is None:
        title, scores = Text(model, "bold"), table(["", "Model"], [row[::2] for row in rows])
    else:
        title = Text.assemble((model, "bold"), " against ", (against, "bold"))
        scores = table(["", "Reference", "Model", "Change"], rows, left=(0, 3))
    view = Group(title, "", scores, "", Text(quality_text(quality)), *bullets("Notes", notes))
    result = {"model": model, "against": against, "task": kind, **asdict(quality), "notes": notes}
    return Answer(result, view)
