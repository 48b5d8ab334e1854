"""`compress`: a model in; an exported file out, measured beside the original."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from halka import processes
from halka.api.gguf import GgufBudget, compress_to_gguf, gguf_plan
from halka.api.models import check_counts, long_work
from halka.api.training import checkpoint_folder
from halka.backends.backend import Extent
from halka.backends.table import BACKENDS
from halka.calibration import Forward
from halka.checkpoint import guard_save_pretrained
from halka.deadline import start_time
from halka.decoders import Decoder
from halka.errors import BudgetError, DataError, HalkaError, ModelError, RecipeError, warn
from halka.files import claimed
from halka.graph import selector_strings
from halka.kernels import unannounced
from halka.layers import manifest_of
from halka.measure.profile import Forecast, Profile
from halka.pipeline.finish import finish
from halka.pipeline.output import Output, output_in, publish
from halka.progress import say, stage
from halka.report import Report
from halka.report.terminal import floor_missed, shortfalls
from halka.scratch import Scratch, scratch_folder, writing_in
from halka.search import draw_for, hold_floor, search
from halka.session import Candidate, Session
from halka.spec import Budget, Recipe, get_target, validated
from halka.steps import check_recipe, run_recipe
from halka.steps.block_types import takes_blocks
from halka.steps.run import checked_device
from halka.tasks import ReadOptions, Task, load_task, task_for
from halka.tasks.metrics import Metric
from halka.tasks.preparing import is_path, prepare_data, usual_length
from halka.training import TrainingData, frozen


@dataclass(eq=False, repr=False)
class Result:
    """The compressed module, the recipe that made it, and the report on its exported file."""

    model: nn.Module
    recipe: Recipe
    report: Report
    _files: Scratch  # removed with the last `Result` that refers to it

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the file that was measured, the checkpoint, the recipe, the report and any preprocessor."""
        with output_in(folder, self.report.target) as output:
            publish(self._files.path, output.folder)

    def __repr__(self) -> str:
        return str(self.report)


