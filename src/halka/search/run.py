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
from halka.backends.pytorch.eager import run_module
from halka.calibration import iter_batches, run_checked
from halka.calibration.cache import BatchCache, Recording
from halka.calibration.shards import digest
from halka.deadline import OutOfTime
from halka.errors import BudgetError, DataError, HalkaError, ModelError
from halka.kernels import unannounced
from halka.layers import manifest_of, stores_of
from halka.measure.costs import working_memory
from halka.measure.results import SearchSummary
from halka.progress import say
from halka.search.build import Builder
from halka.search.clock import MEASURING, Clock
from halka.search.costs import Costs
from halka.search.cuts import Cuts, measure_cuts, measure_zeros
from halka.search.fixed_sequence import fixed_sequence
from halka.search.journal import Journal
from halka.search.rounding import measure_rounding
from halka.search.space import SearchSpace
from halka.search.strategy import Strategy, expected_error
from halka.search.trials import Trials
from halka.search.verdict import check_provable, statements
from halka.session import Candidate, Session
from halka.spec import Budget, Draw
from halka.tasks import Task
from halka.tasks.preparing import default_samples

_USUAL_SECONDS = 1800  # what samples are counted for, where there is no limit
_PASSES = 100  # of the original over the samples to prune on would fill the time
_FEWEST_SAMPLES, _NOISE_SAMPLES, _TRAINING_SAMPLES = 32, 64, 24_000
# Of the time that is left: for measuring cuts alone, and for cuts and then zeros.
_SHARE_FOR_CUTS, _SHARE_FOR_EACH = 0.5, 0.3


def draw_for(task: Task, samples: int | None) -> Draw:
    most = default_samples(task).calibration * (4 if task.modality == "image" else 10)
    return Draw(calibration=samples or most, training=_TRAINING_SAMPLES)


