"""The target whose file is the checkpoint itself."""

import sys
import warnings

import commands
import numpy as np
import pytest
import tiny_hub
import torch
from commands import refusal, run_json
from support import batches, mlp, run
from torch import nn

import halka
from halka.backends.backend import ExportOptions
from halka.backends.pytorch import backend
from halka.backends.runner import OTHER
from halka.backends.table import BACKENDS
from halka.calibration import to_batch
from halka.errors import ExportError
from halka.kernels import operators
from halka.pipeline.output import Output

pytestmark = pytest.mark.usefixtures("unmeasured")
memory = backend.TorchRunner.memory


def test_the_checkpoint_is_the_file_and_needs_no_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: pytest.fail("it was traced"))
    model, data = mlp(), batches(16, 64)
    result = halka.compress(model, data[:3], eval_data=data[3:], target="torch", batch_size=5)
    result.save(tmp_path / "out")
    report, file = result.report, tmp_path / "out" / "halka.safetensors"
    halka.save(model, tmp_path / "float.safetensors")
    assert report.original.bytes == (tmp_path / "float.safetensors").stat().st_size
    assert report.compressed.bytes == file.stat().st_size < report.original.bytes / 2
    assert [name for name in report.files if name.startswith(("model.", "halka."))] == [file.name]
    assert report.timing.inputs == {"input": [5, 64]} and report.export_error == 0
    assert "Latency" in str(report) and "in PyTorch 2" in str(report) and "ONNX" not in str(report)
    assert not report.details.notes and report.details.layers["0"].ms > 0
    assert "not need halka" not in (tmp_path / "out" / "report.html").read_text("utf-8")
    monkeypatch.chdir(tmp_path / "out")
    exec(report.details.usage, names := {"architecture": mlp()})
    assert torch.equal(names["output"], run(result.model, torch.ones(5, 64)))
    assert "halka.load(folder, model)" in refusal("bench", ".")


def test_a_model_that_was_pruned_before_is_its_own_architecture(tmp_path):
    model, data = mlp(), batches(16, 64)
    pruned = halka.prune(model, data, structure=["neurons", "1x4"], amount=0.5, target="torch")
    result = halka.compress(pruned, data, target="torch")
    result.save(tmp_path)
    for architecture in (model, pruned):
        assert torch.equal(run(halka.load(tmp_path, architecture), data[0]), run(result.model, data[0]))


def test_a_checkpoint_that_answers_otherwise_does_not_stand(tmp_path):
    model, other = (nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(slope)) for slope in (0.1, 0.9))
    with pytest.raises(ExportError, match="does not answer like"):
        BACKENDS["torch"].write(
            model, tmp_path / "m.safetensors", to_batch(model, torch.randn(4, 8)), ExportOptions(other)
        )
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_is_profiled_and_runs_in_a_new_process(tmp_path):
    model, file = mlp(), tmp_path / "model.safetensors"
    halka.save(halka.quantize(model, activations="dynamic", target="torch"), file)
    runner, batch = BACKENDS["torch"].load(file, 1, model), to_batch(model, torch.randn(4, 64))
    runs = runner.profile(batch, ["", "0", "2"])
    assert {name: each.outputs for name, each in runs.items()} == {"0": 4 * 96, "2": 4 * 16, OTHER: 0}
    assert memory(runner, batch).process > 50e6
    model.register_forward_hook(lambda *_: None)  # which no other process can have
    assert memory(runner, batch) is None


def test_without_kernels_a_search_is_refused_and_a_recipe_says_so(monkeypatch, tmp_path):
    for module in (backend, operators):
        monkeypatch.setattr(module, "chosen", lambda: "Numba is not installed")
    monkeypatch.setattr(operators, "_told", set())
    with pytest.raises(halka.HalkaError, match=r"Numba is not installed.*search"):
        halka.compress("no/such-model", batches(8, 64), target="torch", max_size="1MB")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small = halka.quantize(mlp(), batches(8, 64), activations="static")
    assert not any("reference path" in str(each.message) for each in caught)
    with pytest.warns(halka.HalkaWarning, match="reference path"):
        run(small, torch.randn(1, 64))
    operators._told.clear()
    np.save(tmp_path / "x.npy", torch.randn(32, 64))
    said = commands.run(
        "compress", "support:mlp", "--data", tmp_path / "x.npy", "--target=torch", "--out", tmp_path / "out"
    )
    assert said.stderr.startswith("Note: Compressed layers") and said.stderr.count("Numba") == 1
    assert "Numba" in said.stdout and "kernels)" in said.stdout


def test_the_notice_about_zeros_is_the_targets_own():
    with pytest.warns(halka.HalkaWarning, match="zeros save time as well"):
        halka.prune(mlp(), structure="1x4", amount=0.5, target="torch")


def test_the_commands_rebuild_a_hub_model(tmp_path, monkeypatch):
    bert, out, texts = tiny_hub.bert(tmp_path / "bert"), tmp_path / "out", tmp_path / "texts.csv"
    texts.write_text("\n".join(["text", *tiny_hub.sentences(12)]))
    report = run_json("compress", bert, "--data", texts, "--seq-len", 8, "--target", "torch", "--out", out)
    assert 0 < run_json("evaluate", out, "--data", texts, "--against", bert)["agreement"]["kl"] < 0.01
    rows = run_json("bench", bert, out / "halka.safetensors", "--seq-len", 8)["models"]
    assert [row["bytes"] for row in rows] == [report[side]["bytes"] for side in ("original", "compressed")]
    assert run_json("inspect", out)["layers"] == report["layers"]
    monkeypatch.chdir(out)
    exec(report["details"]["usage"], names := {})
    best = run_json("predict", out, names["text"])["predictions"][0]["classes"][0]
    assert best["probability"] == pytest.approx(float(names["output"].softmax(-1).max()))


def test_a_users_function_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.save("x.npy", np.random.default_rng(0).random((40, 64), np.float32))
    run_json("compress", "support:mlp", "--data", "x.npy", "--target", "torch", "--out", "out")
    assert "--trust" in refusal("predict", "out", "x.npy")
    (found,) = run_json("predict", "out", "x.npy", "--trust")["predictions"]
    expected = run(halka.load("out", mlp()), torch.from_numpy(np.load("x.npy")))
    assert torch.equal(torch.tensor(found["outputs"]["output"]), expected)
    assert run_json("bench", "out", "--trust", "--batch-size", 3)["models"][0]["timing"]["inputs"] == {
        "input": [3, 64]
    }


def test_the_command_tells_of_work_that_stays_hidden_in_the_folder(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", torch.randn(32, 64))
    command = (
        "compress",
        "support:mlp",
        "--data",
        tmp_path / "x.npy",
        "--target=torch",
        "--recipe=int8-weights",
        "--out",
        tmp_path / "out",
    )
    assert ".search" not in commands.run(*command).stdout
    (work := tmp_path / "out" / ".search" / f"search-{16 * '0'}").mkdir(parents=True)
    (work / "halka.safetensors").write_bytes(bytes(2500))
    monkeypatch.setattr(Output, "clear_state", lambda *_, **__: None)  # as when a search's time runs out
    assert "has 2.50 kB of work" in " ".join(commands.run(*command).stdout.split())
