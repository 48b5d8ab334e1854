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

from halka.files import checksum, staged_file
from halka.measure.changes import ChangedSample
from halka.measure.floor import Miss
from halka.measure.results import CandidateSummary
from halka.search.cuts import Cuts
from halka.search.rounding import RoundingErrors
from halka.search.space import Plan

_VERSION = 4
_FILE = "journal.json"


class Attempt(BaseModel):
    """A candidate, and what its report would need."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    move: str  # the move that made it
    plan: Plan
    candidate: CandidateSummary
    export_error: float
    operators: dict[str, int]
    notes: list[str]
    diagnosis: Any = None
    changed: list[ChangedSample] = []
    floor_misses: list[Miss] = []
    sha256: dict[str, str]  # of each of its files

    @property
    def passed(self) -> bool:
        return not self.candidate.misses


class Distillation(BaseModel):
    """The distillation that is under way: a refit on `samples`, then `seconds` of training."""

    plan: Plan
    samples: int
    seconds: float | None = None


class Findings(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    samples: int | None = None  # to prune on
    rounding: RoundingErrors | None = None
    cuts: Cuts | None = None
    attempts: list[Attempt] = []
    distillation: Distillation | None = None


class Journal:
    def __init__(self, parent: Path, identity: object) -> None:
        key = hashlib.sha256(repr((_VERSION, version("halka"), identity)).encode()).hexdigest()[:16]
        self.folder, self.found = parent / f"search-{key}", Findings()
        with suppress(OSError, ValueError):
            found = Findings.model_validate_json((self.folder / _FILE).read_bytes())
            if found.cuts and not found.cuts.complete:  # what followed rested on too little
                found = Findings(samples=found.samples, rounding=found.rounding, attempts=found.attempts[:1])
            damaged = (n for n, each in enumerate(found.attempts) if each.sha256 != self.sums(n))
            if (first := next(damaged, None)) is not None:  # it is built again, and what followed it
                found.attempts, found.distillation = found.attempts[:first], None
            self.found = found
        if self.found == Findings():
            shutil.rmtree(self.folder, ignore_errors=True)
            self.save()  # so that a folder which cannot be written is found now

    def sums(self, position: int) -> dict[str, str]:
        return {file.name: checksum(file) for file in self.place(position).glob("*") if file.is_file()}

    def place(self, position: int) -> Path:
        """The folder of an attempt's files."""
        return self.folder / f"candidate-{position + 1}"

    def save(self) -> None:
        with staged_file(self.folder / _FILE) as scratch:
            scratch.write_text(self.found.model_dump_json(), encoding="utf-8")
