"""The default file in the oldest runtime that an application may have. `make test-floors` installs that."""

import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny_hub
import torch
from support import relative_error, stock_session

import halka
from halka.tasks import load_task

PYTHON = Path(__file__).parents[2] / ".venv-floors/app/bin/python"
APPLICATION = """
import numpy, onnxruntime
assert onnxruntime.__version__ == "1.20.0"
session = onnxruntime.InferenceSession("model.onnx")
numpy.save("answer.npy", session.run(None, dict(numpy.load("feed.npz")))[0])
"""
# What the default may back off to.
GIVING_WAY = [
    {"layers": ["*.query"], "activations": "dynamic"},
    {"layers": ["*.key"], "activations": None},
    {"layers": ["*.value"], "weights": "fp16", "activations": None},
]
CASES = {
    "bert": (partial(tiny_hub.bert, num_hidden_layers=1), GIVING_WAY),
    "llama": (tiny_hub.llama, []),
    "vit": (tiny_hub.vit, []),
    "resnet": (tiny_hub.timm_resnet, []),
}


@pytest.mark.parametrize("name", CASES)
def test_it_answers_as_in_this_runtime(name, tmp_path):
    build, overrides = CASES[name]
    task = load_task(build(tmp_path / "model"))
    if task.modality == "text":
        data = [task.encode(tiny_hub.sentences(8, seed)) for seed in range(3)]
    else:
        data = [{task.arguments[0]: torch.randn(8, 3, 32, 32)} for _ in range(3)]
    recipe = halka.Recipe.load({"steps": [{"quantize": {"activations": "static", "overrides": overrides}}]})
    halka.export(halka.quantize(task.model, data, recipe=recipe), tmp_path / "model.onnx", data[0])
    np.savez(tmp_path / "feed.npz", **data[1])
    subprocess.run([PYTHON, "-c", APPLICATION], cwd=tmp_path, check=True)
    found = torch.from_numpy(np.load(tmp_path / "answer.npy"))
    assert relative_error(found, stock_session(tmp_path / "model.onnx")(data[1])) < 0.01
