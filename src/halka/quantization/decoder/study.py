"""The first pass: back from the output, to find how much an error in each layer moves the predictions.

The gradient is that of a random direction whose covariance is the Fisher information of the predicted tokens,
so it needs no labels. Each block's findings are, by name:

    rows            the ordinary tokens that were seen
    LAYER.worth     the weight of a sink token beside an ordinary one
    LAYER.outputs   for some layers, the Hessian of their outputs, up to a factor
    LAYER.damages   for each block type
    NORM.stretch, WRITER.stretch   the equalization of the readers' columns, and of the writer's
"""

from collections.abc import Collection

import torch
from torch import Tensor

from halka.calibration.statistics import HessianAccumulator
from halka.decoders import EMBEDDING, HEAD, Branch, Decoder, Forward, Tape, Weights
from halka.decoders.memory import release_memory
from halka.progress import track
from halka.quantization.decoder.damage import damages, typical_rows
from halka.quantization.decoder.evidence import Evidence, excess_loudness, find_sinks
from halka.quantization.decoder.journal import Journal
from halka.quantization.decoder.stretch import row_factors, sources_of, stretch_readers, stretch_writer
from halka.solvers.block_gptq import input_factor, output_factor
from halka.solvers.equalize import awq_scales

TABLES = "tables"
GROUP = 32
# The outputs of other layers are too nearly independent for one to make up for another.
_COUPLED = ("attn_q", "attn_k", "attn_qkv", "attn_output")
_LOGITS_AT_ONCE = 2**23
_ROWS_FOR_STRETCH = 512
_HEAVIEST = 4  # times the mean. Gradients have heavy tails, and a few tokens would be all that a Hessian saw


def study(decoder: Decoder, journal: Journal, equalized: Collection[str], seed: int) -> None:
    """Fill `journal` with an entry for each block, by its number, and one for the embedding and head."""
    if TABLES in journal:
        return
    forward = Forward(decoder)
    left = [index for index in range(decoder.depth) if str(index) not in journal]
    _record_inputs(forward, journal, len(left))
    if "head" not in journal:
        gradients = journal.tape(f"gradient-{decoder.depth}")
        journal.save(
            "head", _study_head(forward, journal.tape(f"input-{decoder.depth}"), gradients, seed), gradients
        )
    for index in track(left[::-1], "Weighing each layer"):
        names = f"input-{index}", f"gradient-{index + 1}", f"gradient-{index}"
        streams, incoming, outgoing = map(journal.tape, names)
        findings = _study_block(forward, index, streams, incoming, outgoing, equalized)
        journal.save(str(index), findings, outgoing)
        journal.discard(f"input-{index + 1}", f"gradient-{index + 1}")
    journal.save(TABLES, _study_tables(decoder, journal))
    journal.discard("input-0", "gradient-0")


def _record_inputs(forward: Forward, journal: Journal, blocks: int) -> None:
    weights, tape = forward.decoder.part(EMBEDDING, "position_embd"), journal.tape("input-0")
    for number, window in enumerate(journal.windows):
        tape[number] = forward.embed(window, weights)
    for index in track(range(blocks), "Running the original"):
        weights, streams, tape = forward.decoder.block(index), tape, journal.tape(f"input-{index + 1}")
        for number, stream in enumerate(streams):
            tape[number] = forward.block(stream, weights)


