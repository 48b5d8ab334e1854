"""MLPerf Tiny's DS-CNN and ResNet-8, their data, and how they are trained. Both pad as Keras does."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import fashion
import numpy as np
import torch
import torch.nn.functional as F
from scipy import fft, signal
from torch import Tensor, nn

from halka.decoders.precision import has_bfloat16

_BATCH, _RATE, _DECAY = 64, 6e-3, 0.05


def _unit(inputs: int, outputs: int, *shape: object, **more: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, *shape, **more), nn.BatchNorm2d(outputs))


def _head(width: int, window: tuple[int, int] | None = None) -> list[nn.Module]:
    pool = nn.AvgPool2d(window) if window else nn.AdaptiveAvgPool2d(1)
    return [pool, nn.Flatten(), nn.Linear(width, 10), nn.Softmax(1)]


def ds_cnn(share: float = 1) -> nn.Sequential:
    width = round(64 * share)
    layers = [nn.ZeroPad2d((1, 1, 4, 5)), _unit(1, width, (10, 4), 2), nn.ReLU()]
    for _ in range(4):
        layers += [
            _unit(width, width, 3, padding=1, groups=width),
            nn.ReLU(),
            _unit(width, width, 1),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, *_head(width, (25, 5)))


class _Stack(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        pad = nn.ZeroPad2d(1 if stride == 1 else (0, 1, 0, 1))
        self.first = nn.Sequential(pad, _unit(inputs, outputs, 3, stride))
        self.second = _unit(outputs, outputs, 3, padding=1)
        self.bypass = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.bypass(x)).relu()


def resnet8(share: float = 1) -> nn.Sequential:
    a, b, c = (round(width * share) for width in (16, 32, 64))
    stacks = _Stack(a, a, 1), _Stack(a, b, 2), _Stack(b, c, 2)
    return nn.Sequential(_unit(1, a, 3, padding=1), nn.ReLU(), *stacks, *_head(c))


def spoken_digits(data: Path, part: str) -> tuple[Tensor, Tensor]:
    """MLPerf Tiny's features: 10 MFCCs of 40 bands, in 49 windows of 30 ms."""
    stored = np.load(data / "spoken-digits" / f"{part}.npz")
    waves = stored["x"] / np.abs(stored["x"].astype(np.float32)).max(1, keepdims=True)
    frames = np.lib.stride_tricks.sliding_window_view(waves, 240, 1)[:, ::160] * signal.get_window(
        "hann", 240
    )
    mels = np.log1p(fft.rfftfreq(256, 1 / 8000) / 700)
    edges = np.linspace(np.log1p(20 / 700), mels[-1], 42)
    bands = np.stack([np.interp(mels, edges[at : at + 3], [0, 1, 0]) for at in range(40)], 1)
    features = fft.dct(np.log(np.abs(fft.rfft(frames, 256)) @ bands + 1e-3), norm="ortho")[..., :10]
    return torch.tensor(features, dtype=torch.float32)[:, None], torch.tensor(stored["y"]).long()


def _shifted_in_time(x: Tensor) -> Tensor:
    return torch.cat([part.roll(int(torch.randint(-5, 6, ())), 2) for part in x.chunk(4)])


def _shifted_and_flipped(x: Tensor) -> Tensor:
    def moved(part: Tensor) -> Tensor:
        down, right, flip = torch.randint(-1, 2, (2,)).tolist() + torch.randint(2, (1,)).tolist()
        return F.pad(part.flip(3) if flip else part, (right, -right, down, -down))

    return torch.cat(list(map(moved, x.chunk(4))))


class Case(NamedTuple):
    """`held` of the training samples are kept for `--eval`, and the original trains for `seconds`."""

    network: Callable[..., nn.Sequential]
    read: Callable[[Path, str], tuple[Tensor, Tensor]]
    augment: Callable[[Tensor], Tensor]
    held: int
    seconds: float


CASES = {
    "ds-cnn": Case(ds_cnn, spoken_digits, _shifted_in_time, 300, 120),
    "resnet-8": Case(
        resnet8,
        lambda _, part: fashion.read(part.replace("test", "t10k")),
        _shifted_and_flipped,
        1000,
        600,
    ),
}


def fit(model: nn.Sequential, case: Case, x: Tensor, y: Tensor, seconds: float) -> None:
    """AdamW, with a warm-up and then a linear decay over the time. In bfloat16 where the CPU has it."""
    half = has_bfloat16(x.device)
    model.train().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=_DECAY, fused=True)
    started, logits = time.monotonic(), model[:-1]
    while (done := (time.monotonic() - started) / seconds) < 1:
        rows = torch.randint(len(x), (_BATCH,))
        optimizer.param_groups[0]["lr"] = _RATE * min(20 * done, 1 - done)
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=half):
            scores = logits(case.augment(x[rows]))
        F.cross_entropy(scores.float(), y[rows], label_smoothing=0.05).backward()
        optimizer.step()
    model.eval().to(memory_format=torch.contiguous_format)
