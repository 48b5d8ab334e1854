"""One quantize step from start to end."""

import copy

import torch
from torch import nn

from halka.calibration import CalibrationData, run_checked
from halka.errors import ExportError, ModelError, RecipeError
from halka.graph import StaticModel
from halka.layers import (
    Manifest,
    attach_manifest,
    detach_from,
    hiding,
    make_plain,
    manifest_of,
    pack_sparse,
    role_of,
    unpack_sparse,
    working_copy,
)
from halka.numerics import Format
from halka.numerics.codebooks import is_fitted
from halka.numerics.format import as_format
from halka.quantization.activations import make_quantizers
from halka.quantization.capturing import boundary_of, captured, captured_whole, read_by_parents
from halka.quantization.diagnosis import diagnose
from halka.quantization.equalize import equalize_convolutions
from halka.quantization.float_fallback import assemble, fall_back
from halka.quantization.groups import Group, group_by_input
from halka.quantization.jobs import Job, choose_layers, float_compute, plan_jobs
from halka.quantization.weights import solve_weights, uses_data
from halka.spec import QuantizeStep, Target


def check_target(step: QuantizeStep, target: Target) -> None:
    """Refuse, before any work, a step whose result the target could not hold."""
    if target.all_integer and (step.io == "uint8" or not all(each.activations for each in step.variants)):
        raise ExportError(
            f"The target {target.name} has int8 inputs, outputs and activations, and no float operator. "
            f"Use {target.advice}."
        )
    if step.io and not target.integer_io:
        raise ExportError("8-bit inputs and outputs (io) are for ONNX files. Leave out io.")
    narrow = not target.narrow_floats and target.weight_format(step.weights, "linear", None).bits < 32
    if narrow and not (step.activations or step.layers or step.overrides):
        raise ExportError(
            f"{target.kernels} keeps weights narrow only where it computes in integers, so this file would "
            "be no smaller. Quantize the activations too, as the recipes int8, int8-dynamic and "
            "int4-dynamic do."
        )
    for settings in step.variants:
        if settings.activations:
            weights = target.weight_format(settings.weights, "linear", settings.activations)
            grid = target.activation_format(settings.activation_format, settings.activations, weights)
            if why := target.refusal(grid, settings.activations, weights):
                raise ExportError(f"{why}. Use {target.advice}, or halka.quantize to simulate this.")


def grids_for_sparsegpt(model: nn.Module, step: QuantizeStep, target: Target) -> dict[str, Format]:
    """The formats that SparseGPT may round to on this step's behalf, by layer.

    There are none if any activations are quantized: calibrating those rescales the weights. A layer with a
    `max_error` of its own is left to the quantize step, which measures it.
    """
    plain = make_plain(unpack_sparse(working_copy(model))[0])
    chosen = choose_layers(plain, step, Manifest())
    if any(settings.activations for settings in step.variants):
        return {}
    grids = {
        name: target.weight_format(settings.weights, role_of(plain.get_submodule(name)), None)
        for name, settings in chosen.items()
        if (settings.method, settings.calibration) == ("gptq", "mse") and settings.max_error in ("auto", None)
    }
    return {name: grid for name, grid in grids.items() if grid.scaled}


