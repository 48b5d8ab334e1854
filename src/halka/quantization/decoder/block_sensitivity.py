"""What the first pass finds of one block. By name:

rows            the ordinary tokens that were seen
stream          the Hessian of the block's output, up to a factor
LAYER.worth     the weight of a sink token beside an ordinary one
LAYER.outputs   in attention, the Hessian of a layer's outputs, up to a factor
LAYER.scales    AWQ's or SmoothQuant's, for the group that starts with this layer, or for an expert's neurons
LAYER.fold      which of the group's candidates takes those scales
MATRIX.sample_* its `Sample`
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halka.calibration import BackwardPass, ChannelStatistics, HessianAccumulator
from halka.calibration.sinks import SinkHessian, excess_norm, find_sinks
from halka.decoders import Block, Branch, Group, Streamed, Weights
from halka.decoders.block import Trace, by_token
from halka.layers.experts import ROLES, Experts, routed_to
from halka.memory import release_memory
from halka.numerics import Format
from halka.quantization.decoder.awq import Fold, candidates, scale_expert, scale_group, working_fold
from halka.quantization.decoder.type_errors import Sample, typical_rows
from halka.quantization.equalize import row_factors
from halka.solvers.block_gptq import input_factor, output_factor
from halka.solvers.equalize import awq_scales, smoothquant_scales

GROUP = 32
_ROWS_FOR_SCALES = 512
_HEAVIEST = 4  # times the mean. Gradients have heavy tails, and a few tokens would be all that a Hessian saw
_PRIOR_TOKENS = 32  # an expert's neurons count as alike until it has seen about so many


class Equalizing(NamedTuple):
    """Attributes:
    matrices: those whose rows and columns may be scaled.
    smoothed: for those that get SmoothQuant's scales and not AWQ's, the formats of weights and inputs.
    pinned: parameters that must not change.
    """

    matrices: tuple[str, ...]
    smoothed: Mapping[str, tuple[Format, Format]]
    pinned: tuple[str, ...]

    def within(self, prefix: str) -> "Equalizing":
        """By the paths in one block."""
        matrices, pinned = (
            tuple(name.removeprefix(prefix) for name in names if name.startswith(prefix))
            for names in (self.matrices, self.pinned)
        )
        return Equalizing(
            matrices, {x: self.smoothed[prefix + x] for x in matrices if prefix + x in self.smoothed}, pinned
        )


class _OutputGradients:
    """The gradients at a layer's outputs, with each token weighted by the size of its input."""

    def __init__(self, weight: Tensor, coupled: bool, dtype: torch.dtype) -> None:
        self.coupled = HessianAccumulator(dtype) if coupled else None
        self._squares = weight.new_zeros(len(weight))
        self._effect, self._energy = weight.new_zeros(2)  # of the ordinary tokens, before any was capped
        self._sizes = weight.new_zeros(2, 2)  # for sinks and for the others: summed squared gradient, tokens

    def add(self, x: Tensor, gradient: Tensor, sinks: Tensor) -> None:
        usual, squares = ~sinks, gradient.square()
        energy, sizes = x.square().sum(1) * usual, squares.sum(1)
        effects = energy * sizes
        weights = energy * (_HEAVIEST * effects.sum() / usual.sum() / effects).nan_to_num(1).clamp(max=1)
        self._squares += weights @ squares
        if self.coupled:
            self.coupled.update((gradient * usual[:, None])[None], weights=weights + 1e-20)
        self._effect, self._energy = self._effect + effects.sum(), self._energy + energy.sum()
        self._sizes += torch.stack([sinks, usual]).float() @ torch.stack([sizes, torch.ones_like(sizes)], 1)

    @property
    def worth(self) -> Tensor:
        """Of a sink, beside an ordinary token."""
        sinks, others = self._sizes[:, 0] / self._sizes[:, 1]
        return (sinks / others).nan_to_num(1, 1)

    def hessian(self) -> Tensor:
        """[outputs, outputs], or its diagonal alone; with the trace that it had before tokens were capped."""
        found = self.coupled.hessian(centred=False)[0] if self.coupled else self._squares
        trace = found.trace() if self.coupled else found.sum()
        return (found / trace * (self._effect / self._energy)).nan_to_num(0, 0, 0)


