"""The one path from a model to a measured file, and the output folder."""
