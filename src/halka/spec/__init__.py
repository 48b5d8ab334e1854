"""Plain data: recipes, and what each target supports."""

from halka.spec.budget import Budget
from halka.spec.recipe import NAMED_RECIPES, Draw, Recipe, validated
from halka.spec.steps import (
    FactorStep,
    FinetuneStep,
    MergeStep,
    PruneStep,
    QuantizeStep,
    ResizeStep,
    Settings,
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
