import json
import logging
import subprocess
import sys
import warnings
from functools import cache

import numpy as np
import pytest
import tiny_hub
import torch
from commands import refusal, run, run_json

import halka
from halka.api.subjects import Subject
from halka.backends.table import get_target
from halka.cli import demo
from halka.cli.screen import Answer
from halka.errors import warn
from halka.report import Report
from halka.tasks import load_assets, task_for


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("cli")


@pytest.fixture(scope="module")
def bert(place):
    return tiny_hub.bert(place / "bert", num_hidden_layers=1)


@pytest.fixture(scope="module")
def texts(place):
    rows = [f"{text},{tiny_hub.SENTIMENTS[index % 2]}" for index, text in enumerate(tiny_hub.sentences(40))]
    (place / "texts.csv").write_text("\n".join(["text,label", *rows]))
    return place / "texts.csv"


@pytest.fixture(scope="module")
def out(place, bert, texts):
    report = run_json(
        "compress", bert, "--data", texts, "--eval", texts, "--out", place / "out", "--seq-len", 16
    )
    assert report == json.loads((place / "out" / "report.json").read_text())
    return place / "out"


def test_help_and_version_import_no_torch():
    script = "import sys, runpy, atexit; atexit.register(lambda: print('torch' in sys.modules)); "
    script += "runpy.run_module('halka', run_name='__main__')"
    for arguments, expected in ((["compress", "--help"], "--recipe"), (["--version"], halka.__version__)):
        child = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
        assert (child.returncode, child.stderr) == (0, "")
        assert expected in child.stdout
        assert child.stdout.endswith("False\n")


def test_the_output_folder_is_complete(out):
    names = {entry.name for entry in out.iterdir()}
    assert names >= {"model.onnx", "halka.safetensors", "recipe.yaml", "report.json", "tokenizer.json"}
    report = Report.load(out)
    assert (report.calibration_samples, report.timing.inputs["input_ids"]) == (40, [1, 16])


def test_evaluate_repeats_the_reports_figures(out, bert, texts):
    reported = Report.load(out).quality
    quality = run_json("evaluate", out, "--data", texts, "--against", bert)
    assert (quality["scores"], quality["reference_scores"]) == (reported.scores, reported.reference_scores)
    assert quality["agreement"] == pytest.approx(reported.agreement, rel=1e-3)
    assert f"{reported.scores['accuracy']:.2f}%" in run("evaluate", out, "--data", texts).stdout


def test_bench_measures_folders_and_models_at_the_shape_asked_for(out, bert):
    small, original = run_json("bench", out, bert, "--batch-size", 3, "--seq-len", 9)["models"]
    assert small["bytes"] == (out / "model.onnx").stat().st_size
    assert small["timing"]["inputs"]["input_ids"] == original["timing"]["inputs"]["input_ids"] == [3, 9]
    assert small["pytorch_latency"] is None
    assert original["pytorch_latency"]["median_ms"] > 0


def test_inspect_shows_the_same_parameters_in_fewer_bytes(out, bert):
    small, original = run_json("inspect", out), run_json("inspect", bert)
    assert small["parameters"] == original["parameters"] == original["bytes"] / 4
    assert small["bytes"] < original["bytes"] / 2
    screen = run("inspect", out).stdout
    assert "int8" in screen
    assert max(map(len, screen.splitlines())) <= 80


def test_python_has_the_commands_for_modules_results_and_batches(tmp_path, unmeasured):
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    batches = [(torch.randn(50, 16), torch.randint(4, (50,))) for _ in range(3)]
    result = halka.compress(model, batches, eval_data=batches, recipe="int4-weights")
    quality, found = result.report.quality, halka.evaluate(result, batches, against=model)
    assert (found.scores, found.agreement) == (quality.scores, quality.agreement)
    assert found.drop_intervals == {"accuracy": quality.accuracy_drop_interval}
    assert halka.evaluate(result, batches).scores == quality.scores
    assert halka.evaluate(model, iter(batches), samples=60).samples == 100
    with pytest.raises(halka.HalkaError, match="no labels"):
        halka.evaluate(model, [x for x, _ in batches])

    before, after = halka.bench(model, result, batch_size=7).models
    assert (after.bytes, after.timing.inputs) == (result.report.compressed.bytes, {"input": [7, 16]})
    assert before.pytorch_latency and not after.pytorch_latency
    parameters = sum(x.numel() for x in model.parameters())
    assert halka.inspect(model).parameters == halka.inspect(result).parameters == parameters
    assert model.training and "int4" in repr(halka.inspect(result))


