"""Saving and loading: a safetensors file with a versioned JSON plan in its metadata."""

from halka.checkpoint.read import load_checkpoint, read_plan
from halka.checkpoint.write import save_checkpoint

__all__ = ["load_checkpoint", "read_plan", "save_checkpoint"]
