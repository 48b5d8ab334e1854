"""Measuring what each layer's quantization does to the output, and backing off where it is too much."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from halka.calibration import Batch, Probe, count_flops, observe, run_checked
from halka.calibration.probe import few_samples
from halka.graph import named_outputs
from halka.layers import ActivationQuantizer, Manifest, compress_layer, replace_modules, weight_matrix
from halka.progress import stage
from halka.quantization.activations import Edges
from halka.quantization.jobs import Job, float_compute, takes_windows
from halka.spec import Target

AUTOMATIC_LIMIT = 0.05
_PROBE_SAMPLES, _PROBE_FLOPS = 24, 4e11  # the most of each, in one test
_MANY_TESTS = 24  # after which each has a third of the samples
_MOST_TOKENS = 256  # of a batch


def compressed_layer(job: Job) -> nn.Module:
    return compress_layer(
        job.layer,
        job.stores,
        bias=job.bias,
        gain=job.gain,
        input_quantizer=job.input_quantizer,
        output_quantizer=job.output_quantizer,
    )


def assemble(model: nn.Module, jobs: list[Job], edges: Edges) -> tuple[nn.Module, dict[nn.Module, nn.Module]]:
    """Put these jobs' compressed layers into the model. Returns its root, and the way back."""
    built = {job.layer: compressed_layer(job) for job in jobs}
    edges.install(model, jobs)
    return replace_modules(model, built), {new: old for old, new in built.items()}


def limit_of(job: Job) -> float | None:
    """Whoever asks for fewer than 8 bits, or fixes the range, has accepted the error."""
    given = job.settings.max_error
    if given != "auto":
        return given  # type: ignore[return-value]
    grids = [job.weights, job.activation_format or job.weights]
    is_int8 = all(grid.kind == "int" and grid.bits == 8 and grid.rounding == "nearest" for grid in grids)
    return AUTOMATIC_LIMIT if is_int8 and isinstance(job.settings.calibration, str) else None


