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
from halka.report import terminal
from halka.report.pareto import pareto_plots
from halka.report.terminal import AGREEMENTS, SCORES, change_text, latency_text
from halka.spec import Budget
from halka.tasks.metrics import DROP_UNITS
from halka.text import size_text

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
        "count": terminal.count_text,
        "zeros": terminal.share_text,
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
        headlines=_headlines(report),
        rows=terminal.comparison_rows(report),
        budget=report.search and _budget_text(report.search.budget, report),
        plots=[] if report.gguf else pareto_plots(report),
        layers=[pair for pair in layers if not _is_norm(pair[0])],
        norms=[pair for pair in layers if _is_norm(pair[0])],
        worst=sorted(worst, key=lambda pair: -(pair[1].error or 0)),
        skipped={
            "Not pruned": by_reason(report.frozen.items()),
            "Left in float": by_reason(report.left_in_float.items()),
        },
        usage=details.usage or (BACKENDS[report.target].usage if report.target in BACKENDS else ""),
        recipe=yaml.safe_dump(report.recipe, sort_keys=False, default_flow_style=None, allow_unicode=True),
    )


def _is_norm(layer: LayerSummary) -> bool:
    return "Norm" in layer.kind and layer.flops is None


def _headlines(report: Results) -> list[tuple[str, str | Text, str]]:
    """A label, the change, and the figures behind it: for size, latency and quality."""
    old, new = report.original, report.compressed
    size = change_text(old.bytes, new.bytes, "smaller", "larger", terminal.SAME_SIZE)
    speed = change_text(old.ms, new.ms, "faster", "slower", terminal.SAME_SPEED)
    memory = f"; {size_text(new.working_memory_bytes)} in memory" if new.working_memory_bytes else ""
    found: list[tuple[str, str | Text, str]] = [
        ("Size", size, f"{size_text(old.bytes)} → {size_text(new.bytes)}{memory}"),
        (
            "Time for a token" if report.gguf else "Latency" + ", predicted" * bool(new.latency_here),
            speed,
            f"{latency_text(old.latency)} → {latency_text(new.latency)}",
        ),
    ]
    quality = report.quality
    if quality is None or not (quality.scores or quality.agreement):
        return [*found, ("Quality", "not measured", "no data to measure it on")]
    for name in sorted(
        quality.scores.keys() & quality.reference_scores.keys(), key=lambda x: (x != "metric", x)
    ):
        label, form, change = SCORES[name]
        before, after = quality.reference_scores[name], quality.scores[name]
        return [*found, (label, change(before, after), f"{form.format(before)} → {form.format(after)}")]
    for name in sorted(quality.agreement, key=lambda name: not AGREEMENTS[name][1].endswith("}%")):
        label, form = AGREEMENTS[name]
        samples = terminal.count_text(quality.samples, "sample")
        return [*found, (label, form.format(quality.agreement[name]), f"on {samples}")]
    return found


def _budget_text(budget: Budget, report: Results) -> str:
    name = next(
        (
            candidate.drop.name
            for candidate in (report.search.rungs if report.search else ())
            if candidate.drop
        ),
        "",
    )
    unit = DROP_UNITS.get(name, " points").removesuffix("s" * (budget.max_drop == 1))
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
    sign, form = (1 if drop.name == "perplexity" else -1), "{:+.3g}" if drop.name == "metric" else "{:+.2f}"
    ends = sorted(sign * end + 0.0 for end in drop.interval or ())
    value = form.format(sign * drop.value + 0.0) + DROP_UNITS.get(drop.name, " points")
    return value, " to ".join(map(form.format, ends))


def _tone(cell: Any) -> str:
    return _TONES.get(str(cell.style), "") if isinstance(cell, Text) else ""


def _percent(share: float) -> str:
    return "0" if share == 0 else "<0.01%" if share < 1e-4 else f"{share:.{2 if share < 0.1 else 1}%}"


def _milliseconds(ms: float) -> str:
    return f"{ms:,.{min(3, max(0, 2 - math.floor(math.log10(ms)))) if ms > 0 else 0}f}"


def _seconds(seconds: float) -> str:
    return f"{seconds / 60:,.1f} min" if seconds >= 120 else f"{seconds:.{int(seconds < 10)}f} s"
