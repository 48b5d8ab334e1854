"""The commands and the search, for the target executorch."""

import sys

import pytest
import tiny_hub
import torch
from commands import refusal, run_json
from support import batches, mlp, relative_error, run, stock_program

import halka
from halka.backends.executorch.backend import PteRunner
from halka.calibration import Batch

memory = PteRunner.memory


@pytest.fixture(autouse=True)
def quick(monkeypatch, unmeasured):
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 2)


def test_a_text_classifier_from_the_command_line(tmp_path, monkeypatch, unmeasured):
    model, out, texts = (
        tiny_hub.bert(tmp_path / "bert", num_hidden_layers=1),
        tmp_path / "out",
        tmp_path / "t.csv",
    )
    rows = [f"{text},{tiny_hub.SENTIMENTS[index % 2]}" for index, text in enumerate(tiny_hub.sentences(12))]
    texts.write_text("\n".join(["text,label", *rows]))
    flags = "--data", texts, "--eval", texts, "--seq-len", 16, "--target", "executorch", "--out", out
    report = run_json("compress", model, *flags)
    assert report["compressed"]["bytes"] == (out / "model.pte").stat().st_size < report["original"]["bytes"]
    assert report["quality"]["samples"] == 12 and report["quality"]["agreement"]["kl"] < 1e-3
    assert {layer["activations"] for layer in report["layers"] if layer["kind"] == "Linear"} == {
        "dynamic int8"
    }
    notes = " ".join(report["notes"])
    assert "Outside the XNNPACK delegate" in notes and "input_ids [1, up to 16]" in notes
    assert not report["details"]["notes"] and report["details"]["layers"]["classifier"]["ms"] is not None

    assert "56 tokens, and the file takes at most 16" in refusal("predict", out, "a good film " * 18)
    long = "the film is very good . " * 2
    (ours,) = run_json("predict", out, long)["predictions"]
    monkeypatch.chdir(out)
    exec(report["details"]["usage"].replace("Your text here.", long), names := {})
    assert float(names["output"].softmax(-1).max()) == pytest.approx(ours["classes"][0]["probability"])
    both = run_json("evaluate", out, "--data", texts, "--against", model)
    assert both["agreement"]["kl"] == pytest.approx(report["quality"]["agreement"]["kl"], rel=0.01)
    assert "XNNPACK" in run_json("bench", out)["models"][0]["timing"]["runtime"]
    assert "set by --batch-size" in refusal("bench", out, "--batch-size", 2)


def test_a_search_keeps_to_a_size_with_formats_that_the_file_holds(tmp_path):
    model, data = mlp(256, 512, 16), batches(24, 256)
    result = halka.compress(model, data[:3], eval_data=data[3:], target="executorch", max_size="110kB")
    result.save(tmp_path)
    first, *_, last = result.report.search.rungs
    assert last.bytes == (tmp_path / "model.pte").stat().st_size <= 110_000 < first.bytes
    assert last.predicted_bytes == pytest.approx(last.bytes, rel=0.05)
    assert relative_error(stock_program(tmp_path / "model.pte")(data[3]), run(result.model, data[3])) < 0.01


@pytest.mark.skipif(sys.platform != "linux", reason="the figures are Linux's")
def test_working_memory_is_the_weights_and_not_pytorch(tmp_path):
    x = torch.ones(1, 1500)
    halka.export(torch.nn.Linear(1500, 1500), tmp_path / "m.pte", x, max_batch=1)
    found, weights = memory(PteRunner(tmp_path / "m.pte", 1), Batch({"input": x})), 4 * 1500**2
    assert 0.9 * weights < found.working < 2.5 * weights
    assert found.process is None
