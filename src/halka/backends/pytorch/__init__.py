"""Checkpoints, for PyTorch with halka's kernels."""
