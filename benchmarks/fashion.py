"""A small residual CNN on Fashion-MNIST, in float and as Brevitas builds it."""

import gzip
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from data_sets import FASHION
from torch import Tensor, nn

BATCH = 64
_WIDTHS = (16, 32, 64)


def read(part: str) -> tuple[Tensor, Tensor]:
    """`part` is "train" or "t10k". The pixels are from 0 to 1."""
    images, labels = (
        torch.from_numpy(np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header).copy())
        for file, header in (
            (FASHION / f"{part}-images-idx3-ubyte.gz", 16),
            (FASHION / f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.view(-1, 1, 28, 28) / 255, labels.long()


class FloatParts:
    def conv(self, inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        return nn.Linear(inputs, outputs)

    def activation(self, relu: bool) -> nn.Module:
        return nn.ReLU() if relu else nn.Identity()

    def signed(self) -> nn.Module:
        return nn.Identity()


class BrevitasParts(FloatParts):
    """Rounds the image, each ReLU, both sides of each sum, and the head's input."""

    def __init__(self, weight_bits: int, activation_bits: int) -> None:
        import brevitas.nn
        from brevitas.quant import Int8WeightPerChannelFloatMSE

        self._nn, self._bits = brevitas.nn, activation_bits
        self._weights = {
            "weight_quant": Int8WeightPerChannelFloatMSE,
            "weight_bit_width": weight_bits,
            "weight_scaling_impl_type": "parameter_from_stats",
        }

    def conv(self, inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
        return self._nn.QuantConv2d(inputs, outputs, size, stride, size // 2, bias=False, **self._weights)

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        return self._nn.QuantLinear(inputs, outputs, bias=True, **self._weights)

    def activation(self, relu: bool) -> nn.Module:
        return self._nn.QuantReLU(bit_width=self._bits)

    def signed(self) -> nn.Module:
        return self._nn.QuantIdentity(bit_width=self._bits)


class Block(nn.Module):
    def __init__(self, parts: FloatParts, inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(parts.conv(inputs, outputs, 3, 2), nn.BatchNorm2d(outputs), parts.activation(relu=True)),
            *(parts.conv(outputs, outputs, 3, 1), nn.BatchNorm2d(outputs), parts.signed()),
        )
        self.bypass = nn.Sequential(
            parts.conv(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs), parts.signed()
        )
        self.activation = parts.activation(relu=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.branch(x) + self.bypass(x))


def network(parts: FloatParts) -> nn.Module:
    first, second, third = _WIDTHS
    return nn.Sequential(
        parts.activation(relu=False),
        *(parts.conv(1, first, 3, 1), nn.BatchNorm2d(first), parts.activation(relu=True)),
        *(Block(parts, first, second), Block(parts, second, third)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), parts.activation(relu=False), parts.linear(third, 10)),
    )


def brevitas_network(trained: nn.Module, weight_bits: int, activation_bits: int) -> nn.Module:
    import brevitas.config

    brevitas.config.IGNORE_MISSING_KEYS = True
    model = network(BrevitasParts(weight_bits, activation_bits))
    model.load_state_dict(trained.state_dict())
    return model


def fit(
    model: nn.Module, images: Tensor, labels: Tensor, steps: int, lr: float, teacher: nn.Module | None = None
) -> nn.Module:
    """Adam on a one-cycle schedule. With a teacher, its KL at temperature 2 is added, as halka adds it."""
    optimizer = torch.optim.Adam(model.train().parameters(), lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps, pct_start=0.1)
    for rows in islice(_shuffled(len(images)), steps):
        logits = model(images[rows])
        loss = F.cross_entropy(logits, labels[rows])
        if teacher is not None:
            with torch.no_grad():
                wanted = (teacher(images[rows]) / 2).softmax(1)
            loss = loss + 4 * F.kl_div((logits / 2).log_softmax(1), wanted, reduction="batchmean")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def _shuffled(count: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count).split(BATCH)


@torch.no_grad()
def accuracy(predict: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> float:
    answers = torch.cat([predict(batch).argmax(1) for batch in images.split(250)])
    return 100 * float((answers == labels).double().mean())
