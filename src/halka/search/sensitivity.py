"""Measuring what each choice costs in error, each kind within its share of the search's time."""

import math
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import nn

from halka.calibration import Batch, Probe
from halka.calibration.long_texts import texts_like
from halka.deadline import OutOfTime
from halka.errors import ModelError
from halka.search.build import Builder
from halka.search.clock import BUILDING, MEASURING, Clock
from halka.search.costs import Costs
from halka.search.cuts import Cuts, measure_cuts, measure_zeros
from halka.search.factors import Ranks, measure_factors
from halka.search.reductions import Reduction, measure_reductions
from halka.search.rounding import RoundingErrors, measure_rounding
from halka.spec import Budget

# Of the time that is left: for measuring cuts alone, and for cuts and then zeros.
_SHARE_FOR_CUTS, _SHARE_FOR_EACH = 0.5, 0.3
_SHARE_FOR_REDUCTIONS, _SHARE_FOR_FACTORS, _FACTOR_PASSES = 0.25, 0.15, 100
_SAMPLES_FOR_FACTORS = 0.3  # of those to prune on
_WORTH_FACTORS = 0.05  # the least share of the time in linear layers
_FEWEST_TO_PROBE, _MOST_TO_PROBE = 12, 256
_TO_VERIFY, _FEWEST_TO_VERIFY = 0.5, 48  # a share of the samples to prune on, and a count
_ROUNDING_SAMPLES, _LONG_TEXTS = 64, 16
_HARM_OF_A_RESIZE = 0.5  # the share of its error that costs accuracy. The rest is as often right as wrong


class Sensitivity:
    def __init__(
        self, builder: Builder, budget: Budget, clock: Clock, pace: float, expected: float, classes: bool
    ) -> None:
        """`pace` is the original's seconds for a sample, and `expected` about the error that is allowed."""
        self._builder, self._budget, self._clock = builder, budget, clock
        self._pace, self._expected, self._classes = pace, expected, classes

    def last_batches(self, samples: int, unused: bool = False) -> list[Batch]:
        """Those that a step is the least likely to have seen. If `unused`, none that pruning has."""
        batches = self._builder.batches
        count = len(batches.head(samples))
        count = min(count, len(batches) - len(batches.head(self._builder.prune_samples))) if unused else count
        return [batches[len(batches) - 1 - index] for index in range(count)]

    def probe(self, model: nn.Module, batches: list[Batch]) -> Probe:
        return Probe(model, batches, math.inf, centred=True, classes=self._classes)

    def error_of(self, model: nn.Module) -> float | None:
        """On samples that pruning has not seen. None if there are too few."""
        probe = self._unseen
        return min(probe.error(model), 1e3) ** 2 if probe else None

    @cached_property
    def _unseen(self) -> Probe | None:
        samples = int(np.clip(_TO_VERIFY * self._builder.prune_samples, _FEWEST_TO_VERIFY, _MOST_TO_PROBE))
        batches = self.last_batches(samples, unused=True)
        enough = sum(batch.size for batch in batches) >= _FEWEST_TO_VERIFY
        return self.probe(self._builder.plain, batches) if enough else None

    def reductions(self, refused: dict[str, str]) -> tuple[list[Reduction], bool]:
        """And whether there was time for all. Whoever names some layers wants the rest left alone."""
        found: list[Reduction] = []
        if self._budget.whole_input or "layers" in self._builder.selection:
            return found, True
        seconds = _SHARE_FOR_REDUCTIONS * self._room()
        by_labels = self._classes and self._budget.max_drop is not None and not self._budget.min_agreement
        harm = _HARM_OF_A_RESIZE if by_labels else 1

        def probes(passes: int) -> list[Probe]:
            batches = self._to_probe(seconds / 3 / passes)
            texts = texts_like(self._builder.session.timed, batches, _LONG_TEXTS)
            return [self.probe(self._builder.plain, each) for each in (batches, texts) if each]

        try:
            with self._clock.phase("measuring sensitivity", seconds), suppress(ModelError):
                run = self._builder.start_pruning()
                found.extend(measure_reductions(run, probes, self._expected, refused, harm))
        except OutOfTime:
            return found, False
        return found, True

    def _to_probe(self, seconds: float) -> list[Batch]:
        """As many batches as the original runs on in that time."""
        return self.last_batches(int(np.clip(seconds / self._pace, _FEWEST_TO_PROBE, _MOST_TO_PROBE)))

    def _room(self) -> float:
        """The seconds that measuring may take a share of. Two candidates are to follow, or at least one."""
        left = self._clock.left(*BUILDING)
        return max(left - self._clock.forecast(*BUILDING), left / 2)

    def _factors(self, costs: Costs, refused: dict[str, str]) -> dict[str, list[Ranks]]:
        found: dict[str, list[Ranks]] = {}
        seconds, layers = _SHARE_FOR_FACTORS * self._room(), costs.layers.values()
        linear, whole = (
            sum(x.profiled.ms for x in layers if x.role == "linear" or every) for every in (False, True)
        )
        if linear < _WORTH_FACTORS * whole and not self._budget.minds_size:
            return found
        try:
            with self._clock.phase("measuring sensitivity", seconds), suppress(ModelError):
                run, batches = (
                    self._builder.start_pruning(_SAMPLES_FOR_FACTORS),
                    self._to_probe(seconds / _FACTOR_PASSES),
                )
                found.update(measure_factors(run, batches, self._classes, self._budget.minds_size))
        except OutOfTime:
            refused["low-rank factors"] = "there was no time to measure them all"
        return found

    def rounding(self, int8: nn.Module) -> RoundingErrors:
        builder = self._builder
        batches = self.last_batches(min(_ROUNDING_SAMPLES, builder.quantize_samples))
        with self._clock.phase("measuring sensitivity", self._clock.left(*MEASURING)):
            torch.manual_seed(self._builder.session.seed)
            return measure_rounding(int8, builder.plain, batches, self._builder.session.target, self._classes)

    def shapes(self, seconds: float, interest: float) -> tuple[Cuts, list[float]]:
        """Widths and blocks, as far as there is time; and the `class_shares` of their trials."""
        with self._clock.phase("measuring sensitivity", seconds):
            try:
                prunables = self._builder.prunables
                cuts = measure_cuts(prunables, interest)
            except ModelError as error:
                return Cuts(frozen={"": str(error).rstrip(".")}), []
            except OutOfTime:
                return Cuts(frozen={"": "there was no time to measure it"}, complete=False), []
        return cuts, prunables.stats.probe.class_shares if prunables.stats else []

    def cuts(self, costs: Costs) -> Cuts:
        builder, clock, zeros = self._builder, self._clock, self._builder.session.target.skips_zeros
        share = _SHARE_FOR_EACH if zeros else _SHARE_FOR_CUTS
        refused: dict[str, str] = {}
        reductions, in_time = self.reductions(refused)
        cuts, class_shares = self.shapes(share * self._room(), self._expected)
        if zeros:
            with clock.phase("measuring sensitivity", share * self._room()):
                measure_zeros(cuts, builder.start_pruning())
        # A cut is tried on too few samples for the few scores that count, so all trials give one factor.
        if self._classes and class_shares:
            cuts.scale(float(np.mean(np.nan_to_num(class_shares, posinf=1))))
        cuts.reductions, cuts.factors = reductions, self._factors(costs, refused)
        cuts.frozen |= refused
        cuts.complete &= in_time
        return cuts
