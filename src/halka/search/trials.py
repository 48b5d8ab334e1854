"""The moves of the search, for real: build a candidate, export it, time it and evaluate it."""

import shutil
from collections.abc import Callable
from functools import partial

from torch import nn

from halka.checkpoint import CHECKPOINT, load_checkpoint, save_checkpoint
from halka.errors import ExportError, ModelError
from halka.layers import manifest_of
from halka.measure.costs import disk_bytes, time_runners, working_memory
from halka.measure.results import CandidateSummary
from halka.progress import say, stage
from halka.search.build import Builder
from halka.search.clock import BUILDING, MEASURING, Clock
from halka.search.distill import Distiller
from halka.search.journal import Attempt, Journal
from halka.search.space import ERROR, Plan
from halka.search.strategy import Strategy
from halka.search.verdict import candidate_text, cost_misses, is_better, overshoot, quality_misses
from halka.spec import Budget

_BEYOND_MENDING = 1.3  # times the limit
_MOST_MISSES = 3  # of the limits on cost, before they are given up


class Trials:
    """What the journal has is replayed, so a rerun takes the same way as far as the last one came.

    Attributes:
        cut_short: whether a candidate was left out for want of time.
    """

    def __init__(
        self,
        budget: Budget,
        builder: Builder,
        strategy: Strategy,
        journal: Journal,
        clock: Clock,
        pace: float,
    ) -> None:
        """`pace` is the seconds that the original takes for a sample."""
        self._budget, self._builder, self._strategy, self._journal = budget, builder, strategy, journal
        self._clock, self._session = clock, builder.session
        self._attempts, self._replayed = journal.found.attempts, 0
        self._models: dict[int, nn.Module] = {}
        self.cut_short, self.notes = False, list[str]()
        self._distiller = Distiller(builder, journal, clock, pace, self.notes)

    def plain(self, model: Callable[[], nn.Module], confidence: float) -> None:
        """The int8 recipe comes first, so that there is soon something to show."""
        if self._replay("int8") is None:
            self._measure("int8", self._strategy.plain, model(), confidence)

    def first(self, confidence: float) -> Attempt | None:
        plain = self._attempts[0]
        if self._budget.limits_quality and self._fits(plain):
            return plain
        for misses in range(_MOST_MISSES):
            found = self._try("first", partial(self._strategy.first, misses), confidence)
            if found is None or self._fits(found):
                break
        if found is None and not self._fits(plain):
            found = self._try("closest", self._strategy.closest, confidence)
        found = found if found and self._fits(found) else plain
        return found if self._fits(found) else None

    def above(self, candidate: Attempt, confidence: float, distill: bool) -> Attempt | None:
        if not self._budget.limits_quality:
            return None
        # A few long steps get further than many short ones that there is no time for.
        candidates_left = self._clock.left() / self._clock.forecast(*BUILDING)
        self._strategy.strides = 1.6 if candidates_left < 4 else 1
        for _ in range(_MOST_MISSES):
            found = self._try("above", partial(self._strategy.above, candidate.plan), confidence, distill)
            if found is None or self._fits(found):
                return found
        return None

    def below(self, candidate: Attempt, confidence: float) -> Attempt | None:
        return self._try("below", partial(self._strategy.below, candidate.plan), confidence)

    def distilled(self, candidate: Attempt, confidence: float) -> Attempt | None:
        """A candidate that is far outside is beyond mending, so one half-way back takes its place."""
        passed = [each.plan for each in self._attempts[: self._replayed] if each.passed]

        def plan() -> Plan | None:
            hopeless = passed and overshoot(self._budget, candidate.candidate) > _BEYOND_MENDING
            return (
                self._strategy.between(passed[-1], candidate.plan) if hopeless else None
            ) or candidate.plan

        return self._try("again", plan, confidence, distill=True)

    @property
    def best(self) -> int:
        """The position of the best attempt within the budget, or else of the nearest."""
        candidates, best = [attempt.candidate for attempt in self._attempts], 0
        for position, candidate in enumerate(candidates):
            if bool(candidate.misses) != bool(candidates[best].misses):
                best = best if candidate.misses else position
            elif is_better(self._budget, candidate, candidates[best]):
                best = position
        return best

    def model(self, position: int) -> nn.Module:
        if position not in self._models:
            model = load_checkpoint(self._journal.place(position) / CHECKPOINT, self._builder.original)
            manifest_of(model).diagnosis = self._attempts[position].diagnosis
            self._models[position] = model
        return self._models[position]

    def _fits(self, attempt: Attempt) -> bool:
        return not cost_misses(self._budget, attempt.candidate)

    def _replay(self, move: str) -> Attempt | None:
        if self._replayed == len(self._attempts) or self._attempts[self._replayed].move != move:
            return None
        attempt, self._replayed = self._attempts[self._replayed], self._replayed + 1
        self._strategy.learn(attempt.plan, attempt.candidate)
        return attempt

    def _try(
        self, move: str, planned: Callable[[], Plan | None], confidence: float, distill: bool = False
    ) -> Attempt | None:
        move += ", distilled" * distill
        if self._replayed < len(self._attempts):
            return self._replay(move)
        clock, distillation = self._clock, self._journal.found.distillation
        if (distill and self._budget.time_limit is None) or (distillation and not distill):
            return None
        if clock.left(*BUILDING[distill:]) < 0:
            self.cut_short |= not distill
            return None
        with clock.phase("planning", clock.left(*MEASURING)):
            plan = distillation.plan if distillation else planned()
        if plan is None:
            return None
        new = not any(plan.same_as(each.plan) for each in self._attempts)
        if not (new or distill) or (new and clock.left(*BUILDING) < 0):
            return None
        try:
            model = self._build(plan, new, distill)
            found = None if model is None else self._measure(move, plan, model, confidence)
        except (ModelError, ExportError) as error:
            self.notes.append(f"The search gave up a candidate ({plan}). {error}")
            found = None
        self._distiller.end()
        return found

    def _build(self, plan: Plan, new: bool, distill: bool) -> nn.Module | None:
        """A pruned model is distilled in float, which is quicker; another has only its rounding to mend.

        None if that would be a model which has been tried.
        """
        builder, clock, trained = self._builder, self._clock, None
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

    def _measure(self, move: str, plan: Plan, model: nn.Module, confidence: float) -> Attempt:
        session, clock, position = self._session, self._clock, len(self._attempts)
        file = self._journal.place(position) / session.runtime.file_name
        shutil.rmtree(file.parent, ignore_errors=True)
        with (
            clock.phase("exporting", clock.left("exporting") + 0.3 * clock.last["exporting"]),
            stage("Exporting"),
        ):
            exported = session.export(model, file)
            if file.name != CHECKPOINT:
                save_checkpoint(model, file.with_name(CHECKPOINT))
        with clock.phase("timing", clock.left()):
            runner = session.open(file)
            files = [(each, session.timed) for each in (session.open(session.original_file), runner)]
            (before, after), _ = time_runners(files, [], session.threads)
            before, after = session.latency(before, self._builder.original), session.latency(after, model)
            memory = working_memory(runner, session.timed) if self._budget.max_memory else None
        size = disk_bytes(exported.files)
        predicted = self._strategy.predict(plan) if position else (size, before.median_ms / after.median_ms)
        candidate = CandidateSummary(
            name=str(position + 1),
            summary=str(plan) + ", distilled" * self._distiller.was_distilled(model),
            bytes=size,
            latency=after,
            original_latency=before,
            working_memory_bytes=memory,
            predicted_bytes=predicted[0],
            predicted_speedup=predicted[1],
            predicted_error=plan.totals[ERROR] ** 0.5,
        )
        candidate.misses = cost_misses(self._budget, candidate)
        attempt = Attempt(
            move=move,
            plan=plan,
            candidate=candidate,
            export_error=exported.error,
            operators=exported.operators,
            notes=exported.notes,
            diagnosis=manifest_of(model).diagnosis,
            sha256=self._journal.sums(position),
        )
        if session.evaluation is not None:
            with clock.phase("evaluating", clock.left()):
                outcome = session.evaluation.measure(runner, confidence)
            candidate.quality, candidate.drop, candidate.agreement = (
                outcome.quality,
                outcome.drop,
                outcome.agreement,
            )
            attempt.notes, attempt.changed = [*attempt.notes, *outcome.notes], outcome.changed
            attempt.floor_misses = outcome.misses
            displaces = any(each.passed for each in self._attempts)
            candidate.misses += quality_misses(self._budget, candidate.drop, candidate.agreement, displaces)
        self._models[position] = model
        self._attempts.append(attempt)
        self._replayed += 1
        self._distiller.end()
        self._models = {self.best: self._models[self.best]} if self.best in self._models else {}
        self._strategy.learn(plan, candidate)
        say(candidate_text(candidate))
        return attempt
