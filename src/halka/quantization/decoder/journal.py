"""The folder in which a run keeps each finished block, and from which it resumes.

It is a cache: if a file is not as it was written, the work starts afresh.
"""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file
from torch import Tensor

from halka.decoders import Tape
from halka.files import sha256_of, staged_file

_INDEX, _SUMS = "sha256.json", TypeAdapter(dict[str, str])


@dataclass
class Journal:
    folder: Path
    windows: Sequence[Tensor]
    width: int

    def __post_init__(self) -> None:
        self._sums: dict[str, str] = {}  # of the files that the work rests on
        with suppress(OSError, ValueError):
            sums = _SUMS.validate_json((self.folder / _INDEX).read_bytes())
            if all(sha256_of(self.folder / name) == digest for name, digest in sums.items()):
                self._sums = sums
        if not self._sums:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, name: str) -> bool:
        return self._file(name).name in self._sums

    def __getitem__(self, name: str) -> dict[str, Tensor]:
        """On the CPU, mapped from the file."""
        return load_file(self._file(name))

    def read(self, name: str, device: torch.device) -> dict[str, Tensor]:
        return {key: tensor.to(device) for key, tensor in self[name].items()}

    def save(self, name: str, tensors: Mapping[str, Tensor], *tapes: Tape) -> None:
        """The entry appears only once it and the `tapes` that go with it are whole."""
        for tape in tapes:
            tape.sync()
        with staged_file(self._file(name)) as scratch:
            save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, scratch)
        self._sums |= {file.name: sha256_of(file) for file in (self._file(name), *(x.path for x in tapes))}
        self._write_index()

    def tape(self, name: str, width: int | None = None) -> Tape:
        return Tape(self.folder / f"{name}.tape", self.windows, width or self.width)

    def discard(self, *tapes: str) -> None:
        names = [f"{name}.tape" for name in tapes]
        self._sums = {name: digest for name, digest in self._sums.items() if name not in names}
        self._write_index()
        for name in names:
            (self.folder / name).unlink(missing_ok=True)

    def _write_index(self) -> None:
        with staged_file(self.folder / _INDEX) as scratch:
            scratch.write_bytes(_SUMS.dump_json(self._sums))

    def _file(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
