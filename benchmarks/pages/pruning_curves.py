"""Accuracy against measured speed-up for the structured cuts, one panel for each model."""

from pathlib import Path
from typing import TYPE_CHECKING

from pruning_cases import BASELINE

from pages.pictures import drawing
from pages.pruning_figures import TOOLS, Row, measured_cases

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# tool: (colour, marker, how far above a point its label is)
_STYLES = {"halka": ("#0072b2", "o", 7), "torch-pruning": ("#d55e00", "s", -14)}
_COLUMNS = 2
PICTURE = "pruning-curves.svg"


def panels_of(results: dict) -> dict[str, list[Row]]:
    """The timed rows of each model that has a timed structured cut."""
    return {
        case.source.title: [(cut, figures) for cut, figures in rows if "speedup" in figures]
        for case, _, rows in measured_cases(results)
        if any(cut.keep_flops and "speedup" in figures for cut, figures in rows)
    }


def draw(results: dict, folder: Path) -> None:
    if not (panels := panels_of(results)):
        return
    columns, lines = min(_COLUMNS, len(panels)), -(-len(panels) // _COLUMNS)
    with drawing(folder / PICTURE, 4.6 * columns, 3.3 * lines + 0.4) as figure:
        figure.get_layout_engine().set(hspace=0.08, wspace=0.05)
        legend = {}
        for index, (title, rows) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(lines, columns, index, title=title)
            _draw_panel(axes, rows)
            legend |= {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        figure.legend(
            legend.values(),
            legend,
            loc="outside lower center",
            ncols=len(legend),
            frameon=False,
            title="Each point is labelled with the share of FLOPs kept",
        )


def _draw_panel(axes: "Axes", rows: list[Row]) -> None:
    baseline = next(figures for cut, figures in rows if cut.tool == BASELINE)
    axes.axhline(baseline["quality"], color="grey", linestyle=":", label=TOOLS[BASELINE])
    for tool, (colour, marker, offset) in _STYLES.items():
        points = [figures for cut, figures in rows if cut.tool == tool and cut.keep_flops]
        if not points:
            continue
        curve = [(each["speedup"], each["quality"]) for each in (baseline, *points)]
        axes.plot(
            *zip(*curve, strict=True),
            color=colour,
            marker=marker,
            markevery=slice(1, None),
            label=TOOLS[tool],
        )
        for each, place in zip(points, curve[1:], strict=True):
            text = f"{each['flops_kept']:.0f}%"
            axes.annotate(
                text, place, (0, offset), textcoords="offset points", ha="center", color=colour, size=8
            )
    axes.set(xlabel="speed-up in ONNX Runtime, fp32", ylabel="accuracy, %")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(0.08, 0.14)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
