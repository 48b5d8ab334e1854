"""Two gloo processes on loopback, beside one. This file is also the script that they run."""

import gc
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import SmallResNet, batches, correlated, mlp, relative_error, run, tokens
from torch import nn

import halka
from halka.calibration import HessianAccumulator
from halka.numerics import Format, RangeObserver


class TextClassifier(nn.Module):
    """Not a BERT, since each process would spend seconds on importing transformers."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.table, self.head = nn.Embedding(96, 32), nn.Linear(32, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.encoder(self.table(input_ids), src_key_padding_mask=attention_mask == 0)[:, 0])


def work(folder):
    """Each case's outputs before and after, and the rows that this process ran with a gradient."""
    torch.manual_seed(0)
    net, cnn, reader = mlp(), SmallResNet(), TextClassifier().eval()
    rows, images, texts = correlated(64, 64, count=5), batches(8, 3, 16, 16, count=3), tokens(count=9)
    student, trained = halka.quantize(net, weights="int3"), []
    student.register_forward_pre_hook(lambda _, args: trained.append(len(args[0]) * torch.is_grad_enabled()))
    common = {"steps": 20, "progress": False, "batch_size": 7}
    cases = {
        "static": (cnn, halka.quantize(cnn, images, weights="int4", activations="static"), images[0]),
        "neurons": (net, halka.prune(net, rows, amount=0.5), rows[0]),
        "zeros": (net, halka.prune(net, rows, structure="2:4"), rows[0]),
        "qat": (student, halka.finetune(student, rows, teacher=net, checkpoint=folder, **common), rows[0]),
        "rounds": (net, halka.finetune(net, rows, prune={"amount": 0.5}, rounds=2, **common), rows[0]),
        "text": (
            reader,
            halka.finetune(reader, texts, prune={"structure": "2:4"}, hidden=True, **common),
            texts[0],
        ),
    }
    return {name: (run(old, x), run(new, x)) for name, (old, new, x) in cases.items()}, sum(trained)


def test_two_processes_get_the_result_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    paths = os.pathsep.join(map(str, (Path(__file__).parents[1], Path(halka.__file__).parents[1])))
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, "-m", *launch, __file__, tmp_path], env=environment, check=True, timeout=300
    )
    (ours, rows, refusal), (theirs, other_rows, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    alone, all_rows = work(None)
    for name, (before, after) in alone.items():
        assert torch.equal(ours[name][1], theirs[name][1]), name
        assert relative_error(ours[name][1], after) < 0.05 * relative_error(before, after), name
    assert max(rows, other_rows) < 0.65 * all_rows
    assert "different data" in refusal


def test_merged_statistics_equal_those_of_all_the_data():
    x, y, weights = (
        torch.randn(2, 90, 800) + torch.arange(90)[:, None] / 9,
        torch.randn(2, 90, 3),
        torch.rand(90),
    )
    whole, *parts = (HessianAccumulator() for _ in range(3))
    ranges = [RangeObserver() for _ in range(3)]
    for seen, observer, rows in zip(
        [whole, *parts], ranges, (slice(90), slice(9), slice(9, 90)), strict=True
    ):
        seen.update(x[:, rows], y[:, rows], weights[rows])
        observer.update(x[:, rows])
    parts[0].merge(parts[1])
    ranges[1].merge(ranges[2])
    for moment in (HessianAccumulator.hessian, HessianAccumulator.cross):
        torch.testing.assert_close(moment(parts[0], True), moment(whole, True), rtol=1e-3, atol=1e-3)
    covariance = torch.cov(x[1].T, aweights=weights, correction=0)
    torch.testing.assert_close(parts[0].hessian(centred=True)[1], covariance, rtol=1e-3, atol=1e-3)
    assert ranges[1].range(Format("int4"), "mse") == ranges[0].range(Format("int4"), "mse")


if __name__ == "__main__":
    gc.disable()
    gc.freeze()  # collecting, at the exit too, would take seconds
    out, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    results = work(out / "run")
    with pytest.raises(halka.HalkaError) as refused:
        halka.quantize(mlp(), [torch.randn(8, 64) + rank])
    torch.save((*results, str(refused.value)), out / f"{rank}.pt")
