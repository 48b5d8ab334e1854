"""Solving a language model on GGUF's block types, with one block in memory at a time."""
