"""Saving and loading: a safetensors file with a versioned JSON plan in its metadata."""

from halka.checkpoint.pretrained import HUB_WEIGHTS, guard_save_pretrained
from halka.checkpoint.read import checkpoint_in, load_checkpoint, read_plan
from halka.checkpoint.write import CHECKPOINT, save_checkpoint

__all__ = [
    "CHECKPOINT",
    "HUB_WEIGHTS",
    "checkpoint_in",
    "guard_save_pretrained",
    "load_checkpoint",
    "read_plan",
    "save_checkpoint",
]
