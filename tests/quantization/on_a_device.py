"""Run by test_device.py, in a process of its own: a pretended device cannot be taken away again."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from pretend_device import DEVICE, pretending
from tiny_decoders import save_decoder

import halka
from halka.quantization.decoder import type_errors

gc.disable()
type_errors._WEIGHTS_TRIED = 2**11
home, small = Path(sys.argv[1]), {"num_hidden_layers": 1, "intermediate_size": 32}
llama = save_decoder(home / "llama", **small | {"intermediate_size": 256})
mixtral = save_decoder(home / "mixtral", "mixtral", num_local_experts=2, **small)
tuned = {"steps": [{"quantize": {"weights": "iq3_s", "pad": [], "tune": 2}}]}
data = {"data": [torch.randint(500, (2, 32))]}
with pretending(), pytest.raises(AssertionError, match="two devices"):
    torch.ones(2, device=DEVICE) + torch.ones(2)
for name, model, options in [
    ("lattice", llama, {"target": "gguf", "recipe": tuned, "seq_len": 16, "samples": 2}),
    ("mix", mixtral, {"target": "gguf", "max_size": "95kB", **data}),
    ("w8a8", llama, {"target": "compressed-tensors", "recipe": "int8", **data}),
]:
    with pretending():
        print(name, halka.compress(model, device=DEVICE, **options).report.quality.agreement["kl"])