@long_work()
def compress(
    model: nn.Module | str | os.PathLike[str],
    data: Any = None,
    *,
    eval_data: Any = None,
    metric: Metric | None = None,
    target: str = "onnx",
    recipe: Recipe | str | os.PathLike[str] | dict[str, Any] | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    max_size: int | str | None = None,
    max_memory: int | str | None = None,
    speedup: float | None = None,
    prefer: Literal["speed", "size"] = "speed",
    confidence: float | None = None,
    time_limit: float | str | None = None,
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
    profile: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    trust: bool = False,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    out: str | os.PathLike[str] | None = None,
    include_samples: bool = False,
) -> Result:
    """Compress `model` by `recipe` or to a budget, export it, and measure the file beside the original's.

    With `max_drop` or `min_agreement` the result is the fastest model within the budget, and otherwise the
    most accurate. If nothing meets it, `BudgetError` is raised, and holds the `nearest`. Ctrl-C ends a search
    early, with the best so far.

    Args:
        model: A module, which is left as it was; or a Hugging Face or timm name, or a folder.
        data: Calibration data: a path, or any iterable of batches. Labels are optional.
        eval_data: Data to measure quality on. Without it, part of `data` is held out.
        metric: `metric(predict, eval_data)` returns a score where higher is better. `predict` takes a
            batch, or the model's own arguments, and returns what the model returns.
        target: "onnx"; "executorch" for a phone; "torch" for a checkpoint that runs on halka's kernels; or
            "gguf" for a language model that is to run in llama.cpp.
        recipe: A name, a YAML file or a `Recipe`. By default int8, or q8_0 for GGUF, backed off as far
            as the floor on quality needs.
        max_drop: The most points of accuracy, percent of perplexity or units of `metric` to lose.
        min_agreement: The least percentage of answers that equal the original's. It needs no labels.
        max_size: The file's most bytes, or a size such as "40MB".
        max_memory: The most working memory that opening and running the file may take, likewise.
        speedup: How many times as fast as the float file it must run.
        prefer: "size" for the smallest model within the budget.
        confidence: Such as 0.95: the interval's bound must fit the budget, and not just the measured figure.
        time_limit: Seconds, or a time such as "30m". What the search leaves of it goes to distillation.
            A GGUF run stops at it, and can resume from `checkpoint`.
        layers, skip: The layers to compress, and to leave alone: names, globs, types or modules.
        forward: `forward(model, batch)` runs a batch that halka cannot match to the model's arguments.
        samples, eval_samples: How many samples to calibrate on, and to evaluate on.
        batch_size: The batch that the files are timed on (default 1), and that a path is read in.
        seq_len: The tokens that texts from a path are cut to, and that the files are timed on.
            These two are also the most that a .pte file takes.
        threads: The runtime's threads. By default, as many as PyTorch uses.
        profile: A file from `halka bench --save-profile`. Latencies are then predicted for its device.
        checkpoint: A folder in which a search, training or a GGUF run is saved, and from which it resumes.
        trust: Allow remote code, and files that can unpickle.
        text_column, pair_column, image_column, label_column: The columns to read from a table.
        encoding: That of text files without a byte-order mark, such as "cp1250". By default UTF-8.
        out: A folder to write the result to. It is checked before the work starts, and a run resumes there.
        include_samples: Let the report show the texts and images whose answers changed.
    """
    started, rules, runtime = start_time(), get_target(target), BACKENDS.get(target)
    gguf = runtime is None
    budget = _budget(
        GgufBudget if gguf else Budget,
        None if gguf else recipe,
        max_drop=max_drop,
        min_agreement=min_agreement,
        max_size=max_size,
        max_memory=max_memory,
        speedup=speedup,
        prefer=None if prefer == "speed" else prefer,
        confidence=confidence,
        time_limit=time_limit,
    )
    plan = Recipe.load(rules.default_recipe if recipe is None else recipe)
    if gguf:
        plan = gguf_plan(None if recipe is None else plan, budget, metric)
    check_recipe(plan, rules)
    if budget and runtime and runtime.handicap:
        raise HalkaError(f"{runtime.handicap} A search would time the wrong thing; a recipe needs no times.")
    check_counts(
        samples=samples, eval_samples=eval_samples, batch_size=batch_size, seq_len=seq_len, threads=threads
    )
    if budget and data is None and (budget.max_size or not gguf):
        raise DataError("A search measures the model on data: give some with --data (data= in Python).")
    _check_data(plan, data, eval_data, metric)
    resumed, place = checkpoint_folder(checkpoint), checked_device(device)
    threads = threads or torch.get_num_threads()
    if runtime:
        threads = runtime.start(threads)
    elif profile is not None:
        raise RecipeError("A profile steers a search for speed, and the target gguf has none. Leave it out.")
    forecast = Forecast(Profile.load(profile), runtime, threads) if runtime and profile is not None else None
    options = ReadOptions(
        samples=samples,
        batch_size=batch_size,
        seq_len=seq_len,
        seed=seed,
        text_column=text_column,
        pair_column=pair_column,
        image_column=image_column,
        label_column=label_column,
        encoding=encoding,
    )

    by_default = recipe is None and budget is None

    with ExitStack() as stack, ExitStack() as on_failure:
        output, writes = None, not processes.rank()  # the first process writes for all
        if out is not None and writes:
            output = stack.enter_context(output_in(out, target, may_miss=bool(budget and runtime)))
        if resumed and writes and not (output and resumed.resolve() == output.folder.resolve()):
            stack.enter_context(claimed(resumed))
            stack.enter_context(writing_in(resumed))
        elif output and not resumed and (budget or gguf):
            resumed = output.state()
        finished = Scratch()
        on_failure.callback(finished.remove)
        folder = finished.path

        def opened(task: Task) -> None:
            if output:  # only now are the names of all files known
                with scratch_folder() as assets:
                    task.save_assets(assets)
                    output.check([entry.name for entry in assets.iterdir()])

        if not (runtime and runtime.eager):
            stack.enter_context(unannounced())
        if runtime is None:
            small, report = compress_to_gguf(
                _checked(model),
                data,
                eval_data,
                plan,
                budget,
                options,
                folder,
                layers=layers,
                skip=skip,
                forward=forward,
                device=place,
                eval_samples=eval_samples,
                threads=threads,
                state=resumed,
                trust=trust,
                holds_floor=recipe is None and not (budget and budget.max_size),
                opened=opened,
            )
            on_failure.pop_all()
            return _result(small, report, finished, output)
        opened(task := _open(_checked(model), trust))
        scratch = stack.enter_context(scratch_folder())
        original_file, file = (home / runtime.file_name for home in (scratch, folder))

        reading, draw = time.perf_counter(), draw_for(task, samples) if budget else plan.draw
        if draw:  # a loader that shuffles must give a rerun, and the recipe, the same batches
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.manual_seed(seed)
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
            draw=draw,
        )
        seconds = time.perf_counter() - reading
        shape = batch_size or 1, seq_len or usual_length(task, prepared)
        standard = is_path(data) or data is None
        # A free batch costs a transformer's file speed and memory, and a phone reads one text at a time.
        single = (standard and task.modality == "text") or max_memory is not None
        extent = Extent(batch_size or (1 if single else None), seq_len)
        timing = threads, *shape, standard, extent, forecast, include_samples
        session = Session(task, prepared, runtime, original_file, metric, forward, *timing)
        if budget:
            chosen = {"layers": layers, "skip": skip}
            selection = {k: selector_strings(task.model, v) or [] for k, v in chosen.items() if v is not None}
            candidate = search(
                session,
                budget,
                folder,
                resumed or scratch,
                started,
                selection=selection,
                samples=samples,
                device=place,
                seed=seed,
            )
        else:
            training_data = TrainingData(prepared.training, checkpoint=resumed)
            how = {"target": target, "layers": layers, "skip": skip, "device": place, "seed": seed}
            build = partial(_follow, session, file, how | {"training_data": training_data})
            _check_original(plan, session)
            candidate = hold_floor(session, build(plan), build) if by_default else build(plan)
            candidate.seconds += seconds
            for note in candidate.notes:
                warn(note)
        try:
            report = finish(session, candidate, folder)
        except KeyboardInterrupt:
            if candidate.search is None or candidate.search.ended == "interrupted":
                raise
            say("The search has ended, and its result is being saved. Ctrl-C again gives that up.")
            report = finish(session, candidate, folder)
        on_failure.pop_all()
        return _result(candidate.model, report, finished, output)


