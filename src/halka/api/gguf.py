"""`compress` for the target gguf."""

import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from pydantic import model_validator
from torch import nn

from halka.backends.gguf import HOW_TO_INSTALL, LlamaCpp, check_decoder, vocabulary_of
from halka.backends.gguf.divergence import SHORTEST
from halka.calibration import Forward
from halka.checkpoint import CHECKPOINT
from halka.deadline import OutOfTime, start_time, within
from halka.decoders import Decoder
from halka.errors import BudgetError, ModelError, RecipeError, warn
from halka.layers import manifest_of
from halka.measure.generation import of_one_length
from halka.measure.results import Floor
from halka.pipeline.gguf import Solution, finish_gguf
from halka.progress import announce, say, stage
from halka.quantization.decoder.choose import Errors, Types, as_step
from halka.quantization.decoder.run import Solver, windows_of
from halka.report import Report
from halka.scratch import scratch_folder
from halka.session import HELD_OUT
from halka.spec import Budget, QuantizeStep, Recipe
from halka.steps import run_recipe
from halka.steps.block_types import types_within
from halka.steps.run import record_recipe, restricted
from halka.tasks import ReadOptions, Task, describe
from halka.tasks.decoders import open_decoder
from halka.tasks.preparing import default_samples, prepare_data
from halka.tasks.processors import Tokenizer
from halka.tasks.reading import WINDOW
from halka.training import TrainingData


class GgufBudget(Budget):
    """No search runs, so a time limit may stand alone."""

    @model_validator(mode="after")
    def _consistent(self) -> "GgufBudget":
        if others := self.model_fields_set - {"max_size", "time_limit"}:
            raise ValueError(f"For GGUF the budget is max_size, and not {', '.join(sorted(others))}")
        return self


def gguf_plan(recipe: Recipe | None, budget: Budget | None, metric: object) -> Recipe:
    """The recipe, ending in a quantize step. With a size, that step's types are chosen later."""
    if metric is not None:
        raise RecipeError("A metric cannot run in llama.cpp. The report has perplexity and KL divergence.")
    fields = recipe.to_dict() if recipe else {"steps": []}
    if not recipe or not recipe.steps[-1].quantize:
        fields["steps"].append({"quantize": {"weights": "q8_0"}})
    elif budget and budget.max_size:
        raise RecipeError("max_size chooses the types, so a recipe beside it may only prune and train.")
    return Recipe.load(fields)


