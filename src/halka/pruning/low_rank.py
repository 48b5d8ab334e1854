"""Replacing linear layers and embeddings by low-rank factors, fitted to what the model does with them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import BackwardPass, CalibrationData, HessianAccumulator, without_padding
from halka.calibration.sensitivity import frozen_parameters, squared_error
from halka.errors import RecipeError
from halka.layers import role_of, weight_matrix, weight_names
from halka.layers.factored import factored
from halka.progress import track
from halka.pruning.state import Run, known
from halka.pruning.statistics import REFIT_DAMPING, LayerStatistics
from halka.solvers import damped, ridge
from halka.solvers.damping import cholesky
from halka.solvers.low_rank import Subspace, principal_subspace
from halka.spec import FactorStep

_GRADIENT_SAMPLES = 256
_UNSEEN = 0.5  # of the fit's weight is spread over all rows alike, for the words that calibration lacks


@dataclass
class Factors:
    """One layer's, at any rank. For an embedding, `counts` are how often each row was looked up."""

    layer: Any
    subspace: Subspace
    mean: Tensor  # of the outputs
    counts: Tensor | None = None

    def whole_rows(self, most: int) -> Tensor:
        """The commonest. Of rows that were never seen, the first: vocabularies list common words first."""
        assert self.counts is not None
        return self.counts.argsort(descending=True, stable=True)[:most]

    def fill(self, module: Any, rank: int, rows: int) -> nn.Module:
        """`module` is `factored` from the layer."""
        down, up, weight = self.subspace.down[:rank], self.subspace.up[:, :rank], weight_matrix(self.layer)
        if self.counts is None:
            bias = 0 if self.layer.bias is None else self.layer.bias.float()
            module.down.weight.copy_(down @ weight)
            module.up.bias.copy_(self.mean - up @ (down @ (self.mean - bias)))
        else:
            codes, whole = (weight - self.mean) @ down.T, self.whole_rows(rows)
            module.down.weight.copy_(codes)
            module.up.bias.copy_(self.mean)
            module.rest.weight[0] = 0
            module.rest.weight[1:] = weight[whole] - self.mean - codes[whole] @ up.T
            module.slots[whole] = torch.arange(1, len(whole) + 1).to(module.slots)
        module.up.weight.copy_(up)
        return module

    def at(self, rank: int, rows: int = 0) -> nn.Module:
        return self.fill(factored(self.layer, rank, rows), rank, rows)


def factorable(run: Run) -> dict[str, nn.Module]:
    """The selected linear layers and embeddings that have a weight of their own."""
    layers = {name: each for name, each in run.model.named_modules() if weight_names(each)}
    users = Counter(x for _, x in run.model.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in layers.items()
        if name and layer in run.selected and role_of(layer) in ("linear", "embedding")
        if users[layer.get_parameter("weight")] == 1
    }


def find_factors(run: Run, names: Collection[str]) -> Iterator[tuple[str, Factors]]:
    """Of those layers that the data reaches, embeddings first."""
    assert run.batches is not None
    layers = {name: run.model.get_submodule(name) for name in names}
    tables = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Embedding)}
    yield from _of_tables(run.model, run.batches, tables) if tables else ()
    if len(tables) < len(layers):
        stats = LayerStatistics(run.model, run.batches, 0, run.generator)
        linear = [name for name in layers if name in stats.layers]
        for name, seen in track(stats.each(linear, hold_out=False), "Factoring layers", len(linear)):
            yield name, _of_linear(layers[name], seen, stats.importance(name))


def factor_layers(run: Run, step: FactorStep) -> None:
    layers = factorable(run)
    for name, rank in step.ranks.items():
        shape = layers[known(name, layers, "ranks", run.manifest)].get_parameter("weight").shape
        if rank >= min(shape):
            raise RecipeError(f"'{name}' is {shape[0]} × {shape[1]}, so its rank must be less, not {rank}.")
        if name in step.rows and not (isinstance(layers[name], nn.Embedding) and step.rows[name] < shape[0]):
            raise RecipeError(f"rows keeps some of an embedding's rows whole, and '{name}' has none such.")
    found = dict(find_factors(run, step.ranks))
    if missed := [name for name in step.ranks if name not in found]:
        raise RecipeError(f"'{missed[0]}' cannot be factored: it must run once in each call on the data.")
    sizes = {name: {"rank": rank, "rows": step.rows.get(name, 0)} for name, rank in step.ranks.items()}
    run.apply([{"factored": sizes}], None)
    for name, factors in found.items():
        factors.fill(run.model.get_submodule(name), **sizes[name])


def _of_linear(layer: Any, seen: HessianAccumulator, importance: Tensor) -> Factors:
    weight, hessian = weight_matrix(layer), seen.hessian(centred=True)
    root = cholesky(damped(hessian, ridge(hessian, seen.rows, REFIT_DAMPING)))[0]
    mean = weight @ seen.mean_x.flatten() + (0 if layer.bias is None else layer.bias.float())
    return Factors(layer, principal_subspace(weight @ root, importance), mean)


def _of_tables(
    model: nn.Module, batches: CalibrationData, tables: dict[str, nn.Embedding]
) -> Iterator[tuple[str, Factors]]:
    counts = {
        name: torch.zeros_like(table.weight[:, 0], dtype=torch.float32) for name, table in tables.items()
    }
    importance: dict[str, Any] = dict.fromkeys(tables, 0)
    backward, mask = BackwardPass(), None

    def on_gradient(name: str, gradient: Tensor) -> None:
        rows = without_padding(gradient, mask).flatten(0, -2).float()
        importance[name] += rows.T @ rows

    def on_lookup(name: str, table: nn.Module, args: Any, kwargs: Any, rows: Tensor) -> Tensor:
        index = args[0] if args else kwargs["input"]
        counts[name] += index.flatten().bincount(minlength=len(counts[name]))
        observer: Callable[[Tensor], None] = partial(on_gradient, name)
        return backward.watch(rows, observer)

    with frozen_parameters(model) as stack:
        for name, table in tables.items():
            stack.enter_context(table.register_forward_hook(partial(on_lookup, name), with_kwargs=True))
        with_gradients = len(batches.head(_GRADIENT_SAMPLES))
        for number, batch in enumerate(track(batches, "Measuring the embeddings")):
            mask = batch.mask
            if number < with_gradients:
                backward.run_model(model, batch, squared_error, centred=True)
            else:
                batch.run(model)
    for name, table in tables.items():
        if counts[name].any():
            yield name, _of_table(table, counts[name], importance[name])


def _of_table(table: nn.Embedding, counts: Tensor, importance: Any) -> Factors:
    """Each row that was seen counts alike, since the commonest stay whole."""
    weight, seen = weight_matrix(table), (counts > 0).float()
    shares = (1 - _UNSEEN) * seen / seen.sum() + _UNSEEN / len(seen)
    mean = shares @ weight
    centred = (weight - mean) * shares.sqrt()[:, None]
    values, vectors = torch.linalg.eigh(centred.T @ centred)
    if not (isinstance(importance, Tensor) and importance.isfinite().all() and importance.any()):
        importance = torch.ones_like(mean)
    return Factors(table, principal_subspace(vectors * values.clamp(min=0).sqrt(), importance), mean, counts)
