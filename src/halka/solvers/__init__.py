"""Weights and statistics in, weights out. Nothing here sees a model."""

from halka.solvers.equalize import Channels, equalizing_gain
from halka.solvers.sweep import IllConditioned, sweep

__all__ = ["Channels", "IllConditioned", "equalizing_gain", "sweep"]
