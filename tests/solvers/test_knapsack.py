import itertools

import numpy as np
import pytest

from halka.solvers.knapsack import Knapsack


@pytest.mark.parametrize("seed", range(25))
def test_it_finds_what_trying_every_choice_finds(seed):
    random, sack, terms = np.random.default_rng(seed), Knapsack(), []
    items = [sack.item(size) for size in random.integers(1, 5, 5)]
    for _ in range(8):
        some = random.choice(items, random.integers(1, 4)).tolist()  # in any order, and with repeats
        terms.append((some, random.random([*(sack.sizes[item] for item in some), 3]) ** 3 * [1e-4, 10, 1e7]))
        sack.add(*terms[-1])
    choices = list(itertools.product(*map(range, sack.sizes)))
    totals = np.array([sum(table[tuple(c[i] for i in some)] for some, table in terms) for c in choices])
    limits = np.array([np.quantile(totals[:, 0], random.random() / 2), np.inf, np.median(totals[:, 2])])
    prices = np.array([0, 1, 1e-8])
    allowed = totals[(totals <= limits).all(1)]
    found = sack.solve(prices, limits * (1 + 1e-9))
    if not len(allowed):
        assert found is None
        return
    total = totals[choices.index(tuple(found))]
    assert sack.totals(found) == pytest.approx(total)
    assert (total <= limits * (1 + 1e-6)).all()
    assert total @ prices == pytest.approx((allowed @ prices).min(), rel=1e-3)


def test_it_takes_the_pair_that_a_greedy_choice_misses():
    sack = Knapsack()
    for saving, error in ((7, 6), (5, 5), (5, 5)):
        sack.add([sack.item(2)], np.array([[0, saving], [error, 0]]))
    assert sack.solve(np.array([0, 1]), np.array([10, np.inf])) == [0, 1, 1]
    assert sack.solve(np.array([1, 0]), np.array([4, 16])) is None
