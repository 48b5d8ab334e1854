"""A report's figures in words and rows, the same for the terminal and the page."""

import math
from collections.abc import Mapping

from rich.text import Text

from halka.backends.table import get_target
from halka.measure.results import (
    Latency,
    Machine,
    Measurement,
    Results,
    Totals,
)
from halka.tasks.metrics import Metric, Quality
from halka.tasks.table import METRICS
from halka.text import count_text, size_text

# Latencies this close to each other, and sizes this close, count as the same.
SAME_SPEED = 1.05
SAME_SIZE = 1.01
_SAME_MEMORY = 1e6  # bytes
# Fewer zeros than this are there by chance, or an embedding's padding row.
_LEAST_SPARSITY = 0.0005
AN_ESTIMATE = (
    "Speed is an estimate, by the multiplications for one sample: time here says nothing of a device's."
)


def number_text(number: int) -> str:
    """Three digits at most, as in 768, 25.6M and 3.63G."""
    rounded = float(f"{number:.3g}")
    for suffix, factor in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= factor:
            return f"{rounded / factor:#.3g}".rstrip(".") + suffix
    return str(number)


def share_text(sparsity: float) -> str:
    return f"{sparsity:.1%}" if sparsity >= _LEAST_SPARSITY else "0"


def latency_text(latency: Latency | None) -> str:
    return "not measured" if latency is None else _ms_text(latency.median_ms)


