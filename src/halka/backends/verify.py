"""Checking a written file against the model that it stands for."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from halka.errors import ExportError
from halka.graph import call, map_tensors, named_outputs, tensors_of
from halka.graph.calls import Inputs
from halka.layers.quantizer import activation_quantizers
from halka.lifting import OnnxModel

_FLOAT_TOLERANCE = 2e-3
# Float rounding tips a few activations to the next code, and each tips more in the next layer. So two
# correct runs may differ by as much as two independent roundings of all the activations.
_ROUNDINGS = 2.5


def verify(
    runtime: str,
    runner: Callable[[Inputs], dict[str, Tensor]],
    model: nn.Module,
    calls: Iterable[Inputs],
    tolerance: float = 0,
) -> float:
    """The largest relative difference between an output of the file and of the model. Raises ExportError.

    `tolerance` is a further relative error that the file's own arithmetic explains.
    """
    quantizers = activation_quantizers(model)
    # For each call of each output: its shapes, its values, and norms of the error, the rounding and itself.
    found_in: dict[str, list[tuple[str, int, list[float]]]] = defaultdict(list)
    for inputs in calls:
        expected, found = outputs_of(model, inputs), list(runner(inputs).values())
        found = found[: len(expected)] if isinstance(model, OnnxModel) else found  # the rest are watched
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
            norms = [float(x.norm()) for x in (ours - exact, other - exact, exact)]
            norms[1] += tolerance * norms[2] / _ROUNDINGS
            sizes = ", ".join(str(list(x.shape)) for x in tensors_of(inputs).values())
            found_in[name].append((sizes, max(len(exact), 1), norms))
    return max((_judge_calls(runtime, name, each) for name, each in found_in.items()), default=0.0)


def _judge_calls(runtime: str, name: str, calls: list[tuple[str, int, list[float]]]) -> float:
    """All together, and then each alone, so that right sizes cannot hide a wrong one."""
    error, rounding, size = (math.hypot(*(norms[part] for _, _, norms in calls)) for part in range(3))
    share = judge(runtime, name, error, rounding, size)
    # A call's few values may be small, or round well, by chance. So it is allowed the most that any has.
    rounding, size = (max(norms[part] / count**0.5 for _, count, norms in calls) for part in (1, 2))
    for sizes, count, norms in calls:
        by_chance = 1 + _ROUNDINGS / count**0.5
        judge(runtime, name, norms[0], by_chance * rounding * count**0.5, size * count**0.5, f" on {sizes}")
    return share


def judge(runtime: str, name: str, error: float, rounding: float, size: float, where: str = "") -> float:
    """The relative error, if rounding explains it. The arguments are norms."""
    allowed = _FLOAT_TOLERANCE * size + _ROUNDINGS * (rounding if math.isfinite(rounding) else 0) + 1e-6
    if not error <= allowed:
        raise ExportError(
            f"In {runtime}{where}, '{name}' differs from the model's by {error / max(size, 1e-30):.2%}, "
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
