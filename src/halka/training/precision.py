"""Faster steps: products in bfloat16, which some CPUs do three times as fast, and channels last."""

import math
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch import Tensor, nn

from halka.calibration import Batch, run_checked
from halka.calibration.batches import first_tensor
from halka.calibration.probe import answers, output_error
from halka.decoders.precision import has_bfloat16
from halka.errors import HalkaError

_CLEARLY_FASTER, _EMULATED = 1.3, 4  # ratios of times
_HARMLESS_ERROR = 0.04


def computing_in(precision: str, model: nn.Module) -> AbstractContextManager[object]:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(first_tensor(model).device.type, getattr(torch, precision))


def gains_from_bfloat16(model: nn.Module, batch: Batch, retrains: bool = False) -> bool:
    """Whether it runs so on this machine, with like answers, and faster.

    A network that `retrains` gains in its backward pass, which is not timed, so the CPU's instructions tell.
    """
    seconds, found = dict.fromkeys(("float32", "bfloat16"), math.inf), {}
    for precision in [*seconds] * 2:  # the first call warms up
        started = time.perf_counter()
        try:
            with computing_in(precision, model):
                found[precision] = answers(run_checked(model, batch, 1), batch)
        except HalkaError:
            return False
        seconds[precision] = min(seconds[precision], time.perf_counter() - started)
        if _EMULATED * seconds["float32"] < seconds["bfloat16"] < math.inf:
            return False
    alike = output_error(found["bfloat16"], found["float32"]) < _HARMLESS_ERROR
    if retrains and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return alike and has_bfloat16(first_tensor(model).device)
    return alike and seconds["float32"] > _CLEARLY_FASTER * seconds["bfloat16"]


def channels_last(model: nn.Module, batch: Batch) -> ExitStack:
    """Narrow convolutions train a third faster so. A model that flattens by `view` cannot have it."""

    def rearranged(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (
            tuple(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in args[:1]) + args[1:]
        )

    hooks = ExitStack()
    for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
        hooks.enter_context(conv.register_forward_pre_hook(rearranged))
    try:
        run_checked(model, batch, 1)
    except HalkaError:
        hooks.close()
    return hooks