def test_predict_gives_the_originals_probabilities_by_label(out, bert):
    def probabilities(model):
        (prediction,) = run_json("predict", model, "the film is good")["predictions"]
        return {entry["label"]: entry["probability"] for entry in prediction["classes"]}

    assert probabilities(out) == pytest.approx(probabilities(bert), abs=0.1)
    assert set(probabilities(out)) == set(tiny_hub.SENTIMENTS)


def test_an_image_model_holds_data_out_and_says_so_once(tmp_path, exported_once):
    model, images = tiny_hub.timm_resnet(tmp_path / "model"), tiny_hub.image_folder(tmp_path / "images", 5)
    result = run("compress", model, "--data", images, "--out", tmp_path / "out")
    assert " ".join(result.output.split()).count("its scores flatter") == 1
    assert "3 held-out samples" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "sea lion" in run("predict", tmp_path / "out", images / "cat" / "0.png").stdout


def test_a_language_model_needs_no_data_for_its_weights(tmp_path, exported_once):
    model, out = tiny_hub.gpt2(tmp_path / "model", layers=1), tmp_path / "out"
    assert (
        "Quality was not measured" in run("compress", model, "--recipe", "int8-weights", "--out", out).stdout
    )
    (tmp_path / "text.txt").write_text("\n".join(tiny_hub.sentences(30)))
    quality = run_json("evaluate", out, "--data", tmp_path / "text.txt", "--against", model)
    assert quality["scores"]["perplexity"] == pytest.approx(
        quality["reference_scores"]["perplexity"], rel=0.01
    )
    (prediction,) = run_json("predict", out, "the film")["predictions"]
    assert set(prediction["continuation"].split()) <= set(tiny_hub.WORDS)
    assert prediction["continuation"]


def test_an_embedding_model_is_scored_on_pairs(tmp_path):
    model, (a, b, c) = tiny_hub.sentence_transformer(tmp_path / "model"), tiny_hub.sentences(3)
    (tmp_path / "pairs.csv").write_text(f"sentence1,sentence2,score\n{a},{a},5\n{b},{c},0.5\n")
    scores = run_json("evaluate", model, "--data", tmp_path / "pairs.csv")["scores"]
    assert scores == {"spearman": pytest.approx(100)}
    (prediction,) = run_json("predict", model, a)["predictions"]
    assert np.linalg.norm(prediction["embedding"]) == pytest.approx(1)


def test_the_demos_folder_works_without_its_architecture(tmp_path, monkeypatch, unmeasured):
    for name, value in {"SIDE": 16, "WIDTH": 8, "EPOCHS": 3}.items():
        monkeypatch.setattr(demo, name, value)
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 2)
    monkeypatch.setattr("halka.search.distill._SHORTEST_TRAINING", 1)
    monkeypatch.setattr("halka.search.distill._ENOUGH_PASSES", 1)
    report = run_json("demo", "--out", tmp_path / "out")
    quality = report["quality"]
    assert report["search"]["met"]
    assert quality["scores"]["accuracy"] > 85
    assert quality["agreement"]["top1"] > 95
    images, labels = map(torch.cat, zip(*demo.digits()[1][:2], strict=True))
    np.savez(tmp_path / "digits.npz", image=images, labels=labels)
    assert (
        run_json("evaluate", tmp_path / "out", "--data", tmp_path / "digits.npz")["scores"]["accuracy"] > 80
    )
    (prediction,) = run_json("predict", tmp_path / "out", tmp_path / "digits.npz")["predictions"]
    assert np.shape(prediction["outputs"]["output"]) == (64, 10)
    assert "Timed at 4×1×16×16" in run("bench", tmp_path / "out", "--batch-size", 4).stdout