def _study_head(forward: Forward, streams: Tape, gradients: Tape, seed: int) -> Weights:
    decoder = forward.decoder
    weights, generator = decoder.part("output_norm", decoder.head), torch.Generator().manual_seed(seed)
    table, inputs = weights[f"{decoder.head}.weight"], HessianAccumulator()
    variances = table.new_zeros(len(table))
    for number, stream in enumerate(streams):
        with torch.enable_grad():
            x = forward.norm(stream.requires_grad_(), weights, "output_norm")
        pulls = []
        for part in x.detach().split(max(1, _LOGITS_AT_ONCE // len(table))):
            p = (part @ table.T).softmax(1)
            direction = torch.randn(p.shape, generator=generator).to(p.device).mul_(p.sqrt())
            pulls.append(direction.addcmul_(p, direction.sum(1, keepdim=True), value=-1) @ table)
            variance = p.sub_(p.square())
            variances += variance.sum(0)
            inputs.update(part[None], weights=variance.sum(1) + 1e-6)
        gradients[number] = torch.autograd.grad(x, stream, torch.cat(pulls))[0]
    total = variances.sum() + 1e-6
    return {"hessian": inputs.hessian(centred=False)[0] * total / inputs.rows, "shares": variances / total}


def _study_tables(decoder: Decoder, journal: Journal) -> Weights:
    """A row is read about as often as it is predicted, so a tied table's two Hessians simply add up."""
    release_memory()
    head, rows = journal.read("head", decoder.device), sum(map(len, journal.windows))
    lookups = torch.zeros_like(head["hessian"])
    for gradient in journal.tape("gradient-0"):
        lookups.addmm_(gradient.T, gradient, alpha=1 / rows)
    hessians = {EMBEDDING: lookups, HEAD: head["hessian"]}
    if decoder.head == EMBEDDING:
        hessians = {EMBEDDING: lookups + head["hessian"]}
    findings = {}
    for name, hessian in hessians.items():
        if len(hessian) % GROUP:
            continue
        costs, energy = input_factor(hessian, rows).costs, head["hessian"].diagonal() * (name == decoder.head)
        findings[f"{name}.hessian"] = hessian
        findings[f"{name}.damages"] = damages(decoder.read(f"{name}.weight"), head["shares"], costs, energy)
    return findings


class _Outputs:
    """The gradients at a layer's outputs."""

    def __init__(self, coupled: bool) -> None:
        self._coupled = HessianAccumulator() if coupled else None
        self._squares: Tensor | float = 0.0
        self._sums = torch.zeros(6, dtype=torch.float64)

    def add(self, x: Tensor, gradient: Tensor, sinks: Tensor) -> None:
        loudness, sizes = x[~sinks].square().sum(1), gradient.square().sum(1)
        usual, effects = gradient[~sinks], loudness * sizes[~sinks]
        weights = loudness * (_HEAVIEST * effects.mean() / effects).nan_to_num(1).clamp(max=1) + 1e-20
        self._squares = self._squares + weights @ usual.square()
        if self._coupled:
            self._coupled.update(usual[None], weights=weights)
        parts = effects, loudness, sizes[sinks], sinks, sizes[~sinks], ~sinks
        self._sums += torch.tensor([float(part.sum()) for part in parts], dtype=torch.float64)

    @property
    def worth(self) -> Tensor:
        return (self._sums[2] / self._sums[3] / (self._sums[4] / self._sums[5])).nan_to_num(1, 1)

    def hessian(self) -> Tensor:
        """[outputs, outputs], or its diagonal alone; with the trace that it had before tokens were capped."""
        found = self._coupled.hessian(centred=False)[0] if self._coupled else torch.as_tensor(self._squares)
        trace = found.trace() if self._coupled else found.sum()
        return (found * (float(self._sums[0] / self._sums[1]) / trace)).nan_to_num(0, 0, 0)


def _study_block(
    forward: Forward, index: int, streams: Tape, incoming: Tape, outgoing: Tape, equalized: Collection[str]
) -> Weights:
    decoder, weights = forward.decoder, forward.decoder.block(index)
    branches = decoder.family.branches
    inputs = {name: Evidence() for branch in branches for name in (branch.norm, branch.writer)}
    outputs = {
        name: _Outputs(name in _COUPLED) for branch in branches for name in (*branch.readers, branch.writer)
    }
    for number, start in enumerate(streams):
        stream, taps = start.requires_grad_(), list[tuple[str, Tensor, Tensor, Tensor, Tensor | int]]()
        for branch in branches:
            with torch.enable_grad():
                x = forward.norm(stream, weights, branch.norm)
                read = [forward.linear(x, weights, name) for name in branch.readers]
                inner = forward.mix(read, weights, branch)
                before, stream = stream, stream + forward.linear(inner, weights, branch.writer)
            sinks = find_sinks(before, stream)
            inputs[branch.norm].add(x.detach(), sinks)
            excess = excess_loudness(stream, sinks)
            inputs[branch.writer].add(inner.detach() / excess, sinks)
            taps += [(name, x, y, sinks, 1) for name, y in zip(branch.readers, read, strict=True)]
            taps.append((branch.writer, inner, stream, sinks, excess))
        outgoing[number], *gradients = torch.autograd.grad(
            stream, [start, *(tap[2] for tap in taps)], incoming[number]
        )
        for (name, x, _, sinks, factor), gradient in zip(taps, gradients, strict=True):
            outputs[name].add(x.detach(), gradient * factor, sinks)
    del taps, gradients, read, inner, stream, before, x  # they hold the last window's graph
    findings = {"rows": torch.tensor(inputs[branches[0].norm].rows)}
    for branch in branches:
        names = *branch.readers, branch.writer
        equalize = all(f"blk.{index}.{name}" in equalized for name in names)
        findings |= _conclude(decoder, weights, branch, inputs, outputs, equalize)
    return findings


def _conclude(
    decoder: Decoder,
    weights: Weights,
    branch: Branch,
    inputs: dict[str, Evidence],
    outputs: dict[str, _Outputs],
    equalize: bool,
) -> Weights:
    """One branch's findings. The writer goes first, since its stretch rescales a reader's outputs."""
    hessians = {name: outputs[name].hessian() for name in (*branch.readers, branch.writer)}
    findings = {f"{name}.worth": outputs[name].worth for name in hessians}
    for site, names in ((branch.writer, [branch.writer]), (branch.norm, branch.readers)):
        evidence, columns = inputs.pop(site), weights[f"{names[0]}.weight"].shape[1]
        if columns % GROUP:
            continue
        rows = {name: hessians[name] for name in names}
        for name in set(names) & set(_COUPLED):
            rows[name] = output_factor(hessians[name], evidence.rows).costs * bool(hessians[name].any())
            findings[f"{name}.outputs"] = (hessians[name] / hessians[name].max()).nan_to_num(0).bfloat16()
        costs, energy = {}, {}
        for name in names:
            release_memory()
            hessian = evidence.hessian(float(outputs[name].worth))
            costs[name], energy[name] = input_factor(hessian, evidence.rows).costs, hessian.diagonal().clone()
            del hessian
        everyone = torch.arange(columns, device=decoder.device)
        shared = sources_of(decoder, branch, columns) if site == branch.writer else everyone
        if equalize and shared is not None:
            layers = [
                (typical_rows(weights[f"{n}.weight"], rows[n], _ROWS_FOR_STRETCH), costs[n]) for n in names
            ]
            stretch = findings[f"{site}.stretch"] = awq_scales(layers, GROUP, shared)
            for each in (*costs.values(), *energy.values()):
                each /= stretch[shared].square()
            if site == branch.norm:
                stretch_readers(weights, branch, stretch)
            else:
                stretch_writer(decoder, weights, branch, stretch)
                source = hessians[branch.readers[-1]]
                factors = row_factors(stretch, len(source))
                source *= factors * (factors[:, None] if source.ndim == 2 else factors)
        findings |= {
            f"{n}.damages": damages(weights[f"{n}.weight"], rows[n], costs[n], energy[n]) for n in names
        }
    return findings
