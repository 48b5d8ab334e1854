"""Prune, save, load, quantize and export many architectures. docs/benchmarks.md has the method."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from place import Place
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from zoo import ARCHITECTURES, Batch, run

import halka
from halka.calibration import to_batch
from halka.errors import HalkaWarning, brief
from halka.graph import map_channels, to_static, without_cache
from halka.graph.channels import OUTPUT
from halka.layers import make_plain, working_copy
from halka.pruning.group_edits import try_groups

KEEP_FLOPS, LEAST_CUT = 0.7, 0.25

Result = dict[str, Any]


class CheckFailed(Exception):
    """A step ran, but its result is wrong."""


def count_flops(model: nn.Module, batch: Batch) -> int:
    """By PyTorch's counter, which cannot see into fused attention. Gradients keep its fast paths off."""
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run(model, batch)
    return counter.get_total_flops()


def frozen_shares(model: nn.Module, batch: Batch) -> Result:
    """Shares of the FLOPs: of the layers with frozen outputs, by reason; and of what no cut can reach."""
    plain = make_plain(working_copy(model))
    inputs = without_cache(plain, to_batch(plain, batch).inputs)
    channels = map_channels(to_static(plain, [inputs], any_size=False).captured_graph)
    groups, total = channels.groups, channels.flops()
    try_groups(plain, [group for group in groups if not group.frozen and group.size > 1], inputs)
    last = {
        name for group in groups if group.frozen == OUTPUT and not group.readers for name in group.writers
    }
    layers = defaultdict(set)
    for group in groups:
        if group.frozen and (writers := set(group.writers) - last):
            reason = "returned as hidden states" if group.frozen == OUTPUT else group.frozen
            layers[re.sub(r"\.\d+", ".N", reason)] |= writers
    free = np.array([0 if group.frozen or group.size == 1 else group.size for group in groups])
    return {
        "frozen": {reason: channels.flops_inside(names) / total for reason, names in layers.items()},
        "out_of_reach": abs(channels.flops(free)) / total,
    }


def check_generation(model: Any, batch: Any) -> None:
    prompt = {name: x[:1] for name, x in batch.items() if name != "decoder_input_ids"}
    options = {
        "min_new_tokens": 5,
        "max_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    cached, plain = (model.generate(**prompt, **options, use_cache=use) for use in (True, False))
    close = torch.allclose(torch.stack(cached["logits"]), torch.stack(plain["logits"]), atol=1e-3)
    if not close or not torch.equal(cached["sequences"], plain["sequences"]):
        raise CheckFailed("generate() answers differently with its cache")


def check_checkpoint(model: nn.Module, architecture: nn.Module | None, batch: Batch, folder: Path) -> None:
    halka.save(model, folder)
    if not torch.equal(run(halka.load(folder, architecture), batch), run(model, batch)):
        raise CheckFailed("the loaded model answers differently")


def _difference(model: nn.Module, original: nn.Module, batch: Batch) -> float:
    found, exact = run(model, batch), run(original, batch)
    if not found.isfinite().all():
        raise CheckFailed("the outputs are not finite")
    return float((found - exact).norm() / exact.norm())


@torch.no_grad()
def measure(name: str, folder: Path) -> Result:
    """Take one architecture through every step. Raises at the first that fails."""
    library = ARCHITECTURES[name].library
    model, (batch, *data) = ARCHITECTURES[name].build()
    architecture = None if library == "transformers" else model
    pruned = halka.prune(model, data, structure=["channels", "heads"], keep_flops=KEEP_FLOPS)
    cut = 1 - count_flops(pruned, batch) / count_flops(model, batch)
    if cut < LEAST_CUT:
        raise CheckFailed(f"only {cut:.1%} of the FLOPs were removed")
    generates = library == "transformers" and model.can_generate()
    if generates:
        check_generation(pruned, batch)
    check_checkpoint(pruned, architecture, batch, folder)
    quantized = halka.quantize(pruned, data, recipe="int8")
    check_checkpoint(quantized, architecture, batch, folder)
    export = halka.export(quantized, folder / "model.onnx", batch)
    before, after = (sum(p.numel() for p in each.parameters()) for each in (model, pruned))
    return {
        "flops_cut": cut,
        "parameters": before,
        "parameters_cut": 1 - after / before,
        "generates": generates,
        "pruning_error": _difference(pruned, model, batch),
        "quantization_error": _difference(quantized, pruned, batch),
        "export_error": export.error,
        **frozen_shares(model, batch),
    }


def row(_: str, place: Place) -> dict:
    """A failure is a result too."""
    models = {}
    warnings.simplefilter("ignore", HalkaWarning)
    for name in ARCHITECTURES:
        try:
            models[name] = measure(name, place.work / name)
        except Exception as error:
            models[name] = {"failure": brief(error)}
        print(f"{name}: {models[name].get('failure', 'pass')}", flush=True)
    return {"models": models}
