"""The state of a prune step."""

from dataclasses import dataclass, field

import torch
from torch import nn

from halka.calibration import Batch, Spool, run_checked
from halka.errors import ModelError
from halka.graph import (
    StaticModel,
    to_static,
    without_cache,
)
from halka.graph.calls import Inputs
from halka.layers import (
    Ledger,
    detach_from,
    working_copy,
)
from halka.progress import stage
from halka.pruning.norms import reestimate_norms
from halka.pruning.study import Study
from halka.spec import PruneStep, Target


@dataclass
class Run:
    """`model` owns its memory, and is changed in place. Layers are held as modules: paths may change."""

    model: nn.Module
    batches: Spool | None
    example: Batch | None
    step: PruneStep
    target: Target
    ledger: Ledger
    selected: set[nn.Module]
    skipped: set[nn.Module]
    sparse: set[nn.Module]  # to be stored without their zeros
    generator: torch.Generator = field(
        default_factory=lambda: torch.Generator().manual_seed(torch.initial_seed())
    )

    def names(self, modules: set[nn.Module]) -> list[str]:
        return [name for name, module in self.model.named_modules() if module in modules]

    def calls(self) -> list[Inputs]:
        device = next(self.model.parameters()).device
        first = self.batches[0] if self.batches else self.example
        assert first is not None
        run_checked(self.model, first, 1)
        calls = (
            self.batches.distinct_calls(device)
            if self.batches
            else [first.map(lambda x: x.to(device)).inputs]
        )
        if not all(calls):
            raise ModelError("forward= does not call the model itself")
        return [without_cache(self.model, inputs) for inputs in calls]

    def capture(self, model: nn.Module) -> StaticModel:
        """The graph of `model`, on the same memory, so that a refit of the one changes the other."""
        with stage("Capturing the graph"):
            static = to_static(model, self.calls(), any_size=False)
        buffers = dict(model.named_buffers())
        for name, copied in static.named_buffers():
            copied.data = buffers.get(name, copied).data
        return static

    def snapshot(self) -> nn.Module:
        """The model as it is now, to stay so."""
        original = working_copy(self.model)
        detach_from(original, self.model)
        return original

    def reestimate_norms(self, study: Study) -> None:
        skipped = self.names(self.skipped)
        if reestimate_norms(self.model, study.batches, study.probe, skipped):
            self.ledger.note("BatchNorm's statistics were estimated again, which brought the outputs nearer.")
