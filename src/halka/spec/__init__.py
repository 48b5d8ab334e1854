"""Plain data: recipes, and what each target supports."""

from halka.spec.budget import Budget
from halka.spec.recipe import (
    NAMED_RECIPES,
    Draw,
    FinetuneStep,
    PruneStep,
    QuantizeStep,
    Recipe,
    Settings,
    validated,
)
from halka.spec.target import Option, Target

__all__ = [
    "NAMED_RECIPES",
    "Budget",
    "Draw",
    "FinetuneStep",
    "Option",
    "PruneStep",
    "QuantizeStep",
    "Recipe",
    "Settings",
    "Target",
    "validated",
]
