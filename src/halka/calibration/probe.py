"""Measuring how far a change moves a model's output, on a few batches."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from halka.calibration.batches import Batch
from halka.calibration.observe import run_checked, without_padding
from halka.graph import named_outputs

_MOST_OUTPUT_VALUES = 2**24


class Probe:
    """The first batches, up to about `samples` rows, with the model's answers as it is now."""

    def __init__(self, model: nn.Module, batches: Iterable[Batch], samples: float) -> None:
        self._batches: list[Batch] = []
        self._answers: list[list[Tensor]] = []
        for batch in batches:
            self._batches.append(batch)
            self._answers.append(answers(run_checked(model, batch, len(self._batches)), batch))
            values = sum(x.numel() for each in self._answers for x in each)
            if sum(each.size for each in self._batches) >= samples or values >= _MOST_OUTPUT_VALUES:
                break

    def __len__(self) -> int:
        return len(self._batches)

    def error(self, model: nn.Module) -> float:
        """That of the output which moved the most."""
        found = [answers(run_checked(model, batch, n), batch) for n, batch in enumerate(self._batches, 1)]
        by_output = zip(zip(*found, strict=False), zip(*self._answers, strict=False), strict=False)
        return max((output_error(ours, exact) for ours, exact in by_output), default=0.0)


def answers(output: object, batch: Batch) -> list[Tensor]:
    """The float tensors of a model's output, without padding."""
    tensors = named_outputs(output).values()
    return [without_padding(x, batch.mask).float() for x in tensors if x.is_floating_point() and x.numel()]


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