def test_a_bad_output_folder_is_refused_before_any_work(bert, texts, monkeypatch):
    monkeypatch.setattr(
        "halka.pipeline.opening.prepare_data", lambda *args, **kwargs: pytest.fail("work began")
    )
    said = refusal("compress", bert, "--data", texts, "--out", bert)
    assert "already holds" in said and "config.json" in said
    assert "it is a file" in refusal("compress", bert, "--data", texts, "--out", texts)
    assert "Cannot write" in refusal("compress", bert, "--data", texts, "--out", texts / "out")


def test_refusals_are_one_message_and_write_nothing(out, bert, texts, tmp_path):
    (tmp_path / "plain.txt").write_text("a film\nthe plot\n")
    new = tmp_path / "new"
    assert "int8-weights" in refusal("compress", bert, "--recipe", "int9", "--out", new)
    assert "original model" in refusal("compress", out, "--data", texts, "--out", new)
    assert "--against" in refusal("evaluate", out, "--data", tmp_path / "plain.txt")
    assert "different tasks" in refusal(
        "evaluate", out, "--data", texts, "--against", tiny_hub.gpt2(tmp_path / "lm")
    )
    assert not new.exists()


def test_only_halkas_own_warnings_reach_the_screen_and_once(monkeypatch, caplog):
    def noisy(model, trust):
        print("a model's own print")
        warnings.warn("from a dependency", FutureWarning, stacklevel=1)
        logging.getLogger("torch").error("from a dependency")
        for _ in range(2):
            warn("Mind the [gap].")
        return Answer({"done": True}, "done")

    monkeypatch.setattr("halka.cli.measuring.inspect", noisy)
    result = run("inspect", "model", "--json")
    assert json.loads(result.stdout) == {"done": True}
    assert result.stderr == "a model's own print\nNote: Mind the [gap].\n"
    assert not caplog.records


def test_ctrl_c_is_one_word_and_keeps_the_earlier_output(out, bert, texts, monkeypatch, exported_once):
    def interrupted(*args, **kwargs):
        raise KeyboardInterrupt

    before = {entry.name: entry.read_bytes() for entry in out.iterdir()}
    monkeypatch.setattr("halka.session.run_recipe", interrupted)
    assert run("compress", bert, "--data", texts, "--out", out, code=130).stderr.endswith("\nInterrupted.\n")
    assert {entry.name: entry.read_bytes() for entry in out.iterdir()} == before


@pytest.fixture(scope="module")
def prune_once(place, bert, texts):
    (place / "prune.yaml").write_text(
        "steps:\n"
        "- prune: {structure: neurons, amount: 0.5, method: magnitude, spread: even, repair: false}\n"
        "- prune: {structure: weights, amount: 0.6, spread: even, layers: [bert.encoder]}\n"
    )
    flags = "--recipe", place / "prune.yaml", "--out", place / "pruned", "--seq-len", 16
    return cache(lambda: run("compress", bert, "--data", texts, "--eval", texts, *flags))


@pytest.fixture
def pruned(place, prune_once, exported_once):
    """An output folder whose recipe cut neurons and made zeros, and what `compress` printed."""
    return place / "pruned", prune_once()


def test_compress_shows_what_pruning_changed_and_mentions_the_speed_of_zeros_once(pruned):
    folder, result = pruned
    report, notice = Report.load(folder), get_target("onnx").zeros_notice
    before, after = report.original_totals, report.totals
    assert after.parameters < before.parameters
    for expected in (
        f"{after.flops / before.flops:.1%} kept",
        f"Zeros {before.sparsity:.1%} {after.sparsity:.1%}",
    ):
        assert expected in " ".join(result.stdout.split())
    assert " ".join(result.output.split()).count(notice) == report.notes.count(notice) == 1


