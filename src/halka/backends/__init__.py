"""A package for each runtime: its writer and its runner."""
