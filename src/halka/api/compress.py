"""`compress`: a model in; an exported file out, measured beside the original."""

import os
import shutil
import tempfile
import time
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka import processes
from halka.api.models import export, save
from halka.api.training import checkpoint_folder
from halka.calibration import Batch, Forward, to_batch
from halka.errors import DataError, ModelError, RecipeError, warn
from halka.graph import with_tensors
from halka.layers import TrainingSummary, ledger_of
from halka.pipeline import check_recipe, run_recipe
from halka.pipeline.data import Data, is_path, prepare_data
from halka.progress import stage
from halka.report import Report
from halka.report.folder import CHECKPOINT, MODEL_STEM, RECIPE, publish
from halka.report.machine import this_machine
from halka.report.measure import measure, resize_inputs, timing_of
from halka.report.quality import Evaluation, file_predictor
from halka.report.schema import FILE_NAME, Totals
from halka.report.survey import summarize_groups, survey_layers
from halka.report.terminal import shortfalls
from halka.spec import Recipe, get_target
from halka.targets.onnx import Runner
from halka.tasks import ReadOptions, Task, load_task, task_for
from halka.tasks.metrics import Metric
from halka.training import Lessons, frozen

_HELD_OUT = (
    "With no evaluation data, quality is measured on a held-out part of the data. If the model was trained "
    "on that data, its scores flatter: give separate data with --eval (eval_data= in Python)."
)


class _Finished:
    """A temporary folder that is removed with the last `Result` that refers to it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="halka-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __deepcopy__(self, memo: object) -> "_Finished":
        return self


@dataclass(eq=False, repr=False)
class Result:
    """The compressed module, the recipe that made it, and the report on its exported file."""

    model: nn.Module
    recipe: Recipe
    report: Report
    _files: _Finished

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the file that was measured, the checkpoint, the recipe, the report and any preprocessor."""
        publish(self._files.path, folder)

    def __repr__(self) -> str:
        return str(self.report)


def compress(
    model: nn.Module | str | os.PathLike[str],
    data: Any = None,
    *,
    eval_data: Any = None,
    metric: Metric | None = None,
    target: str = "onnx",
    recipe: Recipe | str | os.PathLike[str] | dict[str, Any] | None = None,
    layers: Any = None,
    skip: Any = None,
    forward: Forward | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    samples: int | None = None,
    eval_samples: int | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    threads: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    trust: bool = False,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
) -> Result:
    """Compress `model` by `recipe`, export it, and measure the file beside the original's.

    Args:
        model: A module, which is left as it was; or a Hugging Face or timm name, or a folder.
        data: Calibration data: a path, or any iterable of batches. Labels are optional.
        eval_data: Data to measure quality on. Without it, part of `data` is held out.
        metric: `metric(predict, eval_data)` returns a score where higher is better. `predict` takes a
            batch, or the model's own arguments, and returns what the model returns.
        recipe: A name, a YAML file or a `Recipe`. By default, the target's safe recipe.
        layers, skip: The layers to compress, and to leave alone: names, globs, types or modules.
        forward: `forward(model, batch)` runs a batch that halka cannot match to the model's arguments.
        samples, eval_samples: How many samples to calibrate on, and to evaluate on.
        batch_size: The batch that the files are timed on (default 1), and that a path is read in.
        seq_len: The tokens that texts from a path are cut to, and that the files are timed on.
        threads: The runtime's threads. By default, as many as PyTorch uses.
        checkpoint: A folder in which finetune steps save their run, and from which they resume.
        trust: Allow remote code, and files that can unpickle.
        text_column, pair_column, image_column, label_column: The columns to read from a table.
    """
    runtime = get_target(target)
    plan = Recipe.load(runtime.default_recipe if recipe is None else recipe)
    check_recipe(plan, runtime)
    _check_counts(
        samples=samples, eval_samples=eval_samples, batch_size=batch_size, seq_len=seq_len, threads=threads
    )
    _check_data(plan, data, eval_data, metric)
    resumed = checkpoint_folder(checkpoint)
    threads = threads or torch.get_num_threads()
    task = _open(model, trust)
    options = ReadOptions(
        samples=samples,
        batch_size=batch_size,
        seq_len=seq_len,
        seed=seed,
        text_column=text_column,
        pair_column=pair_column,
        image_column=image_column,
        label_column=label_column,
    )

    with ExitStack() as stack, ExitStack() as on_failure:
        finished = _Finished()
        on_failure.callback(finished.remove)
        folder = finished.path
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="halka-")))
        original_file, file = (place / f"{MODEL_STEM}{runtime.suffix}" for place in (scratch, folder))

        started = time.perf_counter()
        prepared = prepare_data(
            task,
            data,
            eval_data,
            options,
            eval_samples=eval_samples,
            for_metric=metric is not None,
            forward=forward,
            stack=stack,
            training=plan.training,
        )
        seconds = time.perf_counter() - started
        example = _example(task, prepared, seq_len)
        held_out = bool(prepared.evaluation and prepared.evaluation.held_out)
        evaluation = prepared.evaluation and Evaluation(task, prepared.evaluation, metric, example, forward)
        if held_out:
            warn(_HELD_OUT)
        # First, so that a model which cannot be exported is refused before it is compressed.
        with stage("Exporting the original"):
            export(task.model, original_file, example)

        started = time.perf_counter()
        small = run_recipe(
            task.model,
            prepared.calibration,
            plan,
            target=target,
            layers=layers,
            skip=skip,
            forward=forward,
            device=device,
            seed=seed,
            example=example,
            lessons=Lessons(prepared.training, checkpoint=resumed),
        )
        with stage("Exporting"):
            exported = export(small, file, example)
        seconds += time.perf_counter() - started

        runner = Runner(file, threads)
        quality, quality_notes = evaluation.measure(file_predictor(runner)) if evaluation else (None, [])
        standard = is_path(data) or data is None
        timed, traced = (
            _timed_batch(task, example, standard, runner, size, seq_len) for size in (batch_size or 1, 2)
        )
        del runner
        files = [(original_file, timed.tensors), (file, timed.tensors)]
        with processes.in_turn():
            (original, compressed), (pytorch,) = measure(files, [(task.model, timed)], threads)

        ledger = ledger_of(small)
        ran = Recipe.load(ledger.recipe) if ledger.recipe else plan
        task.save_assets(folder)
        save(small, folder / CHECKPOINT)
        (folder / RECIPE).write_text(ran.to_yaml(), encoding="utf-8")
        notes = [*prepared.notes, *ledger.notes, *exported.notes, *quality_notes, *[_HELD_OUT] * held_out]
        original_totals = groups = None
        if pruning := [step.cut for step in plan.steps if step.cut]:
            original_totals = Totals.of(survey_layers(task.model, timed))
            # The original's own edits, if it was pruned before, are in its shapes already.
            groups, why_not = summarize_groups(
                task.model, traced, ledger.edits[len(ledger_of(task.model).edits) :]
            )
            notes += why_not + [runtime.zeros_notice for step in pruning if step.patterns]
        report = Report(
            model=task.name,
            task=task.kind,
            target=runtime.name,
            recipe=ledger.recipe or {},
            compress_seconds=seconds,
            calibration_samples=ledger.samples,
            original=original,
            compressed=compressed,
            pytorch_latency=pytorch,
            timing=timing_of(timed.tensors, threads),
            quality=quality,
            held_out=held_out,
            export_error=exported.error,
            operators=exported.operators,
            layers=survey_layers(small, timed),
            original_totals=original_totals,
            groups=groups,
            frozen=ledger.frozen,
            training=[TrainingSummary(**each) for each in ledger.training],
            left_in_float=ledger.left_in_float,
            notes=list(dict.fromkeys(notes)),
            files=sorted([FILE_NAME, *(entry.name for entry in folder.iterdir())]),
            machine=this_machine(),
        )
        report.save(folder / FILE_NAME)
        for shortfall in shortfalls(report):
            warn(shortfall)
        on_failure.pop_all()
    return Result(small, ran, report, finished)


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise RecipeError(f"{name} must be a whole number, 1 or more, not {count!r}.")


