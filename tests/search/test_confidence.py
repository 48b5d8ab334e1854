"""Simulations of the walk with its verdicts, on models whose true losses are known."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch

from halka.measure.results import Estimate
from halka.search.fixed_sequence import MOST_CANDIDATES, fixed_sequence
from halka.search.verdict import quality_misses
from halka.spec import Budget
from halka.tasks.intervals import drop_interval, share_interval
from halka.tasks.table import METRICS
from halka.tasks.tally import Paired

RUNS = 2000
drop_interval, share_interval = cache(drop_interval), cache(share_interval)


@dataclass
class CandidateSummary:
    height: int
    true_loss: float
    passed: bool
    unlucky: bool = False


class Simulated:
    """Candidates err independently, which gives luck the most chances. `losses` are in points."""

    def __init__(self, budget, losses, second_chance, samples, gained, random):
        self.budget, self.losses, self.second_chance = budget, losses, second_chance
        self.samples, self.gained, self.random, self.tested = samples, gained, random, []

    def test(self, height, loss, confidence):
        shares = [loss / 100 + self.gained, self.gained]
        lost, gained, _ = self.random.multinomial(self.samples, [*shares, 1 - sum(shares)])
        n, same = self.samples, self.samples - lost - gained
        drop = Estimate(
            name="accuracy",
            value=100 * (lost - gained) / n,
            interval=drop_interval(lost, gained, n, confidence),
        )
        agreement = Estimate(name="top1", value=100 * same / n, interval=share_interval(same, n, confidence))
        displaces = any(candidate.passed for candidate in self.tested)
        self.tested.append(
            CandidateSummary(height, loss, not quality_misses(self.budget, drop, agreement, displaces))
        )
        return self.tested[-1]

    def first(self, confidence):
        return self.test(0, self.losses[0], confidence)

    def above(self, candidate, confidence, distill):
        height = candidate.height + 1
        return self.test(height, self.losses[height], confidence) if height < len(self.losses) else None

    def below(self, candidate, confidence):
        return self.test(0, self.second_chance, confidence)

    def between(self, lower, higher, confidence):
        return None

    def distilled(self, candidate, confidence):
        return self.test(candidate.height, self.second_chance, confidence)


def rates(budget, losses, second_chance=1.001, samples=872, gained=0.015):
    """How often a model beyond the limit of one point is taken, and how often one within it is."""
    random, wrong, right = np.random.default_rng(0), 0, 0
    for _ in range(RUNS):
        trials = Simulated(budget, losses, second_chance, samples, gained, random)
        fixed_sequence(trials, budget.confidence)
        taken = [candidate.true_loss for candidate in trials.tested if candidate.passed]
        wrong, right = wrong + any(loss > 1 for loss in taken), right + (bool(taken) and max(taken) <= 1)
    return wrong / RUNS, right / RUNS


JUST_OVER = [1.001] * MOST_CANDIDATES


@pytest.mark.parametrize("confidence", [0.8, 0.95])
@pytest.mark.parametrize(
    ("losses", "samples", "gained"),
    [
        (JUST_OVER, 872, 0.015),
        (JUST_OVER, 650, 0),
        (JUST_OVER, 5000, 0.002),
        ([0, 0.1, 0.3, *JUST_OVER[3:]], 20_000, 0.01),
    ],
)
def test_the_bound_on_the_drop_holds_as_often_as_it_claims(confidence, losses, samples, gained):
    wrong, _ = rates(Budget(max_drop=1, confidence=confidence), losses, samples=samples, gained=gained)
    assert 0 < wrong <= 1 - confidence


def test_the_bound_on_agreement_holds_too():
    assert 0 < rates(Budget(min_agreement=99, confidence=0.95), JUST_OVER, gained=0)[0] <= 0.05


def test_the_bound_lets_good_models_through_and_the_figure_alone_lets_bad_ones():
    assert rates(Budget(max_drop=1, confidence=0.95), [0, 0.2, 3], samples=10_000, gained=0.005)[1] > 0.95
    assert rates(Budget(max_drop=1), JUST_OVER)[0] > 0.5


def test_the_walk_stops_at_the_first_failure():
    trials = Simulated(Budget(max_drop=1), [0, 0, 30, 0, 0], 30, 1000, 0, np.random.default_rng(0))
    fixed_sequence(trials, None)
    assert [(candidate.height, candidate.passed) for candidate in trials.tested] == [
        (0, 1),
        (1, 1),
        (2, 0),
        (2, 0),
    ]


def test_the_walk_goes_past_a_failure_that_is_likely_the_samples():
    class Unlucky(Simulated):
        def test(self, height, loss, confidence):
            (found := super().test(height, loss, confidence)).unlucky = loss == 20
            return found

        def between(self, lower, higher, confidence):
            self.gap = lower.height, higher.height

    for losses, gap in ([0, 20, 0, 20, 30, 0], (2, 3)), ([0, 20, 20, 30, 0], (0, 1)):
        fixed_sequence(
            trials := Unlucky(Budget(max_drop=1), losses, 30, 1000, 0, np.random.default_rng(0)), None
        )
        assert (max(each.height for each in trials.tested), trials.gap) == (losses.index(30), gap)


def test_a_faster_candidate_needs_a_margin_and_the_first_does_not():
    drop = Estimate(name="accuracy", value=0.9, interval=(-0.4, 2.2))
    assert quality_misses(Budget(max_drop=1), drop, None, displaces=False) == []
    assert "no margin" in quality_misses(Budget(max_drop=1), drop, None, displaces=True)[0]


def perplexity_rows(random, count):
    tokens = torch.tensor(random.integers(50, 500, count))
    return tokens * torch.tensor(random.gamma(4, 0.005, count)), tokens


def spearman_rows(random, count):
    scores, first, second = torch.tensor(random.normal(size=(3, count)))
    return scores + 0.5 * first + 0.2 * second, scores + 0.5 * first, scores.round()


@pytest.mark.parametrize(
    ("name", "rows", "count"), [("perplexity", perplexity_rows, 128), ("spearman", spearman_rows, 200)]
)
def test_the_jackknifes_interval_covers_the_truth(name, rows, count):
    random = np.random.default_rng(0)

    def sample(count):
        paired = Paired()
        paired.add(METRICS[name], *rows(random, count))
        return paired

    truth = sample(400_000).value(name)
    intervals = np.array([sample(count).interval(name) for _ in range(500)])
    assert (truth <= intervals[:, 1]).mean() >= 0.95
    assert 0.9 <= ((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])).mean() < 1
