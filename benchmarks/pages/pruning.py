"""Pruning beside Torch-Pruning and torch.nn.utils.prune."""

from pruning_cases import BASELINE, Cut, PruningCase
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import head_to_head, machine_text, met_text, paragraphs, points, shape_text, table, times
from pages.pruning_curves import PICTURE, draw, panels_of
from pages.pruning_figures import TOOLS, Row, measured_cases

# figure: (label, format, whether its goal is a floor)
_GOALS = {
    "quality": ("accuracy", "{:.2f}", True),
    "drop": ("fall in accuracy", "{:.2f}", False),
    "agreement": ("agreement", "{:.2f}%", True),
    "speedup": ("speed-up", "{:.2f}×", True),
    "seconds": ("time to prune", "{:.0f} s", False),
    "weight_bytes": ("those weights' bytes ÷ fp32's", "{:.2f}%", False),
}
# header: (figure, format)
_COLUMNS = {
    "agreement": ("agreement", "{:.2f}"),
    "FLOPs kept": ("flops_kept", "{:.1f}%"),
    "zeros": ("sparsity", "{:.1f}%"),
    "MB": ("megabytes", "{:.1f}"),
    "ms": ("ms", "{:.1f}"),
    "speed-up": ("speedup", "{:.2f}×"),
    "prune, s": ("seconds", "{:.1f}"),
    "on threads": ("threads", "{}"),
}


def render(results: dict) -> str:
    cases = list(measured_cases(results))
    parts = [machine_text(results.values())]
    if goals := [line for case, _, rows in cases for line in _goal_lines(case, rows)]:
        parts += ["### Goals", table(["model", "cut", "figure", "goal", "measured", "met"], goals)]
    if panels_of(results):
        parts += ["### Curves", f"![Accuracy against measured speed-up, for each model]({PICTURE})"]
    return paragraphs(*parts, *(_section(*each) for each in cases))


def _goal_lines(case: PruningCase, rows: list[Row]) -> list[list[str]]:
    lines = []
    for cut, figures in rows:
        for name, goal in cut.goals.items():
            if name in figures:
                (label, form, floor), value = _GOALS[name], figures[name]
                met = value >= goal if floor else value <= goal
                limit = f"{'≥' if floor else '≤'} {form.format(goal)}"
                lines.append(
                    [case.source.title, _cut_text(cut), label, limit, form.format(value), met_text(met)]
                )
    return lines


def _section(case: PruningCase, entry: dict, rows: list[Row]) -> str:
    session, words = entry["setting"], case.source.fewest_words
    timed = f", timed on {shape_text(entry['timed_shape'])}" if "timed_shape" in entry else ""
    long = f", each of {words} words or more," if words else ""
    text = (
        f"`{session['model']}`, calibrated on {session['calibration_samples']} samples{long} of "
        f"`{session['calibration']}`, evaluated on {entry['rows'][BASELINE]['samples']} of "
        f"`{session['evaluation']}`{timed}."
    )
    lines = [_cells(*row) for row in rows]
    header = ["cut", "by", "accuracy (change)", *_COLUMNS]
    return paragraphs(f"### {case.source.title}", text, table(header, lines))


def _cells(cut: Cut, figures: dict) -> list[str]:
    figures = figures | {"megabytes": figures["bytes"] / 1e6}
    tool = "**halka**" if cut.tool == "halka" else TOOLS[cut.tool]
    spread = f" ({figures['spread']})" if "spread" in figures else ""
    change = "" if cut.tool == BASELINE else f" ({figures['quality'] - figures['fp32_quality']:+.2f})"
    rest = [form.format(figures[name]) if name in figures else "" for name, form in _COLUMNS.values()]
    return [_cut_text(cut), tool + spread, f"{figures['quality']:.2f}{change}", *rest]


def _cut_text(cut: Cut) -> str:
    text = " and ".join(cut.structure) or "none"
    if cut.keep_flops:
        text += f", `keep_flops={cut.keep_flops}`"
    if cut.amount:
        text = f"{cut.amount:.0%} of {text}"
    if cut.layers:
        text += f" in `{'`, `'.join(cut.layers)}`"
    return f"{text}, then {cut.weights}" if cut.weights else text


def summarize(results: dict) -> str:
    lines = []
    for case, _, rows in measured_cases(results):
        built = {cut.name: figures for cut, figures in rows}
        for cut, ours in rows:
            if cut.tool == "halka" and (theirs := built.get(cut.by_peer.name)):
                lines.append(
                    [
                        f"{case.source.title}, {_cut_text(cut)}",
                        TOOLS[cut.by_peer.tool],
                        times(theirs["ms"] / ours["ms"]) if "ms" in theirs and "ms" in ours else "",
                        times(theirs["bytes"] / ours["bytes"]),
                        points(ours["quality"] - theirs["quality"]),
                        times(theirs["seconds"] / ours["seconds"]),
                    ]
                )
    header = ["model and cut", "peer", "speed", "size", "accuracy", "time to prune"]
    return head_to_head(header, lines, results.values())


BENCHMARK = Benchmark(
    "Pruning",
    "At equal FLOPs or equal zeros, with no training, and timed in ONNX Runtime. halka refits what remains "
    "on unlabelled samples; the peers repair nothing, and expect fine-tuning to follow.",
    RESULTS / "pruning.json",
    "pruning-benchmarks.md",
    render,
    summarize,
    draw,
)
