import base64
import io
import json

import numpy as np
import pytest
import tiny_hub
import torch
from PIL import Image
from safetensors import safe_open
from support import SmallResNet, batches, first, mlp, relative_error, tiny_bert, tokens
from torch import nn

import halka
from halka.backends.onnx.backend import OnnxRunner
from halka.calibration import to_batch
from halka.layers import manifest_of
from halka.measure.changes import Changes
from halka.measure.details import gather_details
from halka.quantization import run
from halka.spec import Recipe
from halka.steps import run_recipe
from halka.tasks import load_task, task_for


def gathered(task, small, data, folder):
    calls = [to_batch(task.model, each) for each in data]
    halka.export(small, folder / "model.onnx", calls[0])
    return gather_details(task, small, OnnxRunner(folder / "model.onnx", 1), calls, calls[0])


def test_a_layers_own_error_is_that_of_its_output_on_float_inputs():
    model, data = mlp(), batches(40, 64)
    small = halka.quantize(model, data, weights="int4", activations="static")
    found, x = manifest_of(small).diagnosis, data[0][:16]
    with torch.no_grad():
        hidden = model[:2](x)
        assert found["0"]["error"] == pytest.approx(relative_error(small[0](x), model[0](x)), rel=1e-4)
        assert found["2"]["error"] == pytest.approx(
            relative_error(small[2](hidden), model[2](hidden)), rel=1e-4
        )
    assert json.loads(json.dumps(found, allow_nan=False)) == found


@pytest.mark.parametrize(
    "weights", ["int4", "nf4", "fp16", halka.Format("int3", symmetric=False, group_size=24)], ids=str
)
def test_without_data_the_error_is_the_weights(weights):
    model = mlp()
    small = halka.quantize(model, weights=weights, calibration="minmax")
    found = manifest_of(small).diagnosis["0"]
    assert found["of"] == "weights" and found["inputs"] is None
    assert found["error"] == pytest.approx(
        relative_error(small[0].weight, model[0].weight.detach()), rel=1e-4
    )
    histogram = found["weights"]
    assert sum(histogram["counts"]) == 64 * 96 and (histogram["clip"] is None) == (weights == "fp16")
    if histogram["clip"]:  # min-max fills the grid, and clips nothing
        assert [histogram["low"], histogram["high"]] == pytest.approx(histogram["clip"], abs=0.51)
        assert histogram["clipped"] == 0


def test_the_inputs_histogram_shows_a_fixed_range_and_what_it_clips():
    model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(16, 64)
    small = halka.quantize(model, [x], activations="static", calibration=(-1.0, 2.0))
    histogram = manifest_of(small).diagnosis["0"]["inputs"]
    assert histogram["clip"] == pytest.approx([-1, 2], abs=0.02)
    assert histogram["clipped"] == pytest.approx(float(((x < -1) | (x > 2)).float().mean()), abs=0.005)
    assert histogram["counts"] == np.histogram(x.double().numpy(), 64)[0].tolist()


def test_the_diagnosis_changes_neither_the_model_nor_its_checkpoint(tmp_path, monkeypatch):
    model, data = mlp(), batches(8, 64)
    step = {
        "weights": "int8",
        "activations": "dynamic",
        "activation_format": {"name": "int8", "rounding": "stochastic"},
    }
    states, diagnose = [], run.diagnose

    def watched(*args):
        states.append(torch.get_rng_state())
        found = diagnose(*args)
        states.append(torch.get_rng_state())
        return found

    for name, function in (("a.safetensors", watched), ("b.safetensors", lambda *args: {})):
        monkeypatch.setattr(run, "diagnose", function)
        small = run_recipe(model, data, Recipe.load({"steps": [{"quantize": step}]}), exportable=False)
        halka.save(small, tmp_path / name)
    assert torch.equal(*states)
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert "diagnosis" not in json.loads(file.metadata()["halka"])["ledger"]


def test_drift_ignores_folded_norms_and_follows_the_kept_channels(tmp_path):
    model, data = SmallResNet(16), batches(8, 3, 16, 16)
    small = halka.quantize(
        halka.prune(model, data, amount=0.25, layers="blocks.0.conv1"), data, activations="static"
    )
    details = gathered(task_for(model), small, data, tmp_path)
    assert not details.notes and details.drift_samples == 16
    cut, kept = details.layers["blocks.0.conv1"], len(small.get_submodule("blocks.0.conv1").weight)
    assert (cut.original_width, cut.width) == ((16, 16), (16, kept)) and kept < 16
    assert 0 < cut.drift < 0.05 < details.layers["blocks.0.conv2"].drift < 1
    assert all(layer.ms > 0 and layer.error > 0 for layer in details.layers.values())
    assert sum(layer.weights is not None for layer in details.layers.values()) == 4


def test_drift_is_the_residual_of_a_line_fitted_to_each_channel(tmp_path):
    model, data = mlp(), batches(16, 64)
    small = halka.quantize(model, weights="int3")
    ours, exact = (each(data[0]).detach().numpy().T for each in (small, model))
    residual = sum(np.polyfit(x, y, 1, full=True)[1][0] for x, y in zip(ours, exact, strict=True)) / 14
    drift = gathered(task_for(model), small, data, tmp_path).layers["2"].drift
    assert drift == pytest.approx((residual / exact.var(1, ddof=1).sum()) ** 0.5, rel=1e-3)


