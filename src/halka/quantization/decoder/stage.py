"""One of the two passes over a decoder, with its work kept in a journal."""

import sys
from collections.abc import Mapping, Sequence

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from halka.calibration import ActivationCache
from halka.decoders import Weights
from halka.journal import Journal

TABLES = "tables"  # the entry for the embedding and the head; a block's is its number


class Stage:
    """An entry is tensors by name, or a stream: one [tokens, features] for each of `windows`."""

    def __init__(self, journal: Journal, windows: Sequence[Tensor], device: torch.device) -> None:
        self.journal, self.windows, self._device = journal, windows, device
        self.tokens = sum(map(len, windows))

    def __contains__(self, name: str | int) -> bool:
        return _file(name) in self.journal

    def mapped(self, name: str | int) -> Weights:
        """On the CPU, mapped from the file. Windows gets copies, since it cannot delete a mapped file."""
        tensors = load_file(self.journal[_file(name)])
        if sys.platform == "win32":
            return {key: tensor.clone() for key, tensor in tensors.items()}
        return tensors

    def read(self, name: str | int) -> Weights:
        return {key: tensor.to(self._device) for key, tensor in self.mapped(name).items()}

    def save(self, name: str | int, tensors: Mapping[str, Tensor], *streams: str) -> None:
        """The entry counts only together with the `streams` that the next one needs."""
        plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        save_file(plain, self.journal.start(_file(name)))
        self.journal.commit(_file(name), *streams)

    def stream(self, name: str) -> ActivationCache:
        return ActivationCache(self.journal[name], self._device)


def _file(name: str | int) -> str:
    return f"{name}.safetensors"
