"""Gradual magnitude pruning on a cubic schedule (Zhu and Gupta, 2017)."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from halka.errors import ModelError
from halka.graph import StaticModel
from halka.layers import (
    Manifest,
    hiding,
    is_table,
    make_plain,
    store_floats,
    stores_of,
    weight_names,
    working_copy,
)
from halka.spec import PruneStep
from halka.training.convert import layers_in
from halka.training.modules import TrainableStore

RAMP = 0.6  # the share of a run in which the masks grow
_STAGES = 30


def with_stores(model: nn.Module, step: PruneStep, manifest: Manifest) -> tuple[nn.Module, list[str]]:
    """Give each layer to prune a store, which can hold a mask. Returns the root, and the layers' names."""
    if not isinstance(model, StaticModel):
        plain = make_plain(working_copy(model))
        hidden = hiding(model, layers_in(plain, step.layers, step.skip))
        manifest.made_plain += [path for path in hidden if path not in manifest.made_plain]
        model = make_plain(model, hidden)
    selected, weights = layers_in(model, step.layers, step.skip), {}
    for name, module in model.named_modules():
        weights[name] = {*stores_of(module).values(), *map(module.get_parameter, weight_names(module))}
    tables = {x for name, module in model.named_modules() if is_table(module) for x in weights[name]}
    names = [name for name, own in weights.items() if name in selected and own and not own & tables]
    if not names:
        raise ModelError("Nothing to prune: no linear, convolution or recurrent layer is selected.")
    return store_floats(model, map(model.get_submodule, names)), names


class Ramp:
    """Grows the masks of these layers. A weight that is pruned stays so."""

    def __init__(self, model: nn.Module, names: Collection[str], step: PruneStep) -> None:
        stores = [store for name in names for store in stores_of(model.get_submodule(name)).values()]
        if not all(isinstance(store, TrainableStore) for store in stores):
            raise ModelError("Each layer that is pruned gradually must be trained too. Select it in layers.")
        self._stores = [store for store in dict.fromkeys(stores) if isinstance(store, TrainableStore)]
        for store in (store for store in self._stores if store.kept is None):
            store.kept = torch.ones_like(store.master, dtype=torch.bool)
        self._step, self._pattern = step, step.patterns[0]
        self._done_before = self._zeros() / (
            step.amount or 1 - (self._pattern.keep or 0) / self._pattern.columns
        )
        self.stage = 0

    def _zeros(self) -> float:
        zeros = sum(int((~store.kept).sum()) for store in self._stores if store.kept is not None)
        return zeros / sum(store.master.numel() for store in self._stores)

    @property
    def finished(self) -> bool:
        return self.stage == _STAGES

    @torch.no_grad()
    def advance(self, progress: float) -> None:
        """Set the masks for this share of the run."""
        stage = int(min(1.0, progress / RAMP) * _STAGES)
        if stage <= self.stage:
            return
        self.stage = stage
        done = 1 - max(1 - self._done_before, 0 if self.finished else 1e-3) * (1 - stage / _STAGES) ** 3
        amounts = [self._step.amount or 0.0] * len(self._stores)
        if self._step.spread == "global" and self._pattern.keep is None:
            scores = [[_scores(store)] for store in self._stores]
            amounts, done = self._pattern.shares(scores, amounts[0] * done), 1.0
        for store, amount in zip(self._stores, amounts, strict=True):
            assert store.kept is not None
            pattern = self._pattern.for_shape(store.shape)
            store.kept = store.kept & pattern.partial_mask(_scores(store), amount, done)


def _scores(store: TrainableStore) -> Tensor:
    """A pruned weight ranks below one that merely rounds to zero."""
    assert store.kept is not None
    return (store.master.square() + 1e-30).where(store.kept, 0)
