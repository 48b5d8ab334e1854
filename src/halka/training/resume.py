"""The file from which a killed run goes on. docs/formats.md describes the format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from halka import processes
from halka.errors import CheckpointError, brief
from halka.files import staged_file

VERSION = 1
_KEY = "halka-training"

Sections = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class TrainingFile:
    path: Path
    identity: dict[str, Any]  # what a run must share with the one that wrote the file

    def save(self, position: dict[str, Any], sections: Sections) -> None:
        if processes.rank():
            return
        tensors = {
            f"{section}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
            for section, members in sections.items()
            for name, tensor in members.items()
        }
        facts = {"version": VERSION, "identity": self.identity, "position": position}
        try:
            with staged_file(self.path) as scratch:
                save_file(tensors, scratch, {_KEY: json.dumps(facts)})
        except SafetensorError as error:
            raise CheckpointError(f"Cannot write {self.path}: {brief(error)}") from error

    def load(self) -> tuple[dict[str, Any], Sections] | None:
        """What was saved last, if anything. The first process reads it for all."""
        found = processes.gathered(None if processes.rank() else self._read())[0]
        if isinstance(found, str):
            raise CheckpointError(found)
        return found

    def refusal(self, differences: list[str]) -> str:
        return (
            f"{self.path} is from a run that differs in: {', '.join(differences)}. Delete it to start "
            "afresh, or name another checkpoint folder."
        )

    def _read(self) -> tuple[dict[str, Any], Sections] | str | None:
        if not self.path.exists():
            return None
        sections: Sections = {}
        try:
            with safe_open(self.path, "pt") as file:
                facts = json.loads((file.metadata() or {})[_KEY])
            if facts["version"] > VERSION:
                return (
                    f"{self.path} has format version {facts['version']}, newer than {VERSION}. Upgrade halka."
                )
            if others := [key for key, value in self.identity.items() if facts["identity"][key] != value]:
                return self.refusal(others)
            for name, tensor in load_file(self.path).items():
                section, _, rest = name.partition("/")
                sections.setdefault(section, {})[rest] = tensor.clone()
            return facts["position"], sections
        except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
            return f"{self.path} is damaged, or is no training checkpoint ({brief(error)})."
