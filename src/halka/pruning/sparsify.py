"""Unstructured pruning: give each layer its zeros, and reconstruct the rest."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor, nn

from halka.calibration import HessianAccumulator
from halka.errors import ModelError
from halka.layers import (
    WeightStore,
    compress_layer,
    replace_modules,
    role_of,
    stores_of,
    weight_matrix,
    weight_names,
    write_matrix,
)
from halka.numerics import CompressedTensor, Format, Pattern, fit_grid
from halka.pruning.reconstruction import Reconstruction
from halka.pruning.sparsity import Sparsity, by_global_magnitude, by_measured_effect, error_curves
from halka.pruning.state import Run, known
from halka.pruning.statistics import NOT_REFITTABLE, LayerStatistics
from halka.solvers import IllConditioned, round_to_grid


def add_zeros(run: Run, pattern: Pattern, grids: Mapping[str, Format]) -> None:
    step, layers = run.step, _candidates(run)
    if step.zeros:
        named = {known(name, layers, "zeros", run.manifest) for name in step.zeros}
        layers = {name: layer for name, layer in layers.items() if name in named}
    stats = student = None
    method = step.method or ("second-order" if run.batches else "magnitude")
    spread = step.spread or ("measured" if run.batches and not step.zeros else "even")
    if run.batches and (step.repair or step.needs_data or spread == "measured"):
        original, student = run.snapshot(), run.model
        try:
            if not list(original.children()) or any(stores_of(module) for module in original.modules()):
                raise ModelError("it is a single layer, or partly quantized")
            original, student = (run.capture(each).lift(fold=False) for each in (original, run.model))
        except ModelError as error:
            if len(layers) > 1:
                run.manifest.note(
                    f"The model's graph was not captured ({error}), so each layer was refitted alone."
                )
        stats = LayerStatistics(original, run.batches, 2 * len(layers), run.generator)
    covered = [name for name in layers if stats is not None and name in stats.layers]
    amounts = dict.fromkeys(layers, step.amount or 0.0) | step.zeros
    if pattern.keep is None and spread == "global":
        amounts = by_global_magnitude(layers, pattern, step.amount or 0.0)
    elif pattern.keep is None and spread == "measured" and stats is not None and len(covered) > 1:
        amounts |= by_measured_effect(stats, covered, pattern, step.amount or 0.0)

    shapes = {name: layer.get_parameter(weight_names(layer)[0]).shape for name, layer in layers.items()}
    plans = {name: Sparsity(pattern.for_shape(shapes[name]), amounts[name], method) for name in layers}
    run.manifest.note(
        f"left dense: the pattern needs at least {pattern.columns} input channels.",
        [
            name
            for name, layer in layers.items()
            if plans[name].pattern.spares(weight_matrix(layer, weight_names(layer)[0]).shape[1])
        ],
    )
    for name, layer in layers.items():
        for each in weight_names(layer) if name not in covered else ():
            matrix = weight_matrix(layer, each)
            write_matrix(layer, each, matrix * plans[name].mask(matrix, run.generator))
    if stats is not None and student is not None:
        run.manifest.note(
            f"not refitted: {NOT_REFITTABLE}.",
            [name for name in layers if name not in covered],
        )
        _solve_zeros(run, stats, student, {name: plans[name] for name in covered}, grids)
    run.sparse |= set(layers.values())


def sparsity_errors(
    run: Run, structures: Mapping[str, Sequence[str]], amounts: Sequence[float]
) -> Iterator[tuple[str, dict[str, list[float]]]]:
    """For each layer, the error of each of `amounts` in each of the `structures` that its role has."""
    assert run.batches is not None
    roles = {name: role_of(layer) for name, layer in _candidates(run).items()}
    wanted = {name: structures[role] for name, role in roles.items() if role in structures}
    model = run.model
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        with suppress(ModelError):  # the graph shows which layers have a norm to restore their mean
            model = run.capture(model).lift(fold=False)
    trials = [1, len(amounts) - 2]
    count = len(trials) * sum(map(len, wanted.values()))
    stats = LayerStatistics(model, run.batches, count, run.generator, thorough=True)
    patterns = {name: list(map(Pattern.parse, wanted[name])) for name in stats.layers if name in wanted}
    for name, curves in error_curves(stats, patterns, np.array(amounts), trials):
        finite = (np.nan_to_num(curve, nan=1e6, posinf=1e6).tolist() for curve in curves)
        yield name, dict(zip(wanted[name], finite, strict=True))


def _candidates(run: Run) -> dict[str, nn.Module]:
    """An embedding's rows are all needed in full, and so is an output layer that shares them."""
    tables = [m.weight for m in run.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    layers = {}
    for name in run.names(run.selected):
        layer = run.model.get_submodule(name)
        if not any(layer.get_parameter(each) is table for each in weight_names(layer) for table in tables):
            layers[name] = layer
        elif role_of(layer) == "linear":
            run.manifest.frozen[name] = "its weight is an embedding table too"
    if not layers:
        raise ModelError("Nothing to prune: no float linear, convolution or recurrent layer is selected.")
    return layers


def _solve_zeros(
    run: Run,
    stats: LayerStatistics,
    student: nn.Module,
    plans: dict[str, Sparsity],
    grids: Mapping[str, Format],
) -> None:
    packed: dict[str, CompressedTensor] = {}

    def constrain(
        name: str, before: Tensor, wanted: Tensor, hessian: Tensor, seen: HessianAccumulator
    ) -> Tensor:
        energy = hessian.diagonal(dim1=1, dim2=2) + (
            seen.mean_x[..., 0].square() if stats.has_intercept(name) else 0
        )
        if not run.step.repair and plans[name].method not in ("second-order", "sweep"):  # they need no solve
            return before * plans[name].mask(before, run.generator, energy)
        weight = plans[name].solve(
            before, wanted, hessian, seen.rows, stats.importance(name), run.generator, energy
        )
        if not run.step.repair:
            return before * (weight != 0)
        if name not in grids:
            return weight
        grid = fit_grid(weight, grids[name], "mse", energy.mean(0))
        try:
            packed[name] = round_to_grid(weight, grid, hessian, seen.rows, run.generator)
        except IllConditioned:
            packed[name] = round_to_grid(weight, grid, generator=run.generator)
        return packed[name].dequantize()

    if run.step.repair:
        Reconstruction(stats, plans, plans, constrain).run(student, plans)
        run.reestimate_norms(stats)
    else:
        for name, seen in stats.each(plans, hold_out=False):
            layer = run.model.get_submodule(name)
            matrix = weight_matrix(layer)
            write_matrix(
                layer,
                "weight",
                constrain(name, matrix, matrix, seen.hessian(stats.has_intercept(name)), seen),
            )
    layers = {run.model.get_submodule(name): matrix for name, matrix in packed.items()}
    stores = {layer: compress_layer(layer, {"weight": WeightStore(x, layer)}) for layer, x in layers.items()}
    run.manifest.with_zeros += packed
    run.model = replace_modules(run.model, stores)
