"""The first pass: back from the output, a block at a time, to find what each layer's error costs in KL.

Each block's findings are, by name:

    rows            the ordinary tokens that were seen
    LAYER.worth     the weight of a sink token beside an ordinary one
    LAYER.outputs   for some layers, the Hessian of their outputs, up to a factor
    LAYER.errors    for each block type
    LAYER.scales    AWQ's, for the group that starts with this layer
"""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from halka.calibration import ActivationCache, BackwardPass, HessianAccumulator
from halka.calibration.sensitivity import fisher
from halka.calibration.sinks import SinkHessian, excess_norm, find_sinks
from halka.decoders import EMBEDDING, HEAD, Block, Branch, Decoder, Streamed, Weights
from halka.decoders.block import BranchRun
from halka.memory import release_memory
from halka.progress import track
from halka.quantization.decoder.awq import scale_group, sources_of
from halka.quantization.decoder.stage import TABLES, Stage
from halka.quantization.decoder.type_errors import type_errors, typical_rows
from halka.quantization.equalize import row_factors
from halka.solvers.block_gptq import input_factor, output_factor
from halka.solvers.equalize import awq_scales

GROUP = 32
# The outputs of other layers are too nearly independent for one to make up for another.
_COUPLED = ("attn_q", "attn_k", "attn_qkv", "attn_output")
_LOGITS_AT_ONCE = 2**23
_ROWS_FOR_SCALES = 512
_HEAVIEST = 4  # times the mean. Gradients have heavy tails, and a few tokens would be all that a Hessian saw


def measure_blocks(model: Streamed, stage: Stage, equalized: Collection[str], seed: int) -> None:
    """Fill `stage` with the findings of each block, and of the tables."""
    depth, journal = model.decoder.depth, stage.journal
    left = max((index + 1 for index in range(depth) if index not in stage), default=0)
    if TABLES in stage and not left:
        return
    if "head" not in stage or f"gradient-{left}" not in journal:
        left = depth
    _record_inputs(model, stage, left)
    if left == depth:
        streams = stage.stream(f"input-{depth}"), stage.stream(f"gradient-{depth}")
        stage.save("head", _measure_head(model, *streams, len(stage.windows), seed), f"gradient-{depth}")
    for index in track(range(left)[::-1], "Measuring sensitivity"):
        inputs, incoming, outgoing = map(
            stage.stream, (f"input-{index}", f"gradient-{index + 1}", f"gradient-{index}")
        )
        seen = _BlockSensitivity(model.decoder, model.block(index))
        for number in range(len(stage.windows)):
            outgoing[number] = seen.add(inputs[number], incoming[number])
        own = {name for name in model.decoder.family.inner if f"blk.{index}.{name}" in equalized}
        stage.save(index, seen.findings(own), f"gradient-{index}")
        journal.discard(f"input-{index + 1}", f"gradient-{index + 1}")
        del seen
    stage.save(TABLES, _measure_tables(model.decoder, stage))
    journal.discard("input-0", "gradient-0")


def _record_inputs(model: Streamed, stage: Stage, blocks: int) -> None:
    outputs = stage.stream("input-0")
    for number, stream in enumerate(model.embed(stage.windows)):
        outputs[number] = stream
    for index in track(range(blocks), "Running the original"):
        block, inputs, outputs = model.block(index), outputs, stage.stream(f"input-{index + 1}")
        for number in range(len(stage.windows)):
            outputs[number] = block(inputs[number])
        del block  # before the next is read


