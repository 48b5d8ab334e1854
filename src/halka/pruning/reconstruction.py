"""Reconstruction: refitting a pruned model to the original, so that later layers absorb earlier error."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from halka.calibration import HessianAccumulator, own_numbers, sample_rows, sum_up, without_padding
from halka.calibration.graph_replay import GraphReplay
from halka.calibration.sequential import Activations, sequential
from halka.graph import StaticModel
from halka.graph.lift import batch_norm_after, batch_norm_factors
from halka.graph.rules import stored_tensor
from halka.layers import weight_matrix
from halka.layers.experts import Expert
from halka.progress import track
from halka.pruning.statistics import REFIT_DAMPING, LayerStatistics
from halka.solvers import damped, refit_masked, regress, ridge

# (layer's name, its weight now, the weight that would be best, Hessian, statistics) -> its new weight
Constraint = Callable[[str, Tensor, Tensor, Tensor, HessianAccumulator], Tensor]
HELD_ONE_IN = 4  # of the batches, to test a refit on
_RIDGE_STRENGTHS = (1, 5, 25, 125, 625)
_MASSIVE = 2  # times the median norm


@dataclass
class Reconstruction:
    """`stats` is of the original."""

    stats: LayerStatistics
    layers: Collection[str]  # of the pruned model: those that may change
    constrained: Collection[str] = ()
    constrain: Constraint | None = None
    old_names: Mapping[str, str] = field(default_factory=dict)  # where a layer's path has changed
    kept_outputs: Mapping[str, Tensor] = field(default_factory=dict)
    kept_inputs: Mapping[str, Tensor] = field(default_factory=dict)

    def run(self, student: nn.Module, changed: Collection[str]) -> None:
        """Write to the student's tensors. Layers that come before all of `changed` are left alone."""
        teacher = self.stats.model
        if not (isinstance(student, StaticModel) and isinstance(teacher, StaticModel)):
            self._each_alone(student)
            return
        reached: set[Node] = set()
        for node in student.captured_graph.nodes:
            if (node.op == "call_module" and node.target in changed) or not reached.isdisjoint(
                node.all_input_nodes
            ):
                reached.add(node)
        groups = [
            (str(node.target),)
            for node in student.captured_graph.find_nodes(op="call_module")
            if node in reached and node.target in self.layers and self._old(node.target) in self.stats.layers
        ]
        norms, batches = student.norms_after_layers(), self.stats.batches
        numbers = own_numbers(range(len(batches)))
        with (
            closing(GraphReplay(teacher, batches, numbers, self.old_names)) as original,
            closing(GraphReplay(student, batches, numbers, {})) as pruned,
        ):
            for (name,), pairs in track(
                sequential(original, pruned, groups), "Refitting layers", len(groups)
            ):
                layer = student.get_submodule(name)
                seen, held = self._gather(name, layer, _gain(pruned.node(name), student), pairs)
                strength = ridge_strength(layer, seen, held, name in norms)
                seen.merge(held)
                refit_layer(student, name, seen, norms.get(name), strength, self._constraint(name))

    def _old(self, name: Any) -> str:
        return self.old_names.get(name, name)

    def _each_alone(self, student: nn.Module) -> None:
        """Without a graph, each layer sees the original's inputs, and makes up for its own error only."""
        names = [name for name in self.constrained if name in self.stats.layers]
        for name, seen in track(self.stats.each(names, hold_out=False), "Refitting layers", len(names)):
            refit_layer(student, name, seen, None, None, self._constraint(name))

    def _gather(
        self,
        name: str,
        layer: nn.Module,
        gain: Tensor | float,
        pairs: Iterable[tuple[Activations, Activations]],
    ) -> tuple[HessianAccumulator, HessianAccumulator]:
        """The statistics of most batches, and of the rest."""
        stats, old = self.stats, self._old(name)
        seen, held = HessianAccumulator(), HessianAccumulator()
        linear, kept = isinstance(layer, nn.Linear), self.kept_outputs.get(name, slice(None))
        numbers = own_numbers(range(len(stats.batches)), stats.generator)
        routed = isinstance(stats.model.get_submodule(old.rpartition(".")[0]), Expert)
        for number, (exact, now) in zip(numbers, pairs, strict=True):
            if routed:  # the two models send it other tokens, so it makes up for its own error only
                assert exact.input is not None
                if not len(exact.input):
                    continue
                now = Activations(exact.input[:, self.kept_inputs.get(name, slice(None))])
            assert now.input is not None and exact.output is not None
            mask = stats.batches.mask(number) if linear else None

            def as_rows(tensor: Tensor, mask: Tensor | None = mask) -> Tensor:
                tensor = without_padding(tensor, mask) if linear else tensor.movedim(1, -1)
                return tensor.reshape(-1, tensor.shape[-1])

            weights = stats.token_weights(old, number)
            share = stats.share(old) if weights is None else 1  # a sample would miss the few that matter
            rows, chosen = sample_rows(layer, without_padding(now.input, mask), share, stats.generator)
            wanted = as_rows(exact.output)[chosen][:, kept].float()
            if exact.residual is not None and now.residual is not None:
                # What the bypass has lost so far, the branch can put back.
                bypass = as_rows(exact.residual)[chosen][:, kept]
                if linear:
                    weights = _without_massive_activations(bypass + wanted) * (
                        1 if weights is None else weights
                    )
                wanted = wanted + (bypass - as_rows(now.residual)[chosen]) * gain
            wanted = wanted.view(len(wanted), len(rows), -1).transpose(0, 1)
            (held if number % HELD_ONE_IN == 1 else seen).update(rows, wanted, weights)
        sum_up([seen, held], next(layer.parameters()).device)
        return seen, held

    def _constraint(self, name: str) -> Constraint | None:
        return self.constrain if name in self.constrained else None


