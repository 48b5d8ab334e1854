"""What an export tells of its file."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ExportInfo:
    files: list[Path]
    error: float  # the largest relative difference between an output of the file and of the model
    notes: list[str]
    operators: dict[str, int]  # what the runtime runs, after its own fusions
