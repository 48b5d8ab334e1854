"""The search for a microcontroller: cut to its flash and its arena, train anew, quantize, and train again.

Such networks are small enough that every candidate is trained, and far beyond what a refit could mend.
"""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import nn

from halka.backends.backend import IntegerBackend
from halka.backends.inventory import Inventory
from halka.calibration import run_checked
from halka.calibration.class_scores import are_scores
from halka.errors import ExportError, HalkaError
from halka.layers import manifest_of
from halka.pruning.editing import edited
from halka.search.clock import MEASURING
from halka.search.cuts import Cuts
from halka.search.integer_space import IntegerSpace
from halka.search.module_problem import ModuleProblem
from halka.search.record import Record
from halka.search.reductions import Reduction
from halka.search.space import Plan
from halka.tasks.tally import class_ids, label_of
from halka.training.objective import main_output
from halka.training.precision import gains_from_bfloat16

_LEFT_BY_TRAINING, _OF_HALF_THE_WIDTH = 0.1, 0.01  # estimates, and not tuned
_SHARE_FOR_CUTS, _SHARE_FOR_A_TRIAL, _SHARE_FOR_QAT = 0.25, 0.2, 0.1  # of the time
_USUAL_SECONDS, _SHORTEST_TRAINING = 600, 1
# A candidate gets a second chance if it can be trained so much longer, and missed by so little.
_MUCH_LONGER, _MENDED = 1.5, 1.5
_ENOUGH_PASSES, _ENOUGH_SAMPLES = 400, 3e6
_PASSES_IN_A_STEP, _SECONDS_FOR_A_SAMPLE = 2, 3e-5  # runs of the original; and the loop's own time
_BATCH = 64  # where there are many samples
_ENTRY, _TRAINING = "schedule", "training"


class _Schedule(BaseModel):
    """Of the candidate that is under way, so that a rerun goes on with its training."""

    plan: Plan
    seconds: float
    half: bool


