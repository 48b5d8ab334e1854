"""Giving freed memory back before a step that needs much of it."""

import ctypes
import sys


def release_memory() -> None:
    """glibc keeps the room of freed tensors under 32 MB, and larger ones cannot be put there."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
