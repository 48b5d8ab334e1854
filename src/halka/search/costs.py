"""What each layer costs in time, in bytes and in memory, at any width and in any format."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import nn

from halka.backends.backend import Storage
from halka.backends.runner import OTHER, LayerRun
from halka.backends.timing import BY_ROW, EMPTY_CALL, Product
from halka.layers import Edit, role_of, weight_names
from halka.measure.machine import timings_here
from halka.measure.workload import Work, workload
from halka.pruning.editing import edited
from halka.search.cuts import AMOUNTS, SPARSE
from halka.session import Session
from halka.spec import Option, Target

_SHARES = (1 / 8, 1 / 2, 1)  # of a width, at which it is timed; the rest are interpolated
# Narrow weights take memory and time to open. Counted as this much slower, they are used only where needed.
_WIDENING = 0.015
_MERGING_PASSES = 8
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
        self._model, self._timed = model, session.timed
        self._reduced: dict[str, tuple[dict[str, float], float]] = {}
        self.expect(())
        self.call_ms = self._timings.ms(EMPTY_CALL)

    def expect(self, cut: Collection[str], factors: Iterable[tuple[str, Option]] = ()) -> None:
        """Say which layers may be narrowed or factored, for a runtime that times many at once."""
        usual = (
            each
            for name, layer in self.layers.items()
            if layer.product
            for each in variants(self._backend.target, layer.role, layer.product, name in cut)
        )
        factored = (each for name, option in factors for each in self._products(self.layers[name], option))
        self._timings.expect([*usual, *factored])

    def _products(self, layer: _Layer, option: Option) -> list[Product]:
        if layer.product is None:
            return []
        whole = _computed(self._backend.target, layer.product, layer.role, option)
        if not option.rank:
            return [whole]
        down, up = whole._replace(outputs=option.rank), whole._replace(inputs=option.rank)
        if layer.role != "embedding":
            return [down, up]
        return [down, whole, _computed(self._backend.target, up, "linear", self.options["linear"][0])]

    def reduced(self, edit: Edit) -> tuple[dict[str, float], float]:
        """With fewer tokens or pixels: the share of its time that each layer keeps, and the added ms."""
        if (key := repr(edit)) not in self._reduced:
            called = workload(edited(self._model, edit), self._timed)
            pairs = {
                name: (
                    _computed(self._backend.target, layer.product, layer.role, self.options[layer.role][0]),
                    now.positions,
                )
                for name, layer in self.layers.items()
                if layer.product and name in called and (now := called[name].product)
                if now.rows < layer.product.rows
            }
            self._timings.expect(each for pair in pairs.values() for each in _at_positions(*pair))
            shares = {name: self._share(*pair) for name, pair in pairs.items()}
            self._reduced[key] = shares, self._overhead(edit, called)
        return self._reduced[key]

    def _share(self, product: Product, positions: tuple[int, ...]) -> float:
        timed, work = (
            _at_positions(product, positions),
            product._replace(positions=positions).rows / product.rows,
        )
        times = np.array([self._timings.ms(each) for each in timed]) / self._timings.ms(product)
        share = times[0] if product.kernel else np.interp(work, _SHARES, times)
        return float(np.clip(share, work, (1 + work) / 2))  # noise must not decide

    def _overhead(self, edit: Edit, called: Mapping[str, Work]) -> float:
        """Resizing is about a float convolution of each channel, and merging a few passes over the tokens."""
        if resized := edit.get("resized"):
            if resized["crop"]:
                return 0
            rows, channels, *sides = self._timed.tensors[resized["argument"]].shape
            return self._timings.ms(
                Product("float", channels, channels, (rows, *sides), (3, 3), (1, 1), (1, 1), channels)
            )
        values = 0
        for block, keep in zip(edit["merged"]["blocks"], edit["merged"]["keep"], strict=True):
            inside = (work.product for name, work in called.items() if name.startswith(f"{block}."))
            if keep and (first := next(filter(None, inside), None)):
                values += _MERGING_PASSES * first.rows * first.inputs
        return self._ms_for_a_value * values

    def save(self) -> None:
        self._timings.save()

    def ms(self, name: str, inputs: np.ndarray, outputs: np.ndarray, options: list[Option]) -> np.ndarray:
        """`inputs` and `outputs` are shares of the layer's widths."""
        layer = self.layers[name]
        if layer.product is None:
            own = layer.profiled.ms * np.multiply.outer(np.outer(inputs, outputs), np.ones(len(options)))
        else:
            whole = [sum(map(self._timings.ms, self._products(layer, each))) for each in options]
            whole = [ms * (1 + _WIDENING * each.is_narrow) for ms, each in zip(whole, options, strict=True)]
            usual = _computed(self._backend.target, layer.product, layer.role, self.options[layer.role][0])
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
            table = layer.weights * each * _kept(layer, option) * np.outer(inputs, outputs) + storage.fixed
            if option.rank:  # another layer
                table += storage.fixed + 8 * option.rank
            if option.rank and layer.role == "embedding":  # the slots, the whole rows' scales, and that layer
                table += 4 * (layer.outputs + option.rows) + option.rank * layer.columns
            table += storage.for_an_output * layer.outputs * outputs * (layer.weights > 0)
            if layer.role == "linear" and option.activations:
                table += 4 * layer.columns * inputs[:, None]
            tables.append(table.T if layer.role == "embedding" else table)
        return np.stack(tables, -1)

    def memory(self, name: str, inputs: np.ndarray, outputs: np.ndarray, options: list[Option]) -> np.ndarray:
        """Roughly. Measured files set its scale."""
        layer = self.layers[name]
        weights = [
            self._storage(layer, each).resident * (1 - each.zeros) * _kept(layer, each) for each in options
        ]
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
    found = [entry for option in options for entry in _computed(target, product, role, option).entries]
    if narrowed and _is_timed_narrow(product):
        found += [_at(found[0], a, b) for a in _SHARES for b in _SHARES]
    return [*found, product._replace(weights="fp32")]


def _kept(layer: _Layer, option: Option) -> float:
    """The share of the layer's weights that its factors have, with an embedding's last one left out."""
    if not option.rank:
        return 1
    others = option.rows * layer.columns if layer.role == "embedding" else option.rank * layer.columns
    return (option.rank * layer.outputs + others) / (layer.outputs * layer.columns)


def _at_positions(product: Product, positions: tuple[int, ...]) -> list[Product]:
    """A convolution is timed at that very size, and any other layer at `_SHARES` of its rows."""
    if product.kernel:
        return [product._replace(positions=positions)]
    return [product._replace(positions=(math.ceil(share * product.rows),)) for share in _SHARES]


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


def _computed(target: Target, product: Product, role: str, option: Option) -> Product:
    compute = product.compute if role == "embedding" else option.activations or "float"
    if compute == "dynamic" and product.kernel:
        fits = target.takes_windows((product.outputs, product.inputs, *product.kernel), product.groups)
        compute = compute if fits else "float"
    return product._replace(
        compute=compute,
        weights=option.weights + BY_ROW * option.by_row,
        structure=option.structure,
        zeros=option.zeros,
    )
