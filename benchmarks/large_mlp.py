"""The peak memory of `compress` on an MLP of 2.2 GB, child processes included. For Linux.

python benchmarks/large_mlp.py [LAYERS]
"""

import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import halka

WIDTH = 4096


def resident(pid):
    """The bytes of a process and of all that it started."""
    with suppress(OSError, TypeError):
        own = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
        children = (
            x for file in Path(f"/proc/{pid}/task").glob("*/children") for x in file.read_text().split()
        )
        return own + sum(map(resident, children))
    return 0


def watch(samples):
    while True:
        samples.append(resident("self"))
        time.sleep(0.05)


if __name__ == "__main__":
    layers, samples = int(sys.argv[1]) if sys.argv[1:] else 33, []
    threading.Thread(target=watch, args=(samples,), daemon=True).start()
    model = nn.Sequential(*(x for _ in range(layers) for x in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))).eval()
    size, started = sum(x.nbytes for x in model.parameters()), time.monotonic()
    halka.compress(model, [torch.randn(32, WIDTH) for _ in range(5)], recipe="int8")
    seconds, peak = time.monotonic() - started, max(samples)
    print(f"model {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, {peak / size:.2f}×, {seconds:.0f} s")
