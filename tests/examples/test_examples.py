import re
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import tiny_hub
import transformers

import halka
from halka.layers import summarize

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, unmeasured):
    """Runs a script as `python` would, but without importing PyTorch again. Returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(script, *arguments):
        monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return run


def accuracy(file, inputs, labels):
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"input": inputs.numpy()})
    return 100 * (logits.argmax(1) == labels.numpy()).mean()


def test_own_model(run):
    test = run("own_model.py")["test"]
    report = halka.Report.load("out/digits")
    assert report.size_ratio > 2.5
    assert report.operators["QLinearConv"] == 2
    assert report.quality.samples == len(test)
    found = accuracy("out/digits/model.onnx", *test[:])
    assert found > 95
    assert found == pytest.approx(report.quality.scores["accuracy"], abs=0.3)


def test_hub_model(run, tmp_path):
    folder = tiny_hub.bert(tmp_path / "bert", num_hidden_layers=1)
    classify = transformers.pipeline("text-classification", str(folder))
    for name, texts in ("train.tsv", tiny_hub.sentences(64)), ("dev.tsv", tiny_hub.sentences(40, seed=1)):
        rows = (f"{text}\t{answer['label']}\n" for text, answer in zip(texts, classify(texts), strict=True))
        Path(name).write_text("sentence\tlabel\n" + "".join(rows))

    run("hub_model.py", "train.tsv", "dev.tsv", "--model", folder, "--max-size", "32kB")
    report = halka.Report.load("out/fast")
    assert report.search.met
    assert report.quality.reference_scores["accuracy"] == 100
    assert report.quality.scores["accuracy"] >= 90
    assert Path("out/fast/model.onnx").stat().st_size == report.compressed.bytes <= 32_000


def test_hub_model_names_a_missing_file(run, tmp_path):
    with pytest.raises(SystemExit, match=r"nowhere\.tsv"):
        run("hub_model.py", "nowhere.tsv", "nowhere.tsv", "--model", tiny_hub.bert(tmp_path / "bert"))


def test_training_loop(run, capsys):
    script = run("training_loop.py")
    original, untrained, trained = map(float, re.findall(r": ([\d.]+)%", capsys.readouterr().out))
    assert untrained + 10 < trained
    assert trained > original - 5
    assert accuracy("out/trained.onnx", *script["test"][:]) == pytest.approx(trained, abs=0.5)
    layers = summarize(script["small"])
    assert [row.weights[:4] for row in layers] == ["int4"] * 3
    assert [row.sparsity for row in layers] == pytest.approx([0.9] * 3, abs=0.005)


def test_keyword_spotter(run, capsys):
    random, time = np.random.default_rng(0), np.arange(6000) / 8000
    for word, pitch in (("low", 400), ("high", 1500)):
        Path("clips", word).mkdir(parents=True)
        for index in range(30):
            tone = (
                np.sin(2 * np.pi * pitch * random.uniform(0.9, 1.1) * time) * np.sin(12 * time + index) ** 2
            )
            soundfile.write(f"clips/{word}/{index}.wav", tone / 2 + random.normal(0, 0.01, len(time)), 8000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("halka.search.integer_problem._ENOUGH_SAMPLES", 0)
        run("keyword_spotter.py", "clips", "--epochs", 30, "--max-size", "40kB", "--max-memory", "40kB")
    assert "100.0% right" in capsys.readouterr().out
    assert Path("out/spotter/model.tflite").stat().st_size <= 40_000
    assert "spotter_model[" in Path("out/spotter/model.h").read_text()
