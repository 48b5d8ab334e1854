"""Solving each layer's weights on its grid, and correcting its bias."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halka.calibration import (
    HESSIAN_BYTES,
    CalibrationData,
    HessianAccumulator,
    hessian_bytes,
    in_chunks,
    observe,
    own_batches,
    rows_wanted,
    sample_rows,
    sum_up,
)
from halka.calibration.statistics import Mean
from halka.layers import Manifest, WeightStore, bias_step, weight_matrix, weight_names
from halka.layers.compressed import LARGEST_BIAS_CODE
from halka.numerics import Calibration, Grid, fit_grid
from halka.progress import track
from halka.quantization.groups import Group
from halka.quantization.jobs import Job
from halka.solvers import IllConditioned, round_to_grid

_FEWEST_ROWS_FOR_A_MEAN = 16
_MASSIVE = 2  # times the median


class _Inputs(NamedTuple):
    """A layer's inputs in float, and as its kernel gets them."""

    exact: Mean
    rounded: Mean | HessianAccumulator

    @property
    def rows(self) -> int:
        return self.exact.rows

    def hessian(self) -> Tensor | None:
        if isinstance(self.rounded, HessianAccumulator) and self.rows:
            return self.rounded.hessian(centred=False)
        return None


def uses_data(job: Job) -> bool:
    """Whether data can improve this job's weights."""
    wanted = job.settings.method == "gptq" or job.settings.bias_correction
    return wanted and job.weights.scaled and job.weights.bits <= 8 and job.role not in ("embedding", "other")


def solve_weights(
    model: nn.Module,
    batches: CalibrationData | None,
    groups: list[Group],
    generator: torch.Generator,
    manifest: Manifest,
) -> None:
    """Fill in each job's stores and bias. The model is still in float, and stays so."""
    rounded: dict[str, list[str]] = defaultdict(list)
    solved: dict[Tensor, WeightStore] = {}  # by the float weight, so that ties hold
    # Linear layers with one input share a Hessian; convolutions may cut that input differently.
    groups = [
        part for group in groups for part in ([group] if group[0].role == "linear" else [[j] for j in group])
    ]
    for chunk in in_chunks(groups, lambda group: _hessian_bytes(group[0]), HESSIAN_BYTES):
        gathered = {} if batches is None else _gather(model, batches, chunk, generator)
        for group in track(chunk, "Solving weights"):
            seen = gathered.pop(group[0], None)
            for job in group:
                for name in weight_names(job.layer):
                    weight = job.layer.get_parameter(name)
                    if weight not in solved:
                        solved[weight], why = _solve(job, name, seen, generator)
                        if why:
                            rounded[why].append(job.name)
                    job.stores[name] = solved[weight]
                job.bias = _bias(job, seen)
    for why, names in rounded.items():
        manifest.note(f"weights were rounded without GPTQ: {why}.", names)


def _hessian_bytes(job: Job) -> int:
    wanted = job.rows and uses_data(job) and job.settings.method == "gptq" and not job.tied
    return hessian_bytes(job.layer) if wanted else 0


def _gather(
    model: nn.Module, batches: CalibrationData, chunk: list[Group], generator: torch.Generator
) -> dict[Job, _Inputs]:
    seen = {
        job: _Inputs(Mean(), HessianAccumulator() if 0 < _hessian_bytes(job) <= HESSIAN_BYTES else Mean())
        for job in (group[0] for group in chunk)
        if job.rows and uses_data(job)
    }

    def watch(job: Job, x: Tensor, y: Tensor, real: Callable[[Tensor], Tensor]) -> None:
        share = rows_wanted(job.layer) / job.rows
        rows, chosen = sample_rows(job.layer, real(x) if job.role == "linear" else x, share, generator)
        rows = rows if job.gain is None else rows * job.gain
        rounded = rows if job.input_quantizer is None else job.input_quantizer(rows)
        if job.role == "linear" and x.ndim == 3:
            factors = _without_massive_tokens(real(y))[chosen]
            rows, rounded = rows * factors, rounded * factors
        seen[job].exact.update(rows)
        seen[job].rounded.update(rounded)

    if seen:
        watchers = {job.layer: partial(watch, job) for job in seen}
        observe(model, own_batches(batches, generator), watchers, "Gathering statistics")
        sum_up(chain.from_iterable(seen.values()), next(model.parameters()).device)
    return seen