def search(
    session: Session,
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
    clock, batches = Clock(started, budget.time_limit), session.data.calibration
    assert batches is not None
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(unannounced())
        if session.evaluation:
            session.evaluation.remember(stack.enter_context(BatchCache()))
        expected = check_budget(session, budget)
        session.export_original()
        if budget.max_memory:  # so that it fails now, if it is to
            working_memory(session.open(session.original_file), session.timed)
        training = session.data.training
        if isinstance(training, Iterator):
            rest = iter_batches(session.task.model, training, session.forward)
            training = Recording(batches, rest, stack.enter_context(BatchCache()))
        draw = draw_for(session.task, samples)
        builder = Builder(session, batches, training, draw, selection, device, seed)
        limits = budget.model_dump(exclude={"time_limit"})
        profile = session.forecast and session.forecast.profile.model_dump_json()
        identity = (
            _fingerprint(session),
            limits,
            session.runtime.label,
            session.extent[:2],
            profile,
            selection,
            samples,
            seed,
            session.include_samples,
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
    manifest, candidates = manifest_of(model), [each.candidate for each in journal.found.attempts]
    manifest.frozen |= journal.found.cuts.frozen if journal.found.cuts else {}
    said = statements(budget, attempt.candidate, candidates)
    if ended != "finished":
        cause = "The time ran out" if ended == "time" else "The search was interrupted"
        said.append(f"{cause} before every candidate was tried. The same command goes on from there.")
    summary = SearchSummary(
        budget=budget,
        rungs=candidates,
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
        attempt.candidate.quality,
        attempt.changed,
        [*attempt.notes, *trials.notes],
        clock.elapsed,
        summary,
        attempt.floor_misses,
    )


def check_budget(session: Session, budget: Budget) -> float:
    """Refuse a limit on quality that the data cannot test. Returns about the error that it allows."""
    evaluation = session.evaluation
    if evaluation is None:
        if budget.limits_quality:
            raise DataError("There is too little data to hold any out for evaluation. Give more, or --eval.")
        return expected_error(budget, None, None, 1)
    score, agreement = evaluation.figures(session.example)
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
    return expected_error(budget, score, agreement, evaluation.original_score if score == "metric" else 1)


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
        session, found = builder.session, journal.found
        self._pace = _seconds_for_a_sample(builder)
        usual = default_samples(session.task).calibration
        affordable = min(2 * usual, (budget.time_limit or _USUAL_SECONDS) / _PASSES / self._pace)
        found.samples = found.samples or samples or max(_FEWEST_SAMPLES, int(affordable) // 16 * 16)
        builder.prune_samples = builder.batches.head(found.samples).samples
        fewer = max(_FEWEST_SAMPLES, min(builder.prune_samples, usual) // 2)
        builder.quantize_samples = builder.batches.head(samples or fewer).samples
        clock.last["exporting"] = 1.3 * session.export_seconds
        clock.last["pruning"] = 3 * self._pace * builder.prune_samples + session.export_seconds / 2
        clock.reserve = _report_seconds(session)
        self._int8 = cache(self._quantized)

    def go(self) -> tuple[Trials, Literal["finished", "time", "interrupted"]]:
        budget, attempts, trials = self._budget, self._journal.found.attempts, None
        if attempts:
            say(f"Going on from the {len(attempts)} candidates in {self._journal.folder}.")
        try:
            trials = Trials(budget, self._builder, self._strategy(), self._journal, self._clock, self._pace)
            trials.plain(self._int8, budget.confidence or 0.95)
            self._int8.cache_clear()
            fixed_sequence(trials, budget.confidence)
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

    def _strategy(self) -> Strategy:
        builder, found, clock = self._builder, self._journal.found, self._clock
        if found.rounding is None:
            # The last batches, which quantizing is the least likely to have seen.
            count = len(builder.batches.head(min(_NOISE_SAMPLES, builder.quantize_samples)))
            batches = [builder.batches[len(builder.batches) - 1 - index] for index in range(count)]
            with clock.phase("measuring sensitivity", clock.left(*MEASURING)):
                model = self._int8()
                torch.manual_seed(builder.seed)
                found.rounding = measure_rounding(model, builder.plain, batches, builder.target)
            self._journal.save()
        rounding, budget = found.rounding, self._budget
        size_matters = bool(budget.max_size or budget.max_memory) or budget.prefer == "size"
        with clock.phase("timing layers", math.inf if found.attempts else clock.left()):
            costs = Costs(builder.plain, builder.session)

            def space(cuts: Cuts, allowed: float, most: float) -> SearchSpace:
                with clock.phase("timing layers", math.inf):
                    return SearchSpace(costs, rounding, cuts, allowed, most, size_matters)

            return Strategy(self._budget, self._expected, space, self._cuts)

    def _cuts(self) -> Cuts:
        builder, found, clock = self._builder, self._journal.found, self._clock
        if found.cuts is None:
            share = _SHARE_FOR_EACH if builder.target.skips_zeros else _SHARE_FOR_CUTS
            with clock.phase("measuring sensitivity", share * clock.left()):
                try:
                    cuts = measure_cuts(builder.prunables, self._expected)
                except ModelError as error:
                    cuts = Cuts(frozen={"": str(error).rstrip(".")})
                except OutOfTime:
                    cuts = Cuts(frozen={"": "there was no time to measure it"}, complete=False)
            if builder.target.skips_zeros:
                with clock.phase("measuring sensitivity", share * clock.left()):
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


def _report_seconds(session: Session) -> float:
    """A generous guess at the last measurements and the report."""
    timed, started = session.timed, time.perf_counter()
    run_module(session.task.model, timed)
    call = time.perf_counter() - started
    fixed = 8 + 2 * session.runtime.process_seconds
    return fixed + 0.7 * session.export_seconds + 80 * call + session.original_file.stat().st_size / 15e6


def _fingerprint(session: Session) -> tuple[object, ...]:
    """Of the model, the data and how the files are timed."""
    model, evaluation = session.task.model, session.evaluation
    state = digest(x for x in model.state_dict().values() if isinstance(x, Tensor))
    calibration = digest(x for batch in session.data.calibration or () for x in batch.flat())
    if manifest_of(model).edits or any(map(stores_of, model.modules())):
        state += repr(time.time())  # its candidates' checkpoints open only on the architecture before that
    shapes = [list(x.shape) for x in session.timed.tensors.values()]
    return state, repr(model), calibration, evaluation and evaluation.fingerprint, shapes, session.threads
