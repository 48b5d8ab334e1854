"""Activations on disk, so that memory does not grow with the number of windows."""

import os
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor


class Tape:
    """A float32 [tokens, width] tensor for each of `windows`, in one file. It is read to their device."""

    def __init__(self, path: Path, windows: Sequence[Tensor], width: int) -> None:
        self.path, self._windows, self._width = path, windows, width
        self._starts = [4 * width * tokens for tokens in accumulate(map(len, windows), initial=0)]
        path.touch()

    def __getitem__(self, index: int) -> Tensor:
        values = torch.empty(len(self._windows[index]), self._width, dtype=torch.float32, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self._starts[index])
            if file.readinto(values.numpy().data) != values.nbytes:
                raise OSError(f"{self.path} is cut short. Remove its folder, and run again.")
        return values.to(self._windows[index].device)

    def __setitem__(self, index: int, values: Tensor) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._starts[index])
            file.write(values.detach().cpu().contiguous().numpy().data)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self._windows)))

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
