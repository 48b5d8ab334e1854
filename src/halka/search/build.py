"""From a plan to a model, by recipe steps that give the same model when they are run without a search."""

import glob
import math
import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka.calibration import CalibrationData
from halka.errors import CheckpointError
from halka.layers import Edit, make_plain, manifest_of, renamed, unpack_sparse, weight_names, working_copy
from halka.layers.factored import FactoredEmbedding
from halka.pruning import Prunables, start_run
from halka.pruning.state import Run
from halka.search.space import Plan
from halka.session import Session
from halka.spec import Draw, Option, PruneStep, Recipe
from halka.training import TrainingData
from halka.training.loop import STRETCHES

_IN_FLOAT = "computes in float: the search found integers here not worth their cost"


@dataclass
class Builder:
    session: Session
    batches: CalibrationData
    training: Any
    draw: Draw
    selection: dict[str, list[str]]  # the user's `layers` and `skip`
    prune_samples: int = 0
    quantize_samples: int = 0
    _prunables: Prunables | None = None
    _pruned: dict[str, nn.Module] = field(default_factory=dict)  # the last one, by what was cut

    def __post_init__(self) -> None:
        self.original, self.target = self.session.task.model, self.session.target
        self.plain = make_plain(unpack_sparse(working_copy(self.original))[0])

    def start_pruning(self, share: float = 1) -> Run:
        """A copy of the original to try cuts on, with that share of the samples."""
        step = PruneStep(amount=0.5, **self.selection)  # type: ignore[arg-type]
        batches = self.batches.head(math.ceil(share * self.prune_samples))
        torch.manual_seed(self.session.seed)
        return start_run(self.original, batches, None, step, self.target, self.session.device)

    @property
    def prunables(self) -> Prunables:
        if self._prunables is None:
            self._prunables = Prunables(self.start_pruning())
        return self._prunables

    @property
    def training_samples(self) -> int:
        """As far as they are known."""
        return getattr(self.training, "samples", None) or self.batches.samples

    def int8(self, model: nn.Module | None = None) -> nn.Module:
        """Of the original by default. Where no layer can stay in float, all are selected."""
        step = {"weights": "int8", "activations": "static", **self._quantize_step()}
        step |= {} if self.target.all_integer else self.selection
        return self._run(self.original if model is None else model, "quantize", step)

    def prune(self, plan: Plan, samples: int) -> nn.Module:
        if not plan.prunes:
            return self.original
        if (key := repr((plan.widths, plan.drop, plan.zeros, plan.factors, samples))) not in self._pruned:
            self._pruned.clear()
            factored = self._with_factors(self._cut(plan, samples), plan, samples)
            self._pruned[key] = self._with_zeros(factored, plan, samples)
        return self._reduced(self._pruned[key], plan, samples)

    def _with_factors(self, model: nn.Module, plan: Plan, samples: int) -> nn.Module:
        names, layers = self._names(model), dict(model.named_modules())
        options = {names[name]: option for name, option in plan.factors.items()}
        # A cut may have left a layer narrower than its factors would be.
        ranks = {
            name: option.rank
            for name, option in options.items()
            if name not in layers or option.rank < min(layers[name].get_parameter("weight").shape)
        }
        rows = {name: options[name].rows for name in ranks if options[name].rows}
        step = {"ranks": ranks, "rows": rows, "samples": samples}
        return self._run(model, "factor", {k: v for k, v in step.items() if v}) if ranks else model

    def _reduced(self, model: nn.Module, plan: Plan, samples: int) -> nn.Module:
        if plan.reduction is None:
            return model
        if resize := plan.reduction.step.get("resize"):
            return self._run(model, "resize", resize | {"samples": samples, **self._spared(model, plan)})
        blocks, shares = plan.reduction.edit["merged"]["blocks"], plan.reduction.step["merge"]["keep"]
        names, keep, share = renamed(blocks, self._edits(model)), dict[str, float](), 1.0
        for block in blocks:
            share = shares.get(block, share)  # so the next one merges for a block that is dropped
            if block in list(names)[:-1] and share < min(keep.values(), default=1):
                keep[names[block]] = share
        return self._run(model, "merge", {"keep": keep}) if keep else model

    def _cut(self, plan: Plan, samples: int) -> nn.Module:
        cuts = {"widths": plan.widths, "drop": plan.drop}
        if not any(cuts.values()):
            return self.original
        step = {k: v for k, v in cuts.items() if v} | {"samples": samples, **self.selection}
        prunables = self.prunables if samples == self.prune_samples else None
        return self._run(self.original, "prune", step, prunables=prunables)

    def _with_zeros(self, model: nn.Module, plan: Plan, samples: int) -> nn.Module:
        names, spared = self._names(model), self._spared(model, plan)
        for structure, amounts in plan.zeros.items():
            zeros = {names[name]: amount for name, amount in amounts.items()}
            step = {"structure": structure, "zeros": zeros, "samples": samples, **spared}
            model = self._run(model, "prune", step)
        return model

    def quantize(self, model: nn.Module, plan: Plan) -> nn.Module:
        names, by_option = self._names(model), defaultdict(list)
        for name, option in plan.formats.items():
            by_option[option.dense].append(selector_for(names[name]))
        usual, *others = sorted(by_option, key=lambda option: -len(by_option[option]))
        step = _settings(usual) | self._quantize_step() | self._spared(model, plan)
        overrides = [_settings(option) | {"layers": by_option[option]} for option in others]
        tables = [name for name, x in model.named_modules() if isinstance(x, FactoredEmbedding)]
        if lasts := [selector_for(f"{name}.up") for name in tables if name in map(names.get, plan.factors)]:
            overrides.append(_settings(self.target.options["linear"][0]) | {"layers": lasts})
        step |= {"overrides": overrides} if overrides else {}
        small = self._run(model, "quantize", step)
        for name, option in plan.formats.items():
            layer = self.plain.get_submodule(name)
            if option.activations is None and not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                manifest_of(small).left_in_float.setdefault(names[name], _IN_FLOAT)
        return small

    def distill(
        self, model: nn.Module, plan: Plan, seconds: float, half: bool, folder: Path, **settings: Any
    ) -> nn.Module | None:
        """None if it did not help, or was given up. The recipe records the steps that there was time for."""
        step = {"hidden": plan.prunes and not plan.reduction, **self._spared(model, plan), **settings}
        step |= {"precision": "bfloat16"} if half else {}
        training_data = TrainingData(self.training, self.original, checkpoint=folder, paced=True)
        train = partial(self._run, model, "finetune", step | {"time_limit": seconds})
        try:
            trained = train(training_data=training_data)
        except CheckpointError:  # it was begun on other threads, say, which round differently
            shutil.rmtree(folder)
            trained = train(training_data=training_data)
        manifest = manifest_of(trained)
        assert manifest.recipe is not None
        manifest.recipe["steps"][-1] = {"finetune": step | {"pace": manifest.training[-1]["pace"]}}
        summary = manifest.training[-1]
        return trained if summary["best_step"] and len(summary["pace"]) == STRETCHES else None

    def _quantize_step(self) -> dict[str, Any]:
        """The search does the float fallback's work."""
        return {"max_error": None, "samples": self.quantize_samples}

    def _names(self, model: nn.Module) -> dict[str, str]:
        """What the original's layers are called in `model`."""
        return renamed(
            [name for name, x in self.plain.named_modules() if weight_names(x)], self._edits(model)
        )

    def _edits(self, model: nn.Module) -> list[Edit]:
        return manifest_of(model).edits[len(manifest_of(self.original).edits) :]

    def _spared(self, model: nn.Module, plan: Plan) -> dict[str, Any]:
        """The user's selection, under the names that dropping blocks leaves."""
        if not (self.selection and plan.drop):
            return dict(self.selection)
        return {
            "skip": [selector_for(new) for old, new in self._names(model).items() if old not in plan.formats]
        }

    def _run(self, model: nn.Module, kind: str, step: dict[str, Any], **more: Any) -> nn.Module:
        return self.session.apply(Recipe.load({"draw": self.draw, "steps": [{kind: step}]}), model, **more)


def selector_for(name: str) -> str:
    return glob.escape(name) or "*"


def _settings(option: Option) -> dict[str, Any]:
    return {"weights": option.asked, "activations": option.activations}
