"""Measuring how far a change moves a model's output, on a few batches."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from halka.calibration.batches import Batch
from halka.calibration.class_scores import are_scores, by_token, class_error
from halka.calibration.data import work_in
from halka.calibration.observe import run_checked, without_padding
from halka.calibration.waveforms import as_heard
from halka.errors import HalkaError
from halka.graph import StaticModel, named_outputs
from halka.graph.calls import WatchedOutputs

_MOST_OUTPUT_VALUES = 2**24
_FEWEST_ROWS = 8  # to tell a spread from
_WIDE, _OF_THE_MEAN = 32, 0.9


class Probe:
    """The first batches, up to about `samples` rows, with the model's answers as it is now.

    Attributes:
        classes: whether the error of a lone output of class scores is that among the classes in contention.
        class_shares: if `centred`, for each error so far, the square of that over the plain one's.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Batch],
        samples: float,
        centred: bool = False,
        classes: bool = False,
    ) -> None:
        self._centred, self.classes = centred, classes
        self.class_shares: list[float] = []
        self.batches: list[Batch] = []
        self._answers: list[list[Tensor]] = []
        for batch in batches:
            batch = replace(batch, direct=isinstance(model, StaticModel))  # all are called as this one is
            self.batches.append(batch)
            self._answers.append(_answers_of(model, batch, len(self.batches), centred))
            values = sum(x.numel() for each in self._answers for x in each)
            if sum(each.size for each in self.batches) >= samples or values >= _MOST_OUTPUT_VALUES:
                break

    def __len__(self) -> int:
        return len(self.batches)

    def error(self, model: nn.Module, refitted: bool = False) -> float:
        """That of the output which moved the most. If `refitted`, a lone row gets its old mean and spread."""
        found = [_answers_of(model, batch, n, self._centred) for n, batch in enumerate(self.batches, 1)]
        sides = [
            [list(map(by_token, x)) if self.classes else x for x in side] for side in (found, self._answers)
        ]
        by_output = list(zip(*(zip(*side, strict=False) for side in sides), strict=False))
        if (
            refitted
            and len(by_output) == 1
            and len({x.shape[1:] for side in by_output[0] for x in side}) == 1
        ):
            ours, exact = map(torch.cat, by_output[0])
            if ours.ndim == 2 and len(ours) == len(exact) >= _FEWEST_ROWS:
                by_output = [
                    ((exact.mean(0) + matching_gain(ours, exact) * (ours - ours.mean(0)),), (exact,))
                ]
        inputs = list(self.batches[0].tensors.values()) if self.batches else []
        plain = max((output_error(ours, exact, inputs) for ours, exact in by_output), default=0.0)
        scores = [x for side in by_output[0] for x in side] if self._centred and len(by_output) == 1 else []
        alike = all(are_scores(x) and x.shape[1] == scores[0].shape[1] for x in scores)
        if not (scores and alike and 0 < plain < torch.inf):
            return plain
        ours, exact = map(torch.cat, by_output[0])
        error = class_error(ours, exact) if ours.shape == exact.shape else plain
        self.class_shares.append((error / plain) ** 2)
        return error if self.classes else plain


def few_samples(
    model: nn.Module, batches: Iterable[Batch], count: int = 16, most: float = 2**21
) -> list[Batch]:
    """The first samples, to the `most` work. A batch stays whole if the model cannot take a part."""
    found: list[Batch] = []
    for batch in batches:
        work = max(map(work_in, batch.tensors.values()), default=0) / max(batch.size, 1)
        room = int(min(count, max(2, most / max(work, 1)))) - sum(each.size for each in found)
        if batch.size >= room:
            return [*found, _head(model, batch, room)] if room > 0 else found
        found.append(batch)
    return found


def _head(model: nn.Module, batch: Batch, rows: int) -> Batch:
    if batch.size > rows:
        part = batch.map(lambda x: x[:rows] if x.ndim and len(x) == batch.size else x)
        with suppress(HalkaError):
            run_checked(model, part, 1)
            return part
    return batch


def matching_gain(found: Tensor, exact: Tensor) -> float:
    """[samples, values] -> the factor that makes `found` vary between samples as much as `exact` does."""
    if len(found) < _FEWEST_ROWS:
        return 1
    return float((exact.float().var(0).sum() / found.float().var(0).sum()).sqrt().nan_to_num(1, 1))


def _answers_of(model: nn.Module, batch: Batch, number: int, centred: bool) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):  # a model that samples draws the same each time
        torch.default_generator.manual_seed(number)
        return answers(run_checked(model, batch, number), batch, centred)


def answers(output: object, batch: Batch, centred: bool = False) -> list[Tensor]:
    """The float tensors of a model's output, without padding, or hidden states that come beside logits.

    If `centred`, wide rows lose most of their mean. A shift common to all class scores changes no answer, yet
    can be most of their error. In any other wide row it is one direction of many.
    """
    found, outputs = [], named_outputs(output)
    watched = [("", x) for x in output.watched] if isinstance(output, WatchedOutputs) else []
    for name, x in (*outputs.items(), *watched):
        if x.is_floating_point() and x.numel() and not ("logits" in outputs and "hidden_state" in name):
            x = without_padding(x, batch.mask).float()
            wide = centred and x.ndim > 1 and (name == "logits" or (x.ndim == 2 and x.shape[1] >= _WIDE))
            shift = (
                _OF_THE_MEAN * x.nan_to_num(0, 0, 0).mean(-1, keepdim=True) if wide and x.shape[-1] > 1 else 0
            )
            found.append(x - shift)
    return found


def output_error(found: Iterable[Tensor], exact: Iterable[Tensor], inputs: Sequence[Tensor] = ()) -> float:
    """The root mean square error, as a share of the output's spread.

    In a feature map each channel counts alike, however small, since what reads it may scale it up.
    """
    sums, by_channel = torch.zeros(4, dtype=torch.float64), []
    for ours, theirs in zip(found, exact, strict=True):
        if ours.shape != theirs.shape:  # a count of detections, say; there is nothing to subtract
            continue
        ours, theirs = as_heard(ours, theirs, inputs)
        finite = theirs.isfinite()
        ours, theirs = ours.where(finite, 0), theirs.where(finite, 0)
        noise = (ours - theirs).square().nan_to_num(nan=torch.inf)
        totals = (finite, noise, theirs, theirs.square())
        sums += torch.stack([x.cpu().sum(dtype=torch.float64) for x in totals])
        if theirs.ndim > 2:
            power = theirs.square().transpose(0, 1).flatten(1).mean(1)
            ratios = (noise.transpose(0, 1).flatten(1).mean(1) / power)[power > 0].sqrt().clamp(max=1)
            by_channel.append(float(ratios.mean().nan_to_num()))
    _, error, mean, square = (sums / sums[0].clamp(min=1)).tolist()
    # An offset common to all outputs carries no answer; but an output may be nothing else.
    signal = max(square - mean**2, 0.01 * square, 1e-30)
    return max((error / signal) ** 0.5, sum(by_channel) / max(len(by_channel), 1))
