"""Stored training states. tests/training/test_resume.py resumes one with growing masks."""

import shutil

import torch
from safetensors.torch import load_file
from stored_architectures import pattern, patterned
from stored_files import FIXTURES
from torch import nn

import halka
from halka.layers import manifest_of
from halka.spec import FinetuneStep
from halka.training import TrainingData, train_model


def section(folder, name):
    tensors = load_file(folder / "training-1.safetensors")
    return {key.removeprefix(name): x.clone() for key, x in tensors.items() if key.startswith(name)}


def test_a_paced_run_in_half_precision_resumes_and_keeps_its_best_state(tmp_path):
    """The rate is so high that no later state comes near that of step 2."""
    stored = FIXTURES / "training-v1-half"
    data = [(pattern(60, 4, start=9).bfloat16(), torch.arange(60) % 2)]
    step = FinetuneStep(pace=[4, 6], loss="labels", distill=0, lr=8, batch_size=8)
    given = TrainingData(data, checkpoint=shutil.copytree(stored, tmp_path / "run"))
    trained = train_model(patterned(nn.Tanh()).bfloat16(), step, given, None, None)
    (summary,) = manifest_of(trained).training
    assert (summary["steps"], summary["best_step"], summary["pace"]) == (10, 2, [4, 6])
    torch.testing.assert_close(dict(trained.state_dict()), section(stored, "best/"), rtol=0, atol=0)


def test_retraining_resumes_with_the_statistics_that_it_had_learned(tmp_path):
    stored = FIXTURES / "training-v1-retrain"
    folder, data = (
        shutil.copytree(stored, tmp_path / "run"),
        [(pattern(200, 4, start=9), torch.arange(200) % 2)],
    )
    options = {"steps": 20, "retrain": True, "checkpoint": folder, "progress": False, "seed": 1}
    trained = halka.finetune(patterned(nn.BatchNorm1d(4)), data, **options)
    learned = section(stored, "model/")["1.running_mean"]
    assert learned.any() and torch.equal(trained[1].running_mean, learned)
