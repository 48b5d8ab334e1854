"""Measuring what each layer's quantization does to the output, and backing off where it is too much."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from halka.calibration import Batch, run_checked, without_padding
from halka.graph import named_outputs
from halka.layers import ActivationQuantizer, Ledger, compress_layer, replace_modules
from halka.progress import stage
from halka.quantization.activations import Edges
from halka.quantization.jobs import Job, float_compute
from halka.spec import Target

AUTOMATIC_LIMIT = 0.05
_PROBE_SAMPLES = 24
_PROBE_OUTPUT_VALUES = 2**24


def assemble(model: nn.Module, jobs: list[Job], edges: Edges) -> tuple[nn.Module, dict[nn.Module, nn.Module]]:
    """Put these jobs' compressed layers into the model. Returns its root, and the way back."""
    built = {
        job.layer: compress_layer(
            job.layer,
            job.stores,
            bias=job.bias,
            gain=job.gain,
            input_quantizer=job.input_quantizer,
            output_quantizer=job.output_quantizer,
        )
        for job in jobs
    }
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


@dataclass
class _Probe:
    """A few batches with the float model's answers."""

    model: nn.Module
    edges: Edges
    cases: list[tuple[Batch, list[Tensor]]]

    @classmethod
    def of(cls, model: nn.Module, edges: Edges, batches: Iterable[Batch]) -> "_Probe":
        edges.install(model, [])
        cases, samples, values = [], 0, 0
        for number, batch in enumerate(batches, 1):
            cases.append((batch, _answers(model, batch, number)))
            samples += batch.size
            values += sum(answer.numel() for answer in cases[-1][1])
            if samples >= _PROBE_SAMPLES or values >= _PROBE_OUTPUT_VALUES:
                break
        return cls(model, edges, cases)

    def error(self, jobs: list[Job]) -> float:
        """How far the output moves when these jobs alone are compressed."""
        root, back = assemble(self.model, jobs, self.edges)
        try:
            found = [_answers(root, batch, number) for number, (batch, _) in enumerate(self.cases, 1)]
        finally:
            replace_modules(root, back)
        by_output = zip(
            zip(*found, strict=False), zip(*(exact for _, exact in self.cases), strict=False), strict=False
        )
        return max((output_error(ours, exact) for ours, exact in by_output), default=0.0)


def _answers(model: nn.Module, batch: Batch, number: int) -> list[Tensor]:
    outputs = named_outputs(run_checked(model, batch, number)).values()
    return [without_padding(x, batch.mask).float() for x in outputs if x.is_floating_point() and x.numel()]


def output_error(found: Iterable[Tensor], exact: Iterable[Tensor]) -> float:
    """The root mean square error, as a share of the output's spread.

    In a feature map each channel counts alike, however small, since what reads it may scale it up.
    """
    errors, weights = [], []
    for ours, theirs in zip(found, exact, strict=True):
        if ours.shape != theirs.shape:  # a count of detections, say; there is nothing to subtract
            continue
        finite = theirs.isfinite()
        ours, theirs = ours.where(finite, 0), theirs.where(finite, 0)
        noise = (ours - theirs).square().nan_to_num(nan=torch.inf)
        # An offset common to all outputs carries no answer; but an output may be nothing else.
        signal = torch.maximum(theirs.var(correction=0), 0.01 * theirs.square().mean())
        error = (noise.mean() / signal.clamp(min=1e-30)).sqrt()
        if theirs.ndim > 2:
            power = theirs.square().transpose(0, 1).flatten(1).mean(1)
            ratios = (noise.transpose(0, 1).flatten(1).mean(1) / power)[power > 0].sqrt().clamp(max=1)
            error = torch.maximum(error, ratios.mean().nan_to_num())
        errors.append(float(error) ** 2 * theirs.numel())
        weights.append(theirs.numel())
    return (sum(errors) / sum(weights)) ** 0.5 if weights else 0.0


def guard(
    model: nn.Module, batches: Iterable[Batch], jobs: list[Job], edges: Edges, target: Target, ledger: Ledger
) -> list[Job]:
    """Back off each layer that alone moves the output by more than its limit. Returns the jobs left."""
    limits = {job: limit for job in jobs if (limit := limit_of(job)) is not None}
    if not limits:
        return jobs
    dropped = set()
    with stage("Measuring each layer's error", len(limits)) as advance:
        probe = _Probe.of(model, edges, batches)
        # Errors add up, so a set of layers within the limit clears all its members.
        pending = [list(limits)]
        while pending:
            suspects = pending.pop()
            error = probe.error(suspects)
            if error > min(limits[job] for job in suspects):
                if len(suspects) > 1:
                    half = len(suspects) // 2
                    pending += [suspects[half:], suspects[:half]]
                    continue
                if not _back_off(suspects[0], error, limits[suspects[0]], probe, target, ledger):
                    dropped.add(suspects[0])
            for _ in suspects:
                advance()
    return [job for job in jobs if job not in dropped]


def _back_off(job: Job, error: float, limit: float, probe: _Probe, target: Target, ledger: Ledger) -> bool:
    """Give up as little as will do: static ranges, then integer arithmetic, then (False) everything."""

    def why(what: str) -> str:
        return f"{what} moved the model's output by {error:.1%} (max_error is {limit:.1%})"

    if job.activations == "static" and job.role == "linear":
        reason = why("a static range")
        job.set_activations("dynamic", target)
        assert job.activation_format is not None
        job.input_quantizer = ActivationQuantizer(job.activation_format)
        if (error := probe.error([job])) <= limit:
            ledger.note(f"has dynamic activations: {reason}.", [job.name])
            return True
    if job.activations:
        ledger.left_in_float[job.name] = float_compute(why("integer activations"))
        job.set_activations(None, target)
        job.input_quantizer = job.output_quantizer = None
        if (error := probe.error([job])) <= limit:
            return True
    if job.tied:
        ledger.note(f"{why('its weight')}, but it is tied to {job.tied[0].name} and stays.", [job.name])
        return True
    ledger.left_in_float[job.name] = why(f"{job.weights.name} weights")
    return False