def compress_to_gguf(
    source: Any,
    data: Any,
    eval_data: Any,
    plan: Recipe,
    budget: Budget | None,
    options: ReadOptions,
    folder: Path,
    *,
    layers: Any,
    skip: Any,
    forward: Forward | None,
    device: torch.device | None,
    eval_samples: int | None,
    threads: int,
    state: Path | None,
    trust: bool,
    holds_floor: bool,
    opened: Callable[[Task], None],
) -> tuple[nn.Module, Report]:
    """Fill `folder`. The model is only loaded whole if steps before the last one need that.

    `opened` is called before the work starts.
    """
    started = start_time()
    with stage("Opening the model"):
        task, original = open_decoder(source, trust, device, whole=len(plan.steps) > 1 or forward is not None)
    check_decoder(original)
    if isinstance(source, nn.Module) and not original.config.name_or_path:
        raise ModelError(
            "A GGUF file holds its tokenizer, and this model names none. Save both to a folder and pass "
            "that, or use halka.quantize and then halka.export with tokenizer=."
        )
    assert isinstance(task.processor, Tokenizer)
    tokenizer = task.processor.tokenizer
    vocabulary = vocabulary_of(tokenizer, original)
    plan = restricted(plan, task.model, layers, skip)
    opened(task)
    if LlamaCpp.find() is None:
        announce(f"llama.cpp was not found, so the file will not be verified or timed. {HOW_TO_INSTALL}")

    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        # A loader that shuffles must give a rerun the same batches, or nothing would resume.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(options.seed)
        prepared = prepare_data(
            task,
            data,
            eval_data,
            replace(options, seq_len=min(options.seq_len or WINDOW, original.context)),
            eval_samples=eval_samples or default_samples(task).held_out,
            for_metric=False,
            forward=forward,
            stack=stack,
            training=plan.training,
            draw=plan.draw,
        )
        tests, batches = prepared.evaluation, prepared.calibration
        windows = windows_of(tests.batches(), original) if tests else []
        if tests and tests.held_out and sum(map(len, windows)) < SHORTEST:  # the end of a short text
            tests = None
        windows = of_one_length(windows) if tests else []
        if held_out := bool(tests and tests.held_out):
            warn(HELD_OUT)
        limit, decoder, step = budget and budget.max_size, original, plan.steps[-1].action
        assert isinstance(step, QuantizeStep)
        try:
            with within(((budget and budget.time_limit) or float("inf")) - (time.monotonic() - started)):
                if len(plan.steps) > 1:
                    earlier = plan.model_copy(update={"steps": plan.steps[:-1]})
                    how: dict[str, Any] = {"forward": forward, "device": device, "seed": options.seed}
                    training_data = TrainingData(prepared.training, checkpoint=state)
                    pruned = run_recipe(
                        task.model, batches, earlier, target="gguf", training_data=training_data, **how
                    )
                    decoder = Decoder(pruned, device)
                calibration = batches and windows_of(batches.head(step.samples), decoder)
                solver = Solver(decoder, calibration, step, state or scratch, options.seed)  # type: ignore[arg-type]
                types = types_within(solver, limit, vocabulary, task.name) if limit else solver.recipe_types()
                model = solver.solve(types)
        except OutOfTime:
            again = "The same call goes on where this one stopped. " if state else ""
            raise BudgetError(
                f"The time limit came before the last block. {again}Fewer samples take less time."
            ) from None
        last = as_step(decoder, types, step) if limit else plan.to_dict()["steps"][-1]["quantize"]
        notes = [*prepared.notes, *[HELD_OUT] * held_out]

        def finish(step: dict[str, Any], backed_off: Floor | None = None) -> Report:
            done = Recipe.load(plan.to_dict() | {"steps": [{"quantize": step}]})
            earlier = manifest_of(decoder.model)
            record_recipe(model, done, earlier, earlier.origin or describe(task.model))
            seconds = time.monotonic() - started
            solution = Solution(
                task, original, tokenizer, vocabulary, solver, types, model, limit or None, seconds
            )
            with torch.no_grad():
                return finish_gguf(solution, windows, held_out, notes, threads, folder, scratch, backed_off)

        report, rounded = finish(last), types
        missed = report.floor.misses if report.floor else []
        while holds_floor and types and report.floor and report.floor.misses:
            say(f"{report.floor.misses[0].capitalize()}. Backing off.")
            model = solver.solve(types := _least_damaged(types, solver.errors))
            spared = [decoder.paths[name] for name in rounded if name not in types]
            in_float = (
                {"overrides": [{"layers": spared, "weights": "fp16"}]} if types else {"weights": "fp16"}
            )
            (folder / CHECKPOINT).unlink()
            given_up = f"{len(spared)} of {len(rounded)} layers keep fp16 weights"
            report = finish(last | in_float, Floor(misses=[], default_misses=missed, given_up=given_up))
        return model, report


def _least_damaged(types: Types, errors: Errors) -> Types:
    """The layers that do the last tenth of the error, up to three quarters of all. None without data."""
    order = sorted(types, key=lambda name: errors[name][types[name]]) if errors else []
    sums = list(accumulate(errors[name][types[name]] for name in order))
    count = min(bisect_right(sums, sums[-1] / 10), 3 * len(order) // 4) if sums else 0
    return {name: types[name] for name in order[:count]}