class IntegerProblem(ModuleProblem):
    exact_costs = True

    def start(self, record: Record) -> None:
        super().start(record)
        self._resume_cuts()
        self._inventories: dict[str, Inventory] = {}
        self._spaces = {False: IntegerSpace(self._inventory)}

    def space(self, allowed: float, most: float, cuts: bool) -> IntegerSpace:
        if cuts not in self._spaces:
            self._cuts = self._cuts or self._record.put("cuts", self._measure_cuts())
            self._spaces[cuts] = IntegerSpace(self._inventory, self._cuts.groups, self._cuts.reductions)
        return self._spaces[cuts]

    def build(self, plan: Plan | None, new: bool = True, distill: bool = False) -> nn.Module | None:
        builder, clock = self._builder, self.clock
        if plan is None:
            with clock.phase("quantizing", clock.left(*MEASURING)):
                return builder.int8()
        seconds = self._seconds(last=distill) if self._is_within_costs(plan) else 0
        if not new and (seconds <= 0 or (plan.prunes and seconds < _MUCH_LONGER * self._seconds(last=False))):
            return None
        with clock.phase("pruning", clock.left("quantizing", *MEASURING)):
            model = builder.prune(plan, builder.prune_samples)
        schedule = self._schedule(plan, min(seconds, self._seconds(last=distill)))
        if plan.prunes:
            seconds = (1 - _SHARE_FOR_QAT) * schedule.seconds
            batches = {"batch_size": _BATCH} if builder.training_samples >= _BATCH**2 else {}
            model = self._trained(model, plan, seconds, schedule.half, retrain=True, **batches)
        with clock.phase("quantizing", clock.left(*MEASURING)):
            model = builder.int8(model)
        model = self._trained(model, plan, _SHARE_FOR_QAT * schedule.seconds, half=False)
        return model if new or self._was_trained(model) else None

    def describe(self, plan: Plan, model: nn.Module | None = None) -> str:
        return str(plan) + ", trained" * (model is not None and self._was_trained(model))

    @property
    def mends(self) -> float:
        return _MENDED

    def end_candidate(self) -> None:
        self._record.forget(_ENTRY)
        self._record.journal.discard(_TRAINING)

    def _was_trained(self, model: nn.Module) -> bool:
        return len(manifest_of(model).training) > len(manifest_of(self._builder.original).training)

    def _is_within_costs(self, plan: Plan) -> bool:
        """One that is not only shows how far off the limits are, and no training would mend that."""
        budget, whole = self.budget, self._inventory({}, None).multiplications
        limits = budget.speedup and whole / budget.speedup, budget.max_size, budget.max_memory
        return all(
            cost <= (most or math.inf) + 0.01 for cost, most in zip(plan.totals[1:], limits, strict=True)
        )

    def _seconds(self, last: bool) -> float:
        """To train a candidate for. Under a limit on quality, each before the `last` has a share."""
        clock, whole = self.clock, self.budget.time_limit or _USUAL_SECONDS
        samples = min(_ENOUGH_PASSES * self._builder.training_samples, _ENOUGH_SAMPLES)
        enough = samples * (_PASSES_IN_A_STEP * self._pace + _SECONDS_FOR_A_SAMPLE)
        share = _SHARE_FOR_A_TRIAL if self.budget.limits_quality and not last else 1
        left = min(clock.left("quantizing", *MEASURING), whole - clock.spent.get("training", 0))
        return min(share * min(whole, enough), left)

    def _schedule(self, plan: Plan, seconds: float) -> _Schedule:
        if (begun := self._record.get(_ENTRY, _Schedule)) and begun.plan.same_as(plan) and begun.seconds > 0:
            return begun
        builder = self._builder
        half = self.session.device is None and gains_from_bfloat16(
            builder.plain, builder.batches[0], retrains=True
        )
        return self._record.put(_ENTRY, _Schedule(plan=plan, seconds=seconds, half=half))

    def _trained(
        self, model: nn.Module, plan: Plan, seconds: float, half: bool, **settings: Any
    ) -> nn.Module:
        """Or `model` itself, if training does not help."""
        builder, left = self._builder, self.clock.left(*MEASURING)
        if min(seconds, left) < _SHORTEST_TRAINING:
            return model
        more = {"hidden": False, **settings} | ({"loss": "labels"} if self._has_labels else {})
        try:
            with self.clock.phase("training", math.inf):
                folder = self._record.journal[_TRAINING]
                trained = builder.distill(model, plan, min(seconds, left), half, folder, **more)
        except HalkaError as error:
            self.notes.append(f"The model could not be trained. {error}")
            return model
        if trained is None and settings:
            self.notes.append(f"Retraining a candidate ({plan}) for {seconds:,.0f} s did not lower its loss.")
        return model if trained is None else trained

    @cached_property
    def _has_labels(self) -> bool:
        """Classes that the original mostly gets right, and which are thus numbered as its own are."""
        right, builder = list[bool](), self._builder
        for batch in builder.batches.head(builder.quantize_samples) if not self.budget.min_agreement else ():
            scores, label = main_output(run_checked(builder.plain, batch, 1)), label_of(batch)
            ids = class_ids(label, len(scores)) if label is not None and are_scores(scores) else None
            if ids is None or ids.min() < 0 or ids.max() >= scores.shape[1]:
                return False
            right += (scores.argmax(1).cpu() == ids).tolist()
        return 2 * sum(right) > len(right)

    def _measure_cuts(self) -> Cuts:
        reductions, in_time = self._sensitivity.reductions({})
        cuts, _ = self._sensitivity.shapes(_SHARE_FOR_CUTS * self.clock.left(), interest=1)
        cuts.complete &= in_time
        for group in cuts.groups:
            shares = np.divide(group.units, group.units[0])
            group.error = _after_training(np.array(group.error), shares, len(cuts.groups)).tolist()
        for each in reductions:
            with suppress(ExportError):  # at that size, a pool may have no kernel
                self._inventory({}, each)
                share = each.edit["resized"]["size"] / each.edit["resized"]["of"]
                cuts.reductions.append(each.model_copy(update={"error": _after_training(each.error, share)}))
        return cuts

    def _inventory(self, widths: dict[str, int], reduction: Reduction | None) -> Inventory:
        backend = self.session.backend
        assert isinstance(backend, IntegerBackend)
        if (key := repr((widths, reduction and reduction.edit))) not in self._inventories:
            model = self._builder.prunables.narrowed(widths) if widths else self._builder.plain
            model = edited(model, reduction.edit) if reduction else model
            self._inventories[key] = backend.inventory(model, self.session.example)
        return self._inventories[key]


def _after_training(error: Any, kept: Any, among: int = 1) -> Any:
    """A part of what a cut does at once, and a price for the capacity that it takes, which no trial shows."""
    return _LEFT_BY_TRAINING * error + _OF_HALF_THE_WIDTH * (1 / kept - 1) / among
