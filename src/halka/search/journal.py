"""What a search has found so far, kept in a folder so that a rerun goes on from there.

It is a cache: another model, other data, another budget or another version of halka starts afresh.
"""

import hashlib
import shutil
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from halka.files import staged_file
from halka.report.changes import ChangedSample
from halka.report.folder import CHECKPOINT
from halka.report.schema import Rung
from halka.search.cuts import Cuts
from halka.search.menu import Plan
from halka.search.noise import Noise

_VERSION = 3
_FILE = "journal.json"


class Attempt(BaseModel):
    """A rung, and what its report would need."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    move: str  # the step of the walk that made it
    plan: Plan
    rung: Rung
    export_error: float
    operators: dict[str, int]
    notes: list[str]
    diagnosis: Any = None
    changed: list[ChangedSample] = []

    @property
    def passed(self) -> bool:
        return not self.rung.misses


class Lesson(BaseModel):
    """The distillation that is under way: a refit on `samples`, then `seconds` of training."""

    plan: Plan
    samples: int
    seconds: float | None = None


class Findings(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    samples: int | None = None  # to prune on
    noise: Noise | None = None
    cuts: Cuts | None = None
    attempts: list[Attempt] = []
    lesson: Lesson | None = None


class Journal:
    def __init__(self, parent: Path, identity: object, file_name: str) -> None:
        """`file_name` is that of each rung's exported file."""
        key = hashlib.sha256(repr((_VERSION, version("halka"), identity)).encode()).hexdigest()[:16]
        self.folder, self.found = parent / f"search-{key}", Findings()
        with suppress(OSError, ValueError):
            found = Findings.model_validate_json((self.folder / _FILE).read_bytes())
            files = (self.place(n) / x for n in range(len(found.attempts)) for x in (file_name, CHECKPOINT))
            if found.cuts and not found.cuts.complete:  # what followed rested on too little
                found = Findings(samples=found.samples, noise=found.noise, attempts=found.attempts[:1])
            if all(file.is_file() for file in files):
                self.found = found
        if self.found == Findings():
            shutil.rmtree(self.folder, ignore_errors=True)
            self.save()  # so that a folder which cannot be written is found now

    def place(self, position: int) -> Path:
        """The folder of an attempt's files."""
        return self.folder / f"rung-{position + 1}"

    def save(self) -> None:
        with staged_file(self.folder / _FILE) as scratch:
            scratch.write_text(self.found.model_dump_json(), encoding="utf-8")
