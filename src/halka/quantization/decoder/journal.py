"""The folder in which a run keeps each finished block, and from which it resumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from halka.decoders import Tape
from halka.files import staged_file


@dataclass
class Journal:
    folder: Path
    windows: Sequence[Tensor]
    width: int

    def __post_init__(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, name: str) -> bool:
        return self._file(name).is_file()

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

    def tape(self, name: str, width: int | None = None) -> Tape:
        return Tape(self.folder / f"{name}.tape", self.windows, width or self.width)

    def discard(self, *tapes: str) -> None:
        for name in tapes:
            (self.folder / f"{name}.tape").unlink(missing_ok=True)

    def _file(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
