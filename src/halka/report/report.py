"""`Report`: a run's results as text, and as report.json."""

import html
import os
from pathlib import Path

from halka.files import staged_file
from halka.measure.results import FORMAT, VERSION, Results
from halka.report.html import render_html
from halka.report.terminal import plain_text, render_report
from halka.stored import read_stored

REPORT = "report.json"


class Report(Results):
    """The original beside the compressed model, both as files in the target runtime."""

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        with staged_file(path) as scratch:
            scratch.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reopen a report.json, or the one in an output folder."""
        path = Path(path, REPORT) if Path(path).is_dir() else Path(path)
        return read_stored(cls, path, FORMAT, VERSION)

    def __str__(self) -> str:
        return plain_text(render_report(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        """For a notebook. In a frame, the page's style leaves the notebook's alone."""
        frame = 'title="Report" width="100%" height="640" style="border: 0; background: white"'
        return f'<iframe sandbox {frame} srcdoc="{html.escape(render_html(self))}"></iframe>'