def _result(model: nn.Module, report: Report, files: Scratch, output: Output | None) -> Result:
    search = report.search
    result = Result(guard_save_pretrained(model), Recipe.load(manifest_of(model).recipe or {}), report, files)
    if output:
        output.deliver(files.path, missed_budget=bool(search and not search.met))
        output.clear_state(keep_work=bool(search and search.ended != "finished"))
    if search and not search.met:
        error = BudgetError(" ".join(search.statements))
        error.nearest = result
        raise error
    stopped = search.statements[-1:] if search and search.ended != "finished" else []
    for line in (*floor_missed(report), *shortfalls(report), *stopped):
        warn(line)
    return result


def _check_original(recipe: Recipe, session: Session) -> None:
    """A model that the recipe cannot take, or that cannot be exported, is refused at once."""
    if any(step.quantize and takes_blocks(step.quantize, session.runtime.target) for step in recipe.steps):
        Decoder(session.task.model)  # refuses other architectures
    session.export_original()


def _follow(session: Session, file: Path, how: dict[str, Any], recipe: Recipe) -> Candidate:
    """Run a recipe, and export and evaluate its result."""
    started, example = time.perf_counter(), session.example
    small = run_recipe(
        session.task.model, session.data.calibration, recipe, forward=session.forward, example=example, **how
    )
    for earlier in file.parent.glob(f"{file.name}*"):  # of a file that missed the floor
        earlier.unlink()
    with stage("Exporting"):
        exported = session.export(small, file)
    seconds = time.perf_counter() - started
    candidate = Candidate(small, exported.error, exported.operators, None, [], exported.notes, seconds)
    if session.evaluation:
        outcome = session.evaluation.measure(session.open(file))
        candidate.quality, candidate.changed = outcome.quality, outcome.changed
        candidate.misses, candidate.notes = outcome.misses, [*exported.notes, *outcome.notes]
    return candidate


def _budget(kind: type[Budget], recipe: Any, **limits: Any) -> Budget | None:
    given = {name: value for name, value in limits.items() if value is not None}
    if given and recipe is not None:
        raise RecipeError(
            f"Give a recipe or a budget ({', '.join(given)}), not both: a budget searches for its own recipe."
        )
    return validated(kind, given) if given else None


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


def _checked(model: Any) -> Any:
    if not isinstance(model, nn.Module) and not is_path(model):
        raise ModelError(
            f"Expected a torch.nn.Module, a model's name or a folder, got {type(model).__name__}."
        )
    return frozen(model) if isinstance(model, nn.Module) else model


def _open(model: Any, trust: bool) -> Task:
    if isinstance(model, nn.Module):
        return task_for(model)
    with stage("Loading the model"):
        return load_task(os.fspath(model), trust=trust)
