"""A candidate's second chance: training, or where that is short, a refit on more samples."""

from functools import cached_property

from pydantic import BaseModel
from torch import nn

from halka.errors import HalkaError
from halka.layers import manifest_of
from halka.search.build import Builder
from halka.search.clock import BUILDING, Clock
from halka.search.record import Record
from halka.search.space import Plan
from halka.training.precision import gains_from_bfloat16

_FEWEST_SAMPLES, _ENOUGH_SAMPLES, _ENOUGH_PASSES = 2000, 60_000, 30  # to distill on
_SHORTEST_TRAINING = 10  # seconds
# A sample costs training, and pruning afresh, about as much as so many runs of the original.
_PASSES_IN_A_STEP, _PASSES_IN_A_REFIT = 2, 8
_BFLOAT16_GAIN = 2
# Training on so many samples beats a refit in the same time, and takes a third or more off the loss.
_AMPLE_SAMPLES, _MENDED_BY_AMPLE, _MENDED_BY_LESS = 10_000, 1.6, 1.3
_ENTRY, _TRAINING = "distillation", "training"
_SHARE_FOR_REFIT = 0.8  # of the time that is left


class Distillation(BaseModel):
    """The one that is under way, for the journal: a refit on `samples`, then `seconds` of training."""

    plan: Plan
    samples: int
    seconds: float | None = None
    half: bool = False  # whether it trains in bfloat16


class Distiller:
    def __init__(self, builder: Builder, record: Record, clock: Clock, pace: float, notes: list[str]) -> None:
        """`pace` is the seconds that the original takes for a sample. What goes wrong is added to `notes`."""
        self._builder, self._record, self._clock = builder, record, clock
        self._pace, self._notes = pace, notes
        self.current = record.get(_ENTRY, Distillation)

    @property
    def mends(self) -> float:
        return _MENDED_BY_AMPLE if self._is_ample else _MENDED_BY_LESS

    @cached_property
    def _half(self) -> bool:
        builder = self._builder
        return builder.session.device is None and gains_from_bfloat16(builder.plain, builder.batches[0])

    @property
    def _is_ample(self) -> bool:
        """Whether there are many samples, and there is time to train on them."""
        enough = self._builder.training_samples >= _AMPLE_SAMPLES
        return enough and self._clock.left(*BUILDING) >= self._seconds_for(_AMPLE_SAMPLES)

    def distillation(self, plan: Plan) -> Distillation:
        builder = self._builder
        if self.current is None:
            seconds = _SHARE_FOR_REFIT * self._clock.left(*BUILDING)
            samples = builder.batches.head(max(1, int(seconds / _PASSES_IN_A_REFIT / self._pace))).samples
            worth = plan.prunes and samples > 1.5 * builder.prune_samples and not self._is_ample
            self.current = Distillation(plan=plan, samples=samples if worth else builder.prune_samples)
            self._record.put(_ENTRY, self.current)
        return self.current

    def train(self, model: nn.Module, plan: Plan, left: float) -> nn.Module | None:
        distillation, clock = self.distillation(plan), self._clock
        if distillation.seconds is None:
            if left < max(self._seconds_for(_FEWEST_SAMPLES), _SHORTEST_TRAINING):
                return None
            known, distillation.half = self._builder.training_samples, plan.prunes and self._half
            enough = max(self._seconds_for(min(_ENOUGH_SAMPLES, _ENOUGH_PASSES * known)), _SHORTEST_TRAINING)
            room_for_another = left > 2 * enough + clock.forecast(*BUILDING)
            distillation.seconds = enough if room_for_another else min(0.97 * left, 2 * enough)
            self._record.put(_ENTRY, distillation)
        try:
            with clock.phase("distilling", left):
                trained = self._builder.distill(
                    model, plan, distillation.seconds, distillation.half, self._record.journal[_TRAINING]
                )
        except HalkaError as error:
            self._notes.append(f"The model could not be trained. {error}")
            return None
        if trained is None:
            self._notes.append("Training did not bring the model's outputs nearer to the original's.")
        return trained

    def was_distilled(self, model: nn.Module) -> bool:
        now, before = manifest_of(model), manifest_of(self._builder.original)
        return len(now.training) > len(before.training) or now.samples > max(
            before.samples, self._builder.prune_samples
        )

    def end(self) -> None:
        self.current = None
        self._record.forget(_ENTRY)
        self._record.journal.discard(_TRAINING)

    def _seconds_for(self, samples: float) -> float:
        return _PASSES_IN_A_STEP * self._pace * samples / (_BFLOAT16_GAIN if self._half else 1)
