"""What each number format would do to a model's outputs, from one pass of gradients through its int8 form.

Rounding errors are small and many, so each moves the outputs by its product with the gradient, and their
squares add up. That gives every layer's error in every format at once, and needs no labels.
"""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from halka.calibration import BackwardPass, Batch, Probe
from halka.calibration.sensitivity import RelativeError
from halka.graph import StaticModel, place_edges
from halka.layers import (
    ActivationQuantizer,
    CompressedConv,
    CompressedEmbedding,
    CompressedLinear,
    WeightStore,
    role_of,
    rounds_windows,
    stores_of,
    weight_names,
    working_copy,
)
from halka.layers.quantizer import activation_quantizers
from halka.numerics import Format, fit_grid
from halka.progress import track
from halka.spec import Target

_ROWS = 48  # of a weight, on which each format is tried
_LEAST_LEFT = 0.02  # of plain rounding's error, after GPTQ
_RULED_OUT = 1e9  # the error of an option that a layer cannot take
_PER_TOKEN = Format("int8", granularity="token")


class Site(BaseModel):
    """A tensor that is rounded for as long as one of `layers` computes in integers."""

    layers: list[str]
    static: float = 0.0
    dynamic: float = 0.0


class Family(BaseModel):
    """Layers that take one format, since they share a weight or an input."""

    layers: list[str]
    role: str
    weights: list[float]  # the error in each of the role's options


class RoundingErrors(BaseModel):
    """Error is the squared error of the outputs, as a share of their variance."""

    families: list[Family]
    sites: list[Site]


