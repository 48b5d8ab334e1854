"""Pruning without training: model in, model out."""

from halka.pruning.run import prune_model, survey_groups

__all__ = ["prune_model", "survey_groups"]
