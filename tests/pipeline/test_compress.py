import copy
import gc
import tempfile

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import halka
from halka import session
from halka.errors import DataError, HalkaError, HalkaWarning, RecipeError
from halka.report import Report
from halka.spec import Recipe


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 5))


def batches(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        yield torch.randn(16, 64, generator=generator), torch.randint(5, (16,), generator=generator)


@pytest.fixture(scope="module")
def model():
    return network()  # in train mode


@pytest.fixture(scope="module")
def result(model):
    return halka.compress(model, batches(6), eval_data=batches(4, seed=1))


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(session, "run_recipe", lambda *args, **kwargs: pytest.fail("compression began"))


def test_the_reports_figures_are_those_of_the_saved_file(result, tmp_path):
    result.save(tmp_path)
    x, y = map(torch.cat, zip(*batches(4, seed=1), strict=True))
    answers = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.numpy()})[0].argmax(1)
    )
    originals = network().eval()(x).argmax(1).numpy()
    report = result.report
    assert report.quality.scores["accuracy"] == pytest.approx(100 * np.mean(answers == y.numpy()))
    assert report.quality.reference_scores["accuracy"] == pytest.approx(100 * np.mean(originals == y.numpy()))
    assert report.quality.agreement["top1"] == pytest.approx(100 * np.mean(answers == originals))
    assert report.compressed.bytes == (tmp_path / "model.onnx").stat().st_size < report.original.bytes / 2
    assert (report.calibration_samples, report.quality.samples, report.held_out) == (96, 64, False)
    assert report.timing.inputs == {"input": [1, 64]}


def test_every_saved_file_reopens(result, tmp_path):
    result.save(tmp_path / "new" / "out")
    folder = tmp_path / "new" / "out"
    assert sorted(entry.name for entry in folder.iterdir()) == result.report.files
    assert Report.load(folder) == result.report
    assert Recipe.load(folder / "recipe.yaml") == result.recipe
    x = torch.randn(3, 64)
    assert torch.equal(halka.load(folder / "halka.safetensors", network()).eval()(x), result.model.eval()(x))


def test_the_original_is_left_as_it_was(model, result):
    assert all(layer.training for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["halka.safetensors", "model.onnx", "recipe.yaml"])
def test_saving_never_overwrites_a_users_own_file(result, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(HalkaError, match=f"already holds {name}"):
        result.save(tmp_path)
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["mine"]


def test_a_metric_scores_both_models_on_held_out_batches(tmp_path, monkeypatch, unmeasured):
    def metric(predict, data):
        return -sum(nn.functional.cross_entropy(predict(x), y) for x, y in data)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.warns(HalkaWarning, match="held-out"):
        result = halka.compress(network(), batches(6), metric=metric, recipe="int8-weights", skip=["4"])
    quality = result.report.quality
    expected = metric(network().eval(), list(batches(6))[1:2]).item()
    assert quality.reference_scores["metric"] == pytest.approx(expected)
    assert 0 < abs(quality.scores["metric"] - expected) < 0.05
    assert (quality.samples, result.report.held_out) == (16, True)
    assert result.report.layers[-1].weights == "fp32"
    duplicate = copy.deepcopy(result)
    del result
    duplicate.save(tmp_path / "out")
    del duplicate
    gc.collect()
    assert not list(tmp_path.glob("halka-*"))


def test_a_forward_function_settles_an_odd_batch(exported_once):
    data = [{"parts": [x], "id": "a"} for x, _ in batches(2)]

    def forward(model, batch):
        return model(2 * batch["parts"][0]).softmax(1).mean(0)

    report = halka.compress(network(), data, eval_data=data, forward=forward, batch_size=3).report
    assert report.quality.agreement["cosine"] > 0.99
    assert report.timing.inputs == {"input": [3, 64]}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": {"weight": torch.zeros(1)}}, HalkaError, "got dict"),
        ({"recipe": "int9"}, RecipeError, "int9"),
        ({"target": "abacus"}, RecipeError, "abacus"),
        ({"threads": 0}, RecipeError, "threads must be"),
        ({"metric": "f1"}, RecipeError, "must be a function"),
        ({"data": None}, DataError, "--data"),
        ({"data": None, "recipe": "fp16"}, DataError, "what inputs"),
        ({"data": "absent.npy"}, DataError, "absent.npy"),
        ({"data": iter([])}, DataError, "no batches"),
        ({"eval_data": "absent.csv"}, DataError, "absent.csv"),
        ({"eval_data": []}, DataError, "no batches"),
        ({"eval_data": [torch.zeros(2, 63)]}, DataError, r"\[2, 63\]"),
        ({"eval_data": [torch.zeros(2, 64), torch.full((2, 64), torch.nan)]}, DataError, "Batch 2 has NaN"),
        ({"metric": lambda predict, data: 1 / 0}, DataError, "ZeroDivisionError"),
    ],
)
def test_bad_input_is_refused_before_compressing(no_work, tmp_path, monkeypatch, arguments, error, message):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(error, match=message):
        halka.compress(**{"model": network(), "data": batches(3)} | arguments)
    assert not list(tmp_path.glob("halka-*"))
