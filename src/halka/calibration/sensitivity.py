"""Sensitivity: what an error in each layer does to the model's output. It needs no labels.

One backward pass gives it for all layers at once. The pass starts from a random direction whose covariance
is the loss's Hessian, so a gradient's square is on average the loss that a unit error there adds.
Where there is no gradient, `Probe` measures a change by forward passes.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration.batches import Batch
from halka.calibration.cache import ActivationCache
from halka.calibration.class_scores import are_scores, by_token, contenders, direction_under, variance_under
from halka.calibration.data import CalibrationData
from halka.calibration.observe import without_padding
from halka.calibration.probe import answers
from halka.memory import release_memory
from halka.progress import track

_DIRECTIONS = 3  # for each batch of a `LinearProbe`

Loss = Callable[[list[Tensor]], list[Tensor]]  # a model's outputs -> the direction to start from at each


def squared_error(outputs: list[Tensor]) -> list[Tensor]:
    return [torch.randint_like(y, 2) * 2 - 1 for y in outputs]


class RelativeError:
    """The loss in which each output counts alike, whatever its size and scale.

    With `classes`, it is that of `class_error`, if the scores are the only output.
    """

    def __init__(self, classes: bool = False) -> None:
        self._classes = classes
        self._units: dict[int, float] = {}
        self._moments: dict[int, Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))

    def __call__(self, outputs: list[Tensor]) -> list[Tensor]:
        if self._classes and len(outputs) == 1 and are_scores(scores := by_token(outputs[0])):
            p = contenders(scores)
            self._moments[0] += torch.tensor([1, 0, variance_under(p, scores)])
            return [direction_under(p).view(outputs[0].shape)]
        directions = []
        for index, (y, signs) in enumerate(zip(outputs, squared_error(outputs), strict=True)):
            values = y.detach()[y.isfinite()].cpu().double()
            unit = self._units.setdefault(index, 1 / max(float(values.norm()), 1e-30))
            values = values * unit
            self._moments[index] += torch.tensor([len(values), values.sum(), values.square().sum()])
            directions.append(signs * y.isfinite() * unit)
        return directions

    @property
    def scale(self) -> float:
        """What turns this loss, summed over the batches, into a share of the outputs' variance."""
        spreads = [max(sq - total**2 / max(n, 1), 0.01 * sq) for n, total, sq in self._moments.values()]
        return len(spreads) / max(float(sum(spreads)), 1e-30)


def fisher(generator: torch.Generator) -> Loss:
    """KL divergence from the predictions, to second order, for logits of [tokens, vocabulary]."""
    return lambda outputs: [direction_under(logits.detach().softmax(1), generator) for logits in outputs]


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
        release_memory()  # what the observers keep lies between the activations, and pins their room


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

    with frozen_parameters(model) as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(before, name)))
            stack.enter_context(layer.register_forward_hook(partial(after, name)))
        for number in track(numbers, "Measuring sensitivity"):
            batch = batches[number]
            backward.run_model(model, batch, squared_error, centred)
    return dict(found)


class LinearProbe:
    """As `Probe`, to first order, for changes to `layers`. A trial runs only those that were changed."""

    def __init__(
        self, model: nn.Module, batches: Sequence[Batch], layers: Mapping[str, nn.Module], centred: bool
    ) -> None:
        self._layers, self._sizes = layers, [batch.size for batch in batches]
        self._keys = {name: index for index, name in enumerate(layers)}
        self._cache = ActivationCache(device=next(model.parameters()).device)
        backward, loss = BackwardPass(), RelativeError()

        def after(name: str, module: nn.Module, args: Any, y: Tensor) -> Tensor:
            if not args:
                return y
            if not turn:
                self._cache[f"{self._keys[name]}-{number}"] = [args[0], y]
            return backward.watch(y, partial(self._cache.__setitem__, f"{self._keys[name]}-{number}-{turn}"))

        with frozen_parameters(model) as stack:
            for name, layer in layers.items():
                stack.enter_context(layer.register_forward_hook(partial(after, name)))
            for number, turn in product(range(len(batches)), range(_DIRECTIONS)):  # noqa: B007
                backward.run_model(model, batches[number], loss, centred)
        self._scale = loss.scale

    def knows(self, names: Iterable[str]) -> bool:
        """Whether a gradient reached these layers."""
        return all(
            f"{self._keys[name]}-{number}-0" in self._cache
            for name in names
            for number in range(len(self._sizes))
        )

    def error(self, names: Collection[str]) -> float:
        """That these layers, as they are now, add to the output."""
        total = 0.0
        for number, size in enumerate(self._sizes):
            effects = torch.zeros(_DIRECTIONS, size, dtype=torch.float64)
            for name in names:
                x, y = self._cache[f"{self._keys[name]}-{number}"]
                change = self._layers[name](x) - y
                for turn, effect in enumerate(effects):
                    rows = size if len(y) == size else 1
                    effect[:rows] += (
                        (change * self._cache[f"{self._keys[name]}-{number}-{turn}"])
                        .reshape(rows, -1)
                        .sum(1)
                        .cpu()
                    )
            total += float(effects.square().sum())
        return (total * self._scale) ** 0.5


def frozen_parameters(model: nn.Module) -> ExitStack:
    stack = ExitStack()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        stack.callback(parameter.requires_grad_(False).requires_grad_)
    return stack
