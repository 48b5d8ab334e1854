"""Plain data: recipes, and what each target supports."""

from halka.spec.budget import Budget
from halka.spec.recipe import (
    NAMED_RECIPES,
    Draw,
    FactorStep,
    FinetuneStep,
    MergeStep,
    PruneStep,
    QuantizeStep,
    Recipe,
    ResizeStep,
    Settings,
    validated,
)
from halka.spec.target import Option, Target

__all__ = [
    "NAMED_RECIPES",
    "Budget",
    "Draw",
    "FactorStep",
    "FinetuneStep",
    "MergeStep",
    "Option",
    "PruneStep",
    "QuantizeStep",
    "Recipe",
    "ResizeStep",
    "Settings",
    "Target",
    "validated",
]
