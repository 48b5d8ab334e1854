"""What the pages need to know of a benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import records


@dataclass(frozen=True)
class Benchmark:
    title: str
    method: str  # a line or two, for the front page
    results: Path
    page: str  # its name in docs/
    render: Callable[[dict], str]  # the figures, for that page
    summarize: Callable[[dict], str]  # halka against each peer, and the hardware, for the front page
    draw: Callable[[dict, Path], None] | None = None  # writes pictures into a folder

    def read(self) -> dict:
        return records.read(self.results)
