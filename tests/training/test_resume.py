import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import mlp
from torch import nn

import halka

FIXTURE = Path(__file__).parents[1] / "fixtures" / "training-v1"


def pattern(rows, columns, start):
    """The same bits on every machine."""
    return ((torch.arange(rows * columns) + start) ** 2 % 61 - 30).view(rows, columns) / 64


def train(folder, stop=None, at=0, **options):
    """Calls `stop` in step `at`. Returns the model, and the number of steps that this call ran."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    for start, parameter in enumerate(model.parameters()):
        parameter.data = pattern(1, parameter.numel(), start).view(parameter.shape)
    small, steps = halka.quantize(model, weights="int3", calibration="minmax"), -1

    def count(module, args):
        nonlocal steps
        steps += torch.is_grad_enabled()
        if stop and steps == at:
            stop()

    small.register_forward_pre_hook(count)
    data = torch.utils.data.DataLoader(pattern(60, 8, 9), batch_size=10, shuffle=True)
    options = {"steps": 40, "batch_size": 8, "prune": {"structure": "weights", "amount": 0.5}} | options
    return halka.finetune(small, data, teacher=model, checkpoint=folder, progress=False, **options), steps


def interrupt():
    raise KeyboardInterrupt


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("at", [2, 14, 39])
def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, at):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, interrupt, at)
    resumed, steps = train(tmp_path)
    assert steps == 40 - at // 4 * 4
    assert_same(resumed, train(None)[0])
    again, steps = train(tmp_path)
    assert steps == 0
    assert_same(again, resumed)


def test_a_killed_process_resumes_to_the_same_result(tmp_path):
    here = Path(__file__).parent
    code = (
        f"import gc, os, sys; gc.disable(); sys.path += {[str(here), str(here.parent)]}; "
        f"import test_resume as t; t.train({str(tmp_path)!r}, lambda: os._exit(9), 22)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 9
    resumed, steps = train(tmp_path)
    assert steps == 20
    assert_same(resumed, train(None)[0])


def test_rounds_resume(tmp_path):
    model, data = mlp(), torch.randn(200, 64)
    options = {"prune": {"amount": 0.6}, "rounds": 2, "steps": 20, "checkpoint": tmp_path, "progress": False}
    whole = halka.finetune(model, data, **options)
    (tmp_path / "training-2.safetensors").unlink()
    assert_same(halka.finetune(model, data, **options), whole)


def test_a_version_1_file_resumes(tmp_path):
    resumed, steps = train(shutil.copytree(FIXTURE, tmp_path / "run"))
    assert steps == 12
    x = pattern(20, 8, 3)
    torch.testing.assert_close(resumed(x), train(None)[0](x), rtol=0, atol=0.05)


@pytest.mark.parametrize("change", ["teacher", "data", "loss"])
def test_a_run_that_learns_something_else_does_not_resume(tmp_path, change):
    model, data = mlp(), list(torch.randn(4, 16, 64))
    call = {"data": data, "teacher": mlp(), "loss": lambda y, _: y.square().mean()}
    halka.finetune(model, **call, steps=2, checkpoint=tmp_path, progress=False)
    others = {"data": [*data[:3], data[3] + 1], "teacher": mlp(), "loss": lambda y, _: y.abs().mean() * 9}
    with pytest.raises(halka.HalkaError, match=f"differs in: {change}"):
        halka.finetune(model, **call | {change: others[change]}, steps=2, checkpoint=tmp_path, progress=False)


def test_another_runs_file_or_a_damaged_one_is_refused_and_kept(tmp_path):
    train(tmp_path)
    file = tmp_path / "training-1.safetensors"
    saved = file.read_bytes()
    with pytest.raises(halka.HalkaError, match="differs in: settings"):
        train(tmp_path, steps=41)
    assert file.read_bytes() == saved
    file.write_bytes(saved[:-9])
    with pytest.raises(halka.HalkaError, match="is damaged"):
        train(tmp_path)
