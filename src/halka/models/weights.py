"""Reading a folder's weights without running anything in them."""

import pickle
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from halka.data.cells import listing
from halka.errors import ModelError
from halka.models.hub import needs_trust

_PATTERNS = "model.safetensors", "*.safetensors", "pytorch_model.bin", "*.bin", "*.pth"


def find_weights(folder: Path) -> Path:
    for pattern in _PATTERNS:
        for path in sorted(folder.glob(pattern)):
            return path
    raise ModelError(f"{folder} has no weights: expected model.safetensors or pytorch_model.bin.")


def read_weights(folder: Path, trust: bool) -> dict[str, Tensor]:
    path = find_weights(folder)
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except pickle.UnpicklingError as error:
        raise needs_trust(f"{path} is a pickle that holds more than tensors, and can run code") from error


def check_trained(name: str, absent: Collection[str]) -> None:
    """Refuse a model whose checkpoint left some of its weights at their random start."""
    if absent:
        raise ModelError(
            f"{name} has no trained weights that fit {listing(sorted(absent), 4)}, so that part of the model "
            "would be random. Use a checkpoint that was trained for the architecture in its config.json."
        )
