"""The architectures and functions that files in tests/fixtures were saved from. They must never change."""

import math

import torch
import transformers
from torch import nn


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.attention = nn.Embedding(10, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.recurrent, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 10)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        return self.head(self.recurrent(self.attention(x, x, x)[0])[0])


class Branch(nn.Module):
    """Answers in a tuple, as transformers' blocks do."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(self.up(x).relu()), None


class Residual(nn.Module):
    """Its branches can be removed, and the neurons before its softmax cannot be cut."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.first, self.second = Branch(), Branch()
        self.gate, self.head = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        x = self.attention(x, x, x)[0]
        x = x + self.first(x)[0]
        x = x + self.second(x)[0]
        return self.head(self.gate(x).softmax(-1))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU())

    def forward(self, image, factor=1):
        return factor * self.body(image)


def compiled():
    model = Scaled()
    model.body = torch.compile(model.body, backend="eager")
    return model


def hooked():
    model = Scaled()
    model.body[1].register_forward_hook(lambda module, args, output: output + output)
    return model


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3)
        self.register_buffer("factor", torch.rand(4, 1, 1) + 0.5)
        self.register_buffer("offset", torch.rand(4, 1, 1))

    def forward(self, image):
        return self.second((self.first(image) * self.factor + self.offset).relu())


def wide_convolution():
    return nn.Sequential(nn.Conv1d(16, 256, 4, bias=False))


def table():
    return nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 4))


class OwnMaskedLM(transformers.BertForMaskedLM):
    """A class that transformers does not have."""


class GreyLevels(nn.Module):
    """Has a convolution of one channel, and a table."""

    def __init__(self):
        super().__init__()
        self.levels, self.conv = nn.Embedding(256, 1), nn.Conv2d(1, 3, 4)

    def forward(self, levels):
        return self.conv(self.levels(levels)[..., 0]).flatten(1)


def with_preprocessing():
    def preprocess(image):
        return torch.tensor(list(image.convert("L").resize((4, 4), 0).tobytes())).view(1, 4, 4)

    return GreyLevels(), preprocess


def pattern(*shape, start=0):
    """The same bits on every machine, since a training state knows its model and data by their hashes."""
    return ((torch.arange(math.prod(shape)) + start) ** 2 % 61 - 30).view(shape) / 64


def patterned(middle):
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 2)).eval()
    for start, parameter in enumerate(model.parameters()):
        parameter.data = pattern(*parameter.shape, start=start)
    return model
