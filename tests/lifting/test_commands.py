"""The commands on ONNX files: their data, their hub folders, and what is refused."""

import sys

import numpy as np
import onnx
import pytest
import tiny_hub
import torch
from commands import refusal, run, run_json
from onnx_graphs import answers, graph, noise, perceptron, saved, weights
from onnxruntime.quantization import quantize_dynamic

import halka
from halka.data.calls import calls_in
from halka.errors import DataError
from halka.lifting import Port

pytestmark = pytest.mark.usefixtures("unmeasured")


def test_any_file_is_evaluated_timed_listed_and_run(tmp_path):
    path, theirs, x = saved(perceptron(batch=1), tmp_path), tmp_path / "theirs.onnx", noise(60, 32)
    quantize_dynamic(path, theirs)
    exact, rounded = (np.concatenate([answers(each, x=row[None])[0] for row in x]) for each in (path, theirs))
    np.savez(data := tmp_path / "rows.npz", x=x, labels=exact.argmax(1))
    found = run_json("evaluate", theirs, "--against", path, "--data", data)
    assert found["reference_scores"]["accuracy"] == 100
    assert found["scores"]["accuracy"] == pytest.approx(100 * np.mean(rounded.argmax(1) == exact.argmax(1)))

    run("compress", path, "--data", data, "--out", out := tmp_path / "out")
    sizes = [each["bytes"] for each in run_json("bench", path, theirs, out)["models"]]
    assert sizes == [each.stat().st_size for each in (path, theirs, out / "model.onnx")]
    assert run_json("evaluate", out, "--data", data)["scores"]["accuracy"] > 90

    listed = run_json("inspect", path)
    assert [(x["name"], x["flops"]) for x in listed["layers"]] == [("first", 4096), ("second", 3072)]
    assert [group["units"] for group in listed["groups"] if not group["frozen"]] == [64]
    assert {layer["weights"] for layer in run_json("inspect", theirs)["layers"]} == {"int8"}

    np.save(one := tmp_path / "one.npy", x[0])
    assert np.allclose(run_json("predict", path, one)["predictions"][0]["outputs"]["y"], exact[:1])


def test_a_function_gives_the_file_and_its_preprocessing(tmp_path, monkeypatch):
    text = """(uint8[1, 8, 8, 3] "input.1") => (float[1, 16] y) {
        a = Cast<to=1>("input.1")  b = Flatten(a)  y = MatMul(b, w)
    }"""
    saved(graph(text, w=weights(192, 16)), tmp_path)
    (tmp_path / "own_onnx.py").write_text(
        "import numpy\ndef build():\n    return 'given.onnx', lambda x: numpy.array(x.resize((8, 8)))\n"
    )
    monkeypatch.chdir(tmp_path)
    photos = tiny_hub.image_folder(tmp_path / "photos", each=8)
    run("compress", "own_onnx:build", "--data", photos, "--out", "out", "--recipe", "int8-weights")
    photo = next(photos.glob("*/*.png"))
    ours, exact = (
        run_json("predict", each, photo, "--trust")["predictions"][0]["outputs"]["y"]
        for each in ("out", "own_onnx:build")
    )
    np.testing.assert_allclose(ours, exact, atol=0.02 * np.abs(exact).max())


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask, token_type_ids)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("architecture", "output", "task", "agreement"),
    [
        ("BertForSequenceClassification", "logits", "text-classification", "top1"),
        ("BertModel", "last_hidden_state", "embedding", "cosine"),
    ],
)
def test_a_hub_folder_brings_its_tokenizer_and_its_task(architecture, output, task, agreement, tmp_path):
    folder = tiny_hub.bert(tmp_path / "hub", architecture)
    original, texts = halka.tasks.load_task(folder), tiny_hub.sentences(80)
    example, exact = original.example(2, 8), run_json("predict", folder, texts[0])["predictions"][0]
    (folder / "onnx").mkdir()
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in example}
    options = {"input_names": list(example), "output_names": [output], "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(
        FirstOutput(original.model).eval(), tuple(example.values()), folder / "onnx/model.onnx", **options
    )
    (folder / "model.safetensors").unlink()
    report = halka.compress(folder, texts, recipe="int8", out=tmp_path / "out").report
    assert (report.task, agreement in report.quality.agreement) == (task, True)
    assert report.operators["MatMulIntegerToFloat"] >= 6
    found = run_json("predict", tmp_path / "out", texts[0])["predictions"][0]
    if task == "embedding":
        mean = original.model(**original.encode(texts[:1]))[0].mean(1).detach()
        assert torch.cosine_similarity(torch.tensor([found["embedding"]]), mean) > 0.99
    else:
        assert found["classes"][0]["label"] == exact["classes"][0]["label"]


