"""A rung's second chance: a refit on more samples, then training. The journal keeps what is under way."""

import shutil

from torch import nn

from halka.errors import HalkaError
from halka.layers import ledger_of
from halka.search.build import Builder
from halka.search.clock import BUILDING, Clock
from halka.search.journal import Journal, Lesson
from halka.search.menu import Plan

_FEWEST_SAMPLES, _ENOUGH_SAMPLES, _ENOUGH_PASSES = 2000, 60_000, 30  # to distill on
_SHORTEST_LESSON = 10  # seconds
# A sample costs training, and pruning afresh, about as much as so many runs of the original.
_PASSES_IN_A_STEP, _PASSES_IN_A_REFIT = 3, 8
_SHARE_FOR_REFIT = 0.8  # of the time that is left


class Distiller:
    def __init__(
        self, builder: Builder, journal: Journal, clock: Clock, pace: float, notes: list[str]
    ) -> None:
        """`pace` is the seconds that the original takes for a sample. What goes wrong is added to `notes`."""
        self._builder, self._journal, self._clock = builder, journal, clock
        self._pace, self._notes = pace, notes

    def lesson(self, plan: Plan) -> Lesson:
        """A refit on more samples wins more in a minute than gradient steps do, so it comes first."""
        builder, found = self._builder, self._journal.found
        if found.lesson is None:
            seconds = _SHARE_FOR_REFIT * self._clock.left(*BUILDING)
            samples = builder.batches.head(max(1, int(seconds / _PASSES_IN_A_REFIT / self._pace))).samples
            worth = plan.prunes and samples > 1.5 * builder.prune_samples
            found.lesson = Lesson(plan=plan, samples=samples if worth else builder.prune_samples)
            self._journal.save()
        return found.lesson

    def train(self, model: nn.Module, plan: Plan, left: float) -> nn.Module | None:
        lesson, clock = self.lesson(plan), self._clock
        if lesson.seconds is None:
            if left < max(self._seconds_for(_FEWEST_SAMPLES), _SHORTEST_LESSON):
                return None
            known = getattr(self._builder.training, "samples", None) or self._builder.batches.samples
            enough = max(self._seconds_for(min(_ENOUGH_SAMPLES, _ENOUGH_PASSES * known)), _SHORTEST_LESSON)
            room_for_another = left > 2 * enough + clock.forecast(*BUILDING)
            lesson.seconds = enough if room_for_another else min(0.97 * left, 2 * enough)
            self._journal.save()
        try:
            with clock.phase("distilling", left):
                trained = self._builder.distill(
                    model, plan, lesson.seconds, self._journal.folder / "training"
                )
        except HalkaError as error:
            self._notes.append(f"The model could not be trained. {error}")
            return None
        if trained is None:
            self._notes.append("Training did not bring the model's outputs nearer to the original's.")
        return trained

    def was_distilled(self, model: nn.Module) -> bool:
        now, before = ledger_of(model), ledger_of(self._builder.original)
        return len(now.training) > len(before.training) or now.samples > max(
            before.samples, self._builder.prune_samples
        )

    def end(self) -> None:
        self._journal.found.lesson = None
        self._journal.save()
        shutil.rmtree(self._journal.folder / "training", ignore_errors=True)

    def _seconds_for(self, samples: float) -> float:
        return _PASSES_IN_A_STEP * self._pace * samples
