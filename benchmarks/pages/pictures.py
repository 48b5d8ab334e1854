"""Figures as SVG files. Matplotlib is imported only to draw, so that the tables are quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator["Figure"]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    yield figure
    # With no date and fixed ids, the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "halka"}):
        figure.savefig(path, metadata={"Date": None})
