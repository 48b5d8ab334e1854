"""What the searches that cut and train a module have in common."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor, nn

from halka.calibration import BatchCache, iter_batches, run_checked
from halka.calibration.cache import Recording
from halka.calibration.calling import run_module
from halka.calibration.shards import digest
from halka.checkpoint import CHECKPOINT, load_checkpoint, save_checkpoint
from halka.graph import selector_strings
from halka.layers import manifest_of, stores_of
from halka.measure.quality import OutputEvaluation
from halka.search.build import Builder
from halka.search.clock import Clock
from halka.search.cuts import Cuts
from halka.search.problem import Problem
from halka.search.record import Attempt, Record
from halka.search.sensitivity import Sensitivity
from halka.search.strategy import LEAST_ERROR, MOST_ERROR
from halka.session import Session
from halka.spec import Budget, Draw, Target
from halka.tasks import Task
from halka.tasks.metrics import USERS_METRIC, Metric

USUAL_SECONDS = 1800  # what samples are counted for, where there is no limit
_USUAL_ERROR = 0.015  # that costs about a point of accuracy
_PASSES = 100  # of the original over the samples to prune on would fill the time
_FEWEST_SAMPLES, _TRAINING_SAMPLES, _TO_RETRAIN = 32, 24_000, 100_000


def draw_for(task: Task, samples: int | None, target: Target) -> Draw:
    most = task.default_samples.calibration * (4 if task.modality == "image" else 10)
    return Draw(
        calibration=samples or most, training=_TO_RETRAIN if target.all_integer else _TRAINING_SAMPLES
    )


class ModuleProblem(Problem):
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
            session, batches, training, draw_for(session.task, session.samples, session.target), selection
        )
        self._cuts: Cuts | None = None

    @property
    def fingerprint(self) -> object:
        model = self.session.task.model
        state = digest(x for x in model.state_dict().values() if isinstance(x, Tensor))
        if manifest_of(model).edits or any(map(stores_of, model.modules())):
            # Its candidates' checkpoints open only on the architecture before that, so it never resumes.
            state += repr(time.time())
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
        affordable = min(2 * usual, (self.budget.time_limit or USUAL_SECONDS) / _PASSES / pace)
        samples = session.samples or max(_FEWEST_SAMPLES, int(affordable) // 16 * 16)
        samples = record.get("samples", int) or record.put("samples", samples)
        builder.prune_samples = builder.batches.head(samples).samples
        fewer = max(_FEWEST_SAMPLES, min(builder.prune_samples, usual) // 2)
        builder.quantize_samples = builder.batches.head(session.samples or fewer).samples
        clock.last["exporting"] = 1.3 * session.export_seconds
        clock.last["pruning"] = 3 * pace * builder.prune_samples + session.export_seconds / 2
        clock.reserve = _report_seconds(session)
        self._sensitivity = Sensitivity(builder, self.budget, clock, pace, self._expected, self._classes)

    def _resume_cuts(self) -> None:
        """Take over those of a stopped run, if it had time for them all."""
        self._cuts = self._record.get("cuts", Cuts)
        if self._cuts and not self._cuts.complete:  # what followed rested on too little
            self._cuts = None
            self._record.keep(1)
            self.end_candidate()

    def store(self, model: nn.Module, folder: Path) -> None:
        if not (folder / CHECKPOINT).exists():  # or it is the exported file
            save_checkpoint(model, folder / CHECKPOINT)

    def restore(self, attempt: Attempt, folder: Path) -> nn.Module:
        model = load_checkpoint(folder / CHECKPOINT, self.session.task.model)
        manifest_of(model).diagnosis = attempt.diagnosis
        return model

    @property
    def frozen(self) -> dict[str, str]:
        return self._cuts.frozen if self._cuts else {}

    @property
    def complete(self) -> bool:
        return self._cuts is None or self._cuts.complete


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
