"""Output folders in the libraries that applications use, beside the compressed module in transformers 5."""

import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import soundfile
import tiny_decoders
import tiny_hub
import torch
from PIL import Image

import halka
from halka.tasks import load_task

HERE = Path(__file__).parent
TEXT = "Your text here."
TEXTS = ["the film is very good .", "not dull"]
TAGS = {"id2label": dict(enumerate(["B-PER", "I-PER", "B-LOC"]))}
T5 = {"d_kv": 8, "num_decoder_layers": 1, "tie_word_embeddings": False, "initializer_factor": 2.0}
QWEN = partial(tiny_decoders.save_decoder, family="qwen3", num_hidden_layers=1)
BERT = partial(tiny_hub.bert, num_hidden_layers=1)
MODELS = {  # Optimum reckons wrongly how wide the heads of this T5 and this Qwen are
    "classifier": BERT,
    "tagger": partial(BERT, architecture="BertForTokenClassification", **TAGS),
    "questions": partial(BERT, architecture="BertForQuestionAnswering"),
    "images": tiny_hub.vit,
    "embedder": partial(tiny_hub.sentence_transformer, dense=True),
    "reranker": partial(BERT, id2label={0: "LABEL_0"}),
    "decoder": QWEN,
    "translator": partial(tiny_hub.t5, **T5),
    "whisper": tiny_hub.whisper,
    "ctc": tiny_hub.wav2vec2,
}
IN_OPENVINO = "embedder", "reranker", "decoder", "translator", "whisper"


@pytest.fixture(scope="session")
def in_python():
    command = [HERE.parents[1] / ".venv-libraries/bin/python", "-I", HERE / "in_python.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(folder):
            print(folder, file=process.stdin, flush=True)
            found = json.loads(process.stdout.readline())
            assert "error" not in found, found["error"]
            return found

        yield ask


def in_node(task, folder, *call):
    (file := folder / "call.json").write_text(json.dumps(call))
    done = subprocess.run(["node", HERE / "in_node.mjs", task, folder, file], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def call_for(task, folder):
    """It also leaves the files that the report's lines read."""
    if task.modality == "image":
        Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 30).convert("RGB").save(folder / "photo.jpg")
        return task.encode([str(folder / "photo.jpg")])
    if task.modality == "audio":
        shutil.copy(tiny_hub.noise_folder(folder / "clips", 1) / "0.wav", folder / "clip.wav")
        call = task.processor([soundfile.read(folder / "clip.wav", dtype="float32")[0]])
    else:
        call = task.processor([(text,) for text in TEXTS])
    if task.kind == "causal-lm":  # padded on the left
        call = {name: x.flip(1) for name, x in call.items()} | {"pad_token_id": 0}
    if getattr(task.model, "can_generate", bool)():
        call.pop("token_type_ids", None)
        call |= {"num_beams": 2, "max_new_tokens": 6}
    return call


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "onnx") for name in MODELS), *((name, "openvino") for name in IN_OPENVINO)]
)
@torch.no_grad()
def test_the_folder_drops_in(name, target, in_python, tmp_path, exported_once):
    task, out = load_task(MODELS[name](tmp_path / name)), tmp_path / "out"
    small = halka.compress(tmp_path / name, recipe="int8-weights", target=target, out=out).model
    torch.save(call := call_for(task, out), out / "call.pt")
    if name in ("embedder", "reranker"):
        call = task.processor([(TEXT,) if name == "embedder" else ("Your query.", "A passage.")])
    expected = small.generate(**call) if "num_beams" in call else small(**call)
    expected = expected if isinstance(expected, torch.Tensor) else expected[0]
    expected = expected[:, 0].sigmoid() if name == "reranker" else expected
    found = in_python(out)
    torch.testing.assert_close(torch.tensor(found["output"]), expected, atol=1e-4, rtol=0)
    if target == "onnx":
        check_in_node(name, out, found.get("answer"), small, call)


def check_in_node(name, out, answer, small, call):
    """`answer` is that of the same pipeline in Python."""
    if name == "embedder":
        found = in_node("feature-extraction", out, TEXT)
        torch.testing.assert_close(torch.tensor(found), small.encoder(**call)[0], atol=1e-4, rtol=0)
    elif name in ("whisper", "ctc"):
        wave = soundfile.read(out / "clip.wav")[0].tolist()
        found = in_node("automatic-speech-recognition", out, wave, {"language": "en"})
        if name == "whisper":  # whose language this library does not detect
            tokens = small.generate(call["input_features"], language="en")
            answer = {"text": load_task(out.with_name(name)).spelled(tokens[0])}
        assert found["text"].replace(" ", "") == answer["text"].replace(" ", "") != ""
    elif name in ("decoder", "translator"):
        task = "text-generation" if name == "decoder" else "text2text-generation"
        (found,) = in_node(task, out, TEXT, {"max_new_tokens": 4, "do_sample": False})
        tokenizer = load_task(out.with_name(name)).tokenizer
        tokens = small.generate(tokenizer([(TEXT,)])["input_ids"], max_new_tokens=4)
        assert found["generated_text"] == tokenizer.tokenizer.decode(tokens[0], skip_special_tokens=True)
    elif name == "questions":
        assert in_node("question-answering", out, "the plot", TEXTS[0])["score"] > 0
    elif name != "reranker":
        task = {"classifier": "text", "tagger": "token", "images": "image"}[name] + "-classification"
        found = in_node(task, out, str(out / "photo.jpg") if name == "images" else TEXT)
        assert found[-1]["score"] == pytest.approx(
            answer[-1]["score"], abs=0.02 if name == "images" else 1e-4
        )
