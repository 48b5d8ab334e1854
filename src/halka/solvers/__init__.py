"""Weights and statistics in, weights out. Nothing here sees a model."""

from halka.solvers.allocate import allocate, through_measurements
from halka.solvers.damping import IllConditioned, damped, ridge
from halka.solvers.equalize import Channels, equalizing_gain
from halka.solvers.refit import refit_masked, regress, search_mask
from halka.solvers.removal import Reader, removal_order, without_columns
from halka.solvers.sweep import round_to_grid, sweep_to_mask

__all__ = [
    "Channels",
    "IllConditioned",
    "Reader",
    "allocate",
    "damped",
    "equalizing_gain",
    "refit_masked",
    "regress",
    "removal_order",
    "ridge",
    "round_to_grid",
    "search_mask",
    "sweep_to_mask",
    "through_measurements",
    "without_columns",
]
