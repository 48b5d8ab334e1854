"""Weights and statistics in, weights out. Nothing here sees a model."""

from halka.solvers.equalize import equalizing_gain
from halka.solvers.sweep import IllConditioned, sweep

__all__ = ["IllConditioned", "equalizing_gain", "sweep"]
