"""Pruning without training: model in, model out."""

from halka.pruning.explicit import Prunables
from halka.pruning.run import find_groups, prune_model, reshape_model, start_run
from halka.pruning.sparsify import sparsity_errors

__all__ = ["Prunables", "find_groups", "prune_model", "reshape_model", "sparsity_errors", "start_run"]
