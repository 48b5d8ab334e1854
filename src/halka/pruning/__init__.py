"""Pruning without training: model in, model out."""

from halka.pruning.explicit import Atlas
from halka.pruning.run import prune_model, start_run, survey_groups
from halka.pruning.sparsify import damage_of_zeros

__all__ = ["Atlas", "damage_of_zeros", "prune_model", "start_run", "survey_groups"]
