"""A report's files as points of quality against latency and size, ready to draw."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from halka.measure.results import Estimate, Results
from halka.tasks.metrics import COSINE, MATCH, RELATIVE_ERROR, USERS_METRIC, Metric, Quality
from halka.tasks.table import METRICS

Kind = Literal["original", "within", "outside"]


@dataclass(frozen=True)
class Point:
    label: str
    kind: Kind
    x: float
    y: float | None  # None if it was not evaluated
    interval: tuple[float, float] | None = None
    chosen: bool = False


@dataclass(frozen=True)
class Axis:
    label: str
    limit: float | None = None  # the budget's
    less_is_better: bool = True


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    points: list[Point]


@dataclass(frozen=True)
class _File:
    label: str
    kind: Kind
    ms: float  # or millions of multiplications
    bytes: int
    drop: Estimate | None = None
    agreement: Estimate | None = None
    chosen: bool = False


_Values = list[tuple[float | None, tuple[float, float] | None]]  # for each file: a value, and its interval


def pareto_plots(report: Results) -> list[Plot]:
    """Each measure of quality against latency and against size; with none, size against latency."""
    files, budget = _files(report), report.search and report.search.budget
    unit, factor = ("MB", 1e6) if report.original.bytes >= 1e6 else ("kB", 1e3)
    slowest = files[0].ms / budget.speedup if budget and budget.speedup else None
    largest = budget.max_size / factor if budget and budget.max_size else None
    latency = "Predicted latency" if report.timing.predicted_for else "Latency"
    time, label = "latency", f"{latency} (ms)"
    if report.original.multiplications:
        time, label = "multiplications", "Multiplications (millions)"
    costs = {
        time: (Axis(label, slowest), [file.ms for file in files]),
        "size": (Axis(f"Size ({unit})", largest), [file.bytes / factor for file in files]),
    }
    if any(math.isnan(file.ms) for file in files):
        del costs[time]
    measures = _score(report, files)
    if not measures or (budget and budget.min_agreement):
        measures |= _agreement(files, budget.min_agreement if budget else None)
    if not measures:
        axis, sizes = costs.pop("size")
        measures = {"Size": (axis, [(size, None) for size in sizes])}
    return [
        Plot(f"{measure} against {cost}", x, y, list(map(_point, files, xs, ys)))
        for measure, (y, ys) in measures.items()
        for cost, (x, xs) in costs.items()
    ]


def _point(file: _File, x: float, measured: tuple[float | None, tuple[float, float] | None]) -> Point:
    y, interval = measured
    y = y if y is not None and math.isfinite(y) else None
    drawn = y is not None and interval is not None and all(map(math.isfinite, interval))
    return Point(file.label, file.kind, x, y, interval if drawn else None, file.chosen)


def _files(report: Results) -> list[_File]:
    old, new = ((x.multiplications or 0) / 1e6 or x.ms for x in (report.original, report.compressed))
    original = _File("original", "original", old, report.original.bytes)
    if report.search is None:
        file = _File("compressed", "within", new, report.compressed.bytes)
        return [original, replace(file, drop=_drop_of(report), agreement=_agreement_of(report), chosen=True)]
    return [original] + [
        _File(
            str(index + 1),
            "outside" if candidate.misses else "within",
            original.ms / candidate.speedup,
            candidate.bytes,
            candidate.drop,
            candidate.agreement,
            index == report.search.chosen,
        )
        for index, candidate in enumerate(report.search.rungs)
    ]


def main_score(quality: Quality) -> Metric | None:
    """The user's own, or else the first that both models have."""
    names = [name for name in quality.scores if name in quality.reference_scores]
    return USERS_METRIC if USERS_METRIC.name in names else METRICS[names[0]] if names else None


def _drop_of(report: Results) -> Estimate | None:
    if (quality := report.quality) is None or (metric := main_score(quality)) is None:
        return None
    return Estimate(
        name=metric.name,
        value=metric.drop(quality.reference_scores[metric.name], quality.scores[metric.name]),
        interval=quality.interval_of(metric.name),
    )


def _agreement_of(report: Results) -> Estimate | None:
    """The first share in percent, or else the cosine."""
    found = dict(report.quality.agreement) if report.quality else {}
    if RELATIVE_ERROR.name in found:
        found[MATCH.name] = 100 * (1 - found[RELATIVE_ERROR.name])
    names = [name for name in found if METRICS[name].perfect == 100] + [COSINE.name] * (COSINE.name in found)
    return Estimate(name=names[0], value=found[names[0]]) if names else None


def _score(report: Results, files: list[_File]) -> dict[str, tuple[Axis, _Values]]:
    name = next((file.drop.name for file in files if file.drop), "")
    qualities = [
        report.quality,
        *(candidate.quality for candidate in (report.search.rungs if report.search else ())),
    ]
    old = next(
        (each.reference_scores[name] for each in qualities if each and name in each.reference_scores), None
    )
    if old is None:
        return {}

    metric, most = METRICS[name], report.search.budget.max_drop if report.search else None
    score = partial(metric.after, old)
    axis = Axis(_with_unit(metric), None if most is None else score(most), metric.rises)
    return {metric.label: (axis, [(old, None), *(_scaled(file.drop, score) for file in files[1:])])}


def _agreement(files: list[_File], least: float | None) -> dict[str, tuple[Axis, _Values]]:
    if (metric := next((METRICS[file.agreement.name] for file in files if file.agreement), None)) is None:
        return {}
    values: _Values = [(metric.perfect, None), *(_scaled(file.agreement, float) for file in files[1:])]
    return {"Agreement": (Axis(_with_unit(metric), least, less_is_better=False), values)}


def _with_unit(metric: Metric) -> str:
    return f"{metric.label} (%)" if metric.form.endswith("%") and "%" not in metric.label else metric.label


def _scaled(
    estimate: Estimate | None, scale: Callable[[float], float]
) -> tuple[float | None, tuple[float, float] | None]:
    if estimate is None:
        return None, None
    ends = estimate.interval and sorted(map(scale, estimate.interval))
    return scale(estimate.value), (ends[0], ends[1]) if ends else None
