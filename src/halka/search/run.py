"""One search from start to end."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from halka import processes
from halka.calibration import iter_batches, run_checked
from halka.calibration.shards import digest
from halka.calibration.shelf import Recording, Shelf
from halka.deadline import OutOfTime
from halka.errors import BudgetError, DataError, HalkaError, ModelError
from halka.kernels import unannounced
from halka.layers import ledger_of, stores_of
from halka.pipeline.data import default_samples
from halka.progress import say
from halka.report.measure import working_memory
from halka.report.schema import SearchSummary
from halka.report.setting import Candidate, Setting
from halka.search.build import Builder
from halka.search.clock import MEASURING, Clock
from halka.search.costs import Costs
from halka.search.cuts import Cuts, measure_cuts, measure_zeros
from halka.search.journal import Journal
from halka.search.ladder import Ladder, expected_damage
from halka.search.menu import Menu
from halka.search.noise import measure_noise
from halka.search.trials import Trials
from halka.search.verdict import check_provable, statements
from halka.search.walk import walk
from halka.spec import Budget, Draw
from halka.targets.pytorch.eager import run_module
from halka.tasks import Task

_USUAL_SECONDS = 1800  # what samples are counted for, where there is no limit
_PASSES = 100  # of the original over the samples to prune on would fill the time
_FEWEST_SAMPLES, _NOISE_SAMPLES, _TRAINING_SAMPLES = 32, 64, 24_000
# Of the time that is left: for measuring cuts alone, and for cuts and then zeros.
_SHARE_FOR_CUTS, _SHARE_FOR_EACH = 0.5, 0.3


def draw_for(task: Task, samples: int | None) -> Draw:
    most = default_samples(task).calibration * (4 if task.modality == "image" else 10)
    return Draw(calibration=samples or most, training=_TRAINING_SAMPLES)


def search(
    setting: Setting,
    budget: Budget,
    folder: Path,
    state: Path,
    started: float,
    *,
    selection: dict[str, list[str]],
    samples: int | None,
    device: torch.device | None,
    seed: int,
) -> Candidate:
    """Put the best file that it finds into `folder`. `state` is where it can resume from."""
    if processes.count() > 1:
        raise HalkaError("A search times models on this machine, so run it in one process, and alone.")
    clock, batches = Clock(started, budget.time_limit), setting.data.calibration
    assert batches is not None
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(unannounced())
        if setting.evaluation:
            setting.evaluation.remember(stack.enter_context(Shelf()))
        expected = check_budget(setting, budget)
        setting.export_original()
        if budget.max_memory:  # so that it fails now, if it is to
            working_memory(setting.open(setting.original_file), setting.timed)
        training = setting.data.training
        if isinstance(training, Iterator):
            rest = iter_batches(setting.task.model, training, setting.forward)
            training = Recording(batches, rest, stack.enter_context(Shelf()))
        draw = draw_for(setting.task, samples)
        builder = Builder(setting, batches, training, draw, selection, device, seed)
        limits = budget.model_dump(exclude={"time_limit"})
        profile = setting.forecast and setting.forecast.profile.model_dump_json()
        identity = (
            _fingerprint(setting),
            limits,
            setting.runtime.label,
            setting.extent[:2],
            profile,
            selection,
            samples,
            seed,
            setting.include_samples,
        )
        journal = Journal(state, identity)
        run = _Search(builder, budget, journal, clock, samples, expected)
        trials, ended = run.go()
        position = trials.best
        model, attempt = trials.model(position), journal.found.attempts[position]
    for name in attempt.sha256:
        shutil.copyfile(journal.place(position) / name, folder / name)
    if ended == "finished" and not attempt.passed:  # more time, or a quieter machine, deserves a fresh start
        shutil.rmtree(journal.folder)
    ledger, rungs = ledger_of(model), [each.rung for each in journal.found.attempts]
    ledger.frozen |= journal.found.cuts.frozen if journal.found.cuts else {}
    said = statements(budget, attempt.rung, rungs)
    if ended != "finished":
        cause = "The time ran out" if ended == "time" else "The search was interrupted"
        said.append(f"{cause} before every rung was tried. The same command goes on from there.")
    summary = SearchSummary(
        budget=budget,
        rungs=rungs,
        chosen=position,
        met=attempt.passed,
        ended=ended,
        seconds={"preparing": clock.elapsed - sum(clock.spent.values()), **clock.spent},
        statements=said,
    )
    return Candidate(
        model,
        attempt.export_error,
        attempt.operators,
        attempt.rung.quality,
        attempt.changed,
        [*attempt.notes, *trials.notes],
        clock.elapsed,
        summary,
        attempt.floor_misses,
    )


def check_budget(setting: Setting, budget: Budget) -> float:
    """Refuse a limit on quality that the data cannot test. Returns about the damage that it allows."""
    evaluation = setting.evaluation
    if evaluation is None:
        if budget.limits_quality:
            raise DataError("There is too little data to hold any out for evaluation. Give more, or --eval.")
        return expected_damage(budget, None, None, 1)
    score, agreement = evaluation.figures(setting.example)
    if budget.max_drop is not None and score is None:
        raise DataError(
            "max_drop needs labels, text for perplexity, scored pairs or a metric, and the evaluation data "
            "has none. Without them, the budget is --min-agreement (min_agreement= in Python), such as 98."
        )
    if evaluation.samples is not None:
        check_provable(budget, evaluation.samples, score, agreement)
    bound = budget.confidence if score == "metric" and budget.max_drop is not None else None
    if bound and evaluation.metric_interval(evaluation.original, bound) is None:
        raise DataError(
            "confidence needs an interval for the metric. That takes eval_data as a list or a DataLoader "
            "of 5 batches or more, and a metric that also scores a list of some of them."
        )
    return expected_damage(budget, score, agreement, evaluation.original_score if score == "metric" else 1)


class _Search:
    def __init__(
        self,
        builder: Builder,
        budget: Budget,
        journal: Journal,
        clock: Clock,
        samples: int | None,
        expected: float,
    ) -> None:
        self._expected = expected
        self._builder, self._budget, self._journal, self._clock = builder, budget, journal, clock
        setting, found = builder.setting, journal.found
        self._pace = _seconds_for_a_sample(builder)
        usual = default_samples(setting.task).calibration
        affordable = min(2 * usual, (budget.time_limit or _USUAL_SECONDS) / _PASSES / self._pace)
        found.samples = found.samples or samples or max(_FEWEST_SAMPLES, int(affordable) // 16 * 16)
        builder.prune_samples = builder.batches.head(found.samples).samples
        fewer = max(_FEWEST_SAMPLES, min(builder.prune_samples, usual) // 2)
        builder.quantize_samples = builder.batches.head(samples or fewer).samples
        clock.last["exporting"] = 1.3 * setting.export_seconds
        clock.last["pruning"] = 3 * self._pace * builder.prune_samples + setting.export_seconds / 2
        clock.reserve = _report_seconds(setting)
        self._int8 = cache(self._quantized)

    def go(self) -> tuple[Trials, Literal["finished", "time", "interrupted"]]:
        budget, attempts, trials = self._budget, self._journal.found.attempts, None
        if attempts:
            say(f"Going on from the {len(attempts)} rungs in {self._journal.folder}.")
        try:
            trials = Trials(budget, self._builder, self._ladder(), self._journal, self._clock, self._pace)
            trials.plain(self._int8, budget.confidence or 0.95)
            self._int8.cache_clear()
            walk(trials, budget.confidence)
        except KeyboardInterrupt:
            if trials is None or not attempts:
                raise
            say("Interrupted. Saving the best so far; Ctrl-C again leaves that to the next run.")
            return trials, "interrupted"
        except OutOfTime:
            if trials is None or not attempts:
                raise BudgetError(
                    f"The time limit of {budget.time_limit:,.0f} s is too short to build, measure and report "
                    "even one file. Allow more, or use fewer --samples and --eval-samples."
                ) from None
            return trials, "time"
        cuts = self._journal.found.cuts
        return trials, "time" if trials.cut_short or (cuts and not cuts.complete) else "finished"

    def _quantized(self) -> nn.Module:
        with self._clock.phase("quantizing", self._clock.left(*MEASURING)):
            return self._builder.int8()

    def _ladder(self) -> Ladder:
        builder, found, clock = self._builder, self._journal.found, self._clock
        if found.noise is None:
            # The last batches, which quantizing is the least likely to have seen.
            count = len(builder.batches.head(min(_NOISE_SAMPLES, builder.quantize_samples)))
            batches = [builder.batches[len(builder.batches) - 1 - index] for index in range(count)]
            with clock.phase("measuring damage", clock.left(*MEASURING)):
                model = self._int8()
                torch.manual_seed(builder.seed)
                found.noise = measure_noise(model, builder.plain, batches, builder.target)
            self._journal.save()
        noise, budget = found.noise, self._budget
        size_matters = bool(budget.max_size or budget.max_memory) or budget.prefer == "size"
        with clock.phase("timing layers", math.inf if found.attempts else clock.left()):
            costs = Costs(builder.plain, builder.setting)

            def menu(cuts: Cuts, allowed: float, most: float) -> Menu:
                with clock.phase("timing layers", math.inf):
                    return Menu(costs, noise, cuts, allowed, most, size_matters)

            return Ladder(self._budget, self._expected, menu, self._cuts)

    def _cuts(self) -> Cuts:
        builder, found, clock = self._builder, self._journal.found, self._clock
        if found.cuts is None:
            share = _SHARE_FOR_EACH if builder.target.skips_zeros else _SHARE_FOR_CUTS
            with clock.phase("measuring damage", share * clock.left()):
                try:
                    cuts = measure_cuts(builder.atlas, self._expected)
                except ModelError as error:
                    cuts = Cuts(frozen={"": str(error).rstrip(".")})
                except OutOfTime:
                    cuts = Cuts(frozen={"": "there was no time to measure it"}, complete=False)
            if builder.target.skips_zeros:
                with clock.phase("measuring damage", share * clock.left()):
                    measure_zeros(cuts, builder.start_pruning())
            found.cuts = cuts
            self._journal.save()
        return found.cuts


def _seconds_for_a_sample(builder: Builder) -> float:
    batches, seconds = builder.batches.head(_FEWEST_SAMPLES), list[float]()
    for batch in (batches[0], *batches):  # the first call warms up
        started = time.perf_counter()
        run_checked(builder.plain, batch, 1)
        seconds.append(time.perf_counter() - started)
    return sum(seconds[1:]) / batches.samples


def _report_seconds(setting: Setting) -> float:
    """A generous guess at the last measurements and the report."""
    timed, started = setting.timed, time.perf_counter()
    run_module(setting.task.model, timed)
    call = time.perf_counter() - started
    fixed = 8 + 2 * setting.runtime.process_seconds
    return fixed + 0.7 * setting.export_seconds + 80 * call + setting.original_file.stat().st_size / 15e6


def _fingerprint(setting: Setting) -> tuple[object, ...]:
    """Of the model, the data and how the files are timed."""
    model, evaluation = setting.task.model, setting.evaluation
    state = digest(x for x in model.state_dict().values() if isinstance(x, Tensor))
    calibration = digest(x for batch in setting.data.calibration or () for x in batch.flat())
    if ledger_of(model).edits or any(map(stores_of, model.modules())):
        state += repr(time.time())  # its rungs' checkpoints open only on the architecture before that
    shapes = [list(x.shape) for x in setting.timed.tensors.values()]
    return state, repr(model), calibration, evaluation and evaluation.fingerprint, shapes, setting.threads
