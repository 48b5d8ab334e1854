"""The search over each layer's number format, width and zeros, and over whole blocks."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from halka.backends.runner import LibraryRunner, Runner
from halka.calibration import Batch, BatchCache, Probe, iter_batches, run_checked
from halka.calibration.cache import Recording
from halka.calibration.calling import run_module
from halka.calibration.long_texts import texts_like
from halka.calibration.shards import digest
from halka.checkpoint import CHECKPOINT, load_checkpoint, save_checkpoint
from halka.deadline import OutOfTime
from halka.errors import ModelError
from halka.graph import selector_strings
from halka.layers import manifest_of, stores_of
from halka.measure.quality import OutputEvaluation
from halka.search.build import Builder
from halka.search.clock import BUILDING, MEASURING, Clock
from halka.search.costs import Costs
from halka.search.cuts import Cuts, measure_cuts, measure_zeros
from halka.search.distill import Distiller
from halka.search.factors import Ranks, measure_factors
from halka.search.problem import Problem
from halka.search.record import Attempt, Record
from halka.search.reductions import Reduction, measure_reductions
from halka.search.rounding import RoundingErrors, measure_rounding
from halka.search.space import ERROR, Plan, SearchSpace
from halka.search.strategy import LEAST_ERROR, MOST_ERROR
from halka.search.unseen import agreement_on, expected_drop
from halka.session import Session
from halka.spec import Budget, Draw
from halka.tasks import Task
from halka.tasks.metrics import USERS_METRIC, Metric

_USUAL_SECONDS = 1800  # what samples are counted for, where there is no limit
_USUAL_ERROR = 0.015  # that costs about a point of accuracy
_PASSES = 100  # of the original over the samples to prune on would fill the time
_FEWEST_SAMPLES, _ROUNDING_SAMPLES, _TRAINING_SAMPLES = 32, 64, 24_000
# Of the time that is left: for measuring cuts alone, and for cuts and then zeros.
_SHARE_FOR_CUTS, _SHARE_FOR_EACH = 0.5, 0.3
_SHARE_FOR_REDUCTIONS, _SHARE_FOR_FACTORS, _FACTOR_PASSES = 0.25, 0.15, 100
_SAMPLES_FOR_FACTORS = 0.3  # of those to prune on
_WORTH_FACTORS = 0.05  # the least share of the time in linear layers
_FEWEST_TO_PROBE, _MOST_TO_PROBE = 12, 256
_SHARE_FOR_UNLABELLED, _MOST_UNLABELLED = 0.015, 4000
_LONG_TEXTS, _FOR_LONG_TEXTS = 64, 2  # how many, and how many times the error that they may have


def draw_for(task: Task, samples: int | None) -> Draw:
    most = task.default_samples.calibration * (4 if task.modality == "image" else 10)
    return Draw(calibration=samples or most, training=_TRAINING_SAMPLES)


class LayerProblem(Problem):
    """An error is the square of a `Probe`'s. `stack` owns the caches."""

    distills = True

    def __init__(self, session: Session, budget: Budget, clock: Clock, stack: ExitStack) -> None:
        super().__init__(session, budget, clock)
        model, batches, training = session.task.model, session.data.calibration, session.data.training
        assert batches is not None
        if isinstance(session.evaluation, OutputEvaluation):
            session.evaluation.remember(stack.enter_context(BatchCache()))
        if isinstance(training, Iterator):
            rest = iter_batches(model, training, session.forward)
            training = Recording(batches, rest, stack.enter_context(BatchCache()))
        given = {"layers": session.layers, "skip": session.skip}
        selection = {key: selector_strings(model, x) or [] for key, x in given.items() if x is not None}
        self._builder = Builder(
            session, batches, training, draw_for(session.task, session.samples), selection
        )
        self._int8: nn.Module | None = None
        self._cuts: Cuts | None = None

    @property
    def fingerprint(self) -> object:
        model = self.session.task.model
        state = digest(x for x in model.state_dict().values() if isinstance(x, Tensor))
        if manifest_of(model).edits or any(map(stores_of, model.modules())):
            state += repr(
                time.time()
            )  # its candidates' checkpoints open only on the architecture before that
        calibration = digest(x for batch in self._builder.batches for x in batch.flat())
        return state, repr(model), calibration, self._builder.selection

    def expected_error(self, score: Metric | None, agreement: Metric | None) -> float:
        budget, evaluation, guesses = self.budget, self.session.evaluation, []
        if (drop := budget.max_drop) is not None and score and score.error_for:
            if score is USERS_METRIC and isinstance(evaluation, OutputEvaluation):
                drop *= 100 / max(abs(evaluation.original_score), 1e-30)
            guesses.append(score.error_for(drop))
        if budget.min_agreement is not None and agreement and agreement.error_for:
            guesses.append(agreement.error_for(100 - budget.min_agreement))
        # Unless labels or the budget show it, an output of [batch, width] may as well be features.
        known = budget.min_agreement is not None or self.session.task.labels
        judged = (score if drop is not None or not known else agreement) or (agreement if known else None)
        self._classes = judged is not None and judged.of_classes
        self._expected = min(max(min(guesses, default=_USUAL_ERROR), LEAST_ERROR), MOST_ERROR)
        return self._expected

    def start(self, record: Record) -> None:
        builder, session, clock, self._record = self._builder, self.session, self.clock, record
        pace, usual = _seconds_for_a_sample(builder), session.task.default_samples.calibration
        self._pace = pace
        affordable = min(2 * usual, (self.budget.time_limit or _USUAL_SECONDS) / _PASSES / pace)
        samples = session.samples or max(_FEWEST_SAMPLES, int(affordable) // 16 * 16)
        samples = record.get("samples", int) or record.put("samples", samples)
        builder.prune_samples = builder.batches.head(samples).samples
        fewer = max(_FEWEST_SAMPLES, min(builder.prune_samples, usual) // 2)
        builder.quantize_samples = builder.batches.head(session.samples or fewer).samples
        clock.last["exporting"] = 1.3 * session.export_seconds
        clock.last["pruning"] = 3 * pace * builder.prune_samples + session.export_seconds / 2
        clock.reserve = _report_seconds(session)
        self._distiller = Distiller(builder, record, clock, pace, self.notes)
        self._cuts = record.get("cuts", Cuts)
        if self._cuts and not self._cuts.complete:  # what followed rested on too little
            self._cuts = None
            record.keep(1)
            self._distiller.end()
        if record.was_damaged:
            self._distiller.end()
        self._rounding = record.get("rounding", RoundingErrors) or record.put(
            "rounding", self._measure_rounding()
        )
        with clock.phase("timing layers", math.inf if record.attempts else clock.left()):
            self._costs = Costs(builder.plain, session)

    def space(self, allowed: float, most: float, cuts: bool) -> SearchSpace:
        if cuts and self._cuts is None:
            self._cuts = self._record.put("cuts", self._measure_cuts())
        offered = self._cuts if cuts and self._cuts else Cuts()
        with self.clock.phase("timing layers", math.inf):
            return SearchSpace(self._costs, self._rounding, offered, allowed, most, self.budget.minds_size)

    def build(self, plan: Plan | None, new: bool = True, distill: bool = False) -> nn.Module | None:
        """A pruned model is distilled in float, which is quicker; another has only its rounding to mend."""
        builder, clock, trained = self._builder, self.clock, None
        if plan is None:
            model, self._int8 = self._quantized(), None
            return model
        self._int8 = None
        samples = self._distiller.distillation(plan).samples if distill else builder.prune_samples
        more = samples > builder.prune_samples
        phase = "distilling" if more else "pruning" if new and plan.prunes else "planning"
        with clock.phase(phase, clock.left(*BUILDING[1:])):
            model = builder.prune(plan, samples)
        if distill and plan.prunes:
            trained = self._distiller.train(model, plan, clock.left(*BUILDING[1:]))
            if trained is None and not (new or more):
                return None
        with clock.phase("quantizing", clock.left(*MEASURING)):
            model = builder.quantize(model if trained is None else trained, plan)
        if distill and not plan.prunes:
            trained = self._distiller.train(model, plan, clock.left(*MEASURING))
            return model if trained is None and new else trained
        return model

    def check(self, attempt: Attempt, model: nn.Module, runner: Runner) -> None:
        budget, summary, evaluation = self.budget, attempt.summary, self.session.evaluation
        if not (isinstance(evaluation, OutputEvaluation) and isinstance(runner, LibraryRunner)):
            return
        if budget.max_drop is not None and (outcome := attempt.candidate.outcome) and outcome.changes:
            spare = self._last_batches(
                min(_MOST_UNLABELLED, self._samples_for(_SHARE_FOR_UNLABELLED)), unused=True
            )
            summary.expected_drop = expected_drop(outcome, runner, evaluation.original, spare)
            if (drop := summary.expected_drop or 0) > max(budget.max_drop, 100 / outcome.quality.samples):
                summary.misses.append(f"its changed answers point to a drop of {drop:.2f} points on new data")
        if (reduction := attempt.plan.reduction) and "merge" in reduction.step:
            # Only a user's metric may know how to read the evaluation data.
            usual = self._last_batches(_MOST_UNLABELLED) if evaluation.metric else evaluation.data.batches()
            texts = texts_like(self.session.timed, usual, _LONG_TEXTS)
            if texts:
                summary.long_texts = agreement_on(self.session.task, runner, evaluation.original, texts)
                error = self._probe(self._builder.plain, texts).error(model) ** 2
                most = _FOR_LONG_TEXTS * max(self._expected, attempt.plan.totals[ERROR])
                if budget.limits_quality and error > most:
                    summary.misses.append(f"on texts of the timed length, its error is {error**0.5:.0%}")

    def describe(self, plan: Plan, model: nn.Module | None = None) -> str:
        return str(plan) + ", distilled" * (model is not None and self._distiller.was_distilled(model))

    def store(self, model: nn.Module, folder: Path) -> None:
        if not (folder / CHECKPOINT).exists():  # or it is the exported file
            save_checkpoint(model, folder / CHECKPOINT)

    def restore(self, attempt: Attempt, folder: Path) -> nn.Module:
        model = load_checkpoint(folder / CHECKPOINT, self.session.task.model)
        manifest_of(model).diagnosis = attempt.diagnosis
        return model

    @property
    def mends(self) -> float:
        return self._distiller.mends

    @property
    def under_way(self) -> Plan | None:
        return self._distiller.current.plan if self._distiller.current else None

    def end_candidate(self) -> None:
        self._distiller.end()

    @property
    def frozen(self) -> dict[str, str]:
        return self._cuts.frozen if self._cuts else {}

    @property
    def complete(self) -> bool:
        return self._cuts is None or self._cuts.complete

    def _quantized(self) -> nn.Module:
        if self._int8 is None:
            with self.clock.phase("quantizing", self.clock.left(*MEASURING)):
                self._int8 = self._builder.int8()
        return self._int8

    def _last_batches(self, samples: int, unused: bool = False) -> list[Batch]:
        """Those that a step is the least likely to have seen. If `unused`, none that pruning has."""
        batches = self._builder.batches
        count = len(batches.head(samples))
        count = min(count, len(batches) - len(batches.head(self._builder.prune_samples))) if unused else count
        return [batches[len(batches) - 1 - index] for index in range(count)]

    def _samples_for(self, share: float) -> int:
        """That the original runs on in this share of the search's time."""
        return max(1, int(share * (self.budget.time_limit or _USUAL_SECONDS) / self._pace))

    def _probe(self, model: nn.Module, batches: list[Batch]) -> Probe:
        return Probe(model, batches, math.inf, centred=True, classes=self._classes)

    def _measure_reductions(self, refused: dict[str, str]) -> tuple[list[Reduction], bool]:
        """And whether there was time for all. Whoever names some layers wants the rest left alone."""
        found: list[Reduction] = []
        if self.budget.whole_input or "layers" in self._builder.selection:
            return found, True
        seconds = _SHARE_FOR_REDUCTIONS * self._room()

        def probes(passes: int) -> list[Probe]:
            batches = self._to_probe(seconds / 3 / passes)
            texts = texts_like(self.session.timed, batches, _LONG_TEXTS // 4)
            return [self._probe(self._builder.plain, each) for each in (batches, texts) if each]

        try:
            with self.clock.phase("measuring sensitivity", seconds), suppress(ModelError):
                found.extend(
                    measure_reductions(self._builder.start_pruning(), probes, self._expected, refused)
                )
        except OutOfTime:
            return found, False
        return found, True

    def _to_probe(self, seconds: float) -> list[Batch]:
        """As many batches as the original runs on in that time."""
        return self._last_batches(int(np.clip(seconds / self._pace, _FEWEST_TO_PROBE, _MOST_TO_PROBE)))

    def _room(self) -> float:
        """The seconds that measuring may take a share of. Two candidates are to follow, or at least one."""
        left = self.clock.left(*BUILDING)
        return max(left - self.clock.forecast(*BUILDING), left / 2)

    def _measure_factors(self, refused: dict[str, str]) -> dict[str, list[Ranks]]:
        found: dict[str, list[Ranks]] = {}
        seconds, layers = _SHARE_FOR_FACTORS * self._room(), self._costs.layers.values()
        linear, whole = (
            sum(x.profiled.ms for x in layers if x.role == "linear" or every) for every in (False, True)
        )
        if linear < _WORTH_FACTORS * whole and not self.budget.minds_size:
            return found
        try:
            with self.clock.phase("measuring sensitivity", seconds), suppress(ModelError):
                run, batches = (
                    self._builder.start_pruning(_SAMPLES_FOR_FACTORS),
                    self._to_probe(seconds / _FACTOR_PASSES),
                )
                found.update(measure_factors(run, batches, self._classes, self.budget.minds_size))
        except OutOfTime:
            refused["low-rank factors"] = "there was no time to measure them all"
        return found

    def _measure_rounding(self) -> RoundingErrors:
        builder = self._builder
        batches = self._last_batches(min(_ROUNDING_SAMPLES, builder.quantize_samples))
        with self.clock.phase("measuring sensitivity", self.clock.left(*MEASURING)):
            model = self._quantized()
            torch.manual_seed(self.session.seed)
            return measure_rounding(model, builder.plain, batches, self.session.target, self._classes)

    def _measure_cuts(self) -> Cuts:
        builder, clock, zeros = self._builder, self.clock, self.session.target.skips_zeros
        share = _SHARE_FOR_EACH if zeros else _SHARE_FOR_CUTS
        refused: dict[str, str] = {}
        reductions, in_time = self._measure_reductions(refused)
        class_shares: list[float] = []
        with clock.phase("measuring sensitivity", share * self._room()):
            try:
                cuts = measure_cuts(builder.prunables, self._expected)
                class_shares = stats.probe.class_shares if (stats := builder.prunables.stats) else []
            except ModelError as error:
                cuts = Cuts(frozen={"": str(error).rstrip(".")})
            except OutOfTime:
                cuts = Cuts(frozen={"": "there was no time to measure it"}, complete=False)
        if zeros:
            with clock.phase("measuring sensitivity", share * self._room()):
                measure_zeros(cuts, builder.start_pruning())
        # A cut is tried on too few samples for the few scores that count, so all trials give one factor.
        if self._classes and class_shares:
            cuts.scale(float(np.mean(np.nan_to_num(class_shares, posinf=1))))
        cuts.reductions, cuts.factors = reductions, self._measure_factors(refused)
        cuts.frozen |= refused
        cuts.complete &= in_time
        return cuts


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
    fixed = 8 + 2 * session.backend.process_seconds
    return fixed + 0.7 * session.export_seconds + 80 * call + session.open_original().bytes / 15e6
