"""The search over each layer's number format, width and zeros, and over whole blocks."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor, nn

from halka.backends.runner import LibraryRunner, Runner
from halka.calibration import BatchCache, iter_batches, run_checked
from halka.calibration.cache import Recording
from halka.calibration.calling import run_module
from halka.calibration.long_texts import texts_like
from halka.calibration.shards import digest
from halka.checkpoint import CHECKPOINT, load_checkpoint, save_checkpoint
from halka.graph import selector_strings
from halka.layers import manifest_of, stores_of
from halka.measure.quality import OutputEvaluation
from halka.search.build import Builder
from halka.search.clock import BUILDING, MEASURING, Clock
from halka.search.costs import Costs
from halka.search.cuts import Cuts
from halka.search.distill import Distiller
from halka.search.problem import Problem
from halka.search.record import Attempt, Record
from halka.search.rounding import RoundingErrors
from halka.search.sensitivity import Sensitivity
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
_FEWEST_SAMPLES, _TRAINING_SAMPLES = 32, 24_000
_TELLING = 0.05  # of the expected error: the least in cuts that says how good their estimates are
_UNDERRATED, _MOST_CORRECTION = 1.3, 6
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
        self._sensitivity = Sensitivity(builder, self.budget, clock, pace, self._expected, self._classes)
        self._cuts = record.get("cuts", Cuts)
        if self._cuts and not self._cuts.complete:  # what followed rested on too little
            self._cuts = None
            record.keep(1)
            self._distiller.end()
        if record.was_damaged:
            self._distiller.end()
        self._rounding = record.get("rounding", RoundingErrors) or record.put(
            "rounding", self._sensitivity.rounding(self._quantized())
        )
        with clock.phase("timing layers", math.inf if record.attempts else clock.left()):
            self._costs = Costs(builder.plain, session)

    def space(self, allowed: float, most: float, cuts: bool) -> SearchSpace:
        if cuts and self._cuts is None:
            self._cuts = self._record.put("cuts", self._sensitivity.cuts(self._costs))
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
            if new and not distill:
                self._correct_cuts(plan)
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
        reduction = attempt.plan.reduction
        if budget.max_drop is not None and (outcome := attempt.candidate.outcome) and outcome.changes:
            affordable = _SHARE_FOR_UNLABELLED * (budget.time_limit or _USUAL_SECONDS) / self._pace
            spare = self._sensitivity.last_batches(min(_MOST_UNLABELLED, math.ceil(affordable)), unused=True)
            summary.expected_drop = expected_drop(outcome, runner, evaluation.original, spare)
            if (drop := summary.expected_drop or 0) > max(budget.max_drop, 100 / outcome.quality.samples):
                summary.misses.append(f"its changed answers point to a drop of {drop:.2f} points on new data")
        if reduction and "merge" in reduction.step:
            # Only a user's metric may know how to read the evaluation data.
            usual = (
                self._sensitivity.last_batches(_MOST_UNLABELLED)
                if evaluation.metric
                else evaluation.data.batches()
            )
            texts = texts_like(self.session.timed, usual, _LONG_TEXTS)
            if texts:
                summary.long_texts = agreement_on(self.session.task, runner, evaluation.original, texts)
                error = self._sensitivity.probe(self._builder.plain, texts).error(model) ** 2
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

    def _correct_cuts(self, plan: Plan) -> None:
        """Cuts are tried on few samples, and the knapsack picks the lucky. Together they show their error."""
        if not (cuts := self._cuts) or plan.factors or plan.zeros:
            return
        if (predicted := cuts.error_of(plan.widths, plan.drop)) < _TELLING * self._expected:
            return
        cut = self._builder.prune(plan.model_copy(update={"reduction": None}), self._builder.prune_samples)
        if (found := self._sensitivity.error_of(cut) or 0) > _UNDERRATED * predicted:
            cuts.scale(factor := min(found / predicted, _MOST_CORRECTION), zeros=False)
            self._record.put("cuts", cuts)
            plan.totals = (plan.totals[ERROR] + (factor - 1) * predicted, *plan.totals[1:])

    def _quantized(self) -> nn.Module:
        if self._int8 is None:
            with self.clock.phase("quantizing", self.clock.left(*MEASURING)):
                self._int8 = self._builder.int8()
        return self._int8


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
