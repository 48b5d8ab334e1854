"""halka demo: train a small residual network on handwritten digits, and search as for any other."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.cli import compress
from halka.cli.screen import Answer
from halka.errors import require
from halka.pipeline.output import output_in
from halka.progress import track

# The digits are 8×8. Scaled up, a call's time is arithmetic, as in a real model, and not overhead.
SIDE = 64
WIDTH = 32
EPOCHS = 4
SECONDS = 120  # for the search
_BATCH = 32
_TEST_SAMPLES = 500
_CALIBRATION_SAMPLES = 256

Batches = list[tuple[Tensor, Tensor]]


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Stage(nn.Module):
    """Halves the image, then applies a residual block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = _convolution(inputs, outputs, stride=2)
        self.first = _convolution(outputs, outputs)
        self.second = _convolution(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.down(x))
        return F.relu(x + self.second(F.relu(self.first(x))))


class DigitsNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stages = nn.Sequential(Stage(1, width), Stage(width, 2 * width), Stage(2 * width, 4 * width))
        self.classifier = nn.Linear(4 * width, 10)

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier(F.adaptive_avg_pool2d(self.stages(image), 1).flatten(1))


def digits() -> tuple[Batches, Batches]:
    """Batches for training, and others for testing."""
    source = require("sklearn.datasets", "demo").load_digits()
    order = torch.randperm(len(source.target))
    images = torch.tensor(source.images, dtype=torch.float32)[order, None] / 16
    images = F.interpolate(images, size=SIDE, mode="bilinear")
    labels = torch.tensor(source.target, dtype=torch.long)[order]
    training, test = (
        list(zip(images[part].split(_BATCH), labels[part].split(_BATCH), strict=True))
        for part in (slice(_TEST_SAMPLES, None), slice(_TEST_SAMPLES))
    )
    return training, test


def train(model: nn.Module, batches: Batches) -> None:
    steps = [batches[index] for _ in range(EPOCHS) for index in torch.randperm(len(batches)).tolist()]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=len(steps))
    for images, labels in track(steps, "Training a small network on handwritten digits"):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels, label_smoothing=0.05).backward()
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()
    model.eval()


def run(out: Path | None) -> Answer:
    if out is not None:
        with output_in(out, "onnx", may_miss=True):  # refused now, if it is to be
            pass
    torch.manual_seed(0)
    training, test = digits()
    model = DigitsNet(WIDTH)
    train(model, training)
    return compress.run(
        model,
        out,
        data=training,
        eval_data=test,
        samples=_CALIBRATION_SAMPLES,
        max_drop=1,
        time_limit=SECONDS,
    )
