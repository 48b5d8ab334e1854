"""Whole searches on a small trained network. Limits are on size, which a busy machine does not change."""

import json
import signal
from functools import cache

import numpy as np
import pytest
import torch
from support import stock_session
from torch import nn
from typer.testing import CliRunner

import halka
from halka import deadline
from halka.cli import app
from halka.errors import DataError, RecipeError
from halka.search import build, distill
from halka.spec import Budget


@cache
def problem():
    """A network that is much wider than its task needs, with batches to calibrate and to evaluate on."""
    torch.manual_seed(0)
    centres, mix = torch.randn(6, 8), torch.randn(8, 96) / 3
    labels = torch.randint(6, (2400,))
    x = (centres[labels] + 0.7 * torch.randn(2400, 8)) @ mix
    model = nn.Sequential(nn.Linear(96, 512), nn.ReLU(), nn.Linear(512, 6))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[:1600]), labels[:1600]).backward()
        optimizer.step()
    pairs = list(zip(x.split(80), labels.split(80), strict=True))
    return model.eval(), pairs[:20], pairs[20:]


def network():
    return problem()[0]


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch, unmeasured):
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 3)


def search(**budget):
    model, data, test = problem()
    return halka.compress(model, data, **{"eval_data": test} | budget)


def accuracy(predict, data):
    return 100 * np.mean([float((predict(x).argmax(1) == y).float().mean()) for x, y in data])


def file_of(result, folder):
    result.save(folder)
    return folder / "model.onnx"


@pytest.fixture
def short_lessons(monkeypatch):
    monkeypatch.setattr(distill, "_SHORTEST_TRAINING", 3)


def test_the_smallest_model_within_a_drop_and_its_recipe(tmp_path):
    result = search(max_drop=1, prefer="size")
    model, data, test = problem()
    file, summary = file_of(result, tmp_path / "found"), result.report.search
    chosen = summary.rungs[summary.chosen]
    assert chosen.drop.value == pytest.approx(
        accuracy(model, test) - accuracy(stock_session(file), test), abs=1e-4
    )
    assert chosen.drop.interval[0] < chosen.drop.value <= 1
    assert chosen.bytes == file.stat().st_size < summary.rungs[0].bytes / 1.5
    assert not any(candidate.misses for candidate in summary.rungs[:-1])
    assert halka.Report.load(tmp_path / "found") == result.report
    assert "paired interval" in (tmp_path / "found" / "report.html").read_text("utf-8")
    again = halka.compress(model, data, eval_data=test, recipe=tmp_path / "found" / "recipe.yaml")
    assert file_of(again, tmp_path / "again").read_bytes() == file.read_bytes()


def test_a_size_is_met_and_time_that_is_left_distills_reproducibly(tmp_path, short_lessons):
    result = search(max_size="6kB", time_limit="10m", skip="2")
    file, report = file_of(result, tmp_path / "found"), result.report
    assert 3000 < file.stat().st_size <= 6000
    assert report.layers[-1].weights == "fp32"
    assert [next(iter(step)) for step in report.recipe["steps"]] == ["prune", "finetune", "quantize"]
    assert report.training[0].loss_after < report.training[0].loss_before
    assert file_of(search(recipe=result.recipe), tmp_path / "again").read_bytes() == file.read_bytes()


def test_a_users_metric_gets_an_interval_and_a_bound():
    report = search(max_drop=2, metric=accuracy, confidence=0.9, max_size=12_000).report
    drop = report.search.rungs[report.search.chosen].drop
    assert drop.value == pytest.approx(
        report.quality.reference_scores["metric"] - report.quality.scores["metric"]
    )
    assert drop.interval[0] < drop.value < drop.interval[1] <= 2


def test_a_layer_that_int8_ruins_stays_in_float():
    model, data, test = problem()
    report = halka.compress(Scaled(model), data, eval_data=test, min_agreement=97, max_size="70kB").report
    assert report.search.rungs[0].agreement.value < 90
    assert report.quality.agreement["top1"] >= 97
    assert next(layer for layer in report.layers if layer.name == "inner").activations != "static int8"