def quantize_model(
    model: nn.Module,
    batches: CalibrationData | None,
    step: QuantizeStep,
    target: Target,
    device: torch.device | None = None,
) -> nn.Module:
    """A quantized copy of `model`. It draws on PyTorch's global random numbers."""
    if isinstance(model, StaticModel):
        raise ModelError("This model is already statically quantized. Start from the float model.")
    if target.all_integer:  # what it cannot hold cannot be simulated on its grids either
        check_target(step, target)
    if any(is_fitted(as_format(settings.activation_format)) for settings in step.variants):
        raise RecipeError("A k-means codebook is fitted to weights. For activations, use nf4 or an integer.")
    manifest = copy.deepcopy(manifest_of(model))
    work, pruned = unpack_sparse(working_copy(model))
    chosen = choose_layers(work, step, manifest)
    manifest.made_plain += [path for path in hiding(work, chosen) if path not in manifest.made_plain]
    work = make_plain(work, manifest.made_plain).to(device)
    generator = torch.Generator().manual_seed(torch.initial_seed())

    boundary: list[str] = []
    if batches is not None:
        run_checked(work, batches[0], 1)
        if target.all_integer:
            work = captured_whole(work, batches, chosen)
        else:
            work = captured(work, batches, chosen, step, manifest)
            boundary = boundary_of(work, batches) if step.io else []
    jobs = plan_jobs(work, chosen, target, manifest)
    given_batches = batches
    if not any(job.activations or uses_data(job) for job in jobs):
        batches = None
    groups = _groups(work, batches, jobs, generator, target, manifest)
    if batches is not None and isinstance(work, StaticModel):
        equalize_convolutions(work, batches, jobs, generator)
    edges = make_quantizers(work, batches, groups, boundary)
    solve_weights(work, batches, groups, generator, manifest)
    if batches is not None:
        manifest.samples = max(manifest.samples, batches.samples)
        if batches.cut_short:
            manifest.note(f"Calibration read the first {batches.samples} samples. Set samples= for more.")

        def solve_again(chosen: list[Job]) -> None:
            for job in chosen:
                job.weights = target.weight_format(job.settings.weights, job.role, job.activations)
            solve_weights(work, batches, [[job] for job in chosen], generator, manifest)

        if not target.all_integer:
            jobs = fall_back(work, batches, jobs, edges, target, manifest, solve_again)
    if not jobs:
        name = next(iter(chosen))
        raise ModelError(
            f"Nothing is left to quantize. {name or 'The layer'}: {manifest.left_in_float[name]}."
        )

    manifest.with_zeros += [job.name for job in jobs if job.name in pruned or _looks_pruned(job)]
    edges.install(work, [])
    manifest.diagnosis |= diagnose(work, given_batches, jobs)
    work, _ = assemble(work, jobs, edges)
    work = pack_sparse(work, pruned)
    detach_from(work, model)
    attach_manifest(work, manifest)
    work.eval()
    return work


def _looks_pruned(job: Job) -> bool:
    """By another tool. An embedding's row of zeros is padding."""
    weights = [job.layer.get_parameter(name) for name in job.stores]
    return job.role != "embedding" and any(x.count_nonzero() < 0.99 * x.numel() for x in weights)


def _groups(
    model: nn.Module,
    batches: CalibrationData | None,
    jobs: list[Job],
    generator: torch.Generator,
    target: Target,
    manifest: Manifest,
) -> list[Group]:
    """All jobs, grouped by input. Those that never ran as layers fall back on methods that need no data."""
    if batches is None:
        return [[job] for job in jobs]
    groups = group_by_input(model, batches, jobs, generator)
    unseen = [job for job in jobs if not job.rows]
    idle = [job for job in unseen if job.role not in ("embedding", "other")]
    names = read_by_parents(model, batches, [job.name for job in idle]) if idle else set()
    hidden, missed = (
        [job for job in idle if job.name in names],
        [job for job in idle if job.name not in names],
    )
    for job in hidden:
        if job.activations:
            job.set_activations(None, target)
            manifest.left_in_float[job.name] = float_compute("its parent reads its weight or bias itself")
    manifest.note(
        "weight or bias read outside the layer, so quantized without data: plain rounding.",
        [job.name for job in hidden],
    )
    for job in missed:
        if job.activations == "static" and job.role != "linear":
            job.set_activations(None, target)
            manifest.left_in_float[job.name] = float_compute("no calibration batch called it")
        elif job.activations and job.settings.needs_data:
            job.set_activations("dynamic", target)
    for activations, method in (("dynamic", " and dynamic activations"), (None, "")):
        manifest.note(
            f"called by no calibration batch, so quantized without data: plain rounding{method}.",
            [job.name for job in missed if job.activations == activations],
        )
    return groups + [[job] for job in unseen]
