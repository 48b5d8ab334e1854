"""Applying a recipe's steps in order."""

from halka.steps.run import check_recipe, run_recipe

__all__ = ["check_recipe", "run_recipe"]
