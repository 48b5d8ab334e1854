"""Weights and statistics in, weights out. Nothing here sees a model."""

from halka.solvers.allocate import allocate, through_measurements
from halka.solvers.damping import IllConditioned, damped, ridge
from halka.solvers.equalize import Channels, smoothquant_scales
from halka.solvers.gptq import round_to_grid, sparsegpt_mask
from halka.solvers.refit import refit_masked, regress, search_mask
from halka.solvers.structured_obs import Reader, removal_order, without_columns

__all__ = [
    "Channels",
    "IllConditioned",
    "Reader",
    "allocate",
    "damped",
    "refit_masked",
    "regress",
    "removal_order",
    "ridge",
    "round_to_grid",
    "search_mask",
    "smoothquant_scales",
    "sparsegpt_mask",
    "through_measurements",
    "without_columns",
]
