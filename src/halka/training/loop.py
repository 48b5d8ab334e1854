"""The training loop: its schedule, its checks on held-back data, and the best state."""

import math
import time
from bisect import bisect_left
from dataclasses import asdict, dataclass, field
from itertools import accumulate, islice

import torch
from torch import Tensor

from halka import processes
from halka.calibration import Batch, own_numbers
from halka.errors import CheckpointError
from halka.progress import meter
from halka.spec import FinetuneStep
from halka.training.feed import Feed
from halka.training.gradual import Ramp
from halka.training.modules import TrainableStore
from halka.training.objective import Objective
from halka.training.optimizer import Optimizer
from halka.training.resume import TrainingFile

STRETCHES = 20
DEFAULT_STEPS = 1000
_SAVE_EVERY = 120.0  # seconds, besides at each check
_SETBACK, _BACK_OFF = 1.5, 0.4  # a loss this far above the best means that the default rates are too high
_FAIR_TRIAL, _LEAST_GAIN = 4, 0.01  # tenths of a run, and the share of the loss that must be gone by then
_WARM_UP_SHARE, _WARM_UP_STEPS = 0.05, 100


@dataclass
class Pace:
    """The schedule is cut into `count` equal stretches. `steps` are those of each that has been planned."""

    steps: list[int]
    count: int

    def plan(self, step: int, seconds_left: float, seconds_a_step: float) -> None:
        """If `step` begins a stretch, give that its share of the time that is left."""
        if step >= sum(self.steps) and len(self.steps) < self.count:
            self.steps.append(max(1, int(seconds_left / seconds_a_step / (self.count - len(self.steps)))))

    def progress(self, step: float) -> float:
        """From 0 to 1, after so many steps."""
        ends = list(accumulate(self.steps))
        if (index := bisect_left(ends, step)) == len(ends):
            return index / self.count
        return (index + 1 - (ends[index] - step) / self.steps[index]) / self.count


@dataclass
class Position:
    """How far a run has come. The losses are on the held-back data."""

    first_loss: float
    best_loss: float
    best_step: int = 0
    best_stage: int = 0  # of the masks, in the best state
    stage: int = 0
    step: int = 0
    checks: float = 0  # the progress at the last check, in tenths
    seconds: float = 0.0
    caution: float = 1.0  # multiplies the rates
    diverged: bool = False
    pace: list[int] = field(default_factory=list)