def test_files_that_are_not_whole_or_not_float_are_refused_by_name(tmp_path):
    np.save(data := tmp_path / "rows.npy", noise(8, 32))
    (inner := tmp_path / "inner").mkdir()

    def why(path):
        return " ".join(refusal("compress", path, "--data", data, "--out", tmp_path / "out").split())

    quantize_dynamic(path := saved(perceptron(), tmp_path), tmp_path / "int8.onnx")
    assert "already quantized: it has MatMulInteger" in why(tmp_path / "int8.onnx")
    assert "starts from a PyTorch model" in refusal(
        "compress", path, "--data", data, "--out", inner, "--target", "torch"
    )
    path.write_bytes(path.read_bytes()[:5000])
    assert "cut short" in why(path)

    path = saved(perceptron(), inner, save_as_external_data=True, location="weights.bin")
    whole, model = (inner / "weights.bin").read_bytes(), onnx.load(path, load_external_data=False)
    (inner / "weights.bin").write_bytes(whole[:-4])
    assert "'weights.bin', is cut short" in why(path)
    (inner / "weights.bin").unlink()
    assert "lacks its external data" in why(path)
    (tmp_path / "secret.bin").write_bytes(whole)
    if sys.platform != "win32":  # where making a link takes a privilege
        (inner / "weights.bin").symlink_to(tmp_path / "secret.bin")
        assert "outside its folder" in why(path)
    for place in ("../secret.bin", str(tmp_path / "secret.bin")):
        model.graph.initializer[0].external_data[0].value = place
        path.write_bytes(model.SerializeToString())
        assert f"outside its folder, {place!r}".replace(" ", "") in why(path).replace(" ", "")
    assert not (tmp_path / "out" / "model.onnx").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x": noise(8, 31), "n": np.ones(8, int)},
            r"input 'x': it takes float32 \[batch, 32\], not \[8, 31\]",
        ),
        ({"x": noise(8, 32), "count": np.ones(8, int)}, "has no array 'n'"),
        ({"x": noise(8, 32), "n": noise(8)}, "'n' has float32 values"),
        ({"x": noise(8, 32) * np.nan, "n": np.ones(8, int)}, "index 0: 'x' holds NaN"),
        ({"x": noise(8, 1, 32), "n": np.ones(7, int)}, "8 of 'x', 7 of 'n'"),
    ],
)
def test_data_that_does_not_fit_is_refused(arrays, message, tmp_path):
    text = "(float[N, 32] x, int64[N] n) => (float[N, 8] y, int64[N] m) { y = MatMul(x, w) m = Neg(n) }"
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(DataError, match=message):
        halka.compress(saved(graph(text, w=weights(32, 8)), tmp_path), tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("declared", "given", "count", "each"),
    [
        (["batch", 4], (6, 4), 6, (1, 4)),
        (["batch", 4], (4,), 1, (1, 4)),
        (["batch", 4], (6, 2, 4), 6, (2, 4)),
        ([2, "batch", 4], (2, 6, 4), 6, (2, 1, 4)),
        ([1, 4], (6, 4), 6, (1, 4)),
        ([2, 4], (7, 4), 3, (2, 4)),
        ([], (6,), 6, ()),
    ],
)
def test_arrays_are_cut_into_calls_by_the_declared_shape(declared, given, count, each):
    array = noise(*given)
    calls = calls_in({"x": array}, {"x": Port("float32", declared)}, by_row=True)
    parts = [calls[at]["x"] for at in range(len(calls))]
    assert [part.shape for part in parts] == [each] * count
    assert len(np.unique(parts)) == np.size(parts)
