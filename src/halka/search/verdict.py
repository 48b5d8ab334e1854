"""Whether a candidate is within the budget, which is the best, and what the data does and does not show."""

import itertools
import math
from collections.abc import Sequence

import torch

from halka.errors import BudgetError, DataError
from halka.measure.results import CandidateSummary, Estimate
from halka.spec import Budget
from halka.tasks.classification import TOP1
from halka.tasks.intervals import FEWEST_GROUPS
from halka.tasks.metrics import RELATIVE_ERROR, Metric
from halka.tasks.table import METRICS
from halka.text import count_text, size_text

_MARGIN = 0.25  # of the limit, at the most
_SAME_COST = 1.03
_MOST_SAMPLES = 10**7  # that are worth naming


def cost_misses(budget: Budget, candidate: CandidateSummary) -> list[str]:
    misses = []
    if budget.max_size and candidate.bytes > budget.max_size:
        misses.append(f"{size_text(candidate.bytes)} is over {size_text(budget.max_size)}")
    if budget.max_memory and (memory := candidate.working_memory_bytes or 0) > budget.max_memory:
        misses.append(f"{size_text(memory)} of working memory is over {size_text(budget.max_memory)}")
    if budget.speedup and candidate.speedup < budget.speedup:
        shown = math.floor(100 * candidate.speedup) / 100  # rounded up, it could read as the limit
        misses.append(f"{shown:.2f}× as fast is under {budget.speedup:g}×")
    return misses


def quality_misses(
    budget: Budget, drop: Estimate | None, agreement: Estimate | None, displaces: bool
) -> list[str]:
    """A candidate that just passes was probably lucky, so one that `displaces` another needs a margin.

    That is half a standard error, and no more than a quarter of the limit.
    """
    misses = []
    for loss, limit, estimate in _losses(budget, drop, agreement):
        if not loss[0] <= limit + 1e-9:
            misses.append(f"{_figure(estimate)} is outside the limit")
        elif budget.confidence and not loss[2] <= limit:
            misses.append(f"{_figure(estimate)}, and its bound is outside the limit")
        elif displaces and not budget.confidence:
            margin = _MARGIN * limit if math.isinf(loss[2]) else min((loss[2] - loss[1]) / 8, _MARGIN * limit)
            if loss[0] > limit - margin + 1e-9:
                misses.append(f"{_figure(estimate)} leaves no margin")
    return misses


def may_be_unlucky(budget: Budget, candidate: CandidateSummary) -> bool:
    """Whether all that it misses is a drop, whose interval reaches well within the limit."""
    drop = candidate.drop
    if (
        budget.confidence
        or budget.min_agreement
        or cost_misses(budget, candidate)
        or not (drop and drop.interval)
    ):
        return False
    return budget.max_drop is not None and (drop.value + drop.interval[0]) / 2 < budget.max_drop


def expects_a_margin(budget: Budget, candidate: CandidateSummary) -> bool:
    """Whether its drop is within the limit, and its expected drop, in which there is less luck, well so."""
    drop, expected, limit = candidate.drop, candidate.expected_drop, budget.max_drop
    if drop is None or expected is None or limit is None:
        return False
    return drop.value <= limit + 1e-9 and expected <= (1 - _MARGIN) * limit


def share_used(budget: Budget, candidate: CandidateSummary) -> float | None:
    """Of the nearest limit on quality. None under a confidence bound, whose candidates must not know it."""
    if budget.confidence or candidate.quality is None:
        return None
    shares = []
    for loss, limit, estimate in _losses(budget, candidate.drop, candidate.agreement):
        expected = candidate.expected_drop if estimate is candidate.drop else None
        shares.append((loss[0] if expected is None else expected) / max(limit, 1e-6))
    return max(shares, default=None)


def _losses(
    budget: Budget, drop: Estimate | None, agreement: Estimate | None
) -> list[tuple[tuple[float, float, float], float, Estimate]]:
    """For each limit on quality: the loss with the ends of its interval, the most allowed, and its source."""
    found = []
    if budget.max_drop is not None:
        if drop is None:
            raise DataError("max_drop needs labels, and some are not the model's classes. Use min_agreement.")
        found.append(((drop.value, *(drop.interval or (-math.inf, math.inf))), budget.max_drop, drop))
    if budget.min_agreement is not None:
        if agreement is None:
            raise DataError("min_agreement needs the model's answers, and the metric asked for none.")
        low, high = agreement.interval or (-math.inf, math.inf)
        found.append(((100 - agreement.value, 100 - high, 100 - low), 100 - budget.min_agreement, agreement))
    return found


def _number(estimate: Estimate, value: float) -> str:
    return format(value, METRICS[estimate.name].drop_form)


def _figure(estimate: Estimate) -> str:
    if (metric := METRICS[estimate.name]).is_score:
        return f"a drop of {_number(estimate, estimate.value)}{metric.unit}"
    return f"an agreement of {estimate.value:.2f}%"


