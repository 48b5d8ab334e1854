"""Checking a written file against the model that it stands for."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from halka.errors import ExportError
from halka.graph import call, map_tensors, named_outputs
from halka.graph.calls import Inputs
from halka.layers import ActivationQuantizer

_FLOAT_TOLERANCE = 2e-3
# Float rounding tips a few activations to the next code, and each tips more in the next layer. So two
# correct runs may differ by as much as two independent roundings of all the activations.
_ROUNDINGS = 2.5


def verify(
    runtime: str, runner: Callable[[Inputs], dict[str, Tensor]], model: nn.Module, calls: Iterable[Inputs]
) -> float:
    """The largest relative difference between an output of the file and of the model. Raises ExportError."""
    quantizers = [module for module in model.modules() if isinstance(module, ActivationQuantizer)]
    sums: dict[str, Tensor] = {}  # squares of: the file's error, the activations' rounding, the output
    for inputs in calls:
        expected, found = outputs_of(model, inputs), list(runner(inputs).values())
        unrounded = outputs_of(model, inputs, bypass=quantizers) if quantizers else expected
        for (name, exact), ours in zip(expected.items(), found, strict=True):
            if ours.shape != exact.shape:
                raise ExportError(
                    f"The file's '{name}' is {list(ours.shape)}, the model's {list(exact.shape)}."
                )
            other = unrounded[name] if unrounded[name].shape == exact.shape else exact
            finite = exact.isfinite()
            if exact.numel() and exact.isnan().all():
                raise ExportError(
                    f"The model's '{name}' is all NaN on the example, so the file cannot be checked."
                )
            ours, other, exact = (x[finite].double() for x in (ours, other, exact))
            squares = torch.stack([x.square().sum() for x in (ours - exact, other - exact, exact)])
            sums[name] = sums.get(name, 0) + squares
    return max(
        (judge(runtime, name, *squares.sqrt().tolist()) for name, squares in sums.items()), default=0.0
    )


def judge(runtime: str, name: str, error: float, rounding: float, size: float) -> float:
    """The relative error, if rounding explains it. The arguments are norms."""
    allowed = _FLOAT_TOLERANCE * size + _ROUNDINGS * (rounding if math.isfinite(rounding) else 0) + 1e-6
    if not error <= allowed:
        raise ExportError(
            f"In {runtime}, '{name}' differs from the model's by {error / max(size, 1e-30):.2%}, "
            f"where rounding explains {allowed / max(size, 1e-30):.2%}."
        )
    return error / size if size else 0.0


def outputs_of(model: nn.Module, inputs: Inputs, bypass: Iterable[nn.Module] = ()) -> dict[str, Tensor]:
    hooks = [module.register_forward_hook(lambda _, args, output: args[0]) for module in bypass]
    try:
        with torch.no_grad():
            return named_outputs(call(model, map_tensors(inputs, lambda _, x: x.clone())))
    finally:
        for hook in hooks:
            hook.remove()
