"""Pruning beside Torch-Pruning and torch.nn.utils.prune."""

from pruning_cases import BASELINE, PRUNING_CASES, Cut, PruningCase
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import goals_text, paragraphs, table

Row = tuple[Cut, dict]

_TOOLS = {
    BASELINE: "",
    "halka": "**halka**",
    "torch-pruning": "Torch-Pruning",
    "torch": "`torch.nn.utils.prune`",
}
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
    "MB": ("megabytes", "{:.1f}"),
    "speed-up": ("speedup", "{:.2f}×"),
    "prune, s": ("seconds", "{:.1f}"),
}


def render(results: dict) -> str:
    sections, goals = [], []
    for name, case in PRUNING_CASES.items():
        if entry := results.get(name):
            built = entry["rows"]
            rows = [
                (cut, _figures(built[row], built[BASELINE])) for row, cut in case.rows.items() if row in built
            ]
            sections.append(_section(case, entry, rows))
            goals += _goals(case, rows)
    return paragraphs(*sections, goals_text(goals))


def _figures(row: dict, baseline: dict) -> dict:
    """With those that are relative to the unpruned model's."""
    return row | {
        "drop": row["fp32_quality"] - row["quality"],
        "flops_kept": 100 * row["flops"] / baseline["flops"],
        "speedup": baseline["latency"]["median_ms"] / row["latency"]["median_ms"],
    }


def _goals(case: PruningCase, rows: list[Row]) -> list[tuple[str, bool]]:
    goals = []
    for cut, figures in rows:
        for name, goal in cut.goals.items():
            if name in figures:
                (label, form, floor), value = _GOALS[name], figures[name]
                limit = f"{label} {'≥' if floor else '≤'} {form.format(goal)}"
                text = f"{limit} for {case.source.title}, {_cut_text(cut)} ({form.format(value)})"
                goals.append((text, value >= goal if floor else value <= goal))
    return goals


def _section(case: PruningCase, entry: dict, rows: list[Row]) -> str:
    baseline = entry["rows"][BASELINE]
    text = (
        f"**{case.source.title}**, calibrated on {case.source.calibration_samples} samples and evaluated on "
        f"{baseline['samples']}. Unpruned, it takes {baseline['latency']['median_ms']:.1f} ms."
    )
    return paragraphs(
        text, table(["cut", "by", "accuracy (change)", *_COLUMNS], [_cells(*row) for row in rows], labels=2)
    )


def _cells(cut: Cut, figures: dict) -> list[str]:
    figures = figures | {"megabytes": figures["bytes"] / 1e6}
    spread = f" ({figures['spread']})" if "spread" in figures else ""
    change = "" if cut.tool == BASELINE else f" ({figures['quality'] - figures['fp32_quality']:+.2f})"
    rest = [form.format(figures[name]) if name in figures else "" for name, form in _COLUMNS.values()]
    return [_cut_text(cut), _TOOLS[cut.tool] + spread, f"{figures['quality']:.2f}{change}", *rest]


def _cut_text(cut: Cut) -> str:
    text = " and ".join(cut.structure) or "none"
    if cut.keep_flops:
        text += f", `keep_flops={cut.keep_flops}`"
    if cut.amount:
        text = f"{cut.amount:.0%} of {text}"
    if cut.layers:
        text += f" in `{'`, `'.join(cut.layers)}`"
    return f"{text}, then {cut.weights}" if cut.weights else text


BENCHMARK = Benchmark(RESULTS / "pruning.json", render)