def test_a_regression_is_not_judged_by_its_largest_output():
    model = nn.Sequential(nn.Linear(96, 64), nn.Tanh(), nn.Linear(64, 2))
    model[2].bias.data[0] = 3
    data = [x for x, _ in problem()[1]]
    report = halka.compress(model, data, min_agreement=99, max_size="12kB").report
    assert report.search.rungs[report.search.chosen].agreement.name == "match"
    assert report.quality.agreement["relative_error"] <= 0.01


class Frozen(nn.Sequential):
    def forward(self, input):
        with torch.no_grad():
            input = self[1](self[0](input))
        return self[2](input)


def test_a_frozen_part_too_little_to_train_on_and_a_lone_strided_label_lose_nothing():
    model, data, test = problem()
    lone = test[0][0][:1], torch.zeros(4, 2, dtype=torch.long)[:1, 0]
    options = {"eval_data": [lone], "max_size": "55kB", "time_limit": "10m"}
    report = halka.compress(Frozen(*model), [data[0][0][:1]], **options).report
    assert report.compressed.bytes <= 55_000
    assert any("could not be trained" in note for note in report.notes)


def test_a_search_resumes_only_on_the_same_data(tmp_path, monkeypatch):
    model, data, test = problem()
    monkeypatch.setattr("halka.search.run._run", lambda *_: 1 / 0)
    shuffled = torch.utils.data.DataLoader(torch.cat([x for x, _ in data]), 50, shuffle=True)
    for part in (test[:5], test[:5], test[5:]):
        with pytest.raises(ZeroDivisionError):
            halka.compress(
                model, shuffled, eval_data=part, max_drop=1, checkpoint=tmp_path,
                metric=lambda predict, data: 0 * accuracy(predict, data),
            )  # fmt: skip
    assert len(list(tmp_path.iterdir())) == 2


class Scaled(nn.Module):
    """One layer's inputs have sizes that differ hugely from row to row."""

    def __init__(self, model):
        super().__init__()
        self.inner, self.model = nn.Linear(96, 96, bias=False), model
        nn.init.eye_(self.inner.weight)

    def forward(self, x):
        scale = x[:, :1].mul(3).exp()
        return self.model(self.inner(x * scale) / scale)


@pytest.fixture
def command(tmp_path, monkeypatch):
    _, data, test = problem()
    for name, part in (("data", data), ("test", test)):
        x, labels = map(torch.cat, zip(*part, strict=True))
        np.savez(tmp_path / f"{name}.npz", input=x, labels=labels)
    torch.save(network().state_dict(), tmp_path / "weights.pt")
    (tmp_path / "own.py").write_text(
        "import torch\nfrom torch import nn\n\ndef model():\n"
        "    net = nn.Sequential(nn.Linear(96, 512), nn.ReLU(), nn.Linear(512, 6))\n"
        "    net.load_state_dict(torch.load('weights.pt'))\n    return net\n"
    )
    monkeypatch.chdir(tmp_path)
    start = ["compress", "own:model", "--data", "data.npz", "--eval", "test.npz", "--out", "out"]
    return lambda *flags: CliRunner().invoke(app, [*start, *flags], catch_exceptions=False)