class BlockSensitivity:
    def __init__(self, model: Streamed, block: Block, equalizing: Equalizing) -> None:
        self._model, self._block, self._equalizing = model, block, equalizing
        self._inputs = {group: SinkHessian(block.dtype) for group in block.groups}
        self._stream, self._outputs = HessianAccumulator(block.dtype), dict[str, _OutputGradients]()
        self._experts: dict[str, list[str]] = {}  # their paths, by that of their `Experts`
        self._neurons: dict[str, HessianDiagonal] = defaultdict(HessianDiagonal)  # by expert
        generator = torch.Generator().manual_seed(0)
        self._channels = {
            x: ChannelStatistics(generator) for x in block.groups if x[0] in equalizing.smoothed
        }
        for group, branch in block.groups.items():
            if isinstance(stack := block.layer(group[0]), Experts):
                self._experts[group[0]] = [f"{group[0]}.{index}" for index, _ in stack.named_children()]
                group = tuple(f"{expert}.{role}" for expert in self._experts[group[0]] for role in ROLES)
            for name in group:
                # Other outputs are too nearly independent for one to make up for another.
                coupled = ("attn" in branch.path or "attention" in branch.path) and not name.endswith(
                    "v_proj"
                )
                self._outputs[name] = _OutputGradients(block.layer(name).weight, coupled, block.dtype)

    def add(self, stream: Tensor, incoming: Tensor) -> Tensor:
        """One window, with the gradient at the block's output. Returns that at its input."""
        block, backward, gradients, traces = self._block, BackwardPass(), dict[str, Tensor](), list[Trace]()
        watched = {*(group[0] for group in block.groups), *(branch.path for branch in block.branches[:-1])}
        watched |= {f"{expert}.down_proj" for experts in self._experts.values() for expert in experts}

        def watch(name: str, _: nn.Module, args: object, y: Tensor) -> Tensor:
            return backward.watch(y, partial(gradients.__setitem__, name))

        def forward() -> list[Tensor]:
            traces.append(
                block.trace(backward.watch(stream, partial(gradients.__setitem__, "input")), watched)
            )
            return [traces[0].result]

        with ExitStack() as stack:
            for name in self._outputs:
                stack.enter_context(block.layer(name).register_forward_hook(partial(watch, name)))
            backward.run(forward, lambda _: [incoming])
        [trace] = traces
        for branch, (residual, result) in zip(block.branches, block.streams(stream, trace), strict=True):
            excess = excess_norm(result, sinks := find_sinks(residual, result))
            for group in branch.groups:
                self._add_group(branch, group, trace, gradients, sinks, excess)
        sizes = incoming.square().sum(1)
        weights = (_HEAVIEST * sizes.mean() / sizes).nan_to_num(1).clamp(max=1)
        self._stream.update(incoming[None], weights=weights)
        return gradients["input"]

    def _add_group(
        self, branch: Branch, group: Group, trace: Trace, gradients: Weights, sinks: Tensor, excess: Tensor
    ) -> None:
        x, *routing = trace.inputs[group[0]]
        x, writes = by_token(x), group == (branch.writer,)
        self._inputs[group].add(x / excess if writes else x, sinks)
        if group in self._channels:
            self._channels[group].update(x[~sinks])
        for name in gradients.keys() & group:
            gradient = by_token(gradients[name])
            self._outputs[name].add(x, gradient * excess if writes else gradient, sinks)
        for index, expert in enumerate(self._experts.get(group[0], ())):
            if len(tokens := routed_to(index, *routing)[0]):
                gate, up, down = (f"{expert}.{role}" for role in ROLES)
                own, neurons = sinks[tokens], by_token(trace.inputs[down][0])
                for name in (gate, up):
                    self._outputs[name].add(x[tokens], by_token(gradients[name]), own)
                self._outputs[down].add(neurons, gradients[down] * excess[tokens], own)
                self._neurons[expert].update(neurons[~own])

    def findings(self) -> Weights:
        hessians = {name: seen.hessian() for name, seen in self._outputs.items()}
        found = {f"{name}.worth": seen.worth for name, seen in self._outputs.items()}
        found["rows"] = torch.tensor(self._stream.rows, device="cpu")
        found["stream"] = _compact(self._stream.hessian(centred=False)[0])
        for group in reversed(self._block.groups):  # a group's scales change the outputs of the one before it
            found |= (self._of_experts if group[0] in self._experts else self._of_group)(group, hessians)
        return found

    def _of_group(self, group: Group, hessians: Weights) -> Weights:
        """`hessians` are those of the layers' outputs."""
        inputs, layers = self._inputs.pop(group), {name: self._block.layer(name) for name in group}
        if layers[group[0]].weight.shape[1] % GROUP:
            return {}
        found, rows, costs, energy = {}, {name: hessians[name] for name in group}, {}, {}
        for name in group:
            release_memory()
            if self._outputs[name].coupled:
                rows[name] = output_factor(hessians[name], inputs.rows).costs * bool(hessians[name].any())
                found[f"{name}.outputs"] = _compact(hessians[name])
            hessian = inputs.hessian(float(self._outputs[name].worth))
            costs[name], energy[name] = input_factor(hessian, inputs.rows).costs, hessian.diagonal().clone()
            del hessian
        if (position := self._fold_of(group)) is not None:
            fold = candidates(self._model.decoder, self._block, group)[position]
            scales = self._scales(group, fold, rows, costs)
            found |= {f"{group[0]}.scales": scales, f"{group[0]}.fold": torch.tensor(position, device="cpu")}
            scale_group(self._block, group, fold, scales)
            for each in (*costs.values(), *energy.values()):
                each /= scales[fold.channels].square()
            if (source := hessians.get(fold.source)) is not None:
                factors = row_factors(scales, len(source))
                source *= factors * (factors[:, None] if source.ndim == 2 else factors)
        for name, layer in layers.items():
            found |= Sample.of(layer.weight, rows[name], costs[name], energy[name]).named(name)
        return found

    def _fold_of(self, group: Group) -> int | None:
        """A branch that has a layer which must stay as it is gets no scales."""
        layers = {name for each in self._block.groups[group].groups for name in each}
        if not layers.difference(self._experts).issubset(self._equalizing.matrices):
            return None
        probe = self._block.probe(self._model.width)
        return working_fold(self._model.decoder, self._block, group, probe, self._equalizing.pinned)

    def _scales(self, group: Group, fold: Fold, rows: Weights, costs: Weights) -> Tensor:
        weights = {name: self._block.layer(name).weight for name in group}
        if group not in self._channels:
            samples = [
                (typical_rows(x, rows[name], _ROWS_FOR_SCALES), costs[name]) for name, x in weights.items()
            ]
            return awq_scales(samples, GROUP, fold.channels)
        formats, halves = self._equalizing.smoothed[group[0]], self._channels[group].halves
        gain = smoothquant_scales(torch.cat(list(weights.values())), halves, *formats, static=False)
        scales = costs[group[0]].new_ones(int(fold.channels.max()) + 1)
        return (
            scales
            if gain is None
            else scales.scatter_reduce(0, fold.channels, 1 / gain, "amax", include_self=False)
        )

    def _of_experts(self, group: Group, hessians: Weights) -> Weights:
        """All experts share the Hessian of their inputs here, and each one's neurons count as independent."""
        [path], inputs, experts = group, self._inputs.pop(group), self._experts[group[0]]
        hessian, found, samples = inputs.hessian(1), {}, defaultdict(list)
        shared = (
            None if len(hessian) % GROUP else (input_factor(hessian, inputs.rows).costs, hessian.diagonal())
        )
        names = {role: f"{path}.*.{role}" for role in ROLES}
        may_scale = set(names.values()) <= set(self._equalizing.matrices) - self._equalizing.smoothed.keys()
        for name in (name for name in experts if name in self._neurons and self._neurons[name].rows):
            expert, share = self._block.layer(name), self._neurons[name].rows / inputs.rows
            rows = {role: hessians[f"{name}.{role}"] * share for role in ROLES}
            energy = self._neurons[name].mean
            columns = {"gate_proj": shared, "up_proj": shared, "down_proj": None}
            if len(energy) % GROUP == 0:
                if may_scale and expert.gating.is_usual:
                    sample = typical_rows(expert.down_proj.weight, rows["down_proj"], _ROWS_FOR_SCALES)
                    own = torch.arange(len(energy), device=energy.device)
                    scales = found[f"{name}.scales"] = awq_scales([(sample, energy)], GROUP, own)
                    scale_expert(expert, scales)
                    energy, rows["up_proj"] = energy / scales.square(), rows["up_proj"] * scales.square()
                columns["down_proj"] = energy, energy
            for role, known in columns.items():
                if known:
                    samples[role].append(
                        Sample.of(getattr(expert, role).weight, rows[role], *known, len(experts))
                    )
        for role, each in samples.items():
            found |= Sample.joined(each).named(names[role])
        return found


class HessianDiagonal:
    """Each input's mean square, drawn toward the mean of all while the rows are few."""

    def __init__(self) -> None:
        self.rows, self._sum = 0, torch.zeros((), device="cpu")

    def update(self, x: Tensor) -> None:
        self.rows, self._sum = self.rows + len(x), x.square().sum(0) + self._sum

    @property
    def mean(self) -> Tensor:
        return (self._sum + _PRIOR_TOKENS * self._sum.mean() / self.rows) / (self.rows + _PRIOR_TOKENS)


def _compact(hessian: Tensor) -> Tensor:
    return (hessian / hessian.max()).nan_to_num(0).bfloat16()
