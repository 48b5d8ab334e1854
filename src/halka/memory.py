"""How much memory there is, and giving freed memory back before a step that needs much of it."""

import ctypes
import sys

import psutil
import torch

_SPARE_ON_CPU = 2**28


def release_memory() -> None:
    """glibc keeps the room of freed tensors under 32 MB, and larger ones cannot be put there."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def total_bytes(device: torch.device | None = None) -> int:
    """A CUDA device's own memory, or else the machine's."""
    if device is not None and device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def spare_bytes(device: torch.device) -> int:
    """That a cache may take to stay off the disk."""
    return total_bytes(device) // 8 if device.type == "cuda" else _SPARE_ON_CPU
