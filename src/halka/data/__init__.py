"""Data files in, raw samples out. Nothing here knows a model."""
