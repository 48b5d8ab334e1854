"""Budgets on memory, and profiles of other devices."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import batches, mlp
from typer.testing import CliRunner

import halka
from halka.backends.memory import memory_of
from halka.backends.onnx.backend import OnnxRunner
from halka.backends.table import BACKENDS
from halka.backends.timing import Product
from halka.calibration import Batch
from halka.cli import app
from halka.measure.profile import Forecast, Profile

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the figures are Linux's")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 2)
    monkeypatch.setattr("halka.measure.latency.wait_until_idle", lambda: None)
    monkeypatch.setattr("halka.measure.latency._TURN_CALLS", 1)
    monkeypatch.setattr("halka.quantization.run.diagnose", lambda *_: {})  # whose charts are slow to draw


@on_linux
def test_working_memory_is_the_peak_less_what_the_runtime_keeps(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "def prepare(size):\n"
        "    kept = [len(b'x' * 90_000_000)]\n"
        "    def run():\n"
        "        kept[1:] = kept[1:] or [b'x' * 30_000_000]\n"
        "        len(b'x' * int(size))\n"
        "    return run\n"
    )
    found = memory_of(script, 20_000_000)
    assert found.working == pytest.approx(20e6, rel=0.1) and found.process > 90e6
    assert memory_of(script, "no number") is None


@on_linux
def test_a_budget_on_memory_is_kept_and_shown(tmp_path):
    model, data = mlp(1024, 2048, 16), batches(32, 1024)
    result = halka.compress(model, data[:3], eval_data=data[3:], max_memory="3.5MB", threads=1)
    result.save(tmp_path)
    report = halka.Report.load(tmp_path)
    assert report.compressed.working_memory_bytes <= 3.5e6 < report.search.rungs[0].working_memory_bytes
    assert report.original.working_memory_bytes > report.original.bytes
    again = OnnxRunner(tmp_path / "model.onnx", 1).memory(Batch({"input": data[0][:1]}))
    assert again.working == pytest.approx(report.compressed.working_memory_bytes, rel=0.2)
    assert "Peak working memory" in str(report) and "of working memory" in (
        tmp_path / "report.html"
    ).read_text("utf-8")


def test_a_budget_on_memory_is_refused_where_it_cannot_be_measured(monkeypatch):
    monkeypatch.setattr(OnnxRunner, "memory", lambda *_: None)
    monkeypatch.setattr("halka.search.run._run", lambda *_: pytest.fail("the search began"))
    with pytest.raises(halka.HalkaError, match="cannot be measured here"):
        halka.compress(mlp(), batches(8, 64), max_memory="1MB")
    with pytest.raises(halka.HalkaError, match="give its unit"):
        halka.compress(mlp(), batches(8, 64), max_memory="20")


def bench(*arguments, code=0):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return " ".join(result.output.split())


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.setenv("HALKA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("halka.search.profiling._ROWS", (1,))
    monkeypatch.setattr("halka.search.profiling._MATRICES", ((64, 64), (256, 256)))
    monkeypatch.setattr("halka.search.profiling._MAPS", ())
    monkeypatch.setattr("halka.backends.timing._SECONDS", 0)
    monkeypatch.setattr(OnnxRunner, "memory", lambda *_: None)
    assert "timing tables to" in bench("--save-profile", tmp_path / "here.json")
    return tmp_path / "here.json"


def slowed(profile, factor):
    """The profile of a device that takes `factor(entry)` times as long as this one."""
    data = json.loads(profile.read_text())
    data["device"]["machine"]["cpu"] = "Pocket 1"
    for entry in data["entries"]:
        entry["ms"] *= factor(entry)
    (path := profile.with_name("there.json")).write_text(json.dumps(data))
    return path


def test_latencies_are_predicted_for_the_profiles_device(profile, tmp_path):
    result = halka.compress(mlp(), batches(8, 64), profile=slowed(profile, lambda entry: 10))
    result.save(tmp_path / "out")
    report = halka.Report.load(tmp_path / "out")
    for file in (report.original, report.compressed):
        assert file.latency.predicted and not file.latency_here.predicted
        assert file.latency.median_ms == pytest.approx(10 * file.latency_here.median_ms)
    for shown in (" ".join(str(report).split()), (tmp_path / "out" / "report.html").read_text("utf-8")):
        assert "Latency, predicted" in shown and "predicted, not measured" in shown and "Pocket 1" in shown


def test_a_search_goes_by_the_profile_and_not_by_this_machine(profile, monkeypatch):
    """There, only dynamic activations are fast. Here, nothing about this model is 30 times as fast."""
    monkeypatch.setattr("halka.pipeline.finish.write_html", lambda *_: None)
    there = slowed(profile, lambda entry: 1 if entry["compute"] in ("dynamic", "nothing") else 1e4)
    report = halka.compress(mlp(256, 256, 64), batches(16, 256), speedup=30, profile=there).report
    assert {layer.activations for layer in report.layers} == {"dynamic int8"}
    assert all(candidate.latency.predicted for candidate in report.search.rungs)
    assert (
        report.speedup
        >= 30
        > report.original.latency_here.median_ms / report.compressed.latency_here.median_ms
    )


def test_a_layer_that_the_profile_lacks_costs_in_step_with_its_work(profile):
    stored = Profile.load(profile)
    known = next(each for each in stored.entries if (each.compute, each.inputs) == ("static", 256))
    tables = Forecast(stored, BACKENDS["onnx"], 1).there
    assert tables.ms(known.product) == known.ms
    assert tables.ms(Product("static", 512, 384, (2,), weights="int8")) == pytest.approx(6 * known.ms)


def test_a_wrong_profile_is_refused_before_the_model_is_loaded(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "profile-v1.json"
    good = json.loads(stored.read_text())
    cases = {
        "for the target executorch, not onnx": good,
        "not a halka profile": good | {"format": "halka-report"},
        "Upgrade halka": good | {"version": 2},
        "damaged at 'entries.0.ms'": good | {"entries": [good["entries"][0] | {"ms": 0}]},
    }
    for message, content in cases.items():
        (tmp_path / "p.json").write_text(json.dumps(content))
        with pytest.raises(halka.HalkaError, match=message):
            halka.compress("no/such-model", [torch.ones(1)], profile=tmp_path / "p.json")
    with pytest.raises(halka.HalkaError, match="Cannot read the profile"):
        halka.compress("no/such-model", [torch.ones(1)], profile=tmp_path / "none.json")


def test_bench_needs_something_to_do_and_overwrites_only_profiles(tmp_path):
    (notes := tmp_path / "notes.json").write_text("{}")
    assert "Name a model" in bench(code=1)
    assert "not replaced" in bench("--save-profile", notes, code=1) and notes.read_text() == "{}"
    shutil.copytree(Path(__file__).parents[1] / "fixtures/folder-v1/search", tmp_path / "missed/nearest")
    assert "What came nearest is in" in bench(tmp_path / "missed", code=1)
    assert "has no profile" in bench("--save-profile", tmp_path / "p.json", "--target", "gguf", code=1)
    assert "Unknown target" in bench("--save-profile", tmp_path / "p.json", "--target", "tflite", code=1)