def test_inspect_lists_flops_zeros_and_groups_before_and_after_pruning(pruned, bert):
    small, original = run_json("inspect", pruned[0]), run_json("inspect", bert)
    widen, narrow = (f"bert.encoder.layer.0.{name}.dense" for name in ("intermediate", "output"))
    config = json.loads((bert / "config.json").read_text())
    width, neurons = config["hidden_size"], config["intermediate_size"]
    for found, units, kept, sparsity in (
        (original, neurons, None, 0),
        (small, neurons // 2, neurons // 2, 0.6),
    ):
        (layer,) = (layer for layer in found["layers"] if layer["name"] == widen)
        assert layer["flops"] == 2 * found["inputs"]["input_ids"][1] * width * units
        assert layer["sparsity"] == pytest.approx(sparsity, abs=0.03)
        group = {"kind": "neurons", "units": neurons, "kept": kept, "writers": [widen], "readers": [narrow]}
        assert group | {"frozen": None} in found["groups"]
    screen = run("inspect", pruned[0]).stdout
    assert max(map(len, screen.splitlines())) <= 80
    reasons = [group["frozen"] for group in small["groups"] if group["frozen"]]
    assert reasons
    assert all(reason in " ".join(screen.split()) for reason in reasons)


def test_a_pruned_folder_evaluates_benches_predicts_and_loads(pruned, texts):
    folder = pruned[0]
    report = Report.load(folder)
    assert run_json("evaluate", folder, "--data", texts)["scores"] == report.quality.scores
    assert run_json("bench", folder)["models"][0]["bytes"] == report.compressed.bytes
    (prediction,) = run_json("predict", folder, "the film is good")["predictions"]
    task = load_assets(folder, halka.load(folder))
    logits = task.model(**task.encode(["the film is good"])).logits
    assert prediction["classes"][0]["probability"] == pytest.approx(logits.softmax(-1).max().item(), abs=1e-4)


class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("layer", "counted", "note"),
    [(Branching(4, 3), True, "graph was not captured"), (torch.nn.Bilinear(4, 2, 3), False, "FLOPs and")],
)
def test_inspect_lists_the_layers_of_a_model_that_it_cannot_capture_or_run(layer, counted, note, monkeypatch):
    monkeypatch.setattr(Subject, "open", lambda *_, **__: task_for(torch.nn.Sequential(layer)))
    found = run_json("inspect", "model")
    assert found["parameters"] == sum(parameter.numel() for parameter in layer.parameters())
    assert (found["flops"] is not None, found["groups"]) == (counted, None)
    assert note in run("inspect", "model").stdout


def test_language_models_that_tokenize_differently_are_not_compared(tmp_path):
    ours, theirs = (tiny_hub.gpt2(tmp_path / name) for name in ("ours", "theirs"))
    file = theirs / "tokenizer.json"
    file.write_text(file.read_text().replace('"good"', '"fine"'))
    (tmp_path / "text.txt").write_text("\n".join(tiny_hub.sentences(30)))
    assert "differently" in refusal("evaluate", ours, "--data", tmp_path / "text.txt", "--against", theirs)


class Answering(torch.nn.Module):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, x):
        return self.answer


def test_predict_prints_valid_json_or_a_refusal_whatever_the_model_returns(tmp_path, monkeypatch):
    task = task_for(Answering(torch.tensor([[1.5, -torch.inf, torch.nan]])))
    monkeypatch.setattr(Subject, "open", lambda *_: task)
    np.save(file := tmp_path / "x.npy", np.ones((1, 2)))
    (found,) = run_json("predict", "model", file)["predictions"]
    assert found["outputs"]["output"] == [[1.5, "-Infinity", "NaN"]]
    task.model.answer = "cat"
    assert "no tensor" in refusal("predict", "model", file)


def test_escape_codes_reach_the_terminal_as_text(tmp_path):
    model = tiny_hub.bert(tmp_path / "bert", id2label={0: "\x1b[2Jgone", 1: "[bold]\x1b]0;title\x07"})
    shown = run("predict", model, "a \x1b[31m film").output + refusal("predict", "no\x1b[2J", "film")
    assert "\x1b" not in shown and "\x07" not in shown
    assert "\\x1b[2Jgone" in shown and "[bold]" in shown