def is_better(budget: Budget, candidate: CandidateSummary, best: CandidateSummary) -> bool:
    """Than one that was tried before it. Both are within the budget, or neither is."""
    if candidate.misses:
        return overshoot(budget, candidate) <= overshoot(budget, best)
    if not budget.limits_quality:
        return candidate.predicted_error <= best.predicted_error
    if budget.prefer == "size":
        return candidate.bytes / best.bytes <= _SAME_COST
    return (candidate.lead or candidate.speedup / best.speedup) * _SAME_COST >= 1


def overshoot(budget: Budget, candidate: CandidateSummary) -> float:
    """By how many times it exceeds its limits, all multiplied; 1 within them."""
    ratios = [
        candidate.bytes / (budget.max_size or math.inf),
        budget.speedup / candidate.speedup if budget.speedup else 0,
    ]
    ratios.append((candidate.working_memory_bytes or 0) / (budget.max_memory or math.inf))
    if candidate.quality is not None:
        for loss, limit, estimate in _losses(budget, candidate.drop, candidate.agreement):
            expected = (candidate.expected_drop or 0) * (estimate is candidate.drop)
            ratios.append(max(loss[2 if budget.confidence else 0], expected) / max(limit, 1e-6))
    return math.prod(min(max(ratio, 1), 1e30) for ratio in ratios)


def check_provable(budget: Budget, samples: int, score: Metric | None, agreement: Metric | None) -> None:
    """Refuse a bound that not even a copy of the original could be shown to keep."""
    if (confidence := budget.confidence) is None:
        return

    def enough(count: int) -> bool:
        needs = [count >= FEWEST_GROUPS]
        if budget.max_drop is not None and score and score.exact_interval:
            needs.append(
                score.exact_interval(torch.zeros(1, 1).expand(count, 1), confidence)[1] <= budget.max_drop
            )
        if budget.min_agreement is not None and agreement and agreement.exact_interval:
            needs.append(
                agreement.exact_interval(torch.ones(1, 1, dtype=torch.long).expand(count, 1), confidence)[0]
                >= budget.min_agreement
            )
        return all(needs)

    if not enough(samples):
        counts = (math.ceil(samples * 1.1**k) for k in itertools.count())
        needed = next(filter(enough, itertools.takewhile(lambda count: count < _MOST_SAMPLES, counts)), None)
        raise BudgetError(
            f"{count_text(samples, 'evaluation sample')} are too few to tell: with {confidence:.0%} "
            "confidence, not even the original's own answers could be shown to be within the budget. "
            + (f"That takes about {needed:,}, and a real model several times as many. " if needed else "")
            + "Give more, allow more, or leave out confidence."
        )


def statements(
    budget: Budget, candidate: CandidateSummary, candidates: Sequence[CandidateSummary]
) -> list[str]:
    """About the candidate that was chosen, or is the nearest."""
    found = (
        [f"Nothing met the budget. The nearest: {'; '.join(candidate.misses)}."] if candidate.misses else []
    )
    if candidate.hungry:
        memory, usual = (size_text(x.working_memory_bytes or 0) for x in (candidate, candidates[0]))
        found.append(
            f"It needs {memory} of working memory, and int8's {usual}. None in the budget needed less."
        )
    if candidate.quality is None:
        return found
    samples = count_text(candidate.quality.samples, "sample")
    for loss, limit, estimate in _losses(budget, candidate.drop, candidate.agreement):
        text = f"On {samples} it has {_figure(estimate)}"
        if estimate.interval is None:
            found.append(f"{text}. This data gives no interval, so how far that may be off is not known.")
            continue
        low, high = (_number(estimate, end) for end in estimate.interval)
        text += f" ({100 * estimate.confidence:.4g}% paired interval: {low} to {high})."
        if loss[1] <= limit < loss[2]:
            text += " That is too few samples to tell whether the true figure is within the limit."
        found.append(text)
    if candidate.expected_drop is not None:
        found.append(
            f"Weighed with the changed answers, expect {candidate.expected_drop:.2f} points lost on new data."
        )
    if candidate.long_texts:
        found.append(
            f"On texts that were joined to the timed length, it has {_figure(candidate.long_texts)}."
        )
    error = candidate.quality.agreement.get(RELATIVE_ERROR.name)
    if (
        budget.min_agreement
        and error is not None
        and candidate.agreement
        and candidate.agreement.name == TOP1.name
    ):
        found.append(
            f"The outputs were taken for class scores. Their relative error is {error:.1%}; if that is what "
            "matters, give a metric."
        )
    if budget.limits_quality and not budget.confidence and sum(r.quality is not None for r in candidates) > 1:
        found.append("These samples also chose the model, so new data may show a little more loss.")
    return found


def candidate_text(candidate: CandidateSummary) -> str:
    costs = [size_text(candidate.bytes)]
    if candidate.working_memory_bytes is not None:
        costs.append(f"{size_text(candidate.working_memory_bytes)} of memory")
    if candidate.latency:
        costs.append(f"{candidate.speedup:.2f}× as fast" + " (predicted)" * candidate.latency.predicted)
    elif candidate.multiplications:
        costs.append(f"{candidate.speedup:.2f}× fewer multiplications")
    verdict = (
        "; ".join(candidate.misses)
        or "within the budget" + ", but needs more memory than int8" * candidate.hungry
    )
    return f"Candidate {candidate.name} ({candidate.summary}): {', '.join(costs)}; {verdict}."
