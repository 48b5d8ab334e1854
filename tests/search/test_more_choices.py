"""Fewer tokens and pixels, factors, errors in class scores, and the drop to expect on new data."""

import copy
from itertools import combinations_with_replacement
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import PatchEncoder, batches, mlp, run, stock_session, tokens
from torch import nn

import halka
from halka.backends.memory import Memory
from halka.backends.table import get_target
from halka.backends.timing import Timings
from halka.calibration import Batch, CalibrationData, Probe, iter_batches
from halka.calibration.class_scores import class_error
from halka.calibration.long_texts import texts_like
from halka.measure.quality import Outcome
from halka.measure.results import CandidateSummary, Estimate
from halka.pruning import start_run
from halka.search import float_layers, reductions
from halka.search.cuts import Cuts, measure_cuts
from halka.search.factors import measure_factors
from halka.search.rounding import measure_rounding
from halka.search.space import Plan
from halka.search.strategy import Strategy
from halka.search.unseen import expected_drop
from halka.search.verdict import expects_a_margin, is_better, may_be_unlucky, share_used
from halka.spec import Budget, PruneStep
from halka.tasks.expected_drop import ChangedAnswers
from halka.tasks.intervals import drop_interval
from halka.tasks.metrics import Quality

ONNX = get_target("onnx")
pytestmark = pytest.mark.usefixtures("unmeasured")

UNMEASURED = {"exact": False, "exact_costs": False, "float_ms": None}  # of a `Problem`


def test_only_the_classes_in_contention_count():
    exact = torch.randn(200, 50)
    exact[:, :2] += 12
    far, near = (exact + 0.3 * torch.randn(200, 50) * where for where in (exact < 6, exact > 6))
    assert class_error(exact + 3, exact) < 1e-4
    assert class_error(far, exact) < 0.2 * class_error(near, exact)


def test_roundings_effect_on_the_contenders_is_foreseen():
    model, data = mlp(64, 96, 40), batches(256, 64)
    model[2].weight.data *= 20
    small = halka.quantize(model, data, activations="static", max_error=None, equalize=False)
    found = measure_rounding(small, model, list(iter_batches(model, data)), ONNX, classes=True)
    foreseen = sum(site.static for site in found.sites) + sum(family.weights[0] for family in found.families)
    x = torch.cat(data)
    assert foreseen == pytest.approx(class_error(run(small, x), run(model, x)) ** 2, rel=0.3)


def test_the_schedule_is_the_best_of_all():
    random, kept = np.random.default_rng(0), reductions._KEPT
    curves = np.array([reductions._curve(sorted(random.uniform(0, 0.1, 2))) for _ in range(3)])

    def total(path, price):
        steps = list(zip((0, *path), path, strict=False))
        time = sum(kept[b] / 100 + reductions._MERGING * (b > a) for a, b in steps) / 4
        return sum(curve[b] - curve[a] for curve, (a, b) in zip(curves, steps, strict=True)) + price * time

    for price in (0.2, 0.5, 1):
        best = min(combinations_with_replacement(range(len(kept)), 3), key=lambda path: total(path, price))
        assert reductions.best_schedule(curves, np.ones(4), price)[0] == tuple(kept[list(best)])


def test_short_texts_are_joined_to_the_timed_length():
    short = [Batch(each) for each in tokens(8, 12, 6)]
    for batch in short:
        batch.inputs["input_ids"][:, 0] = 99
    timed = Batch({"attention_mask": torch.ones(1, 40)})
    (joined,) = texts_like(timed, short, 3)
    ids = joined.inputs["input_ids"]
    assert ids.shape == (3, 40) and joined.mask.all() and (ids > 0).all()
    assert (ids == 99).nonzero()[:, 1].tolist() == [0, 0, 0]
    assert texts_like(Batch({"attention_mask": torch.ones(1, 9)}), short, 3) == []