def _without_massive_tokens(outputs: Tensor) -> Tensor:
    """[tokens, 1]: a factor for each token that brings its output down to a few times the usual size.

    A transformer gives a few tokens huge activations, which a norm then scales down with their error. At full
    size, they would set the Hessian and the bias, at the cost of all other tokens.
    """
    norms = outputs.flatten(0, -2).float().norm(dim=1, keepdim=True)
    usual = norms.median()
    return (_MASSIVE * usual / norms).clamp(max=1) if usual > 0 else torch.ones_like(norms)


def _matrix(job: Job, name: str = "weight") -> Tensor:
    matrix = weight_matrix(job.layer, name)
    return matrix if job.gain is None else matrix / job.gain


def _solve(
    job: Job, name: str, seen: _Inputs | None, generator: torch.Generator
) -> tuple[WeightStore, str | None]:
    """The store, and why GPTQ was not used if it should have been."""
    matrix, hessian = _matrix(job, name), None if seen is None else seen.hessian()
    trusted = seen is not None and seen.rows >= _FEWEST_ROWS_FOR_A_MEAN
    importance = hessian.diagonal(dim1=1, dim2=2).mean(0) if trusted and hessian is not None else None
    grid = _with_room_for_bias(fit_grid(matrix, job.weights, _weight_calibration(job), importance), job)
    why = None
    if _hessian_bytes(job) > HESSIAN_BYTES:
        why = "too many inputs for their statistics to fit in memory"
    try:
        packed = round_to_grid(matrix, grid, hessian, seen.rows if seen else 0, generator)
    except IllConditioned as error:
        packed, why = round_to_grid(matrix, grid, generator=generator), str(error)
    return WeightStore(packed, job.layer, name), why


def _weight_calibration(job: Job) -> Calibration:
    """`calibration` is for the activations where they are static, and otherwise for the weights."""
    given = job.settings.calibration
    return given if job.settings.activations != "static" or given == "minmax" else "mse"


def _bias_step(job: Job, grid: Grid) -> Tensor | None:
    return bias_step(job.input_quantizer, grid) if job.has_integer_bias else None


def _with_room_for_bias(grid: Grid, job: Job) -> Grid:
    """Coarsen the rows whose weights are so small beside their bias that it would overflow int32."""
    for user in (job, *job.tied):
        bias, step = getattr(user.layer, "bias", None), _bias_step(user, grid)
        if bias is not None and step is not None and grid.scale is not None:
            excess = (bias.detach().abs().float() / step.clamp(min=1e-37) / LARGEST_BIAS_CODE).clamp(min=1)
            excess = excess[:, None] if len(grid.scale) > 1 else excess.max()
            grid = replace(grid, scale=(grid.scale * excess).to(grid.scale.dtype))
    return grid


def _bias(job: Job, seen: _Inputs | None) -> Tensor | None:
    """The bias that gives the outputs their original mean, or None to keep the layer's own."""
    if job.role in ("embedding", "other") or job.layer.bias is None:
        return None
    store, bias = job.stores["weight"], job.layer.get_parameter("bias").detach().float()
    if seen is not None and job.settings.bias_correction and seen.rows >= _FEWEST_ROWS_FOR_A_MEAN:
        mean = seen.rounded.mean_x
        shape = (len(mean), -1, mean.shape[1])
        exact = _matrix(job).view(shape) @ seen.exact.mean_x
        bias = bias + (exact - store.matrix.dequantize().view(shape) @ mean).flatten()
    step = _bias_step(job, store.grid)
    return bias.clone() if step is None else (bias / step).round() * step