def _check_data(recipe: Recipe, data: Any, eval_data: Any, metric: Metric | None) -> None:
    if data is None and recipe.needs_data:
        raise DataError(
            "This recipe calibrates on data: give a few hundred typical inputs with --data (data= in "
            "Python), or choose a recipe that needs none, such as int8-weights."
        )
    for path in filter(is_path, (data, eval_data)):
        if not os.path.exists(os.path.expanduser(path)):
            raise DataError(f"There is no file or folder at {path}.")
    if metric is not None and not callable(metric):
        raise RecipeError(f"metric must be a function, metric(predict, eval_data), not {metric!r}.")
    if metric is not None and data is None and eval_data is None:
        raise DataError("A metric needs data to score the models on: pass eval_data=.")


def _open(model: Any, trust: bool) -> Task:
    if isinstance(model, nn.Module):
        return task_for(frozen(model))
    if not is_path(model):
        raise ModelError(
            f"Expected a torch.nn.Module, a model's name or a folder, got {type(model).__name__}."
        )
    with stage("Loading the model"):
        return load_task(os.fspath(model), trust=trust)


def _example(task: Task, data: Data, seq_len: int | None) -> Batch:
    """A batch to export with: a real one where there is data."""
    if data.calibration is not None:
        return next(iter(data.calibration))
    if data.evaluation is not None:
        with suppress(DataError):  # only a user's metric may know how to read it
            for batch in data.evaluation.batches():
                return batch
    if (inputs := task.example(2, seq_len)) is not None:
        return to_batch(task.model, inputs)
    raise DataError(
        "halka cannot tell what inputs this model takes, and needs some to export it. "
        "Give at least one batch with --data (data= in Python)."
    )


def _timed_batch(
    task: Task, example: Batch, standard: bool, runner: Runner, batch_size: int, seq_len: int | None
) -> Batch:
    """The input to time on: the task's standard one, or else one shaped like the user's own batches."""
    if task.modality != "array" and (standard or seq_len):
        inputs = task.example(batch_size, seq_len)
        if inputs is not None and inputs.keys() == example.inputs.keys():
            return to_batch(task.model, inputs)
    return Batch(with_tensors(example.inputs, resize_inputs(example.tensors, runner.shapes, batch_size)))
