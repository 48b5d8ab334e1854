"""What a search has found so far, in a journal from which a rerun goes on."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter

from halka.journal import Journal
from halka.measure.results import CandidateSummary
from halka.search.space import Plan
from halka.session import Candidate

T = TypeVar("T")


class Attempt(BaseModel):
    """A candidate, how the search came to it, and what its report would need."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    move: str
    plan: Plan
    candidate: Candidate
    summary: CandidateSummary
    diagnosis: Any = None
    unlucky: bool = False  # it misses only by its measured drop, and less is to be expected on new data

    @property
    def passed(self) -> bool:
        return not self.summary.misses


class Record:
    """An attempt whose files are damaged is built again, and so are those after it."""

    def __init__(self, parent: Path, identity: object) -> None:
        self.journal = Journal(parent, "search", identity)
        self.attempts: list[Attempt] = []
        while (name := _name(len(self.attempts))) in self.journal and (found := self.get(name, Attempt)):
            self.attempts.append(found)
        self.was_damaged = self.journal[f"{name}.json"].exists()
        self.keep(len(self.attempts))

    def get(self, name: str, kind: type[T]) -> T | None:
        if (file := f"{name}.json") in self.journal:
            with suppress(ValueError):  # JSON has no infinity
                return TypeAdapter(kind).validate_json(self.journal[file].read_bytes())
        return None

    def put(self, name: str, value: T) -> T:
        self.journal.start(file := f"{name}.json").write_bytes(TypeAdapter(type(value)).dump_json(value))
        self.journal.commit(file)
        return value

    def forget(self, name: str) -> None:
        self.journal.discard(f"{name}.json")

    def folder(self, position: int) -> Path:
        """Of an attempt's files."""
        return self.journal[_name(position)]

    def next_folder(self) -> Path:
        return self.journal.start(_name(len(self.attempts)))

    def add(self, attempt: Attempt) -> None:
        self.journal.commit(name := _name(len(self.attempts)))
        self.attempts.append(self.put(name, attempt))

    def keep(self, count: int) -> None:
        """Only the first attempts."""
        del self.attempts[count:]
        later = self.journal.folder.glob("candidate-*")
        self.journal.discard(*(each.name for each in later if int(each.stem.partition("-")[2]) > count))


def _name(position: int) -> str:
    return f"candidate-{position + 1}"
