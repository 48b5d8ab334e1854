"""Pruning without training: model in, model out."""

from halka.pruning.explicit import Atlas
from halka.pruning.run import prune_model, start_run, survey_groups

__all__ = ["Atlas", "prune_model", "start_run", "survey_groups"]
