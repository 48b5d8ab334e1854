"""How time grows with depth: each operation on a model of 100 layers, against one of 10.

python benchmarks/depth.py [MODEL-OPERATION ...]
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import halka

DEPTHS = 10, 100


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mlp(depth):
    blocks = (Residual(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)) for _ in range(depth // 2))
    return nn.Sequential(*blocks), (16, 64)


def cnn(depth):
    def block():
        convolutions = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 16, 3, padding=1)
        return Residual(convolutions[0], nn.BatchNorm2d(32), nn.ReLU(), convolutions[1])

    return nn.Sequential(*(block() for _ in range(depth // 2))), (16, 16, 8, 8)


def export(model, data):
    small = halka.quantize(model, data, activations="static")
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        halka.export(small, Path(folder, "model.onnx"), data[0])
    return time.process_time() - started


OPERATIONS = {
    "quantize": lambda model, data: halka.quantize(model, data, activations="static"),
    "channels": lambda model, data: halka.prune(model, data, structure="channels", amount=0.5),
    "flops": lambda model, data: halka.prune(model, data, keep_flops=0.5),
    "weights": lambda model, data: halka.prune(model, data, structure="weights", amount=0.5),
    "layers": lambda model, data: halka.prune(model, data, structure="layers", amount=0.2),
    "export": export,
}


def seconds(build, operation, depth):
    torch.manual_seed(0)
    model, shape = build(depth)
    data, started = [torch.randn(shape) for _ in range(8)], time.process_time()
    own = operation(model.eval(), data)
    return own if isinstance(own, float) else time.process_time() - started


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for build in (mlp, cnn):
        for name, operation in OPERATIONS.items():
            if (case := f"{build.__name__}-{name}") in sys.argv[1:] or len(sys.argv) == 1:
                seconds(build, operation, 6)  # imports and compiles
                few, many = (seconds(build, operation, depth) for depth in DEPTHS)
                print(f"{case}: {few:.2f} s, {many:.2f} s, {many / few:.1f}×", flush=True)
