"""Running a recipe's steps in order."""

from halka.pipeline.run import run_recipe

__all__ = ["run_recipe"]
