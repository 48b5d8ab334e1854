"""The search over each layer's number format, width and zeros, and over whole blocks."""

import math

from torch import nn

from halka.backends.runner import LibraryRunner, Runner
from halka.calibration.long_texts import texts_like
from halka.measure.quality import OutputEvaluation
from halka.search.clock import BUILDING, MEASURING
from halka.search.costs import Costs
from halka.search.cuts import Cuts
from halka.search.distill import Distiller
from halka.search.module_problem import USUAL_SECONDS, ModuleProblem
from halka.search.record import Attempt, Record
from halka.search.rounding import RoundingErrors
from halka.search.space import ERROR, Plan, SearchSpace
from halka.search.unseen import agreement_on, expected_drop

_TELLING = 0.05  # of the expected error: the least in cuts that says how good their estimates are
_UNDERRATED, _MOST_CORRECTION = 1.3, 6
_SHARE_FOR_UNLABELLED, _MOST_UNLABELLED = 0.015, 4000
_LONG_TEXTS, _FOR_LONG_TEXTS = 64, 2  # how many, and how many times the error that they may have


class LayerProblem(ModuleProblem):
    _int8: nn.Module | None = None

    def start(self, record: Record) -> None:
        super().start(record)
        builder, session, clock, pace = self._builder, self.session, self.clock, self._pace
        self._distiller = Distiller(builder, record, clock, pace, self.notes)
        self._resume_cuts()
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
            affordable = _SHARE_FOR_UNLABELLED * (budget.time_limit or USUAL_SECONDS) / self._pace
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

    @property
    def mends(self) -> float:
        return self._distiller.mends

    @property
    def under_way(self) -> Plan | None:
        return self._distiller.current.plan if self._distiller.current else None

    def end_candidate(self) -> None:
        self._distiller.end()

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