class _Probe:
    def __init__(self, model: nn.Module, edges: Edges, batches: Iterable[Batch]) -> None:
        edges.install(model, [])
        self.model, self.edges, self.probe = model, edges, Probe(model, batches, _PROBE_SAMPLES)
        self.tests = 0

    def error(self, jobs: list[Job]) -> float:
        """How far the output moves when these jobs alone are compressed."""
        self.tests += 1
        if self.tests == _MANY_TESTS:
            self.edges.install(self.model, [])
            count = max(2, sum(batch.size for batch in self.probe.batches) // 3)
            self.probe = Probe(
                self.model, few_samples(self.model, self.probe.batches, count, math.inf), count
            )
        root, back = assemble(self.model, jobs, self.edges)
        try:
            return self.probe.error(root)
        finally:
            replace_modules(root, back)


def fall_back(
    model: nn.Module,
    batches: Iterable[Batch],
    jobs: list[Job],
    edges: Edges,
    target: Target,
    manifest: Manifest,
    solve_again: Callable[[list[Job]], None],
) -> list[Job]:
    """Back off each layer that alone moves the output by more than its limit. Returns the jobs left.

    A layer that gives up integers has its weights solved again, free of their kernel's narrower range. So has
    a convolution that gives up its static ranges. Both are then tested again.
    """
    limits = {job: limit for job in jobs if (limit := limit_of(job)) is not None}
    if not limits:
        return jobs
    flops = sum(count_flops(model, few_samples(model, batches, 2)[0]).values())
    count = min(_PROBE_SAMPLES, max(2, int(_PROBE_FLOPS / max(flops, 1))))
    windowed: dict[Job, str] = {}
    dropped, samples = set[Job](), few_samples(model, batches, count, math.inf)
    if _answers_for_each_token(model, samples):
        _free_coarse_ranges(model, samples, limits, target, manifest)
    with stage("Measuring each layer's error", len(limits)) as advance:
        probe = _Probe(model, edges, samples)
        while limits:
            changed = []
            for job, error in _over_their_limits(limits, probe, advance):
                if not job.activations:
                    dropped |= {job} if _gives_up_weights(job, error, limits[job], manifest) else set()
                elif job.is_integer_conv and takes_windows(job.layer, job.settings, target):
                    _make_dynamic(job, target)
                    windowed[job] = _moved("a static range", error, limits[job])
                    changed.append(job)
                elif _gives_up_integers(job, error, limits[job], probe, target, manifest):
                    changed.append(job)
            edges.install(model, [])
            solve_again([job for job in changed if not job.tied])
            limits, advance = {job: limits[job] for job in changed}, lambda: None
    for job, reason in windowed.items():
        manifest.note(f"has dynamic activations: {reason}.", [job.name] if job.activations else [])
    return [job for job in jobs if job not in dropped]


def _over_their_limits(
    limits: dict[Job, float], probe: _Probe, advance: Callable[[], object]
) -> Iterator[tuple[Job, float]]:
    """By bisection: errors add up, so a set of layers within the limit clears all its members."""
    pending = [list(limits)]
    while pending:
        suspects = pending.pop()
        error = probe.error(suspects)
        if error > min(limits[job] for job in suspects):
            if len(suspects) > 1:
                half = len(suspects) // 2
                pending += [suspects[half:], suspects[:half]]
                continue
            yield suspects[0], error
        for _ in suspects:
            advance()


def _answers_for_each_token(model: nn.Module, batches: list[Batch]) -> bool:
    if getattr(model, "can_generate", bool)():
        return True
    logits = named_outputs(run_checked(model, few_samples(model, batches, 1)[0], 1)).get("logits")
    return logits is not None and logits.ndim == 3


def _free_coarse_ranges(
    model: nn.Module, batches: list[Batch], limits: dict[Job, float], target: Target, manifest: Manifest
) -> None:
    """Hold a static range to the limit at its own layer's output, and token by token.

    A range that a few tokens stretch is coarse for all the others. That barely shows in the logits, but it
    changes a tag or a token now and then, and in a generation all that follow.
    """
    errors: dict[Job, list[Tensor]] = defaultdict(list)

    def watch(job: Job, x: Tensor, y: Tensor, real: Callable[[Tensor], Tensor]) -> None:
        assert job.input_quantizer is not None
        x, y = (real(each).flatten(0, -2) for each in (x, y))
        x, y = (each[:: -(-len(x) // _MOST_TOKENS)].float() for each in (x, y))
        gain = 1 if job.gain is None else job.gain
        moved = (job.input_quantizer(x * gain) / gain - x) @ weight_matrix(job.layer).T
        errors[job].append(moved.norm(dim=1) / y.norm(dim=1).clamp(min=1e-30))

    static = (job for job in limits if job.activations == "static" and job.role == "linear")
    observe(model, batches, {job.layer: partial(watch, job) for job in static}, "Checking the ranges")
    coarse = [job for job, each in errors.items() if torch.cat(each).mean() > limits[job]]
    for job in coarse:
        _make_dynamic(job, target)
    why = "has dynamic activations: a static range moved its own output by more than max_error."
    manifest.note(why, [job.name for job in coarse])


def _make_dynamic(job: Job, target: Target) -> None:
    job.set_activations("dynamic", target)
    assert job.activation_format is not None
    job.input_quantizer, job.output_quantizer = ActivationQuantizer(job.activation_format), None


def _moved(what: str, error: float, limit: float) -> str:
    return f"{what} moved the model's output by {error:.1%} (max_error is {limit:.1%})"


def _gives_up_integers(
    job: Job, error: float, limit: float, probe: _Probe, target: Target, manifest: Manifest
) -> bool:
    """False if giving up its static range is enough."""
    if job.activations == "static" and job.role == "linear":
        reason = _moved("a static range", error, limit)
        _make_dynamic(job, target)
        if (error := probe.error([job])) <= limit:
            manifest.note(f"has dynamic activations: {reason}.", [job.name])
            return False
    manifest.left_in_float[job.name] = float_compute(_moved("integer activations", error, limit))
    job.set_activations(None, target)
    job.input_quantizer = job.output_quantizer = None
    return True


def _gives_up_weights(job: Job, error: float, limit: float, manifest: Manifest) -> bool:
    if job.tied:
        reason = _moved("its weight", error, limit)
        manifest.note(f"{reason}, but it is tied to {job.tied[0].name} and stays.", [job.name])
    else:
        manifest.left_in_float[job.name] = _moved(f"{job.weights.name} weights", error, limit)
    return not job.tied