def measure_rounding(
    model: nn.Module, original: nn.Module, batches: list[Batch], target: Target, classes: bool = False
) -> RoundingErrors:
    """`model` is the plain `original` in static int8. `classes` is as for `Probe`."""
    roles = {name: role_of(layer) for name, layer in original.named_modules() if weight_names(layer)}
    model = working_copy(model).requires_grad_(False)
    layers = {name: module for name, module in model.named_modules() if stores_of(module) and name in roles}
    gradients = _Gradients(model)
    scale = gradients.run(batches, RelativeError(classes))
    users: dict[nn.Module, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        for part in (*stores_of(layer).values(), *filter(_rounds, layer.children())):
            users[part].append(name)
    if isinstance(model, StaticModel):
        convs = [
            name
            for name, x in layers.items()
            if isinstance(x, CompressedConv) and x.input_quantizer and not rounds_windows(x)
        ]
        for address, owner in place_edges(model.captured_graph, convs).owners.items():
            users[model.edge_quantizers[address]].append(owner)
    sites = [
        Site(layers=names, static=static * scale, dynamic=dynamic * scale)
        for part, names in users.items()
        if _rounds(part)
        for static, dynamic in [gradients.sums[part].tolist()]
    ]
    families, options = [], target.options
    for names in track(_families(layers, users), "Trying each format"):
        role = min((roles[name] for name in names), key=list(options).index)
        stores = {store for name in names for store in stores_of(layers[name]).values()}
        grids = [option.grid(target, role) for option in options[role]]
        # Where no gradient came, as under torch.no_grad(), an error is taken to reach the outputs whole.
        gains = {x: gradients.sums[x][0] * scale if x in gradients.sums else 1.0 for x in stores}
        error = torch.stack([gain * _rounding_errors(store, grids) for store, gain in gains.items()]).sum(0)
        families.append(Family(layers=names, role=role, weights=error.tolist()))
    by_gptq = [
        x for x in families if all(roles[name] in ("linear", "conv", "depthwise") for name in x.layers)
    ]
    ours, others = (sum(x.weights[0] for x in families if (x in by_gptq) == each) for each in (True, False))
    left = (_error_of_weights(model, original, batches, classes) - others) / max(ours, 1e-30)
    for family in by_gptq:
        family.weights = [error * min(max(left, _LEAST_LEFT), 1) for error in family.weights]
    for family in families:
        if family.role == "conv" and not all(_takes_windows(layers[name], target) for name in family.layers):
            pairs = zip(options["conv"], family.weights, strict=True)
            family.weights = [_RULED_OUT if x.activations == "dynamic" else error for x, error in pairs]
    return RoundingErrors(families=families, sites=sites)


def _error_of_weights(model: nn.Module, original: nn.Module, batches: list[Batch], classes: bool) -> float:
    """Measured, since GPTQ and the corrected biases leave an unknown part of plain rounding's."""
    probe = Probe(original, batches, math.inf, centred=True, classes=classes)
    with ExitStack() as stack:
        for quantizer in activation_quantizers(model):
            stack.enter_context(quantizer.register_forward_hook(lambda _, args, output: args[0]))
        return probe.error(model) ** 2


def _takes_windows(layer: nn.Module, target: Target) -> bool:
    return isinstance(layer, CompressedConv) and target.takes_windows(layer.store.shape, layer.groups)


def _rounds(module: nn.Module) -> bool:
    return isinstance(module, ActivationQuantizer)


def _families(layers: dict[str, nn.Module], users: dict[nn.Module, list[str]]) -> list[list[str]]:
    family = {name: [name] for name in layers}
    for part, names in users.items():
        if not _rounds(part) or all(isinstance(layers[name], CompressedLinear) for name in names):
            joined = list(dict.fromkeys(member for name in names for member in family[name]))
            family |= dict.fromkeys(joined, joined)
    return list({tuple(names): names for names in family.values()}.values())


def _rounding_errors(store: WeightStore, grids: list[Format]) -> Tensor:
    """For each grid, a row's squared error as a share of its own square."""
    count = store.matrix_shape[0]
    picked = torch.linspace(0, count - 1, min(count, _ROWS)).long().to(store.data.device)
    rows = store.matrix.rows(picked).float().cpu()
    if store.scale is not None:  # off the int8 grid again, or rounding to it would seem to cost nothing
        step = store.scale.float().expand(count, -1)[picked, :1].cpu()
        rows = rows + step * (rows != 0) * (torch.rand(rows.shape) - 0.5)
    errors = [(fit_grid(rows, grid, "mse").fake_quantize(rows) - rows).square().sum(1) for grid in grids]
    return (torch.stack(errors) / rows.square().sum(1)).nan_to_num(0, 1, 1).mean(1).double()


class _Gradients:
    """Attributes:
    sums: for a quantizer, the error of its static and of a dynamic range. For a store, that of errors as
        large as the weights themselves.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._backward = model, BackwardPass()
        self._of_linears = {x.input_quantizer for x in model.modules() if isinstance(x, CompressedLinear)}
        self.sums: dict[nn.Module, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def run(self, batches: list[Batch], loss: RelativeError) -> float:
        """Returns what turns the sums into shares of the outputs' variance."""
        with ExitStack() as stack:
            for module in self._model.modules():
                if hook := self._hook_for(module):
                    stack.enter_context(module.register_forward_hook(hook))
            for batch in track(batches, "Measuring what rounding costs", len(batches)):
                self._backward.run_model(self._model, batch, loss, centred=True)
        return loss.scale

    def _hook_for(self, module: nn.Module) -> Any:
        if isinstance(module, ActivationQuantizer):
            return self._activations
        if isinstance(module, CompressedEmbedding):
            return lambda layer, _, rows: self._weights(layer.store, rows, rows.shape[-1])
        if isinstance(module, WeightStore):
            return lambda store, _, weight: self._weights(store, weight, weight[0].numel())
        return None

    def _weights(self, store: nn.Module, weight: Tensor, columns: int) -> Tensor:
        if not torch.is_grad_enabled():
            return weight
        squares = weight.reshape(-1, columns).float().square().mean(1)

        def record(gradient: Tensor) -> None:
            self._add(store, [gradient.reshape(-1, columns).float().square().sum(1) @ squares] * 2)

        return self._backward.watch(weight, record)

    def _activations(self, quantizer: nn.Module, args: tuple[Tensor], rounded: Tensor) -> Tensor:
        x, rounded = args[0].detach(), rounded.detach()
        errors = [rounded - x]
        if not errors[0].any():  # it was on this grid already
            return args[0]
        if not torch.is_grad_enabled():
            return rounded
        if x.ndim < 4:
            # A Conv1d's channels come before time.
            channels = -1 if quantizer in self._of_linears or x.ndim < 2 else -2
            tokens = x.movedim(channels, -1)
            errors.append(fit_grid(tokens, _PER_TOKEN).fake_quantize(tokens).movedim(-1, channels) - x)
        observer = partial(self._effect, quantizer, [error.bfloat16() for error in errors])
        return self._backward.watch(args[0] - x + rounded, observer)

    def _effect(self, quantizer: nn.Module, errors: list[Tensor], gradient: Tensor) -> None:
        effects = [torch.atleast_2d(gradient.float() * error).flatten(1).sum(1) for error in errors]
        self._add(quantizer, [effects[0].square().sum(), effects[-1].square().sum()])

    def _add(self, part: nn.Module, values: list[Tensor]) -> None:
        self.sums[part] += torch.stack(values).nan_to_num(0, 0, 0).cpu()