def _ms_text(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:#.3g} ms"


def shapes_text(shapes: Mapping[str, list[int]]) -> str:
    return ", ".join(dict.fromkeys("×".join(map(str, shape)) or "1" for shape in shapes.values()))


def machine_text(machine: Machine, threads: int, runtime: str | None = None) -> str:
    if runtime is None:  # GGUF's reports name none, nor do older ones
        name, key = ("llama.cpp",) * 2 if "llama.cpp" in machine.versions else ("ONNX Runtime", "onnxruntime")
        runtime = f"{name} {machine.versions[key]}"
    return f"{runtime} with {count_text(threads, 'thread')}, on {machine.cpu}"


def change_text(old: float | None, new: float | None, better: str, worse: str, same: float) -> Text:
    """How `new` compares with `old`, where less is better."""
    if not old or not new or math.isnan(old / new):
        return Text()
    if 1 / same < old / new < same:
        return Text("about the same")
    return (
        Text(f"{old / new:.2f}× {better}", "green") if new < old else Text(f"{new / old:.2f}× {worse}", "red")
    )


def floor_missed(report: Results) -> list[str]:
    """The report's first line, if it is to have one before its title."""
    misses = report.floor.misses if report.floor else []
    return [f"The file misses the floor on quality: {'; '.join(misses)}."] * bool(misses)


def shortfalls(report: Results) -> list[str]:
    """Plain statements of where compressing did not pay."""
    found = (
        ["The file is NOT VERIFIED: llama.cpp has not run it."]
        if report.gguf and not report.gguf.verified
        else []
    )
    if report.floor and report.floor.given_up:
        usual = get_target(report.target).default_recipe
        found.append(f"With {usual}, {report.floor.default_misses[0]}. So {report.floor.given_up}.")
    if report.size_ratio < SAME_SIZE:
        found.append("The compressed file is no smaller than the original.")
    before, after = (each.working_memory_bytes for each in (report.original, report.compressed))
    if before and after and after > max(SAME_SPEED * before, before + _SAME_MEMORY):
        found.append(f"The compressed file takes {after / before:.2f}× the original's working memory.")
    if report.compressed.multiplications is not None:  # which say nothing of what integers gain
        return found
    where = "on the profile's device, by prediction" if report.timing.predicted_for else "here"
    if report.speedup <= 1 / SAME_SPEED:
        found.append(f"The compressed file is {1 / report.speedup:.2f}× slower than the original {where}.")
    elif report.speedup < SAME_SPEED:
        found.append(f"The compressed file is no faster than the original {where}.")
    if report.speedup < SAME_SPEED and report.gguf and report.gguf.max_size and not report.search:
        found.append("A size alone asks for the most accurate file. Add --speedup for a faster one.")
    return found


def quality_rows(quality: Quality) -> list[list[str | Text]]:
    """Rows of label, reference, model and change."""
    rows: list[list[str | Text]] = []
    for name, new in quality.scores.items():
        metric, old = METRICS[name], quality.reference_scores.get(name)
        before = ["", ""] if old is None else [metric.form.format(old), score_change(metric, old, new)]
        rows.append([metric.label, before[0], metric.form.format(new), before[1]])
    for name, value in quality.agreement.items():
        rows.append([METRICS[name].label, "", METRICS[name].form.format(value), ""])
    return rows


def score_change(metric: Metric, old: float, new: float) -> str:
    return f"{metric.change_text(metric.drop(old, new))}{metric.unit}"


def quality_text(quality: Quality | None, held_out: bool = False) -> str:
    if quality is None:
        return "Quality was not measured: there was no data to measure it on."
    text = f"Quality on {count_text(quality.samples, 'held-out sample' if held_out else 'sample')}"
    for metric in map(METRICS.__getitem__, quality.reference_scores):
        if ends := quality.interval_of(metric.name):
            low, high = map(metric.change_text, sorted(ends, reverse=not metric.rises))
            return (
                f"{text}.\nThe change in {metric.noun} is {low} to {high}{metric.unit} (95% paired interval)."
            )
    return f"{text}."


def file_rows(old: Measurement, new: Measurement, pytorch: Latency | None) -> list[list[str | Text]]:
    """A row for each thing that was measured of the new file."""

    def size_row(label: str, before: int | None, after: int | None) -> list[str | Text]:
        change = change_text(before, after, "smaller", "larger", SAME_SIZE)
        return [label, size_text(before), size_text(after), change]

    def speed(before: float) -> Text:
        return change_text(before, new.ms, "faster", "slower", SAME_SPEED)

    if old.multiplications is not None and new.multiplications is not None:
        counts = old.multiplications, new.multiplications
        arena = size_row("Tensor arena", old.working_memory_bytes, new.working_memory_bytes)
        fewer = change_text(*counts, "fewer", "more", SAME_SIZE)
        return [
            size_row("Flash", old.bytes, new.bytes),
            arena,
            ["Multiplications", *map(number_text, counts), fewer],
        ]
    rows = [size_row("Size on disk", old.bytes, new.bytes)]
    if new.gzip_bytes:
        rows.append(size_row("Gzipped", old.gzip_bytes, new.gzip_bytes))
    if new.working_memory_bytes is not None:
        rows.append(size_row("Peak working memory", old.working_memory_bytes, new.working_memory_bytes))
    if new.latency and (new.peak_memory_bytes or new.working_memory_bytes is None):
        label = "Peak memory" if new.working_memory_bytes is None else "  with the runtime"
        rows.append(size_row(label, old.peak_memory_bytes, new.peak_memory_bytes))
    if new.latency_here and old.latency_here:
        here = change_text(
            old.latency_here.median_ms, new.latency_here.median_ms, "faster", "slower", SAME_SPEED
        )
        rows.append(
            ["Latency, predicted", latency_text(old.latency), latency_text(new.latency), speed(old.ms)]
        )
        rows.append(["  measured here", latency_text(old.latency_here), latency_text(new.latency_here), here])
    elif new.latency and (pytorch or not new.tokens_per_second):  # a GGUF file's is in its rates
        rows.append(["Latency", latency_text(old.latency), latency_text(new.latency), speed(old.ms)])
    if pytorch:
        rows.append(["  original in PyTorch", latency_text(pytorch), "", speed(pytorch.median_ms)])
    for part in ("prompt", "generation") if new.tokens_per_second else ():
        before, after = (getattr(each.tokens_per_second, part, None) for each in (old, new))
        change = change_text(after, before, "faster", "slower", SAME_SPEED)
        rows.append([f"{part.capitalize()}, tokens/s", rate_text(before), rate_text(after), change])
    return rows


def rate_text(rate: float | None) -> str:
    return "not measured" if rate is None else f"{rate:,.{int(rate < 100)}f}"


def gguf_facts(report: Results) -> list[str]:
    """What the file is made of and, for a mix of types, what that costs in speed."""
    if (summary := report.gguf) is None:
        return []
    total = sum(summary.types.values())
    shares = ", ".join(f"{size / total:.0%} {kind}" for kind, size in summary.types.items())
    facts = [f"{summary.bits_per_weight:.2f} bits a weight, all of the file counted. By bytes: {shares}."]
    if summary.max_size:
        facts.append(
            f"The limit was {summary.max_size:,} bytes, and the file has {report.compressed.bytes:,}."
        )
    ours, plain = report.compressed.tokens_per_second, summary.plain
    if ours and plain and (theirs := plain.tokens_per_second):
        times = (summary.plain_estimated_kl or 0) / (summary.estimated_kl or math.inf)
        what = "the KL divergence that rounding adds" if report.original_totals else "this KL divergence"
        ratio = f"{times:.2f}" if times < 1 else f"{times:.1f}" if times < 10 else "over 10"
        facts.append(
            f"The trade: --recipe q4_0 would have {size_text(plain.bytes)} and, by estimate, {ratio}× "
            f"{what}. It would generate {theirs.generation / ours.generation:.2f}× as fast, and "
            f"read a prompt {theirs.prompt / ours.prompt:.2f}× as fast."
        )
    return facts


def timing_text(report: Results) -> str:
    if report.compressed.multiplications is not None:
        return f"Run in {report.timing.runtime}. {AN_ESTIMATE}"
    if report.compressed.latency is None:
        return "Speed was not measured."
    timing = report.timing
    where = machine_text(report.machine, timing.threads, timing.runtime)
    text = f"Timed at {shapes_text(timing.inputs)} in {where}."
    if device := timing.predicted_for:
        there = machine_text(device.machine, device.threads, device.runtime)
        text += f" Latencies are predicted, not measured, for the profile's device: {there}."
    latencies = report.original.latency, report.compressed.latency
    return text + overlap_text(*latencies, "the original", "the compressed file")


def overlap_text(old: Latency | None, new: Latency | None, old_name: str, new_name: str) -> str:
    """Where a ratio is given, and yet one round of the slower file beat one of the faster."""
    if old is None or new is None or 1 / SAME_SPEED < old.median_ms / new.median_ms < SAME_SPEED:
        return ""
    if old.high_ms < new.low_ms or new.high_ms < old.low_ms:
        return ""
    before, after = (f"{_ms_text(each.low_ms)} to {_ms_text(each.high_ms)}" for each in (old, new))
    return f" The ratio is uncertain: {old_name}'s rounds took {before}, and {new_name}'s {after}."


def pruning_rows(old: Totals | None, new: Totals) -> list[list[str | Text]]:
    """A row for each figure that pruning changed."""
    if old is None:
        return []
    rows: list[list[str | Text]] = [
        [label, number_text(before), number_text(after), f"{after / before:.1%} kept"]
        for label, before, after in (
            ("Parameters", old.parameters, new.parameters),
            ("FLOPs", old.flops, new.flops),
        )
        if before and after and before != after
    ]
    if new.sparsity >= _LEAST_SPARSITY:
        rows.append(["Zeros", share_text(old.sparsity), share_text(new.sparsity), ""])
    return rows


def comparison_rows(report: Results) -> list[list[str | Text]]:
    rows = file_rows(report.original, report.compressed, report.pytorch_latency)
    pruned = pruning_rows(report.original_totals, report.totals)
    rows += [row for row in pruned if row[0] != "FLOPs" or report.compressed.multiplications is None]
    return rows + (quality_rows(report.quality) if report.quality else [])