def test_a_tables_error_covers_the_rows_that_calibration_never_saw():
    model = nn.Sequential(nn.Embedding(2000, 64)).eval()
    data = [torch.randint(20, (16, 12)) for _ in range(4)]
    with CalibrationData(model, data) as seen, torch.no_grad():
        work = start_run(model, seen, None, PruneStep(amount=0.5), ONNX, None)
        nothing = dict(measure_factors(work, list(seen), classes=False, tables=False))
        (sizes,) = dict(measure_factors(work, list(seen), classes=False, tables=True)).values()
    assert nothing == {} and all(each.rows > 20 and each.error > 0.02 for each in sizes)


def simulated(count, noise, generator):
    """An overconfident model, a noisy copy, and labels drawn from the true probabilities."""
    truth = 3 * torch.randn(count, 4, generator=generator)
    labels = torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0]
    return 4 * (truth + noise * torch.randn(count, 4, generator=generator)), 4 * truth, labels


def test_the_expected_drop_is_nearer_the_truth_than_the_labels_are():
    generator = torch.Generator().manual_seed(0)
    new, old, labels = simulated(400_000, 0.45, generator)
    truth = 100 * float((old.argmax(1) == labels).float().mean() - (new.argmax(1) == labels).float().mean())
    measured, expected = [], []
    for _ in range(60):
        new, old, labels = simulated(800, 0.45, generator)
        (answers := ChangedAnswers()).add(new, old, labels)
        was, now = old.argmax(1) == labels, new.argmax(1) == labels
        lost, won = int((was & ~now).sum()), int((now & ~was).sum())
        drop = Estimate(name="accuracy", value=(lost - won) / 8, interval=drop_interval(lost, won, 800))
        changes = (belief := answers.fit()), answers.drop(belief)
        outcome = Outcome(quality=Quality(800), notes=[], misses=[], drop=drop, changes=changes)
        more = [Batch(dict(zip(("new", "old"), simulated(3000, 0.45, generator), strict=False)))]
        sides = (lambda batch, name=name: {"logits": batch.inputs[name]} for name in ("new", "old"))
        measured.append(drop.value)
        expected.append(expected_drop(outcome, *sides, more))
    assert np.mean(expected) == pytest.approx(truth, rel=0.15)
    assert np.std(expected) < 0.4 * np.std(measured) and min(measured) < 0 < 0.5 * truth < min(expected)


def test_changes_that_are_a_second_view_are_not_all_taken_for_losses():
    generator = torch.Generator().manual_seed(0)
    truth, *noises = (scale * torch.randn(20_000, 4, generator=generator) for scale in (3, 0.7, 1.1))
    labels, (old, new) = (
        torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0],
        (truth + noise for noise in noises),
    )
    (answers := ChangedAnswers()).add(new, old, labels)
    was, now = (100 * float(truth.softmax(1).gather(1, x.argmax(1, True)).mean()) for x in (old, new))
    alone, belief = answers.fit(), answers.fit(stacked=True)
    assert answers.drop(belief).value == pytest.approx(was - now, rel=0.3)
    assert answers.drop(alone).value > 1.8 * (was - now)


def test_cuts_that_were_underrated_are_corrected_by_the_first_model_that_has_them(by_work, monkeypatch):
    def too_hopeful(*given):
        (cuts := measure_cuts(*given)).scale(0.2)
        return cuts

    factors, scale = [], Cuts.scale
    monkeypatch.setattr("halka.search.sensitivity.measure_cuts", too_hopeful)
    monkeypatch.setattr("halka.search.sensitivity.measure_factors", lambda *_: ())
    monkeypatch.setattr(Cuts, "scale", lambda *x, **k: (factors.extend(x[1:] * bool(k)), scale(*x, **k)))
    halka.compress(mlp(64, 512, 10), batches(64, 64, count=40), min_agreement=90)
    assert 2.5 < np.prod(factors) < 15


@pytest.fixture
def by_work(monkeypatch):
    """Timing tables that a busy machine does not change."""

    def timings(self, machine, threads):
        return Timings(object(), lambda x: x, lambda products: [1e-4 + 1e-6 * products[0].work])

    monkeypatch.setattr("halka.backends.onnx.backend.OnnxBackend.timings", timings)
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 2)
    monkeypatch.setattr("halka.search.sensitivity.measure_cuts", lambda *_: halka.search.cuts.Cuts())
    monkeypatch.setattr("halka.search.trials.is_better", lambda *_: True)