class Loop:
    """Every process runs its share of each batch's rows, so the steps are those of one process."""

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        feed: Feed,
        ramp: Ramp | None,
        step: FinetuneStep,
        file: TrainingFile | None,
        started: float,
        paced: bool,
    ) -> None:
        """A `paced` run fills its time limit by a pace, which it records.

        `started` is by `time.perf_counter`: on Windows, a step may take no time by `time.monotonic`.
        """
        self._objective, self._optimizer, self._feed, self._ramp = objective, optimizer, feed, ramp
        self._file, self._started, self._seed = file, started, torch.initial_seed() % 2**31
        self._steps = step.steps or (math.inf if step.time_limit else DEFAULT_STEPS)
        self._seconds = step.time_limit or math.inf
        # Retraining leaves the best state far behind at first, and comes back as the rates fall.
        self._backs_off, self._gives_up = step.lr is None and not step.retrain, paced and not step.retrain
        before = time.perf_counter()
        loss = self._held_loss()
        self._reserve = processes.gathered(1.5 * (time.perf_counter() - before))[0]  # for the last check
        self._best, self.at = self._snapshot(), Position(loss, loss, pace=list(step.pace))
        self._stretches = len(step.pace) or STRETCHES * paced

    def _state(self) -> dict[str, Tensor]:
        """All that training changes."""
        model = self._objective.model
        state: dict[str, Tensor] = {name: x.data for name, x in model.named_parameters() if x.requires_grad}
        for name, module in model.named_modules() if self._ramp else ():
            if isinstance(module, TrainableStore) and module.kept is not None:
                state[f"{name}.kept"] = module.kept
        return state | self._objective.statistics

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._state().items()}

    def _restore(self, saved: dict[str, Tensor], stage: int) -> None:
        for name, tensor in self._state().items():
            tensor.copy_(saved[name])
        if self._ramp:
            self._ramp.stage = stage

    def _held_loss(self) -> float:
        held, total = self._feed.held, 0.0
        with torch.no_grad():
            for number in own_numbers(range(len(held))):
                torch.default_generator.manual_seed(self._seed + number)
                total += float(self._objective(held[number], ("held", number))) * held[number].size
        return sum(processes.gathered(total)) / sum(batch.size for batch in held)

    def _progress(self, ahead: float = 0.0) -> float:
        if self._stretches:
            return Pace(self.at.pace, self._stretches).progress(self.at.step + ahead)
        by_time = (self.at.seconds + self._reserve) / self._seconds
        return min(1.0, max((self.at.step + ahead) / self._steps, by_time))

    def _last_mark(self, batch_size: int) -> float:
        """The last point passed at which a check is due, in tenths of the run.

        Rounded values keep flipping however low the rate is, so states a few steps apart differ much. The
        last tenth has ten checks to choose from, if they cost little beside the steps between them.
        """
        percent = int(100 * self._progress() + 1e-9)
        cheap = self.at.step * batch_size >= 100 * sum(batch.size for batch in self._feed.held)
        return percent / 10 if percent > 90 and cheap else percent // 10

    def run(self) -> Position:
        """Train, and leave the model in its best state."""
        self._resume()
        at, saved_at = self.at, self.at.seconds
        first, began = at.step, time.perf_counter()
        batches = islice(self._feed, at.step, None)
        with meter("Training", 1000) as show:
            while not at.diverged and self._progress() < 1 and not self._is_futile():
                batch, number = next(batches)
                now, done = time.perf_counter(), at.step - first
                each = (now - began) / done if done else 1.5 * self._reserve / len(self._feed.held)
                left = self._seconds - (now - self._started) - self._reserve
                Pace(at.pace, self._stretches).plan(at.step, left, each)
                self._train_on(batch, number)
                if not at.diverged and (due := self._last_mark(batch.size)) > at.checks:
                    at.checks, saved_at = due, -math.inf
                    self._check()
                if not at.diverged and at.seconds - saved_at >= _SAVE_EVERY:
                    saved_at = at.seconds
                    self._save()
                show(round(1000 * self._progress()), f"step {at.step:,}, held-back loss {at.best_loss:.4g}")
        self._restore(self._best, at.best_stage)
        if self._ramp and not self._ramp.finished:  # it stopped early, but the zeros were asked for
            self._ramp.advance(1.0)
            at.best_loss = self._held_loss()
        return at

    def _is_futile(self) -> bool:
        """Whether a search's run has gained so little that its time is better spent on candidates."""
        at = self.at
        return (
            self._gives_up and at.checks >= _FAIR_TRIAL and at.best_loss > (1 - _LEAST_GAIN) * at.first_loss
        )

    def _train_on(self, batch: Batch, number: int | None) -> None:
        at, rank, count = self.at, processes.rank(), processes.count()
        if self._ramp:
            self._ramp.advance(self._progress(ahead=1))
            at.stage = self._ramp.stage
        part, share = batch, 1 / count
        if count > 1 and self._feed.batcher.can_part(batch):
            part = batch.map(lambda x: x[rank::count])
            share = part.size / batch.size
        torch.default_generator.manual_seed(self._seed + at.step)
        with torch.enable_grad():
            loss = (
                self._objective.for_step(part, number, at.step, self._progress()) * share
                if share
                else torch.zeros(())
            )
            if loss.requires_grad:
                loss.backward()
        facts = processes.gathered((float(loss.detach()), time.perf_counter() - self._started))
        at.diverged = not math.isfinite(sum(value for value, _ in facts))
        if not at.diverged:
            warmed = max(self._progress(ahead=1) / _WARM_UP_SHARE, (at.step + 1) / _WARM_UP_STEPS)
            remaining = 1 - self._progress()
            # Weights must keep moving for as long as masks grow.
            self._optimizer.step(at.caution * min(1.0, warmed, 2 * remaining if self._ramp else remaining))
        at.step, at.seconds = at.step + 1, facts[0][1]

    def _check(self) -> None:
        """Keep the state if it is the best so far. While masks grow, only those of like masks compare."""
        at, loss = self.at, self._held_loss()
        at.diverged = not math.isfinite(loss) or not all(x.isfinite().all() for x in self._state().values())
        if not at.diverged and (loss < at.best_loss or at.stage > at.best_stage):
            self._best, at.best_loss, at.best_step, at.best_stage = self._snapshot(), loss, at.step, at.stage
        elif not at.diverged and self._backs_off and loss > _SETBACK * at.best_loss:
            self._restore(self._best, at.best_stage)
            self._optimizer.follow_model()
            at.caution *= _BACK_OFF

    def _save(self) -> None:
        if self._file:
            best = {} if self.at.best_step == self.at.step else self._best
            self._file.save(
                asdict(self.at), {"model": self._state(), "best": best, "adam": self._optimizer.state()}
            )

    def _resume(self) -> None:
        if self._file is None:
            return
        if (found := self._file.load()) is None:
            self._save()  # so that a folder which cannot be written is found now
            return
        fresh, self.at, sections = self.at, Position(**found[0]), found[1]
        if not math.isclose(fresh.first_loss, self.at.first_loss, rel_tol=0.05, abs_tol=1e-6):
            raise CheckpointError(self._file.refusal(["loss"]))  # a function can only be known by its values
        self._restore(sections["model"], self.at.stage)
        self._best = sections.get("best", sections["model"])
        self._optimizer.restore(sections.get("adam", {}))
        self._started = time.perf_counter() - self.at.seconds