def test_sigterm_saves_the_best_so_far_and_a_rerun_goes_on_from_what_is_whole(command, tmp_path, monkeypatch):
    built, quantize = [], build.Builder.quantize

    def interrupted(self, model, plan):
        built.append(plan)
        if len(built) == 2:
            assert callable(signal.getsignal(signal.SIGTERM))  # or the tests would end here
            signal.raise_signal(signal.SIGTERM)
        return quantize(self, model, plan)

    monkeypatch.setattr(build.Builder, "quantize", interrupted)
    flags = "--max-drop", "3", "--prefer", "size", "--json"
    first = command(*flags)
    before = json.loads(first.stdout)["search"]
    assert (first.exit_code, before["ended"], len(before["rungs"]), before["met"]) == (
        130,
        "interrupted",
        2,
        True,
    )
    assert (tmp_path / "out" / "model.onnx").stat().st_size == before["rungs"][1]["bytes"]
    assert len(list((tmp_path / "out").rglob("*.onnx"))) == 1  # as Optimum looks for it
    monkeypatch.setattr(build.Builder, "int8", lambda self: pytest.fail("it began again"))
    damaged = max((tmp_path / "out" / ".search").rglob("halka.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:1000])
    second = command(*flags)
    after = json.loads(second.stdout)["search"]
    assert (second.exit_code, after["ended"], after["rungs"][0], len(built)) == (
        0,
        "finished",
        before["rungs"][0],
        4,
    )
    assert after["rungs"][1]["bytes"] == before["rungs"][1]["bytes"]
    assert not (tmp_path / "out" / ".search").exists()


def test_a_budget_out_of_reach_shows_the_nearest_and_fails(command, tmp_path):
    result = command("--max-size", "500", "--speedup", "1000")
    assert result.exit_code == 1
    assert "Error: Nothing met the budget" in result.stderr
    assert "is over 500 B" in result.stderr
    assert not (tmp_path / "out" / "model.onnx").exists()
    nearest = halka.Report.load(tmp_path / "out" / "nearest")
    assert not nearest.search.met
    assert nearest.compressed.bytes < nearest.search.rungs[0].bytes


def test_when_the_time_is_up_the_best_so_far_is_the_result(monkeypatch):
    now, prune = deadline.time.monotonic, build.Builder.prune

    def slow(self, *arguments):
        monkeypatch.setattr(deadline.time, "monotonic", lambda: now() + 3600)
        return prune(self, *arguments)

    monkeypatch.setattr(build.Builder, "prune", slow)
    with pytest.warns(halka.HalkaWarning, match="time ran out"):
        summary = search(max_drop=1, prefer="size", time_limit="1h").report.search
    assert (summary.ended, summary.met, len(summary.rungs)) == ("time", True, 1)


def test_a_time_that_is_too_short_for_any_file_is_called_so(command, tmp_path):
    result = command("--max-drop", "1", "--time-limit", "1s")
    assert (result.exit_code, "too short" in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("budget", "error", "message"),
    [
        ({"max_drop": 1, "recipe": "int8"}, RecipeError, "not both"),
        ({"max_drop": -1}, RecipeError, "max_drop"),
        ({"max_drop": float("nan")}, RecipeError, "max_drop"),
        ({"max_size": "big"}, RecipeError, "26.8MB"),
        ({"min_agreement": 0.98}, RecipeError, "in percent"),
        ({"max_drop": 1, "confidence": 95}, RecipeError, "confidence"),
        ({"max_drop": 1, "prefer": "colour"}, RecipeError, "prefer"),
        ({"max_drop": 1, "time_limit": "soon"}, RecipeError, "30m"),
        ({"time_limit": 60}, RecipeError, "needs a budget"),
        ({"speedup": 2, "confidence": 0.95}, RecipeError, "limit on quality"),
        ({"max_drop": 1, "eval_data": [torch.zeros(8, 96)]}, DataError, "min_agreement"),
        ({"max_drop": 0.1, "confidence": 0.95}, halka.BudgetError, "800 evaluation samples are too few"),
        ({"max_drop": 1, "confidence": 0.95, "metric": lambda *_: 1, "eval_data": {}}, DataError, "interval"),
    ],
)
def test_a_bad_budget_is_refused_before_any_work(monkeypatch, budget, error, message):
    monkeypatch.setattr("halka.session.Session.export_original", lambda *_: pytest.fail("work began"))
    with pytest.raises(error, match=message):
        search(**budget)


@pytest.mark.parametrize(
    ("size", "bytes"), [("26.8MB", 26_800_000), ("1 GiB", 2**30), ("40m", 40e6), (2e6, 2e6)]
)
def test_sizes(size, bytes):
    assert Budget(max_size=size).max_size == bytes
