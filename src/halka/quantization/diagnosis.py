"""Each layer's own error, and histograms for the worst, taken while the float weights still exist."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import Batch, observe
from halka.calibration.probe import few_samples
from halka.layers import weight_matrix
from halka.numerics import Grid
from halka.quantization.float_fallback import compressed_layer
from halka.quantization.jobs import Job

WORST = 4
_MOST_WEIGHTS = 2**22
_BINS = 64

Real = Callable[[Tensor], Tensor]


def diagnose(model: nn.Module, batches: Iterable[Batch] | None, jobs: list[Job]) -> dict[str, dict[str, Any]]:
    """By layer: its `error`, what that is `of`, and for the worst, histograms of `weights` and `inputs`.

    The model is still in float, and stays so.
    """
    device = next(model.parameters()).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        samples = few_samples(model, batches or ())
        errors = _output_errors(model, samples, jobs)
        found: dict[str, dict[str, Any]] = {
            job.name: {"error": errors[job], "of": "outputs"}
            if job in errors
            else {"error": _weight_error(job), "of": "weights"}
            for job in jobs
        }
        ranked = sorted(jobs, key=lambda job: -found[job.name]["error"])
        embeddings = [job for job in ranked if job.role == "embedding"]  # they all look alike
        worst = [job for job in ranked if job not in embeddings[1:]][:WORST]
        inputs = _inputs(model, samples, [job for job in worst if job in errors and job.role != "embedding"])
        for job in worst:
            found[job.name]["weights"] = _weight_histogram(job)
            found[job.name]["inputs"] = _input_histogram(job, inputs[job]) if job in inputs else None
    return found


def _output_errors(model: nn.Module, samples: list[Batch], jobs: list[Job]) -> dict[Job, float]:
    squares: dict[Job, Tensor] = {}

    def watch(job: Job, x: Tensor, y: Tensor, real: Real) -> None:
        ours = compressed_layer(job).forward(x)  # without the user's hooks, as `y` is
        if job.role in ("linear", "embedding"):
            ours, y = real(ours), real(y)
        sums = torch.stack([(ours.float() - y.float()).square().sum(), y.float().square().sum()])
        squares[job] = squares.get(job, 0) + sums.cpu()

    if samples:
        watchers = {job.layer: partial(watch, job) for job in jobs if job.role != "other"}
        observe(model, samples, watchers, "Describing the layers")
    errors = {job: float((error / size).sqrt()) for job, (error, size) in squares.items()}
    return {job: error for job, error in errors.items() if math.isfinite(error)}


def _weight_rows(job: Job, name: str) -> tuple[Tensor, Tensor]:
    """Evenly spaced rows of the matrix that was rounded, and their numbers."""
    matrix = weight_matrix(job.layer, name)
    index = torch.arange(0, len(matrix), math.ceil(matrix.numel() / _MOST_WEIGHTS), device=matrix.device)
    return matrix[index] if job.gain is None else matrix[index] / job.gain, index


def _weight_error(job: Job) -> float:
    error = size = 0.0
    for name, store in job.stores.items():
        exact, index = _weight_rows(job, name)
        error += float((store.matrix.rows(index) - exact).norm()) ** 2
        size += float(exact.norm()) ** 2
    return math.sqrt(error / size) if 0 < size < math.inf else 0.0


def _inputs(model: nn.Module, samples: list[Batch], jobs: list[Job]) -> dict[Job, Tensor]:
    seen: dict[Job, list[Tensor]] = defaultdict(list)

    def watch(job: Job, x: Tensor, y: Tensor, real: Real) -> None:
        x = real(x) if job.role == "linear" else x
        seen[job].append((x if job.gain is None else x * job.gain).to("cpu", copy=True).flatten())

    if jobs:
        observe(
            model, samples, {job.layer: partial(watch, job) for job in jobs}, "Describing the worst layers"
        )
    return {job: torch.cat(parts) for job, parts in seen.items()}


def _weight_histogram(job: Job) -> dict[str, Any] | None:
    """In units of the grid, so that rows and groups with different scales share one range."""
    name, store = next(iter(job.stores.items()))
    values, index = _weight_rows(job, name)
    grid = store.grid.rows(index)
    if grid.scale is None:
        return _histogram(values, None)

    def per_column(part: Tensor) -> Tensor:
        size = grid.format.group_size
        return part.float().repeat_interleave(size, 1)[:, : values.shape[1]] if size else part.float()

    values = values / per_column(grid.scale)
    if grid.zero_point is not None:
        values = values + per_column(grid.zero_point)
    return _histogram(values, *_ends(grid))


def _input_histogram(job: Job, values: Tensor) -> dict[str, Any] | None:
    quantizer = job.input_quantizer
    if quantizer is None or quantizer.scale is None:
        return _histogram(values, None)
    (low, high), slack = _ends(quantizer.grid)
    scale, zero = quantizer.scale.item(), 0 if quantizer.zero_point is None else quantizer.zero_point.item()
    return _histogram(values, ((low - zero) * scale, (high - zero) * scale), slack * scale)


def _ends(grid: Grid) -> tuple[tuple[float, float], float]:
    """The grid's least and greatest value before scaling, and how far beyond them is only rounding."""
    table = grid.table()
    if table is None:
        return grid.format.code_range, 0.5
    return (table.min().item(), table.max().item()), 1e-4 * table.abs().max().item()


def _histogram(values: Tensor, ends: tuple[float, float] | None, slack: float = 0.0) -> dict[str, Any] | None:
    values = values.detach().cpu().float()
    values = values[values.isfinite()]
    if not values.numel():
        return None
    low, high = values.min().item(), values.max().item()
    if high - low <= 1e-4 * abs(high):
        low, high = low - abs(low) / 2 - 0.5, high + abs(high) / 2 + 0.5
    beyond = 0 if ends is None else int(((values < ends[0] - slack) | (values > ends[1] + slack)).sum())
    counts = values.double().histc(_BINS, low, high).long().tolist()
    return {
        "low": low,
        "high": high,
        "counts": counts,
        "clip": ends and list(ends),
        "clipped": beyond / len(values),
    }