def _measure_head(
    model: Streamed, streams: ActivationCache, gradients: ActivationCache, count: int, seed: int
) -> Weights:
    """The Hessian of the head's inputs, and each token's share of the variance of the predictions."""
    backward, loss = BackwardPass(), fisher(torch.Generator().manual_seed(seed))
    vocabulary, inputs = model.decoder.config.vocab_size, HessianAccumulator()
    variances, found = torch.zeros(vocabulary, device=model.decoder.device), list[Tensor]()

    def predict(stream: Tensor) -> list[Tensor]:
        x = norm(backward.watch(stream, found.append))
        logits = head(x)
        variance = (p := logits.detach().softmax(1)).sub_(p.square())
        variances.add_(variance.sum(0))
        inputs.update(x.detach()[None], weights=variance.sum(1) + 1e-6)
        return [logits]

    with model.head() as (norm, head):
        for number in range(count):
            for part in streams[number].split(max(1, _LOGITS_AT_ONCE // vocabulary)):
                backward.run(partial(predict, part), loss)
            gradients[number] = torch.cat(found)
            found.clear()
    total = variances.sum() + 1e-6
    return {"hessian": inputs.hessian(centred=False)[0] * total / inputs.rows, "shares": variances / total}


def _measure_tables(decoder: Decoder, stage: Stage) -> Weights:
    """A row is read about as often as it is predicted, so a tied table's two Hessians simply add up."""
    release_memory()
    head, gradients = stage.read("head"), stage.stream("gradient-0")
    lookups = torch.zeros_like(head["hessian"])
    for gradient in map(gradients.__getitem__, range(len(stage.windows))):
        lookups.addmm_(gradient.T, gradient, alpha=1 / stage.tokens)
    hessians = {EMBEDDING: lookups, HEAD: head["hessian"]}
    if decoder.head == EMBEDDING:
        hessians = {EMBEDDING: lookups + head["hessian"]}
    findings = {}
    for name, hessian in hessians.items():
        if len(hessian) % GROUP:
            continue
        costs = input_factor(hessian, stage.tokens).costs
        energy = head["hessian"].diagonal() * (name == decoder.head)
        findings[f"{name}.hessian"] = hessian
        findings[f"{name}.errors"] = type_errors(
            decoder.read(f"{name}.weight"), head["shares"], costs, energy
        )
    return findings


class _OutputGradients:
    """The gradients at a layer's outputs, with each token weighted by the size of its input."""

    def __init__(self, coupled: bool) -> None:
        self._coupled = HessianAccumulator() if coupled else None
        self._squares: Tensor | float = 0.0
        self._effect = self._energy = 0.0  # of the ordinary tokens, before any was capped
        self._at_sinks, self._elsewhere = list[Tensor](), list[Tensor]()  # each token's squared gradient

    def add(self, x: Tensor, gradient: Tensor, sinks: Tensor) -> None:
        energy, sizes = x[~sinks].square().sum(1), gradient.square().sum(1)
        usual, effects = gradient[~sinks], energy * sizes[~sinks]
        weights = energy * (_HEAVIEST * effects.mean() / effects).nan_to_num(1).clamp(max=1) + 1e-20
        self._squares = self._squares + weights @ usual.square()
        if self._coupled:
            self._coupled.update(usual[None], weights=weights)
        self._effect += float(effects.sum())
        self._energy += float(energy.sum())
        self._at_sinks.append(sizes[sinks])
        self._elsewhere.append(sizes[~sinks])

    @property
    def worth(self) -> Tensor:
        """Of a sink, beside an ordinary token."""
        sinks, others = (torch.cat(each).cpu().double().mean() for each in (self._at_sinks, self._elsewhere))
        return (sinks / others).nan_to_num(1, 1)

    def hessian(self) -> Tensor:
        """[outputs, outputs], or its diagonal alone; with the trace that it had before tokens were capped."""
        found = self._coupled.hessian(centred=False)[0] if self._coupled else torch.as_tensor(self._squares)
        trace = found.trace() if self._coupled else found.sum()
        return (found * (self._effect / (trace * self._energy))).nan_to_num(0, 0, 0)


class _BlockSensitivity:
    def __init__(self, decoder: Decoder, block: Block) -> None:
        self._decoder, self._block = decoder, block
        groups = [group for branch in block.branches for group in branch.groups]
        self._inputs = {group: SinkHessian() for group in groups}
        self._outputs = {name: _OutputGradients(name in _COUPLED) for group in groups for name in group}

    def add(self, stream: Tensor, incoming: Tensor) -> Tensor:
        """One window, with the gradient at the block's output. Returns that at its input."""
        backward, gradients, runs = BackwardPass(), dict[str, Tensor](), list[BranchRun]()

        def watch(name: str, _: nn.Module, args: object, y: Tensor) -> Tensor:
            return backward.watch(y, partial(gradients.__setitem__, name))

        def forward() -> list[Tensor]:
            runs.extend(self._block.trace(backward.watch(stream, partial(gradients.__setitem__, "input"))))
            return [runs[-1].result]

        with ExitStack() as stack:
            for name in self._outputs:
                stack.enter_context(self._block.layer(name).register_forward_hook(partial(watch, name)))
            backward.run(forward, lambda _: [incoming])
        for branch, run in zip(self._block.branches, runs, strict=True):
            residual, normalized, inner, result = (x.detach() for x in run)
            excess = excess_norm(result, sinks := find_sinks(residual, result))
            self._inputs[branch.readers].add(normalized, sinks)
            self._inputs[(branch.writer,)].add(inner / excess, sinks)
            for name in branch.readers:
                self._outputs[name].add(normalized, gradients[name][0], sinks)
            self._outputs[branch.writer].add(inner, gradients[branch.writer][0] * excess, sinks)
        return gradients["input"]

    def findings(self, equalized: Collection[str]) -> Weights:
        found = {"rows": torch.tensor(self._inputs[self._block.branches[0].readers].rows)}
        for branch in self._block.branches:
            hessians = {name: self._outputs[name].hessian() for group in branch.groups for name in group}
            found |= {f"{name}.worth": self._outputs[name].worth for name in hessians}
            # The writer goes first, since its scales change a reader's outputs.
            for group in reversed(branch.groups):
                found |= self._of_group(branch, group, hessians, all(name in equalized for name in hessians))
        return found

    def _of_group(self, branch: Branch, group: tuple[str, ...], hessians: Weights, equalize: bool) -> Weights:
        """`hessians` are those of the branch's outputs."""
        inputs, layers = self._inputs.pop(group), {name: self._block.layer(name) for name in group}
        if (columns := layers[group[0]].weight.shape[1]) % GROUP:
            return {}
        found, rows, costs, energy = {}, {name: hessians[name] for name in group}, {}, {}
        for name in set(group) & set(_COUPLED):
            rows[name] = output_factor(hessians[name], inputs.rows).costs * bool(hessians[name].any())
            found[f"{name}.outputs"] = (hessians[name] / hessians[name].max()).nan_to_num(0).bfloat16()
        for name in group:
            release_memory()
            hessian = inputs.hessian(float(self._outputs[name].worth))
            costs[name], energy[name] = input_factor(hessian, inputs.rows).costs, hessian.diagonal().clone()
            del hessian
        if equalize and (sources := sources_of(self._decoder, branch, group, columns)) is not None:
            samples = [
                (typical_rows(x.weight, rows[n], _ROWS_FOR_SCALES), costs[n]) for n, x in layers.items()
            ]
            scales = found[f"{group[0]}.scales"] = awq_scales(samples, GROUP, sources)
            scale_group(self._decoder, self._block, branch, group, scales)
            for each in (*costs.values(), *energy.values()):
                each /= scales[sources].square()
            if group != branch.readers:
                factors = row_factors(scales, len(source := hessians[branch.readers[-1]]))
                source *= factors * (factors[:, None] if source.ndim == 2 else factors)
        errors = {
            name: type_errors(x.weight, rows[name], costs[name], energy[name]) for name, x in layers.items()
        }
        return found | {f"{name}.errors": each for name, each in errors.items()}
