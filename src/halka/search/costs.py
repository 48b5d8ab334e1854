"""What each layer costs in time, in bytes and in memory, at any width and in any format."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import nn

from halka.backends.backend import Storage
from halka.backends.runner import OTHER, LayerRun
from halka.backends.timing import BY_ROW, EMPTY_CALL, Product
from halka.layers import role_of, weight_names
from halka.measure.machine import timings_here
from halka.measure.workload import Work, workload
from halka.search.cuts import AMOUNTS, SPARSE
from halka.session import Session
from halka.spec import Option, Target

_SHARES = (1 / 8, 1 / 2, 1)  # of a width, at which it is timed; the rest are interpolated
# Narrow weights take memory and time to open. Counted as this much slower, they are used only where needed.
_WIDENING = 0.015
_ALIVE = 3  # times the largest output of a layer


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

    def __init__(self, model: nn.Module, session: Session) -> None:
        self._backend = session.backend
        self.options, forecast = self._backend.target.options, session.forecast
        self._timings = forecast.there if forecast else timings_here(self._backend, session.threads)
        slower = forecast.ratio(model, session.timed) if forecast else 1
        modules = {name: module for name, module in model.named_modules() if weight_names(module)}
        profile = session.open_original().profile(session.timed, modules)
        called, seen = workload(model, session.timed), set[int]()
        self.layers: dict[str, _Layer] = {}
        for name, module in modules.items():
            weights = [module.get_parameter(each) for each in weight_names(module)]
            work, run = called.get(name, Work(None, 0, 0)), profile.get(name, LayerRun(0, 0))
            run = LayerRun(slower * run.ms, run.outputs or work.outputs * (name in profile))
            own = sum(weight.numel() for weight in weights if id(weight) not in seen)
            seen |= set(map(id, weights))
            sizes = sum(map(len, weights)), weights[0][0].numel()
            self.layers[name] = _Layer(role_of(module), own, *sizes, _in_the_file(work, run), work.calls, run)
        # Attention, activations and norms take time in step with the values that the layers give them.
        outputs = [layer.profiled.outputs for layer in self.layers.values()]
        self._ms_for_a_value = slower * profile[OTHER].ms / max(sum(outputs), 1)
        # Only a few outputs are alive at a time. A sum can stand for that only by sharing it out among all.
        self._alive = _ALIVE * max(outputs, default=0) / max(sum(outputs), 1)
        self.expect(())
        self.call_ms = self._timings.ms(EMPTY_CALL)

    def expect(self, cut: Collection[str]) -> None:
        """Say which layers may be narrowed, for a runtime that times many at once."""
        self._timings.expect(
            each
            for name, layer in self.layers.items()
            if layer.product
            for each in variants(self._backend.target, layer.role, layer.product, name in cut)
        )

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
            usual = _computed(layer.product, layer.role, self.options[layer.role][0])
            if self._backend.target.float_overhead and usual.kernel:
                least = self._backend.target.float_overhead * self._timings.ms(usual)
                whole = [
                    ms if x.activations else max(ms, least) for ms, x in zip(whole, options, strict=True)
                ]
            shape = self._narrowed(usual, inputs, outputs)
            own = layer.calls * np.multiply.outer(shape, whole)
        return own + (self._ms_for_a_value * layer.profiled.outputs * outputs)[:, None]

    def _narrowed(self, product: Product, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The time at each pair of widths, as a share of that at the full ones."""
        if not _is_timed_narrow(product):
            return np.minimum.outer(inputs, outputs)
        knots = [_SHARES if shares.min() < 1 else _SHARES[-1:] for shares in (inputs, outputs)]

        def timed(a: float, b: float) -> float:
            return self._timings.ms(_at(product, a, b))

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
            storage = self._storage(layer, option)
            each = storage.for_a_weight * (1 - option.zeros) + (1 / 8 if option.zeros else 0)  # and the mask
            table = layer.weights * each * np.outer(inputs, outputs) + storage.fixed
            table += storage.for_an_output * layer.outputs * outputs * (layer.weights > 0)
            if layer.role == "linear" and option.activations:
                table += 4 * layer.columns * inputs[:, None]
            tables.append(table.T if layer.role == "embedding" else table)
        return np.stack(tables, -1)

    def memory(self, name: str, inputs: np.ndarray, outputs: np.ndarray, options: list[Option]) -> np.ndarray:
        """Roughly. Measured files set its scale."""
        layer = self.layers[name]
        weights = [self._storage(layer, each).resident * (1 - each.zeros) for each in options]
        values = [1 if layer.role != "linear" and each.activations else 4 for each in options]
        held = np.multiply.outer(layer.weights * np.outer(inputs, outputs), weights)
        return held + np.outer(self._alive * layer.profiled.outputs * outputs, values)

    def _storage(self, layer: _Layer, option: Option) -> Storage:
        grid = option.grid(self._backend.target, layer.role)
        return self._backend.storage(grid, layer.role, option.activations, layer.columns)


def variants(target: Target, role: str, product: Product, narrowed: bool) -> list[Product]:
    """The entries of the timing tables that a search may read for a layer."""
    options = list(target.options[role])
    for structure, formats in SPARSE.get(role, {}).items() if target.skips_zeros else ():
        options += [each._replace(structure=structure, zeros=AMOUNTS[0]) for each in formats]
    found = [entry for option in options for entry in _computed(product, role, option).entries]
    if narrowed and _is_timed_narrow(product):
        found += [_at(found[0], a, b) for a in _SHARES for b in _SHARES]
    return [*found, product._replace(weights="fp32")]


def _is_timed_narrow(product: Product) -> bool:
    return product.groups == 1 and product.compute != "gather"


def _at(product: Product, inputs: float, outputs: float) -> Product:
    return product._replace(
        inputs=math.ceil(inputs * product.inputs), outputs=math.ceil(outputs * product.outputs)
    )


def _in_the_file(work: Work, run: LayerRun) -> Product | None:
    """A file may compute a linear layer for fewer rows than the model does."""
    product = work.product
    if product is None or product.kernel or product.compute == "gather":
        return product
    rows = run.outputs // work.calls // product.outputs
    return product._replace(positions=(min(product.rows, rows or product.rows),))


def _interpolated(shares: np.ndarray, knots: tuple[float, ...], times: np.ndarray) -> np.ndarray:
    return np.interp(shares, [0, *knots], [times[0] / 2, *times])


def _computed(product: Product, role: str, option: Option) -> Product:
    compute = product.compute if role == "embedding" else option.activations or "float"
    return product._replace(
        compute=compute,
        weights=option.weights + BY_ROW * option.by_row,
        structure=option.structure,
        zeros=option.zeros,
    )
