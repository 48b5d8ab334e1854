"""How much the model's output depends on each layer's outputs and inputs, by gradients. No labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration.data import CalibrationData
from halka.calibration.observe import without_padding
from halka.calibration.probe import answers
from halka.progress import track


@dataclass
class Sensitivity:
    outputs: Any = 0  # [outputs]: the summed square of the gradient
    taylor: Any = 0  # [input channels]: the summed square, over samples, of input × gradient
    tokens: dict[int, Tensor] = field(default_factory=dict)  # by batch: each real token's squared gradient


def measure_sensitivity(
    model: nn.Module,
    batches: CalibrationData,
    numbers: Sequence[int],
    layers: Mapping[str, nn.Module],
    centred: bool,
) -> dict[str, Sensitivity]:
    """Backpropagate a random direction of the output, whose square is on average the squared error."""
    found: dict[str, Sensitivity] = defaultdict(Sensitivity)
    anchor = torch.zeros((), requires_grad=True)

    def on_output(name: str, linear: bool, number: int, mask: Tensor | None, gradient: Tensor) -> None:
        rows = without_padding(gradient, mask) if linear else gradient.movedim(1, -1)
        squares = rows.reshape(-1, rows.shape[-1]).float().square()
        found[name].outputs += squares.sum(0)
        if linear and gradient.ndim > 2:
            found[name].tokens[number] = squares.sum(1)

    def on_input(name: str, linear: bool, x: Tensor, gradient: Tensor) -> None:
        effect = (x * gradient).float() if linear else (x * gradient).float().movedim(1, -1)
        found[name].taylor += effect.reshape(len(effect), -1, effect.shape[-1]).sum(1).square().sum(0)

    def before(name: str, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if not args or not torch.is_grad_enabled():
            return None
        x = args[0] + anchor  # a tensor of this layer's own, so that the gradient is this layer's alone
        x.register_hook(partial(on_input, name, isinstance(module, nn.Linear), x.detach()))
        return (x, *args[1:])

    def after(name: str, module: nn.Module, args: Any, y: Tensor) -> None:
        if y.requires_grad:
            y.register_hook(partial(on_output, name, isinstance(module, nn.Linear), number, batch.mask))

    with ExitStack() as stack, torch.enable_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            stack.callback(parameter.requires_grad_(False).requires_grad_)
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(before, name)))
            stack.enter_context(layer.register_forward_hook(partial(after, name)))
        for number in track(numbers, "Measuring sensitivity"):
            batch = batches[number]
            outputs = [y for y in answers(batch.run(model), batch, centred) if y.requires_grad]
            if outputs:
                directions = [torch.randint_like(y, 2) * 2 - 1 for y in outputs]
                torch.autograd.grad(outputs, anchor, directions, allow_unused=True)
    return dict(found)
