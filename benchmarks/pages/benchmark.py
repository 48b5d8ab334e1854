"""What the page needs to know of a benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import records


@dataclass(frozen=True)
class Benchmark:
    results: Path
    render: Callable[[dict], str]  # its figures as Markdown

    def read(self) -> dict:
        return records.read(self.results)