def refit_layer(
    student: nn.Module,
    name: str,
    seen: HessianAccumulator,
    norm: str | None,
    strength: float | None,
    constrain: Constraint | None = None,
) -> None:
    """`strength` multiplies the refit's pull toward the weights as they are. None means no refit."""
    refit = strength is not None
    layer: Any = student.get_submodule(name)
    centred = layer.bias is not None or norm is not None
    before, hessian = weight_matrix(layer).clone(), seen.hessian(centred)
    damping = ridge(hessian, seen.rows, REFIT_DAMPING)
    weight = regress(before, hessian, seen.cross(centred), strength * damping) if strength else before
    if constrain is not None:
        weight = constrain(name, before, weight, hessian, seen)
    elif not before.all():  # it was pruned earlier
        weight = refit_masked(weight, damped(hessian, damping), before != 0, before)
    if not weight.to(layer.weight.dtype).isfinite().all():
        weight = before * (weight != 0)

    def mean_output(matrix: Tensor) -> Tensor:
        return (matrix.view(len(hessian), -1, matrix.shape[1]) @ seen.mean_x).flatten()

    layer.weight.copy_(weight.view(layer.weight.shape))
    if centred:
        mean = seen.mean_y.flatten() if refit else mean_output(before) + layer.bias
        if layer.bias is not None:
            layer.bias.copy_(mean - mean_output(weight))
        else:
            student.get_buffer(f"{norm}.running_mean").sub_(mean - mean_output(weight))


def ridge_strength(
    layer: nn.Module, seen: HessianAccumulator, held: HessianAccumulator, normed: bool
) -> float:
    """The multiple of the usual damping with which a refit on `seen` does best on `held`.

    The tokens or patches of one sample are alike, so few of a deep layer's rows are independent.
    """
    if not held.rows:
        return 1
    centred, before = layer.bias is not None or normed, weight_matrix(layer)
    hessian, cross, test = seen.hessian(centred), seen.cross(centred), held.hessian(centred)
    damping, least, best = ridge(hessian, seen.rows, REFIT_DAMPING), math.inf, 1
    for strength in _RIDGE_STRENGTHS:
        weight = regress(before, hessian, cross, strength * damping).view(cross.shape)
        error = float(((weight @ test - 2 * held.cross(centred)) * weight).sum(dtype=torch.float64))
        if centred:
            error += float((held.mean_y - seen.mean_y - weight @ (held.mean_x - seen.mean_x)).square().sum())
        if not error < least:
            break
        least, best = error, strength
    return best


def _without_massive_activations(stream: Tensor) -> Tensor:
    """[tokens, width] -> a weight for each token, such that a few huge ones do not decide the fit.

    Transformers keep some tokens at many times the usual norm, and the next layer normalizes them.
    """
    squares = stream.float().square().sum(1)
    return (_MASSIVE**2 * squares.median() / squares).nan_to_num(1).clamp(1e-6, 1)


def _gain(node: Node, model: nn.Module) -> Tensor | float:
    """The layer's units for one of its BatchNorm's."""
    if (norm := batch_norm_after(node, model.get_submodule(str(node.target)))) is None:
        return 1.0
    scale, _ = batch_norm_factors(norm, partial(stored_tensor, model))
    # A channel that the norm all but switches off cannot carry a correction.
    return scale / (scale.square() + (0.1 * scale.abs().median()) ** 2 + 1e-30)
