"""Reports as text for a terminal of 80 columns."""

import io
import math
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from halka.errors import printable
from halka.layers import by_reason
from halka.measure.results import (
    Latency,
    Machine,
    Measurement,
    Results,
    SearchSummary,
    Timing,
)
from halka.report.wording import (
    AN_ESTIMATE,
    comparison_rows,
    floor_missed,
    gguf_facts,
    latency_text,
    machine_text,
    number_text,
    overlap_text,
    quality_text,
    rate_text,
    shapes_text,
    shortfalls,
    timing_text,
)
from halka.tasks.generic import Generic
from halka.tasks.table import METRICS
from halka.text import count_text, size_text

_MOST_NAMES = 12


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], left: Sequence[int] = (0,)) -> Table:
    """A table in halka's style. Cells are never read as markup, and fold where they don't fit."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        justify: JustifyMethod = "left" if index in left else "right"
        result.add_column(Text(header), justify=justify, overflow="fold", no_wrap=index not in left)
    for row in rows:
        result.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    return result


def title(model: str, kind: str) -> Text:
    return Text.assemble((model, "bold"), "" if kind == Generic.kind else f" ({kind})")


def bullets(heading: str, items: Sequence[str | Text]) -> list[RenderableType]:
    if not items:
        return []
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for item in items:
        grid.add_row(" -", Text(item) if isinstance(item, str) else item)
    return ["", Text(heading, "bold"), grid]


def render_reasons(heading: str, reasons: Mapping[str, str], most: int | None = None) -> list[RenderableType]:
    """Layers' names, gathered by the reason given for each: the first `most` of each reason."""
    found = by_reason((name or "(the model)", reason) for name, reason in reasons.items())
    items = []
    for reason, names in found.items():
        more = f" and {len(names) - most} more, which the page lists" if most and len(names) > most else ""
        items.append(Text.assemble((", ".join(names[:most]), "cyan"), f"{more}: {reason}"))
    return bullets(f"{heading} ({len(reasons)})", items)


def render_search(search: SearchSummary) -> list[RenderableType]:
    rows = []
    for position, candidate in enumerate(search.rungs):
        chosen, drop, agreement = position == search.chosen, candidate.drop, candidate.agreement
        cells = {"Candidate": candidate.summary, "Size": size_text(candidate.bytes)}
        if search.budget.max_memory:
            cells["Memory"] = size_text(candidate.working_memory_bytes)
        if candidate.latency:
            cells["Predicted\nspeed" if candidate.latency.predicted else "Speed"] = (
                f"{candidate.speedup:.2f}×"
            )
        elif candidate.multiplications:
            cells["Estimated\nspeed"] = f"{candidate.speedup:.2f}×"
        cells["Drop"] = format(drop.value, METRICS[drop.name].drop_form) if drop else ""
        cells["Agrees"] = f"{agreement.value:.1f}%" if agreement else ""
        cells[""] = ("chosen" if search.met else "nearest") if chosen else "over" * bool(candidate.misses)
        rows.append([Text(cell, "bold" if chosen else "") for cell in cells.values()])
    listed = table(list(cells), rows, left=(0, len(cells) - 1))
    return [listed, "", *(Text(line, "" if search.met else "bold yellow") for line in search.statements), ""]


def render_report(report: Results) -> Group:
    calibration = (
        count_text(report.calibration_samples, "sample") if report.calibration_samples else "no data"
    )
    facts = [
        quality_text(report.quality, report.held_out),
        *gguf_facts(report),
        timing_text(report),
        f"Compressed in {report.compress_seconds:,.0f} s, calibrated on {calibration}.",
        *(
            f"Trained for {count_text(run.steps, 'step')} in {run.seconds:,.0f} s: the loss on "
            f"{count_text(run.held_back, 'held-back sample')} went from {run.loss_before:.3g} "
            f"to {run.loss_after:.3g}."
            for run in report.training
        ),
    ]
    problems = [Text(line, "bold yellow") for line in shortfalls(report)]
    return Group(
        *(Text(line, "bold red") for line in floor_missed(report)),
        title(report.model, report.task),
        "",
        table(["", "Original", "Compressed", "Change"], comparison_rows(report), left=(0, 3)),
        "",
        *(render_search(report.search) if report.search else []),
        *([*problems, Text()] if problems else []),
        *(Text(fact) for fact in facts),
        *render_reasons("Not pruned", report.frozen, _MOST_NAMES),
        *render_reasons("Left in float", report.left_in_float, _MOST_NAMES),
        *bullets("Notes", report.notes),
    )


def render_bench(
    names: Sequence[str],
    measurements: Sequence[Measurement],
    pytorch: dict[int, Latency],
    timings: Sequence[Timing],
    machine: Machine,
) -> Group:
    """A row for each file; `pytorch` has the latency in PyTorch of those that were float modules."""
    if all(each.multiplications for each in measurements):
        counted = (
            [name, size_text(x.bytes), size_text(x.working_memory_bytes), number_text(x.multiplications or 0)]
            for name, x in zip(names, measurements, strict=True)
        )
        return Group(
            table(["Model", "Flash", "Tensor arena", "Multiplications"], counted), "", Text(AN_ESTIMATE)
        )
    rows = []
    for index, (name, each) in enumerate(zip(names, measurements, strict=True)):
        cells = size_text(each.bytes), size_text(each.gzip_bytes), size_text(each.working_memory_bytes)
        latencies = [(name, cells, each.latency)]
        latencies += [("  in PyTorch", ("", "", ""), pytorch[index])] if index in pytorch else []
        for label, sizes, latency in latencies:
            speed = measurements[0].ms / (latency.median_ms if latency else math.nan)
            rows.append([label, *sizes, latency_text(latency), "" if math.isnan(speed) else f"{speed:.2f}×"])
    shapes = list(dict.fromkeys(shapes_text(timing.inputs) for timing in timings))
    runtimes = " and ".join(dict.fromkeys(filter(None, (timing.runtime for timing in timings))))
    where = machine_text(machine, timings[0].threads, runtimes or None)
    doubts = (
        overlap_text(measurements[0].latency, each.latency, "the first file", printable(name))
        for name, each in zip(names, measurements, strict=True)
    )
    return Group(
        table(["Model", "Size", "Gzipped", "Working\nmemory", "Latency", "Speed"], rows),
        "",
        Text(f"Timed at {' and at '.join(shapes)} in {where}.{''.join(doubts)}"),
    )


def render_throughput(names: Sequence[str], measurements: Sequence[Measurement]) -> Table:
    rows = [
        [
            name,
            size_text(each.bytes),
            size_text(each.peak_memory_bytes),
            rate_text(rates.prompt),
            rate_text(rates.generation),
        ]
        for name, each in zip(names, measurements, strict=True)
        if (rates := each.tokens_per_second)
    ]
    return table(["Model", "Size", "Memory", "Prompt\ntokens/s", "Generation\ntokens/s"], rows)


def plain_text(renderable: RenderableType) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=80, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in printable(buffer.getvalue()).splitlines())
