"""The state of a prune step."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import dropwhile

import torch
from torch import nn

from halka.calibration import Batch, CalibrationData, run_checked
from halka.errors import ModelError, RecipeError
from halka.graph import (
    StaticModel,
    call,
    same_outputs,
    to_static,
    without_cache,
)
from halka.graph.calls import Inputs
from halka.layers import (
    Edit,
    Manifest,
    apply_edit,
    detach_from,
    stores_of,
    working_copy,
)
from halka.progress import stage
from halka.pruning.norms import reestimate_norms
from halka.pruning.reconstruction import Reconstruction
from halka.pruning.statistics import NOT_REFITTABLE, LayerStatistics
from halka.spec import PruneStep, Target


class NotCaptured(ModelError):
    """There is no graph to cut shapes by."""


@dataclass
class Run:
    """`model` owns its memory, and is changed in place. Layers are held as modules: paths may change."""

    model: nn.Module
    batches: CalibrationData | None
    example: Batch | None
    step: PruneStep
    target: Target
    manifest: Manifest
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

    def check_unmerged(self) -> None:
        """A refit pairs tokens by their place, and a changed model would merge others."""
        if any("merged" in edit for edit in self.manifest.edits):
            raise ModelError("The model merges tokens already. Prune first, and merge afterwards.")

    def capture_to_cut(self, model: nn.Module) -> StaticModel:
        self.check_unmerged()
        if any(stores_of(module) for module in model.modules()):
            raise ModelError(
                "Some layers are already quantized, and cannot change shape. Prune first, then quantize."
            )
        try:
            return self.capture(model)
        except ModelError as error:
            raise NotCaptured(
                f"Changing shapes needs the model's graph, which was not captured: {error}."
            ) from error

    def apply(self, edits: list[Edit], stats: LayerStatistics | None) -> None:
        """Change the model's structure, and refit what remains. Only the first edit may cut tensors."""
        before, example = dict(self.model.named_modules()), self.calls()[0]
        expected = call(self.model, example)
        for edit in edits:
            apply_edit(self.model, edit)
            self.manifest.edits.append(edit | {"made_plain": self.manifest.made_plain})
            self.manifest.made_plain = []
        if not same_outputs(call(self.model, example), expected, values=False):
            raise ModelError("The cut model's outputs have other shapes than the original's.")
        if stats is None or not self.step.repair or not edits:
            return
        paths = {module: name for name, module in self.model.named_modules()}
        new_names = {old: paths[module] for old, module in before.items() if module in paths}
        tensors = ((name.removesuffix(".weight"), dims) for name, dims in edits[0].get("tensors", {}).items())
        cuts = {new_names[name]: dict(dims) for name, dims in tensors if name in new_names}
        device = next(self.model.parameters()).device
        kept = [
            {
                name: torch.tensor(edits[0]["kept"][dims[axis]]["positions"], device=device)
                for name, dims in cuts.items()
                if axis in dims
            }
            for axis in (0, 1)
        ]
        readers = [name for name, dims in cuts.items() if 1 in dims]
        old_names = {new: old for old, new in new_names.items()}
        self.manifest.note(
            f"not refitted: {NOT_REFITTABLE}.", [n for n in readers if old_names[n] not in stats.layers]
        )
        # Those that run after the first one that was removed.
        later = [
            new_names[old] for old in dropwhile(new_names.__contains__, stats.layers) if old in new_names
        ]
        repair = Reconstruction(
            stats,
            {*self.names(self.selected), *readers},
            old_names=old_names,
            kept_outputs=kept[0],
            kept_inputs=kept[1],
        )
        repair.run(self.capture(self.model).lift(fold=False), [*readers, *later])
        self.reestimate_norms(stats)

    def snapshot(self) -> nn.Module:
        """The model as it is now, to stay so."""
        original = working_copy(self.model)
        detach_from(original, self.model)
        return original

    def reestimate_norms(self, stats: LayerStatistics) -> None:
        skipped = self.names(self.skipped)
        if reestimate_norms(self.model, stats.batches, stats.probe, skipped):
            self.manifest.note(
                "BatchNorm's statistics were estimated again, which brought the outputs nearer."
            )


def known(name: str, names: Collection[str], key: str, manifest: Manifest) -> str:
    """Refuse a name under a step's `key` that is not among `names`."""
    if name not in names:
        close = difflib.get_close_matches(name, list(names))
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "halka inspect lists them."
        why = manifest.frozen.get(name)
        raise RecipeError(
            f"'{name}' in {key} " + (f"cannot be cut: {why}." if why else f"names nothing to cut. {hint}")
        )
    return name
