import subprocess
import sys

import pytest

SCRIPT = """
import re, torch, halka
from torch import nn
model = nn.Sequential(nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 8))
for count in (48, 144):  # the allocator has settled by the first
    data = (torch.randn(8, 128 + index % 3, 512) for index in range(count))
    halka.quantize(model, data, activations="static", samples=10**6)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_does_not_grow_with_the_batches():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    few, many = (int(kilobytes) / 1024 for kilobytes in output.stdout.split())
    assert many - few < 40  # the 96 more batches are 200 MB
