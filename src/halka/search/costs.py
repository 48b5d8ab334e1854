"""What each layer costs in time and in bytes, at any width and in any format."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from halka.calibration import run_checked
from halka.layers import role_of, weight_names
from halka.report.machine import this_machine
from halka.report.setting import Setting
from halka.search.formats import OPTIONS, Option
from halka.targets.pytorch.eager import as_exported
from halka.targets.runtime import OTHER, LayerRun
from halka.targets.timing import EMPTY_CALL, Product

_SHARES = (1 / 8, 1 / 2, 1)  # of a width, at which it is timed; the rest are interpolated
# Narrow weights take memory and time to open. Counted as this much slower, they are used only where needed.
_WIDENING = 0.015


@dataclass
class _Layer:
    role: str
    weights: int  # 0 if an earlier layer has them too
    outputs: int
    columns: int
    product: Product | None  # None if it has no timing table
    calls: int
    profiled: LayerRun


class Costs:
    """`model` is the original, made plain. Tables are [input widths, output widths, options]."""

    def __init__(self, model: nn.Module, setting: Setting) -> None:
        self._runtime = setting.runtime
        self._timings = self._runtime.timings(repr(this_machine().cpu), setting.threads)
        modules = {name: module for name, module in model.named_modules() if weight_names(module)}
        profile = setting.open(setting.original_file).profile(setting.timed, modules)
        shapes, seen = _input_shapes(model, modules, setting), set[int]()
        self.layers: dict[str, _Layer] = {}
        for name, module in modules.items():
            weights = [module.get_parameter(each) for each in weight_names(module)]
            run, calls = profile.get(name, LayerRun(0, 0)), shapes[name]
            own = sum(weight.numel() for weight in weights if id(weight) not in seen)
            seen |= set(map(id, weights))
            product = _product(module, calls[0], run.outputs // len(calls)) if calls else None
            sizes = sum(map(len, weights)), weights[0][0].numel()
            self.layers[name] = _Layer(role_of(module), own, *sizes, product, len(calls), run)
        # Attention, activations and norms take time in step with the values that the layers give them.
        outputs = sum(layer.profiled.outputs for layer in self.layers.values())
        self._ms_for_a_value = profile[OTHER].ms / max(outputs, 1)
        self.call_ms = self._timings.ms(EMPTY_CALL)

    def save(self) -> None:
        self._timings.save()

    def ms(self, name: str, inputs: np.ndarray, outputs: np.ndarray, options: list[Option]) -> np.ndarray:
        """`inputs` and `outputs` are shares of the layer's widths."""
        layer = self.layers[name]
        if layer.product is None:
            own = layer.profiled.ms * np.multiply.outer(np.outer(inputs, outputs), np.ones(len(options)))
        else:
            whole = [self._timings.ms(_computed(layer.product, layer.role, each)) for each in options]
            whole = [ms * (1 + _WIDENING * each.is_narrow) for ms, each in zip(whole, options, strict=True)]
            shape = self._narrowed(
                _computed(layer.product, layer.role, OPTIONS[layer.role][0]), inputs, outputs
            )
            own = layer.calls * np.multiply.outer(shape, whole)
        return own + (self._ms_for_a_value * layer.profiled.outputs * outputs)[:, None]

    def _narrowed(self, product: Product, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The time at each pair of widths, as a share of that at the full ones."""
        if product.groups > 1 or product.compute == "gather":
            return np.minimum.outer(inputs, outputs)
        knots = [_SHARES if shares.min() < 1 else _SHARES[-1:] for shares in (inputs, outputs)]

        def timed(a: float, b: float) -> float:
            widths = math.ceil(a * product.inputs), math.ceil(b * product.outputs)
            return self._timings.ms(product._replace(inputs=widths[0], outputs=widths[1]))

        table = np.array([[timed(a, b) for b in knots[1]] for a in knots[0]])
        for axis, shares in enumerate((inputs, outputs)):
            table = np.flip(np.minimum.accumulate(np.flip(table, axis), axis), axis)  # noise must not pay
            table = np.apply_along_axis(partial(_interpolated, shares, knots[axis]), axis, table)
        return table / timed(1, 1)

    def bytes(self, name: str, inputs: np.ndarray, outputs: np.ndarray, options: list[Option]) -> np.ndarray:
        layer, tables = self.layers[name], []
        if layer.role == "embedding":  # its outputs are its columns
            inputs, outputs = outputs, inputs
        for option in options:
            grid = option.grid(self._runtime.target, layer.role)
            storage = self._runtime.storage(grid, layer.role, option.activations, layer.columns)
            each = storage.for_a_weight * (1 - option.zeros) + (1 / 8 if option.zeros else 0)  # and the mask
            table = layer.weights * each * np.outer(inputs, outputs) + storage.fixed
            table += storage.for_an_output * layer.outputs * outputs * (layer.weights > 0)
            if layer.role == "linear" and option.activations:
                table += 4 * layer.columns * inputs[:, None]
            tables.append(table.T if layer.role == "embedding" else table)
        return np.stack(tables, -1)


def _interpolated(shares: np.ndarray, knots: tuple[float, ...], times: np.ndarray) -> np.ndarray:
    return np.interp(shares, [0, *knots], [times[0] / 2, *times])


def _computed(product: Product, role: str, option: Option) -> Product:
    compute = product.compute if role == "embedding" else option.activations or "float"
    return product._replace(
        compute=compute, weights=option.weights, structure=option.structure, zeros=option.zeros
    )


def _input_shapes(model: nn.Module, layers: dict[str, nn.Module], setting: Setting) -> dict[str, list[Any]]:
    shapes: dict[str, list[Any]] = {name: [] for name in layers}

    def record(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        shapes[name] += [x.shape for x in (*args, *kwargs.values()) if isinstance(x, Tensor)][:1]

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        run_checked(model, as_exported(model, setting.timed), 1)
    return shapes


def _product(layer: Any, shape: tuple[int, ...], outputs: int) -> Product | None:
    """`outputs` is what the file computes, which may be less than the model does; 0 if that is not known."""
    role = role_of(layer)
    if role == "other" or not math.prod(shape):
        return None
    if role == "embedding":
        return Product("gather", 1, layer.embedding_dim, (math.prod(shape),))
    if role == "linear":
        rows = min(math.prod(shape[:-1]), outputs // layer.out_features or math.inf)
        return Product("float", layer.in_features, layer.out_features, (int(rows),))
    rank = len(layer.kernel_size)
    positions = (math.prod(shape[: -rank - 1]), *shape[-rank:])
    geometry = layer.kernel_size, layer.stride, layer.dilation, layer.groups
    return Product("float", layer.in_channels, layer.out_channels, positions, *geometry)
