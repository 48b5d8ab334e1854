"""The page's charts, as inline SVG. No name or sample is drawn in one, so they hold only halka's words."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from halka.measure.details import Histogram
from halka.report.pareto import Plot, Point

INK, GREY, BLUE, GREEN, RED = "#1b2430", "#667180", "#2563c9", "#12805c", "#c2372b"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "halka",
    "font.size": 10,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b9c1cc",
    "axes.labelcolor": INK,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebef",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_MARKERS: dict[str, dict[str, Any]] = {
    "original": {"marker": "s", "color": INK},
    "within": {"marker": "o", "color": BLUE},
    "outside": {"marker": "o", "color": GREY, "markerfacecolor": "white"},
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:g}")


@contextmanager
def _axes(height: float) -> Iterator[Axes]:
    """In halka's style, whatever the user's matplotlib settings."""
    with style.context(["default", _STYLE]):  # type: ignore[list-item]
        figure = Figure((4.9, height))
        figure.subplots_adjust(left=0.15, right=0.97, bottom=0.48 / height, top=1 - 0.12 / height)
        yield figure.add_subplot()


def _svg(axes: Axes, key: str, description: str) -> Markup:
    """`key` keeps the ids apart from those of the page's other charts."""
    buffer = io.StringIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(buffer, format="svg", transparent=True, metadata=blank)  # type: ignore[union-attr]
    box, body = re.split(r'<svg[^>]*viewBox="([^"]*)"[^>]*>', buffer.getvalue())[1:]
    # A style would hold for the whole page.
    body = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", body, flags=re.DOTALL)
    body = re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{key}-", re.sub(r"\s+", " ", body))
    return Markup('<svg viewBox="{}" role="img" aria-label="{}">').format(box, description) + Markup(body)


def pareto_chart(plot: Plot, key: str) -> Markup:
    with _axes(3.3) as axes:
        axes.grid(True)
        axes.set(xlabel=plot.x.label, ylabel=plot.y.label)
        axes.margins(y=0.14)
        axes.set_xlim(0, 1.12 * max(plot.x.limit or 0, *(point.x for point in plot.points)))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        heights = [point.y for point in plot.points if point.y is not None]
        if plot.y.less_is_better and 0 < 20 * min(heights) < max(heights):
            axes.set_yscale("log")
            axes.yaxis.set_minor_locator(NullLocator())
            axes.yaxis.set_major_formatter(_PLAIN)
        if len(best := _unbeaten(plot)) > 2:
            axes.plot(*zip(*best, strict=True), color=BLUE, linewidth=1, alpha=0.35)
        for limit, line in ((plot.x.limit, axes.axvline), (plot.y.limit, axes.axhline)):
            if limit is not None:
                line(limit, color=RED, linewidth=1, linestyle=(0, (4, 3)))
        for point in plot.points:
            _mark(axes, point)
        _label(axes, plot.points)
        return _svg(axes, key, plot.title)


def _unbeaten(plot: Plot) -> list[tuple[float, float]]:
    """The points that no other beats on both axes, from the left."""
    sign, found = 1 if plot.y.less_is_better else -1, list[tuple[float, float]]()
    for x, cost in sorted((point.x, sign * point.y) for point in plot.points if point.y is not None):
        if not found or cost < sign * found[-1][1]:
            found.append((x, sign * cost))
    return found


def _mark(axes: Axes, point: Point) -> None:
    look = _MARKERS[point.kind]
    if point.y is None:
        axes.plot(point.x, 0.02, "^", color=GREY, markersize=5, transform=axes.get_xaxis_transform())
        return
    if point.interval:
        axes.plot([point.x] * 2, point.interval, "_-", color=look["color"], linewidth=1, alpha=0.55)
    if point.chosen:
        axes.plot(
            point.x, point.y, "o", markersize=14, markeredgewidth=2, color=GREEN, markerfacecolor="none"
        )
    axes.plot(point.x, point.y, markersize=6.5, markeredgewidth=1.3, zorder=3, **look)


def _label(axes: Axes, points: list[Point]) -> None:
    """Put each label on the side of its point that is farthest from the other points and labels."""
    axes.autoscale_view(scalex=False)
    frames = [axes.get_xaxis_transform() if point.y is None else axes.transData for point in points]
    places = [(point.x, 0.02 if point.y is None else point.y) for point in points]
    taken = [frame.transform(at) * 72 / axes.figure.dpi for frame, at in zip(frames, places, strict=True)]
    for index, point in enumerate(points):
        gap = 15 if point.chosen else 11
        sides = [(gap, 3), (-gap, 3), (gap, -8), (-gap, -8), (0, gap), (0, -gap)]
        sides = sides[-2:] if len(point.label) > 2 and not point.interval else sides[:4]
        others = np.array(taken[:index] + taken[index + 1 :])
        room = [min(16, np.linalg.norm(others - taken[index] - side, axis=1).min()) for side in sides]
        side = sides[int(np.argmax(room))]
        taken.append(taken[index] + side)
        long_and_aside = len(point.label) > 2 and side[0]
        leftwards = long_and_aside and point.x > 0.7 * axes.get_xlim()[1]
        axes.annotate(
            point.label,
            places[index],
            (-gap, 3) if leftwards else side,
            xycoords=frames[index],
            textcoords="offset points",
            ha="right" if leftwards else "left" if long_and_aside else "center",
            va="center",
            color=GREEN if point.chosen else INK,
            fontweight="bold" if point.chosen else "normal",
            fontsize=9.5,
        )


def histogram_chart(histogram: Histogram, label: str, key: str) -> Markup:
    """Counts on a log scale, since what gets clipped is rare."""
    with _axes(1.9) as axes:
        edges = np.linspace(histogram.low, histogram.high, len(histogram.counts) + 1)
        counts = np.array(histogram.counts)
        # Drawing the logarithm on a linear axis takes a fraction of the time of matplotlib's log axis.
        heights = np.where(counts > 0, np.log10(counts.clip(1)), -0.4)
        axes.stairs(heights, edges, baseline=-0.4, fill=True, color=BLUE, alpha=0.75, linewidth=0)
        ends = [histogram.low, histogram.high, *(histogram.clip or ())]
        margin = 0.04 * (max(ends) - min(ends))
        left, right = min(ends) - margin, max(ends) + margin
        for end, outer in zip(histogram.clip or (), (left, right), strict=False):
            axes.axvspan(end, outer, color=RED, alpha=0.09, linewidth=0)
            axes.axvline(end, color=RED, linewidth=1, linestyle=(0, (4, 3)))
        powers = range(0, int(heights.max()) + 1, 1 + int(heights.max()) // 5)
        axes.set_yticks(powers, [f"{10 ** (n % 3)}{('', 'k', 'M', 'G')[n // 3]}" for n in powers])
        axes.set(xlim=(left, right), ylim=(-0.4, heights.max() + 0.2), xlabel=label, ylabel="Count")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.grid(True, axis="y")
        return _svg(axes, key, f"Histogram: {label}")
