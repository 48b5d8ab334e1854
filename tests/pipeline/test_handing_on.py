"""Whoever gets an output folder gets the right preprocessing, no random model, and none of the data."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tiny_hub
import tokenizers
import torch
import transformers
from commands import run_json
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import run, tokens

import halka
from halka.errors import without_paths
from halka.tasks import load_task

pytestmark = pytest.mark.usefixtures("unmeasured")
LOADERS = transformers.AutoModelForSequenceClassification.from_pretrained, SentenceTransformer, CrossEncoder
ROUGH = {"steps": [{"quantize": {"weights": "int2"}}]}


def assert_refused(folder):
    for load in LOADERS:
        with pytest.raises((OSError, ValueError), match=r"model\.safetensors|compressed"):
            load(str(folder))


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_a_text_models_folder(target, tmp_path, exported_once):
    model = tiny_hub.bert(tmp_path / "bert", train_files=[f"{tmp_path}/a b/c.csv"], logs=tmp_path.as_uri())
    data, out = tmp_path / "texts.txt", tmp_path / "out"
    texts = [f"{text} {text}" for text in tiny_hub.sentences(40)]
    data.write_text("\n".join(texts))
    options = {"eval_data": data, "target": target, "recipe": halka.Recipe.load(ROUGH), "seq_len": 20}
    changed = halka.compress(model, data, out=out, **options).report.details.changed
    assert_refused(out)
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    shipped, own = (json.loads((each / "tokenizer_config.json").read_text()) for each in (out, model))
    assert shipped == own | {"tokenizer_class": "PreTrainedTokenizerFast"}
    stored = everything_in(out)
    assert str(tmp_path).encode() not in stored and sys.prefix.encode() not in stored
    assert changed and not any(text[:20].encode() in stored for text in texts)
    if target == "torch":
        shown = halka.compress(model, data, include_samples=True, **options).report.details.changed
        for named, sample in zip(changed, shown, strict=True):
            line = int(named.place.removeprefix("texts.txt, line "))
            assert texts[line - 1].startswith(sample.text)


def test_a_vocabulary_file_alone_also_gives_a_tokenizer_json_that_cuts_nothing(tmp_path):
    (model := tiny_hub.bert(tmp_path / "bert")).joinpath("tokenizer.json").unlink()
    (model / "vocab.txt").write_text("\n".join([*tiny_hub.SPECIAL.values(), *tiny_hub.WORDS]))
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    task = load_task(model)
    task.encode(["a good film"], 4)
    task.save_assets(tmp_path)
    assert len(tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("good " * 200)) == 202


def test_save_pretrained_gives_the_compressed_model_or_an_error(tmp_path):
    model = LOADERS[0](tiny_hub.bert(tmp_path / "bert", vocab_size=96))
    small, batch = halka.quantize(model), tokens()[0]
    small.save_pretrained(tmp_path / "small")
    halka.make_trainable(small).save_pretrained(tmp_path / "trainable")
    for name in ("small", "trainable"):
        tiny_hub.tokenizer().save_pretrained(tmp_path / name)
        assert_refused(tmp_path / name)
    assert torch.equal(run(halka.load(tmp_path / "small"), batch), run(small, batch))
    with pytest.raises(halka.HalkaError, match="random weights"):
        halka.save(small, tmp_path / "small" / "model.safetensors")
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(run(LOADERS[0](tmp_path / "again"), batch), run(model, batch))


@pytest.mark.parametrize("build", [tiny_hub.vit, tiny_hub.timm_resnet])
def test_the_reports_lines_answer_a_rotated_photo_as_halka_does(build, tmp_path, monkeypatch):
    photos, out = tiny_hub.image_folder(tmp_path / "photos"), tmp_path / "out"
    options = {"target": "torch", "recipe": halka.Recipe.load(ROUGH), "out": out}
    report = halka.compress(build(tmp_path / "model"), photos, eval_data=photos, **options).report
    assert b"data:image" not in everything_in(out) and str(tmp_path).encode() not in everything_in(out)
    exif, ramp = Image.Exif(), np.add.outer(np.arange(40), np.zeros(60)) * 6
    exif[0x0112] = 6
    Image.fromarray(ramp.astype(np.uint8)).save(out / "photo.jpg", exif=exif)
    monkeypatch.chdir(out)
    exec(report.details.usage, names := {})
    for each in run_json("predict", ".", "photo.jpg")["predictions"][0]["classes"]:
        assert names["output"].softmax(-1)[0, each["index"]] == pytest.approx(each["probability"], abs=1e-5)


def test_a_functions_folder_is_not_named_and_still_opens(tmp_path):
    (file := tmp_path / "private" / "handed_on_net.py").parent.mkdir()
    file.write_text("from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 3))")
    np.save(rows := tmp_path / "rows.npy", np.ones((8, 4), np.float32))
    halka.compress(f"{file}:build", rows, target="torch", recipe="int8-weights", out=tmp_path / "out")
    assert b"private" not in everything_in(tmp_path / "out")
    assert json.loads((tmp_path / "out/report.json").read_bytes())["model"] == "handed_on_net.py:build"
    assert run_json("predict", tmp_path / "out", rows, "--trust")["predictions"]


@pytest.mark.parametrize("chosen", [None, "0"])
def test_telemetry_is_off_unless_the_user_chose(chosen, tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("ORT_", "XDG_"))}
    environment |= {"HOME": str(tmp_path)} | ({"ORT_DISABLE_TELEMETRY": chosen} if chosen else {})
    script = "import os, halka; print(os.environ['ORT_DISABLE_TELEMETRY'])" + "; import onnxruntime" * (
        not chosen
    )
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert child.stdout.strip() == (chosen or "1") and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("home", "path"),
    [
        ("/Users/A User", "/Users/A User/models/net.py"),
        (r"C:\Users\A User", r"C:\Users\A User\models\net.py"),
        ("/", r"\\server\share\models\net.py"),
    ],
)
def test_paths_of_other_systems_are_cut_to_their_last_name(home, path, monkeypatch):
    monkeypatch.setattr("os.path.expanduser", lambda _: home)
    assert without_paths(f'File "{path}", line 3') == 'File "net.py", line 3'