def smooth_images():
    return [F.interpolate(x, 32, mode="bilinear") for x in batches(32, 3, 3, 3, count=6)]


@pytest.mark.parametrize(("kind", "others", "depth"), [("resize", "_schedules", 1), ("merge", "_sizes", 2)])
def test_a_search_takes_fewer_pixels_or_tokens_and_its_recipe_repeats_it(
    kind, others, depth, by_work, monkeypatch
):
    monkeypatch.setattr(reductions, others, lambda *_, **__: iter(()))
    model, data = PatchEncoder(32, depth), smooth_images()
    result = halka.compress(model, data[1:], eval_data=data[:1], min_agreement=75)
    assert [next(iter(step)) for step in result.report.recipe["steps"]] == [kind, "quantize"]
    again = halka.quantize(model, data[1:], recipe=result.recipe)
    assert torch.equal(run(again, data[0]), run(result.model, data[0]))


def test_a_search_can_be_kept_from_the_input(by_work, monkeypatch):
    monkeypatch.setattr("halka.search.sensitivity.measure_reductions", lambda *_: pytest.fail("tried"))
    monkeypatch.setattr("halka.search.sensitivity.measure_factors", lambda *_: ())
    report = halka.compress(mlp(), batches(64, 64), min_agreement=50, whole_input=True).report
    assert report.search.budget.whole_input and report.search.met


def test_scores_that_all_grow_are_no_error_of_a_resize():
    model, data = mlp(64, 96, 40), [Batch({"input": x}) for x in batches(16, 64)]
    probe, grown = Probe(model, data, 64, centred=True, classes=True), copy.deepcopy(model)
    grown[2].weight.data *= 1.3
    assert probe.error(grown, refitted=True) < 1e-4 < 0.1 < probe.error(grown)


def test_the_next_candidate_is_aimed_by_what_the_last_one_lost():
    def solve(prices, limits):
        """The time is 1 without error, and halves at 1."""
        error = limits[0] if limits[0] < np.inf else 1 / limits[1] - 1
        return Plan(formats={}, totals=(error, 1 / (1 + error), 1, 1))

    space = SimpleNamespace(solve=solve, plain=lambda: solve(None, [0]))
    problem = SimpleNamespace(budget=Budget(max_drop=1), space=lambda *_, **__: space, **UNMEASURED)
    strategy, last = Strategy(problem, expected=0.01), solve(None, [0.2])
    assert [strategy.above(last, used).totals[0] for used in (0.3, 0.6)] == pytest.approx([0.6, 0.3])


def test_half_way_back_is_never_the_candidate_that_failed_again():
    plans = [Plan(formats={}, totals=(*x, 1, 1)) for x in ((0.1, 1), (0.14, 0.9), (0.2, 0.7))]

    def solve(prices, limits):
        allowed = [plan for plan in plans if (np.array(plan.totals) <= limits).all()]
        return min(allowed, key=lambda plan: prices @ plan.totals, default=None)

    space = SimpleNamespace(solve=solve, plain=lambda: plans[0])
    problem = SimpleNamespace(budget=Budget(max_drop=1), space=lambda *_, **__: space, **UNMEASURED)
    strategy = Strategy(problem, expected=0.1)
    assert strategy.between(plans[0], plans[2]) is plans[1] and strategy.between(*plans[1:]) is None


