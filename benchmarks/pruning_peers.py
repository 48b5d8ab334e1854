"""Torch-Pruning and torch.nn.utils.prune, each making the cut that halka is asked for."""

import copy
import time
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from pruning_cases import Cut, PruningCase
from torch import Tensor, nn
from torch.nn.utils import prune

from halka.calibration import Batch, count_flops, iter_batches, to_batch
from halka.calibration.calling import module_predictor
from halka.tasks import Task

_BISECTIONS = 7
_PROBE_SAMPLES = 16
_ROUND_TO = 8


def cut_with_torch_pruning(
    task: Task, case: PruningCase, cut: Cut, calibration: Iterable
) -> tuple[nn.Module, dict]:
    """The better of its even and its global cut, by KL divergence on a few calibration samples."""
    example = to_batch(task.model, task.example(1, 16))
    cuts = [_fit_ratio(task.model, example, case, cut.keep_flops, globally) for globally in (False, True)]
    probe = []
    for batch in iter_batches(task.model, calibration):
        probe.append(batch)
        if sum(each.size for each in probe) >= _PROBE_SAMPLES:
            break
    exact = _log_probabilities(task.model, probe)
    return min(cuts, key=lambda found: -float((exact.exp() * _log_probabilities(found[0], probe)).sum()))


def _log_probabilities(model: nn.Module, batches: list[Batch]) -> Tensor:
    outputs = map(module_predictor(model), batches)
    return torch.cat([next(iter(each.values())) for each in outputs]).log_softmax(1)


def _fit_ratio(
    original: nn.Module, example: Batch, case: PruningCase, keep_flops: float, globally: bool
) -> tuple[nn.Module, dict]:
    """It takes a share of the channels, not of the FLOPs. Find the deepest cut that keeps `keep_flops`."""
    budget, low, high, best = keep_flops * total_flops(original, example), 0.0, 1.0, None
    for _ in range(_BISECTIONS):
        ratio, model = (low + high) / 2, copy.deepcopy(original)
        started = time.perf_counter()
        _cut_by_magnitude(model, example, case, ratio, globally)
        seconds = time.perf_counter() - started
        flops = total_flops(model, example)
        low, high = (ratio, high) if flops >= budget else (low, ratio)
        # A layer that would lose everything is left whole, so a higher ratio may keep more.
        miss = (flops < budget, abs(flops - budget))
        if best is None or miss < best[0]:
            best = miss, model, {"seconds": seconds, "spread": "global" if globally else "even"}
    return best[1:]


def _cut_by_magnitude(
    model: nn.Module, example: Batch, case: PruningCase, ratio: float, globally: bool
) -> None:
    import torch_pruning

    layers = weighted_layers(model)
    inner, attention = (
        [layer for name, layer in layers.items() if any(fnmatchcase(name, glob) for glob in globs)]
        for globs in (case.inner, case.attention)
    )
    with torch.enable_grad():  # it traces the autograd graph
        pruner = torch_pruning.pruner.BasePruner(
            model.requires_grad_(),
            dict(example.tensors),
            torch_pruning.importance.GroupMagnitudeImportance(p=2),
            global_pruning=globally,
            pruning_ratio=ratio,
            ignored_layers=[layer for layer in layers.values() if layer not in inner + attention],
            round_to=_ROUND_TO,
            num_heads=dict.fromkeys(attention, model.config.num_attention_heads) if attention else {},
            prune_num_heads=True,
            prune_head_dims=False,
            head_pruning_ratio=ratio,
            in_channel_groups={},  # its defaults are shared between calls
            out_channel_groups={},
        )
    pruner.step()


def mask_with_torch(original: nn.Module, cut: Cut) -> tuple[nn.Module, dict]:
    """Global magnitude, or the largest N of each M inputs. The masks are folded into the weights."""
    model = copy.deepcopy(original)
    layers = list(weighted_layers(model, cut.layers).values())
    started = time.perf_counter()
    if cut.amount:
        weights = [(layer, "weight") for layer in layers]
        prune.global_unstructured(weights, prune.L1Unstructured, amount=cut.amount)
    else:
        keep, width = map(int, cut.structure[0].split(":"))
        layers = [layer for layer in layers if layer.weight.shape[1] % width == 0]
        for layer in layers:
            prune.custom_from_mask(layer, "weight", _largest(layer.weight.detach(), keep, width))
    for layer in layers:
        prune.remove(layer, "weight")
    return model, {"seconds": time.perf_counter() - started}


def _largest(weight: Tensor, keep: int, width: int) -> Tensor:
    runs = weight.abs().unflatten(1, (-1, width))
    return torch.zeros_like(runs).scatter(2, runs.topk(keep, dim=2).indices, 1.0).flatten(1, 2)


def weighted_layers(model: nn.Module, within: tuple[str, ...] | None = None) -> dict[str, nn.Module]:
    """The linear layers and convolutions, compressed or not, of the model or of the modules named."""
    return {
        name: module
        for name, module in model.named_modules()
        if issubclass(getattr(module, "original_class", type(module)), nn.Linear | nn.Conv2d)
        and (within is None or any(f"{name}.".startswith(f"{parent}.") for parent in within))
    }


@torch.no_grad()
def total_flops(model: nn.Module, example: Batch) -> int:
    return sum(count_flops(model, example).values())
