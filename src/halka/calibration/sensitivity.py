"""Sensitivity: what an error in each layer does to the model's output. It needs no labels.

One backward pass gives it for all layers at once. The pass starts from a random direction whose covariance
is the loss's Hessian, so a gradient's square is on average the loss that a unit error there adds.
Where there is no gradient, `Probe` measures a change by forward passes.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration.batches import Batch
from halka.calibration.data import CalibrationData
from halka.calibration.observe import without_padding
from halka.calibration.probe import answers
from halka.progress import track

Loss = Callable[[list[Tensor]], list[Tensor]]  # a model's outputs -> the direction to start from at each


def squared_error(outputs: list[Tensor]) -> list[Tensor]:
    return [torch.randint_like(y, 2) * 2 - 1 for y in outputs]


def fisher(generator: torch.Generator) -> Loss:
    """KL divergence from the predictions, to second order, for logits of [tokens, vocabulary]."""

    def direction(logits: Tensor) -> Tensor:
        p = logits.detach().softmax(1)
        noise = torch.randn(p.shape, generator=generator).to(p.device).mul_(p.sqrt())
        return noise.addcmul_(p, noise.sum(1, keepdim=True), value=-1)

    return lambda outputs: list(map(direction, outputs))


class BackwardPass:
    """Gives the gradients at the tensors that are watched, and computes none for weights."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._anchor = torch.zeros((), requires_grad=True)

    def watch(self, x: Tensor, observer: Callable[[Tensor], None]) -> Tensor:
        """A tensor to go on with in place of `x`. `observer` gets the gradient of its uses alone."""
        if not torch.is_grad_enabled():
            return x
        x = x + self._anchor
        x.register_hook(observer)
        return x

    def run(self, forward: Callable[[], Sequence[Tensor]], loss: Loss) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            if outputs := [y for y in forward() if y.requires_grad]:
                torch.autograd.grad(outputs, self._anchor, loss(outputs), allow_unused=True)

    def run_model(self, model: nn.Module, batch: Batch, loss: Loss, centred: bool) -> None:
        self.run(lambda: answers(batch.run(model), batch, centred), loss)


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
    """Of the squared error of the model's outputs, on the batches with these `numbers`."""
    found: dict[str, Sensitivity] = defaultdict(Sensitivity)
    backward = BackwardPass()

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
        if not args:
            return None
        observer = partial(on_input, name, isinstance(module, nn.Linear), args[0].detach())
        return (backward.watch(args[0], observer), *args[1:])

    def after(name: str, module: nn.Module, args: Any, y: Tensor) -> Tensor:
        return backward.watch(y, partial(on_output, name, isinstance(module, nn.Linear), number, batch.mask))

    with ExitStack() as stack:
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            stack.callback(parameter.requires_grad_(False).requires_grad_)
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(before, name)))
            stack.enter_context(layer.register_forward_hook(partial(after, name)))
        for number in track(numbers, "Measuring sensitivity"):
            batch = batches[number]
            backward.run_model(model, batch, squared_error, centred)
    return dict(found)
