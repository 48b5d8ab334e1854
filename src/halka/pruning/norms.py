"""Estimating BatchNorm's statistics again after pruning."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import CalibrationData, Probe, run_checked
from halka.progress import track

_MOST_SAMPLES = 128


def reestimate_norms(
    model: nn.Module, batches: CalibrationData, probe: Probe, skipped: Collection[str]
) -> bool:
    """Replace the running statistics by the data's, if that brings the output nearer to the original's."""
    norms: list[Any] = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and module.running_mean is not None
        and name not in skipped
    ]
    if not norms:
        return False
    before, saved = probe.error(model), [(norm.running_mean, norm.running_var) for norm in norms]
    sums: dict[nn.Module, Any] = {}

    def update(norm: Any, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        """Each norm uses the statistics so far, so that the next one sees what it will see in the end."""
        x = args[0].float().transpose(0, 1).flatten(1)
        sums[norm] = (
            sums.get(norm, 0)
            + torch.stack([torch.full_like(x[:, 0], x.shape[1]), x.sum(1), x.square().sum(1)]).double()
        )
        count, total, squares = sums[norm]
        norm.running_mean = (total / count).to(norm.running_mean)
        norm.running_var = (squares / count - (total / count).square()).clamp(min=0).to(norm.running_var)

    hooks = [norm.register_forward_pre_hook(partial(update, norm)) for norm in norms]
    try:
        wanted = torch.randperm(len(batches))[: -(-_MOST_SAMPLES // batches[0].size)].tolist()
        for number in track(wanted, "Estimating BatchNorm statistics"):
            run_checked(model, batches[number], number + 1)
    finally:
        for hook in hooks:
            hook.remove()
    helps = probe.error(model) < before
    for norm, statistics in zip(norms, saved, strict=True) if not helps else ():
        norm.running_mean, norm.running_var = statistics
    return helps
