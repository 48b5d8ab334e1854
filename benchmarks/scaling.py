"""How time grows with a model's depth, and memory with its size. docs/benchmarks.md has the method."""

import tempfile
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from place import Place
from torch import nn

import halka

DEPTHS = 10, 100
LARGE_LAYERS, LARGE_WIDTH = 33, 4096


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


def depth_ratios() -> dict:
    found = {}
    for build in (mlp, cnn):
        for name, operation in OPERATIONS.items():
            seconds(build, operation, 6)  # imports and compiles
            few, many = (seconds(build, operation, depth) for depth in DEPTHS)
            found.setdefault(build.__name__.upper(), {})[name] = many / few
    return {"ratios": found}


def _watch(samples: list[int]) -> None:
    """The resident bytes of this process and of all that it started."""
    own = psutil.Process()
    while True:
        with suppress(psutil.NoSuchProcess):
            samples.append(sum(each.memory_info().rss for each in (own, *own.children(recursive=True))))
        time.sleep(0.05)


def peak_memory() -> dict:
    threading.Thread(target=_watch, args=(samples := [],), daemon=True).start()
    layers = (x for _ in range(LARGE_LAYERS) for x in (nn.Linear(LARGE_WIDTH, LARGE_WIDTH), nn.ReLU()))
    model = nn.Sequential(*layers).eval()
    halka.compress(model, [torch.randn(32, LARGE_WIDTH) for _ in range(5)], recipe="int8")
    return {"bytes": sum(x.nbytes for x in model.parameters()), "peak_bytes": max(samples)}


def row(name: str, place: Place) -> dict:
    warnings.simplefilter("ignore")
    return depth_ratios() if name == "depth" else peak_memory()
