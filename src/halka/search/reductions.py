"""Fewer tokens or pixels: a few choices for the whole model, each with its measured error."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import BaseModel

from halka.calibration import Probe
from halka.errors import ModelError
from halka.layers import Edit
from halka.layers.merging import WHOLE
from halka.progress import track
from halka.pruning.editing import edited
from halka.pruning.resolution import LEAST_SIDE, images_of, resizing
from halka.pruning.state import Run
from halka.pruning.tokens import Encoder, find_encoder, has_blocks

_SIDES = (0.93, 0.86, 0.79, 0.71, 0.64, 0.57, 0.5)  # of the images' own
_CROPPED_SIDES = (0.93, 0.89, 0.86)  # a wider border is too much to go unread
_KEPT = np.array([100, 92, 84, 76, 68, 60, 52, 45, 38, 32, 26, 20, 15, 10])  # hundredths of the tokens
_TRIED = 60, 26
_TIMES = (0.92, 0.84, 0.76, 0.68, 0.6, 0.52, 0.44, 0.36)  # of the encoder's, that schedules are found for
# Shares of a block's time: for merging after it, and for the last one if only its first token is read.
_MERGING, _FOR_ONE_TOKEN = 0.04, 0.2
_USUAL_TRIALS = 6  # of sizes or schedules, until one is far beyond the budget
_FAR_BEYOND, _HOPELESS = 4, 2  # times the error of interest: for a choice, and for one block's milder trial


class Reduction(BaseModel):
    """`step` is for a recipe, and `edit` is what it does to the original."""

    step: dict[str, Any]
    edit: Edit
    summary: str
    error: float

    @property
    def kind(self) -> tuple[str, bool]:
        """Those of one kind come from the mildest on."""
        ((name, settings),) = self.step.items()
        return name, "crop" in settings


def measure_reductions(
    run: Run,
    probes: Callable[[int], Sequence[Probe]],
    interest: float,
    refused: dict[str, str],
    harm: float = 1,
) -> Iterator[Reduction]:
    """From the mildest on. `probes` gives those to use so many times, and the worst of them counts.

    `refused` is told why a transformer's tokens cannot merge. Of a resize's error, `harm` is what counts.
    """
    probes = cache(probes)

    def error(edit: Edit, trials: int = _USUAL_TRIALS) -> float:
        model, resized = edited(run.model, edit), "resized" in edit
        worst = max(min(probe.error(model, resized), 1e3) for probe in probes(trials))
        return worst**2 * (harm if resized else 1)

    for choices in (
        _sizes(run, crop=False),
        _sizes(run, crop=True),
        _schedules(run, error, interest, refused),
    ):
        worst = 0.0
        with suppress(ModelError):  # the model has no such thing to spare
            for step, edit, summary in choices:
                if (worst := max(worst, error(edit))) > _FAR_BEYOND * interest:
                    break
                yield Reduction(step=step, edit=edit, summary=summary, error=worst)


def _sizes(run: Run, crop: bool) -> Iterator[tuple[dict[str, Any], Edit, str]]:
    example = run.calls()[0]
    side = min(example[images_of(run.model, example)].shape[2:])
    multiple, shares = (16 if side >= 128 else 4) // (1 + crop), _CROPPED_SIDES if crop else _SIDES
    sizes = dict.fromkeys(round(side * share / multiple) * multiple for share in shares)
    for size in track([size for size in sizes if LEAST_SIDE <= size < side], "Trying smaller images"):
        with suppress(ModelError):  # a network may take only some sizes
            step = {"resize": {"size": size, **({"crop": True} if crop else {})}}
            yield step, resizing(run.model, example, size, crop), "cropped to " * crop + f"{size} pixels"


def _schedules(
    run: Run, error: Callable[[Edit, int], float], interest: float, refused: dict[str, str]
) -> Iterator[tuple[dict[str, Any], Edit, str]]:
    if not has_blocks(run.model, example := run.calls()[0]):
        return
    try:
        encoder = find_encoder(run.model, example)
    except ModelError as reason:
        refused["tokens"] = str(reason).rstrip(".")
        return
    if not run.skipped.isdisjoint(
        x for block in encoder.blocks for x in run.model.get_submodule(block).modules()
    ):
        return
    inner = encoder.blocks[:-1]
    curves, errors = list[np.ndarray](), [0.0]
    for block in track(inner[::-1], "Merging tokens after each block"):
        if errors[0] < _HOPELESS * interest:  # or an earlier block, which more depends on, is no better
            errors = [error(encoder.merging({block: keep}), len(_TRIED) * len(inner)) for keep in _TRIED]
        curves.insert(0, _curve(errors))
    found = [best_schedule(np.array(curves), _times(encoder), price) for price in np.geomspace(1e-4, 3, 80)]
    nearest = (min(found, key=lambda schedule: abs(schedule[1] - time))[0] for time in _TIMES)
    for schedule in track(list(dict.fromkeys(nearest)), "Trying each schedule"):
        steps = zip(inner, pairwise((WHOLE, *schedule)), strict=True)
        if keep := {block: after for block, (before, after) in steps if after < before}:
            step = {"merge": {"keep": {block: share / WHOLE for block, share in keep.items()}}}
            yield step, encoder.merging(keep), f"tokens merged to {schedule[-1]}%"


def _times(encoder: Encoder) -> np.ndarray:
    return np.array([*[1.0] * (len(encoder.blocks) - 1), 1 if encoder.restore else _FOR_ONE_TOKEN])


def _curve(errors: list[float]) -> np.ndarray:
    """The root of the error at each of `_KEPT`: a power of the cut's depth, fitted to those at `_TRIED`."""
    depths, roots = -np.log(np.array(_TRIED) / WHOLE), np.sqrt(np.maximum(errors, 1e-12))
    power = np.clip(math.log(roots[1] / roots[0]) / math.log(depths[1] / depths[0]), 1.1, 2.5)
    scale = math.exp(np.mean(np.log(roots / depths**power)))
    return scale * np.log(WHOLE / _KEPT) ** power


def best_schedule(curves: np.ndarray, times: np.ndarray, price: float) -> tuple[tuple[int, ...], float]:
    """The tokens left after each block but the last, for the least error plus `price` × time; and that time.

    curves: [blocks − 1, shares], the root of the error of merging after one block alone. The tokens between
    two shares are taken to cost what they add to that block's curve. It is solved by dynamic programming.
    """
    times, before, after = times / times.sum(), *np.ogrid[: len(_KEPT), : len(_KEPT)]
    least, came_from = np.where(_KEPT == WHOLE, 0, np.inf), []
    for curve, following in zip(curves, times[1:], strict=True):
        time = following * _KEPT[after] / WHOLE + _MERGING * times[0] * (after > before)
        step = np.where(after >= before, curve[after] - curve[before] + price * time, np.inf)
        came_from.append((totals := least[:, None] + step).argmin(0))
        least = totals.min(0)
    path = [int(least.argmin())]
    for sources in reversed(came_from[1:]):
        path.insert(0, int(sources[path[0]]))
    return tuple(_KEPT[path].tolist()), float(times[0] + times[1:] @ _KEPT[path] / WHOLE)
