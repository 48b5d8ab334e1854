"""The moves of the search, for real: build a candidate, export it, time it and evaluate it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from torch import nn

from halka.backends.runner import LibraryRunner
from halka.errors import ExportError, ModelError
from halka.layers import manifest_of
from halka.measure.costs import time_runners, working_memory
from halka.measure.results import CandidateSummary
from halka.progress import say
from halka.search.clock import BUILDING, MEASURING
from halka.search.problem import Problem
from halka.search.record import Attempt, Record
from halka.search.space import ERROR, Plan
from halka.search.strategy import Strategy
from halka.search.verdict import (
    candidate_text,
    cost_misses,
    expects_a_margin,
    is_better,
    may_be_unlucky,
    overshoot,
    quality_misses,
    share_used,
)

_MEMORY_SLACK, _LEAST_SLACK = 0.05, 2e6  # beyond int8's: a share, and bytes
_WORTH_ANOTHER = 0.9  # of a failed candidate's error: the most that one to distill in its place may have
_MOST_MISSES = 3  # of the limits on cost, before they are given up


class Trials:
    """What the journal has is replayed, so a rerun takes the same way as far as the last one came.

    Attributes:
        cut_short: whether a candidate was left out for want of time.
    """

    def __init__(self, problem: Problem, strategy: Strategy, record: Record) -> None:
        self._problem, self._strategy, self._record = problem, strategy, record
        self._session, self._budget, self._clock = problem.session, problem.budget, problem.clock
        self._attempts, self._replayed = record.attempts, 0
        self._models: dict[int, nn.Module] = {}
        self.cut_short, self._most_memory = False, math.inf

    def baseline(self, confidence: float) -> None:
        """The default recipe comes first: it calibrates the cost model, and is soon something to show."""
        if self._replay("plain") is None and (model := self._problem.build(None)) is not None:
            self._measure("plain", self._strategy.plain, model, confidence)
        if self._budget.minds_memory and (memory := self._attempts[0].summary.working_memory_bytes):
            self._strategy.most_memory = self._most_memory = (1 + _MEMORY_SLACK) * memory + _LEAST_SLACK

    def first(self, confidence: float) -> Attempt | None:
        plain = None if self._problem.exact else self._attempts[0]
        if self._budget.limits_quality and self._fits(plain):
            return plain
        found = self._first_that_fits(plain, confidence)
        if self._strategy.most_memory and not self._fits(found):  # the user's limits come first
            self._strategy.most_memory = None
            hungry = (each for each in self._attempts[: self._replayed] if each.summary.hungry)
            found = next(filter(self._fits, hungry), None) or self._first_that_fits(plain, confidence)
        if found is None and not self._fits(plain):
            found = self._try("closest", self._strategy.closest, confidence)
        return next(filter(self._fits, (found, plain)), None)

    def _first_that_fits(self, plain: Attempt | None, confidence: float) -> Attempt | None:
        planned = self._strategy.first if plain else self._strategy.opening
        for misses in range(_MOST_MISSES):
            found = self._try("first", partial(planned, misses), confidence)
            if found is None or self._fits(found):
                break
        return found

    def above(self, candidate: Attempt, confidence: float, distill: bool) -> Attempt | None:
        if not self._budget.limits_quality:
            return None
        # A few long steps get further than many short ones that there is no time for.
        candidates_left = self._clock.left() / max(self._clock.forecast(*BUILDING), 1e-9)
        self._strategy.strides = 1.6 if candidates_left < 4 else 1
        planned = partial(self._strategy.above, candidate.plan, share_used(self._budget, candidate.summary))
        for _ in range(_MOST_MISSES):
            found = self._try("above", planned, confidence, distill)
            if found is None or self._fits(found):
                return found
        return None

    def below(self, candidate: Attempt, confidence: float) -> Attempt | None:
        self._strategy.most_memory = None  # layers in float need more
        return self._try("below", partial(self._strategy.below, candidate.plan), confidence)

    def between(self, lower: Attempt, higher: Attempt, confidence: float) -> Attempt | None:
        return self._try("between", partial(self._strategy.between, lower.plan, higher.plan), confidence)

    def distilled(self, candidate: Attempt, confidence: float) -> Attempt | None:
        """Or a bolder one that has failed too, if it can be mended; or else one half-way back."""
        tried = self._attempts[: self._replayed]
        passed = [each.plan for each in tried if each.passed]

        def half_way() -> Plan | None:
            return self._strategy.between(passed[-1], candidate.plan) if passed else None

        def plan() -> Plan | None:
            others = [] if self._budget.confidence else [x for x in tried if self._fits(x) and not x.passed]
            near = (
                x for x in (candidate, *others) if overshoot(self._budget, x.summary) <= self._problem.mends
            )
            boldest = max((x.plan for x in near), key=lambda plan: plan.totals[ERROR], default=None)
            if boldest or passed:
                return boldest or half_way() or candidate.plan
            # Its file may have shown that the limits on cost leave more room than the tables said.
            return self._strategy.below(candidate.plan, _WORTH_ANOTHER) or candidate.plan

        if not self._problem.distills:
            return None if candidate.passed else self._try("between", half_way, confidence)
        return self._try("again", plan, confidence, distill=True)

    @property
    def best(self) -> int:
        """The position of the best attempt within the budget, or else of the nearest."""
        candidates, best = [attempt.summary for attempt in self._attempts], 0
        for position, candidate in enumerate(candidates):
            if bool(candidate.misses) != bool(candidates[best].misses):
                best = best if candidate.misses else position
            elif candidate.hungry != candidates[best].hungry and not candidate.misses:
                best = best if candidate.hungry else position
            elif is_better(self._budget, candidate, candidates[best]):
                best = position
        return best

    def model(self, position: int) -> nn.Module:
        if position in self._models:
            return self._models[position]
        return self._problem.restore(self._attempts[position], self._record.folder(position))

    @property
    def _has_rival(self) -> bool:
        """Whether speed on this machine is to decide between a new candidate and an earlier one."""
        by_speed = (
            self._budget.limits_quality and self._budget.prefer == "speed" and not self._session.forecast
        )
        return by_speed and any(each.passed for each in self._attempts)

    def _fits(self, attempt: Attempt | None) -> bool:
        if attempt is None or (attempt.summary.hungry and self._strategy.most_memory):
            return False
        return not cost_misses(self._budget, attempt.summary)

    def _replay(self, move: str) -> Attempt | None:
        if self._replayed == len(self._attempts) or self._attempts[self._replayed].move != move:
            return None
        attempt, self._replayed = self._attempts[self._replayed], self._replayed + 1
        self._strategy.learn(attempt.plan, attempt.summary)
        return attempt

    def _try(
        self, move: str, planned: Callable[[], Plan | None], confidence: float, distill: bool = False
    ) -> Attempt | None:
        move += ", distilled" * distill
        if self._replayed < len(self._attempts):
            return self._replay(move)
        problem, clock, under_way = self._problem, self._clock, self._problem.under_way
        if (distill and not (problem.distills and self._budget.time_limit)) or (under_way and not distill):
            return None
        if clock.left(*BUILDING[distill:]) < 0:
            self.cut_short |= not distill
            return None
        with clock.phase("planning", clock.left(*MEASURING)):
            plan = under_way or planned()
        if plan is None:
            return None
        new = not any(plan.same_as(each.plan) for each in self._attempts)
        if not (new or distill) or (new and clock.left(*BUILDING) < 0):
            return None
        try:
            model = problem.build(plan, new, distill)
            found = None if model is None else self._measure(move, plan, model, confidence)
        except (ModelError, ExportError) as error:
            if not self._attempts:
                raise
            problem.notes.append(f"The search gave up a candidate ({problem.describe(plan)}). {error}")
            found = None
        problem.end_candidate()
        return found

    def _measure(self, move: str, plan: Plan, model: nn.Module, confidence: float) -> Attempt:
        problem, folder, position = self._problem, self._record.next_folder(), len(self._attempts)
        candidate = self._session.evaluate(model, folder, confidence, self._phase)
        problem.store(model, folder)
        summary = CandidateSummary(
            name=str(position + 1),
            summary=problem.describe(plan, model),
            bytes=candidate.bytes,
            predicted_bytes=candidate.bytes,
            predicted_error=plan.totals[ERROR] ** 0.5,
        )
        with self._phase("timing"):
            self._add_costs(summary, plan, model, folder)
        if summary.latency or summary.multiplications:
            predicted = self._strategy.predict(plan) if position else (summary.bytes, summary.speedup)
            summary.predicted_bytes, summary.predicted_speedup = predicted
        summary.misses = cost_misses(self._budget, summary)
        if outcome := candidate.outcome:
            summary.quality, summary.drop, summary.agreement = (
                outcome.quality,
                outcome.drop,
                outcome.agreement,
            )
            displaces = any(each.passed for each in self._attempts)
            summary.misses += quality_misses(self._budget, outcome.drop, outcome.agreement, displaces)
        diagnosis = manifest_of(model).diagnosis
        attempt = Attempt(move=move, plan=plan, candidate=candidate, summary=summary, diagnosis=diagnosis)
        if attempt.passed or may_be_unlucky(self._budget, summary):
            misses = len(summary.misses)
            with self._phase("checking"):
                problem.check(attempt, model, self._session.open(folder))
            attempt.unlucky = 0 < misses == len(summary.misses) and summary.expected_drop is not None
            if attempt.unlucky and expects_a_margin(self._budget, summary):
                summary.misses, attempt.unlucky = [], False
        self._record.add(attempt)
        self._replayed += 1
        self._models = {at: x for at, x in (self._models | {position: model}).items() if at == self.best}
        for each in self._attempts:
            if each is not self._attempts[self.best]:
                problem.discard(each.plan)
        self._strategy.learn(plan, summary)
        say(candidate_text(summary))
        return attempt

    def _add_costs(self, summary: CandidateSummary, plan: Plan, model: nn.Module, folder: Path) -> None:
        session = self._session
        original, runner = session.open_original(), session.open(folder)
        if original.multiplications and runner.multiplications:
            summary.multiplications = original.multiplications, runner.multiplications
        elif isinstance(original, LibraryRunner) and isinstance(runner, LibraryRunner):
            # Speed-ups from different minutes can differ by a fifth, so the best so far runs again.
            rivals = [session.open(self._record.folder(self.best))] if self._has_rival else []
            files = [(x, session.timed) for x in (original, runner, *rivals) if isinstance(x, LibraryRunner)]
            (before, after, *best), _ = time_runners(files, [], session.threads)
            summary.lead = best[0].median_ms / after.median_ms if best else None
            summary.original_latency = session.latency(before, session.task.model)
            summary.latency = session.latency(after, model)
        elif latencies := self._problem.latencies(plan, runner):
            summary.original_latency, summary.latency = latencies
        if self._budget.max_memory:
            summary.working_memory_bytes = working_memory(runner, session.timed)
        elif self._budget.minds_memory and (memory := runner.memory(session.timed)):
            summary.working_memory_bytes = memory.working
            summary.hungry = (
                memory.working > self._most_memory and summary.bytes < self._attempts[0].summary.bytes
            )

    def _phase(self, name: str) -> AbstractContextManager[None]:
        clock = self._clock
        left = (
            clock.left("exporting") + 0.3 * clock.last["exporting"] if name == "exporting" else clock.left()
        )
        only_file = name == "checking" and not self._attempts  # it must not be lost for want of a moment
        return clock.phase(name, math.inf if self._problem.resumes or only_file else left)
