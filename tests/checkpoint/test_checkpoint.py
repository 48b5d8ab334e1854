import copy
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import SmallResNet, batches, mlp, run, tiny_bert, tokens
from torch import nn

import halka
from halka.files import staged
from halka.layers import manifest_of


@pytest.fixture
def saved(tmp_path):
    halka.save(halka.quantize(mlp(), weights="int4"), tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def rewrite_plan(path, change):
    with safe_open(path, "pt") as file:
        plan = json.loads(file.metadata()["halka"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(plan)
    save_file(tensors, path, {"halka": json.dumps(plan)})


@pytest.mark.parametrize("weights", ["int3", "kmeans4", "fp8_e4m3", "bf16", "tf32", "int16"])
def test_formats_reload_exactly_on_a_fresh_architecture(weights, tmp_path):
    small, fresh, x = halka.quantize(mlp(), weights=weights), mlp(), torch.randn(3, 64)
    before = run(fresh, x)
    halka.save(small, tmp_path / "m.safetensors")
    loaded = halka.load(tmp_path / "m.safetensors", fresh)
    assert torch.equal(run(loaded, x), run(small, x)) and manifest_of(loaded) == manifest_of(small)
    assert torch.equal(run(fresh, x), before)


def test_a_new_process_gets_identical_outputs(tmp_path):
    images, text = batches(4, 3, 12, 12), tokens()
    convolutional = halka.quantize(SmallResNet(), images, activations="static")
    transformer = halka.quantize(tiny_bert(), text, activations="static")
    halka.save(convolutional, tmp_path / "cnn.safetensors")
    halka.save(transformer, tmp_path / "bert")
    cases = [(images[0], run(convolutional, images[0])), (text[0], run(transformer, text[0]))]
    torch.save(cases, tmp_path / "cases.pt")
    script = """
import sys, torch, halka.api.compress
assert "executorch" not in sys.modules  # which is slow to import, and for its own target alone
from support import SmallResNet, run
models = halka.load("cnn.safetensors", SmallResNet()), halka.load("bert")
for model, (batch, expected) in zip(models, torch.load("cases.pt")):
    assert torch.equal(run(model, batch), expected)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("activations", [None, "dynamic", "static"])
def test_deepcopy_after_a_backward_pass_is_independent(activations):
    data = batches(4, 3, 12, 12)
    small = halka.quantize(SmallResNet(), data, activations=activations)
    x = data[0].clone().requires_grad_()
    small(x).sum().backward()
    assert x.grad.abs().sum() > 0
    twin, expected = copy.deepcopy(small), run(small, data[0])
    for tensor in small.state_dict().values():
        tensor.fill_(1)
    assert torch.equal(run(twin, data[0]), expected) and not torch.equal(run(small, data[0]), expected)


def test_each_kind_of_bad_checkpoint_is_told_apart(saved):
    def refused(message, model=None, path=saved):
        with pytest.raises(halka.HalkaError, match=message):
            halka.load(path, model)

    refused("Pass that architecture")
    refused(r"another architecture.*\[32, 64\], not \[96, 64\]", mlp(hidden=32))
    refused("another architecture.*no layer '0'", SmallResNet())
    refused("another architecture.*lacks 3.bias", mlp().append(nn.LayerNorm(16)))
    refused("no checkpoint at", mlp(), saved.with_name("missing.safetensors"))
    rewrite_plan(saved, lambda plan: plan["stores"]["2.store"].update(dtype="float33"))
    refused("damaged.*float33", mlp())
    rewrite_plan(saved, lambda plan: plan["stores"]["0.store"]["format"].update(name="int7"))
    refused("damaged.*codes", mlp())
    rewrite_plan(saved, lambda plan: plan.update(version=99))
    refused("version 99, newer", mlp())
    saved.write_bytes(saved.read_bytes()[:-10])
    refused("truncated", mlp())
    save_file(mlp().state_dict(), saved)
    refused("halka.save did not write it", mlp())


def test_other_weights_in_a_folder_are_not_overwritten(tmp_path):
    save_file(mlp().state_dict(), tmp_path / "halka.safetensors")
    with pytest.raises(halka.HalkaError, match="not replaced"):
        halka.save(halka.quantize(mlp()), tmp_path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("writer", ["halka.checkpoint.write.save_file", "onnx_ir.save"])
def test_an_interrupted_write_leaves_the_earlier_output(failure, writer, tmp_path, monkeypatch):
    def half(content, path, *args, **kwargs):
        Path(path).write_text("half")
        raise failure

    monkeypatch.setattr(writer, half)
    path = tmp_path / ("m.onnx" if "onnx" in writer else "m.safetensors")
    path.write_text("earlier")
    with pytest.raises(halka.HalkaError if isinstance(failure, OSError) else KeyboardInterrupt):
        halka.export(mlp(), path, torch.ones(2, 64)) if "onnx" in writer else halka.save(mlp(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


@pytest.mark.parametrize("moves", range(5))
def test_a_folder_is_replaced_whole_or_not_at_all(moves, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text("earlier")
    replace, allowed = os.replace, iter(range(moves))

    def interrupted(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), staged(tmp_path) as scratch:
        for name in "abc":
            (scratch / name).write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "earlier", "b": "earlier"}