def test_layers_are_followed_past_a_removed_block(tmp_path):
    model, data = tiny_bert(), tokens()
    block = model.bert.encoder.layer[0]
    for layer in (block.attention.output.dense, block.output.dense):
        nn.init.zeros_(layer.weight)  # the first block now does nothing
    nn.init.normal_(model.bert.encoder.layer[1].output.dense.weight, std=0.5)
    small = halka.prune(model, data, structure="layers", amount=0.5)
    details = gathered(task_for(model), small, data, tmp_path)
    assert details.removed == ["bert.encoder.layer.0"] and not details.notes
    query = details.layers["bert.encoder.layer.0.attention.self.query"]
    assert query.original_name == "bert.encoder.layer.1.attention.self.query" and query.drift < 0.01


def test_what_fails_becomes_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(OnnxRunner, "profile", lambda *args: 1 / 0)
    model = mlp()
    details = gathered(task_for(model), halka.quantize(model), batches(8, 64), tmp_path)
    assert len(details.notes) == 1 and "times are missing" in details.notes[0]
    assert details.layers["0"].drift > 0 and details.layers["0"].ms is None and details.usage


@pytest.mark.parametrize("make", ["bert", "gpt2", "sentence_transformer", "vit", "timm_resnet"])
def test_the_lines_run_the_file_with_the_tasks_own_preprocessing(make, tmp_path, monkeypatch):
    task = load_task(str(getattr(tiny_hub, make)(tmp_path / "hub")))
    details = gathered(task, task.model, [task.example(2, 8)], tmp_path)
    assert not details.notes and "halka" not in details.usage
    task.save_assets(tmp_path)
    monkeypatch.chdir(tmp_path)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)).save("photo.jpg")
    exec(details.usage, names := {})
    batch = to_batch(task.model, task.encode([names.get("text", "photo.jpg")]))
    assert relative_error(torch.from_numpy(names["output"]), first(batch.run(task.model))) < 1e-3


def test_the_lines_convert_8_bit_inputs_and_outputs(tmp_path, monkeypatch):
    model, data = SmallResNet(), [*batches(8, 3, 16, 16), torch.ones(8, 3, 16, 16)]
    recipe = Recipe.load({"steps": [{"quantize": {"activations": "static", "io": "uint8"}}]})
    details = gathered(task_for(model), run_recipe(model, data, recipe), data, tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(details.usage, names := {})
    assert names["feed"]["image"].dtype == np.uint8
    assert relative_error(torch.from_numpy(names["output"]), model(data[-1]).detach()) < 0.05


def changes(task, batch, *pairs):
    found = Changes(task, include_samples=True)
    for new, old in pairs:
        found.add(to_batch(task.model, batch), {"logits": new}, {"logits": old})
    return found.result()


def test_changed_texts_come_with_their_answers_the_largest_change_first(tmp_path):
    task = load_task(str(tiny_hub.bert(tmp_path)))
    batch = task.encode(["the film is good", "dull", "very bad plot"]) | {"labels": torch.tensor([1, 0, 0])}
    old, new = (
        torch.tensor([[0.4, 0.6], [0.9, 0.1], [0.2, 0.8]]),
        torch.tensor([[0.6, 0.4], [0.6, 0.4], [0.7, 0.3]]),
    )
    found = changes(task, batch, (old.log(), old.log()), (new.log(), old.log()))
    assert [(each.number, each.text, each.label) for each in found] == [
        (6, "very bad plot", "NEGATIVE"),
        (4, "the film is good", "POSITIVE"),
    ]
    assert found[0].original.model_dump() == {
        "name": "POSITIVE",
        "probability": pytest.approx(0.8),
        "correct": False,
    }
    assert found[0].compressed.model_dump() == {
        "name": "NEGATIVE",
        "probability": pytest.approx(0.7),
        "correct": True,
    }


def test_a_language_model_shows_the_text_before_the_changed_token_and_ignores_padding(tmp_path):
    task = load_task(str(tiny_hub.gpt2(tmp_path)))
    batch, (good, bad) = (
        task.encode(["the film is good .", "a plot"]),
        task.encode(["good bad"])["input_ids"][0],
    )
    old = torch.zeros(2, 5, tiny_hub.VOCABULARY).index_fill(2, good, 5)
    new = old.clone()
    new[:, 2, bad] = 9
    (found,) = changes(task, batch, (new, old))
    assert (found.text, found.label, found.original.name, found.compressed.name) == (
        "the film is",
        "good",
        "good",
        "bad",
    )


def test_a_thumbnail_is_the_picture_with_its_normalization_undone(tmp_path):
    task = load_task(str(tiny_hub.timm_resnet(tmp_path)))
    batch = task.prepare([Image.new("RGB", (40, 40), (200, 100, 50))])
    (found,) = changes(task, batch, (torch.eye(3)[:1], torch.eye(3)[2:]))
    picture = Image.open(io.BytesIO(base64.b64decode(found.image.partition(",")[2])))
    assert picture.getpixel((5, 5)) == (200, 100, 50) and found.original.name == "sea lion"


def test_outputs_that_are_no_answers_give_the_dozen_that_moved_most():
    old, moves = torch.randn(40, 16), torch.randperm(40) / 100
    new = old * (1 + moves[:, None])
    found = changes(task_for(mlp()), torch.randn(20, 64), *zip(new.chunk(2), old.chunk(2), strict=True))
    assert [each.number - 1 for each in found] == moves.topk(12).indices.tolist()
    assert found[0].moved == pytest.approx(0.39) and found[0].original is None
