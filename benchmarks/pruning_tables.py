"""Write the results of pruning.py into docs/pruning-benchmarks.md, and draw their curves."""

import argparse
import json
from pathlib import Path

from pruning_cases import BASELINE, Cut, PruningCase
from pruning_curves import draw
from pruning_figures import TOOLS, Row, measured_cases
from tables import ROOT, machine_text, table, write_results

RESULTS = ROOT / "benchmarks" / "results" / "pruning.json"
_START = "<!-- results: written by benchmarks/pruning_tables.py -->"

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


def render(results: dict, picture: str | None = None) -> str:
    cases = list(measured_cases(results))
    parts = list(dict.fromkeys(machine_text(entry) for _, entry, _ in cases))
    if goals := [line for case, _, rows in cases for line in _goal_lines(case, rows)]:
        parts += ["### Goals", table(["model", "cut", "figure", "goal", "measured", "met"], goals)]
    if picture:
        parts += ["### Curves", f"![Accuracy against measured speed-up, for each model]({picture})"]
    return "\n\n".join([*parts, *(_section(*each) for each in cases)])


def _goal_lines(case: PruningCase, rows: list[Row]) -> list[list[str]]:
    lines = []
    for cut, figures in rows:
        for name, goal in cut.goals.items():
            if name in figures:
                (label, form, floor), value = _GOALS[name], figures[name]
                met = value >= goal if floor else value <= goal
                limit = f"{'≥' if floor else '≤'} {form.format(goal)}"
                lines.append(
                    [case.title, _cut_text(cut), label, limit, form.format(value), "yes" if met else "**no**"]
                )
    return lines


def _section(case: PruningCase, entry: dict, rows: list[Row]) -> str:
    setting = entry["setting"]
    timed = f", timed on {' × '.join(map(str, entry['timed_shape']))}" if "timed_shape" in entry else ""
    long = f", each of {case.fewest_words} words or more," if case.fewest_words else ""
    text = (
        f"`{setting['model']}`, calibrated on {setting['calibration_samples']} samples{long} of "
        f"`{setting['calibration']}`, evaluated on {entry['rows'][BASELINE]['samples']} of "
        f"`{setting['evaluation']}`{timed}."
    )
    lines = [_cells(*row) for row in rows]
    return "\n\n".join(
        [f"### {case.title}", text, table(["cut", "by", "accuracy (change)", *_COLUMNS], lines)]
    )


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "pruning-benchmarks.md")
    parser.add_argument("--picture", default="pruning-curves.svg", help="a file name, beside the page")
    arguments = parser.parse_args()
    if not arguments.results.is_file():
        parser.error(f"there is no file {arguments.results}; pruning.py writes it")
    results = json.loads(arguments.results.read_text())
    drawn = draw(results, arguments.page.parent / arguments.picture)
    write_results(arguments.page, _START, render(results, arguments.picture if drawn else None))


if __name__ == "__main__":
    main()