def test_memory_that_a_file_left_unused_goes_to_a_milder_one_even_if_that_needs_cuts():
    plain = Plan(formats={}, totals=(0.001, 1, 1e8, 1e8))
    bold, mild = (
        Plan(widths={"a": 1}, formats={}, totals=x) for x in ((0.2, 1, 2e7, 4.5e7), (0.1, 1, 2e7, 5.5e7))
    )

    def space(allowed, most, cuts):
        def solve(prices, limits):
            within = [x for x in (plain, *(bold, mild) * cuts) if (np.array(x.totals) <= limits).all()]
            return min(within, key=lambda plan: prices @ plan.totals, default=None)

        return SimpleNamespace(solve=solve, plain=lambda: plain)

    def file(size, memory):
        return SimpleNamespace(latency=None, multiplications=None, bytes=size, working_memory_bytes=memory)

    budget = Budget(max_drop=1, max_size="22MB", max_memory="50MB")
    strategy = Strategy(SimpleNamespace(budget=budget, space=space, **UNMEASURED), expected=0.1)
    strategy.learn(plain, file(1e8, 1e8))
    assert strategy.first() is bold and strategy.below(bold) is None
    strategy.learn(bold, file(2e7, 3.5e7))
    assert strategy.below(bold) is mild


def test_the_expected_drop_can_give_the_margin_but_never_excuses_the_measured_one():
    def expects(measured, expected):
        drop = Estimate(name="accuracy", value=measured, interval=None)
        return expects_a_margin(Budget(max_drop=1), SimpleNamespace(drop=drop, expected_drop=expected))

    assert expects(0.9, 0.6) and not expects(0.9, 0.8) and not expects(1.1, 0.2) and not expects(0.9, None)


def test_speed_is_judged_side_by_side_and_luck_only_without_a_bound():
    def candidate(ms, **facts):
        times = {"latency": SimpleNamespace(median_ms=ms), "original_latency": SimpleNamespace(median_ms=9)}
        return CandidateSummary.model_construct(bytes=1, quality=Quality(650), **times, **facts)

    budget, bound = Budget(max_drop=1), Budget(max_drop=1, confidence=0.9)
    assert is_better(budget, candidate(4, lead=1.1), candidate(3))
    assert not is_better(budget, candidate(2, lead=0.9), candidate(3))
    near, far = (
        candidate(1, drop=Estimate(name="accuracy", value=x, interval=(x - 1.4, x + 1.4))) for x in (1.2, 3)
    )
    assert may_be_unlucky(budget, near) and not may_be_unlucky(budget, far)
    assert (share_used(budget, near), share_used(bound, near), may_be_unlucky(bound, near)) == (
        1.2,
        None,
        False,
    )


def test_a_smaller_file_that_needs_more_memory_than_int8s_is_called_so(by_work, monkeypatch):
    def memory(runner, batch):
        return Memory(0, 10**7 if runner.bytes > 60_000 else 10**8)

    monkeypatch.setattr("halka.backends.onnx.backend.OnnxRunner.memory", memory)
    monkeypatch.setattr("halka.search.trials._MOST_MISSES", 1)
    monkeypatch.setattr("halka.search.sensitivity.measure_factors", lambda *_: ())
    model, data = mlp(256, 256), batches(64, 256)
    search = halka.compress(model, data, min_agreement=50, max_size=60_000).report.search
    assert search.met and search.rungs[search.chosen].hungry
    assert "100.0 MB of working memory, and int8's 10.0 MB" in search.statements[0]


def test_by_default_layers_leave_integers_where_float_is_faster(monkeypatch, tmp_path):
    speedups = iter([0.8, 1.3])
    monkeypatch.setattr(float_layers, "_speedup", lambda *_: next(speedups))
    monkeypatch.setattr(float_layers, "_slower", lambda session, folder, layers: ("0",))
    model, data = mlp(64, 96, 1), batches(64, 64)
    report = halka.compress(model, data, out=tmp_path).report
    assert [(x.weights[:4], x.activations) for x in report.layers] == [
        ("int8", "float"),
        ("int8", "static int8"),
    ]
    assert "integers are slower" in report.left_in_float["0"]
    again = halka.quantize(model, data[:1] + data[2:], recipe=tmp_path / "recipe.yaml")
    assert again[0].input_quantizer is None and again[2].input_quantizer is not None
    assert torch.allclose(stock_session(tmp_path / "model.onnx")(data[0]), run(model, data[0]), atol=0.02)
