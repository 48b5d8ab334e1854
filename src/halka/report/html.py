"""report.html: a report as one page that needs no script and no other file."""

import math
import os
from typing import Any

import yaml
from rich.text import Text

from halka.backends.table import BACKENDS
from halka.files import staged_file
from halka.layers import LayerSummary, by_reason
from halka.measure.details import Details, LayerDetails
from halka.measure.results import Estimate, Results
from halka.report import terminal, wording
from halka.report.pareto import main_score, pareto_plots
from halka.report.wording import change_text, latency_text
from halka.spec import Budget
from halka.tasks.table import METRICS
from halka.text import count_text, size_text

_TONES = {"green": "good", "red": "bad"}


def write_html(report: Results, path: str | os.PathLike[str]) -> None:
    page = render_html(report)
    with staged_file(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def render_html(report: Results) -> str:
    import jinja2

    from halka.report import charts  # matplotlib is slow to import

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("halka.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": size_text,
        "count": count_text,
        "zeros": wording.share_text,
        "percent": _percent,
        "ms": _milliseconds,
        "seconds": _seconds,
        "tone": _tone,
        "layer": lambda name: name or "(the model)",
        "drop": _drop_text,
    }
    details = report.details or Details()
    layers = [(layer, details.layers.get(layer.name, LayerDetails())) for layer in report.layers]
    worst = [(layer, found) for layer, found in layers if found.weights or found.inputs]
    return environment.get_template("report.html").render(
        report=report,
        search=report.search,
        details=details,
        terminal=terminal,
        charts=charts,
        metrics=METRICS,
        headlines=_headlines(report),
        rows=wording.comparison_rows(report),
        budget=report.search and _budget_text(report.search.budget, report),
        plots=[] if report.gguf and not report.search else pareto_plots(report),
        layers=[pair for pair in layers if not _is_norm(pair[0])],
        norms=[pair for pair in layers if _is_norm(pair[0])],
        worst=sorted(worst, key=lambda pair: -(pair[1].error or 0)),
        skipped={
            "Not pruned": by_reason(report.frozen.items()),
            "Left in float": by_reason(report.left_in_float.items()),
        },
        usage=details.usage or ("" if details.library_usage else _any_file(report.target)),
        recipe=yaml.safe_dump(report.recipe, sort_keys=False, default_flow_style=None, allow_unicode=True),
    )


def _any_file(target: str) -> str:
    return BACKENDS[target].usage if target in BACKENDS else ""


def _is_norm(layer: LayerSummary) -> bool:
    return "Norm" in layer.kind and layer.flops is None


def _headlines(report: Results) -> list[tuple[str, str | Text, str]]:
    """A label, the change, and the figures behind it: for size, latency and quality."""
    old, new = report.original, report.compressed
    size = change_text(old.bytes, new.bytes, "smaller", "larger", wording.SAME_SIZE)
    speed = change_text(old.ms, new.ms, "faster", "slower", wording.SAME_SPEED)
    memory = f"; {size_text(new.working_memory_bytes)} in memory" if new.working_memory_bytes else ""
    found: list[tuple[str, str | Text, str]] = [
        ("Size", size, f"{size_text(old.bytes)} → {size_text(new.bytes)}{memory}"),
        (
            "Time for a token" if report.gguf else "Latency" + ", predicted" * bool(new.latency_here),
            speed,
            f"{latency_text(old.latency)} → {latency_text(new.latency)}",
        ),
    ]
    if old.multiplications and new.multiplications:
        fewer = change_text(old.multiplications, new.multiplications, "fewer", "more", wording.SAME_SIZE)
        counts = (wording.number_text(each) for each in (old.multiplications, new.multiplications))
        found[1] = "Multiplications", fewer, " → ".join(counts)
    quality = report.quality
    if quality is None or not (quality.scores or quality.agreement):
        return [*found, ("Quality", "not measured", "no data to measure it on")]
    if metric := main_score(quality):
        before, after = quality.reference_scores[metric.name], quality.scores[metric.name]
        figures = f"{metric.form.format(before)} → {metric.form.format(after)}"
        return [*found, (metric.label, wording.score_change(metric, before, after), figures)]
    for metric in sorted(map(METRICS.__getitem__, quality.agreement), key=lambda each: each.perfect != 100):
        samples = count_text(quality.samples, "sample")
        return [*found, (metric.label, metric.form.format(quality.agreement[metric.name]), f"on {samples}")]
    return found


def _budget_text(budget: Budget, report: Results) -> str:
    drops = [each.drop for each in (report.search.rungs if report.search else ()) if each.drop]
    unit = (METRICS[drops[0].name].unit or "") if drops else " points"
    unit = unit.removesuffix("s" * (budget.max_drop == 1))
    limits = [
        budget.max_drop is not None and f"a loss of at most {budget.max_drop:g}{unit}",
        budget.min_agreement and f"an agreement of at least {budget.min_agreement:g}%",
        budget.max_size and f"at most {size_text(budget.max_size)}",
        budget.max_memory and f"at most {size_text(budget.max_memory)} of working memory",
        budget.speedup and f"at least {budget.speedup:g}× faster",
    ]
    text = ", ".join(limit for limit in limits if isinstance(limit, str))
    return f"{text}, with {budget.confidence:.0%} confidence" if budget.confidence else text


def _drop_text(drop: Estimate) -> tuple[str, str]:
    """As a change of the score, like the other tables; and its interval."""
    metric = METRICS[drop.name]
    ends = sorted(drop.interval or (), reverse=not metric.rises)
    return f"{metric.change_text(drop.value)}{metric.unit}", " to ".join(map(metric.change_text, ends))


def _tone(cell: Any) -> str:
    return _TONES.get(str(cell.style), "") if isinstance(cell, Text) else ""


def _percent(share: float) -> str:
    return "0" if share == 0 else "<0.01%" if share < 1e-4 else f"{share:.{2 if share < 0.1 else 1}%}"


def _milliseconds(ms: float) -> str:
    return f"{ms:,.{min(3, max(0, 2 - math.floor(math.log10(ms)))) if ms > 0 else 0}f}"


def _seconds(seconds: float) -> str:
    return f"{seconds / 60:,.1f} min" if seconds >= 120 else f"{seconds:.{int(seconds < 10)}f} s"
