import json
import math
from pathlib import Path

import pytest

from halka.errors import HalkaError
from halka.measure.results import Latency
from halka.report import Report
from halka.report.terminal import plain_text, render_bench

FIXTURE = Path(__file__).parents[1] / "fixtures" / "report-v1.json"


@pytest.fixture
def report():
    return Report.load(FIXTURE)


def words(report):
    return " ".join(str(report).split())


def test_a_saved_report_reopens_as_it_was(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path) == report


def test_a_metric_that_is_not_finite_still_gives_valid_json(report, tmp_path):
    report.quality.scores["metric"] = -math.inf
    report.save(tmp_path / "report.json")
    json.loads((tmp_path / "report.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert Report.load(tmp_path).quality.scores["metric"] == -math.inf


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "Cannot read the report"),
        (lambda text: "[1]", "not a halka report"),
        (lambda text: text.replace('"version": 1', '"version": 2', 1), "Upgrade halka"),
        (lambda text: text.replace('"bytes"', '"other"', 1), "damaged at 'original.bytes'"),
    ],
)
def test_a_bad_report_is_refused_with_the_cause(tmp_path, change, message):
    (tmp_path / "report.json").write_text(change(FIXTURE.read_text("utf-8")), "utf-8")
    with pytest.raises(HalkaError, match=message):
        Report.load(tmp_path)


def test_the_text_fits_80_columns_and_drops_no_name_reason_or_note(report):
    report.left_in_float = {
        f"encoder.layer.{index}.attention.output.dense": "error [bold]" for index in range(9)
    }
    report.frozen = {"decoder.gate": "it meets aten.roll"}
    report.notes = ["A [/note] that is long. " * 9]
    assert max(map(len, str(report).splitlines())) <= 80
    assert "Not pruned (1) - decoder.gate: it meets aten.roll" in words(report)
    for expected in [*report.left_in_float, "error [bold]", report.notes[0].strip(), "95% paired interval"]:
        assert expected in words(report)


@pytest.mark.parametrize(
    ("time", "size", "statements"),
    [
        (0.5, 0.25, []),
        (1.0, 0.25, ["is no faster"]),
        (2.0, 0.25, ["is 2.00× slower"]),
        (0.5, 1.2, ["is no smaller"]),
    ],
)
def test_a_file_that_is_slower_or_no_smaller_is_called_so(report, time, size, statements):
    report.compressed.latency.median_ms = time * report.original.latency.median_ms
    report.compressed.bytes = int(size * report.original.bytes)
    assert words(report).count("The compressed file") == len(statements)
    assert all(f"The compressed file {statement}" in words(report) for statement in statements)


@pytest.mark.parametrize(("median", "high", "told"), [(8, 8.9, False), (8, 9.5, True), (9.8, 11, False)])
def test_a_ratio_of_times_that_overlap_is_called_uncertain(report, median, high, told):
    report.original.latency = Latency(median_ms=10, low_ms=9, high_ms=12)
    report.compressed.latency = Latency(median_ms=median, low_ms=7, high_ms=high)
    assert ("uncertain: the original's rounds took 9.00 ms to 12.0 ms" in words(report)) == told
    files = [report.original, report.compressed]
    benched = plain_text(render_bench(["a", "b"], files, {}, [report.timing], report.machine))
    assert ("took 9.00 ms to 12.0 ms, and b's 7.00 ms" in " ".join(benched.split())) == told


@pytest.mark.parametrize("field", ["frozen", "left_in_float"])
def test_a_long_list_of_layers_is_cut_in_the_terminal(report, field):
    setattr(report, field, {f"layer.{index}": "no time" for index in range(20)})
    assert "layer.11 and 8 more, which the page lists: no time" in words(report)
