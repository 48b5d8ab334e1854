"""The second pass: the original and the rounded model advance together, and each layer is solved in turn.

Before it is rounded, a layer is refitted from the inputs that it now gets to the original's outputs. A writer
also makes up for what the stream has lost so far.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from halka.decoders import EMBEDDING, HEAD, Branch, Decoder, Forward, Tape, Weights
from halka.decoders.memory import release_memory
from halka.numerics.block_bytes import to_bytes
from halka.numerics.blocks import BlockType
from halka.progress import say, track
from halka.quantization.decoder.evidence import Evidence, excess_loudness, find_sinks
from halka.quantization.decoder.journal import Journal
from halka.quantization.decoder.stretch import stretched
from halka.quantization.decoder.study import TABLES
from halka.solvers.block_gptq import HessianFactor, input_factor, output_factor, solve_blocks
from halka.solvers.refit import agreed

_STREAMS = "exact", "rough"
_TABLE_ROWS = 8192  # rounded at a time


class Choice(NamedTuple):
    """How one layer is rounded."""

    kind: BlockType
    by_gptq: bool = True


def solve(
    decoder: Decoder, journal: Journal, findings: Journal | None, choices: Mapping[str, Choice]
) -> None:
    """Fill `journal` with each block's tensors, the chosen ones as bytes. Without `findings`, just round."""
    forward = Forward(decoder)
    if TABLES not in journal:
        _solve_tables(forward, journal, findings, choices)
    left = [index for index in range(decoder.depth) if str(index) not in journal]
    if len(left) < decoder.depth:
        say(f"Resuming after {decoder.depth - len(left)} of {decoder.depth} blocks.")
    for index in track(left, "Solving each block"):
        found = findings.read(str(index), decoder.device) if findings else {}
        own = {
            name: choices[key] for name in decoder.family.inner if (key := f"blk.{index}.{name}") in choices
        }
        block = _Block(forward, stretched(decoder, decoder.block(index), found), found, own)
        if findings is None:
            for name in own:
                block.round(name, block.exact[f"{name}.weight"])
            journal.save(str(index), block.stored(index))
            continue
        before, after = ([journal.tape(f"{name}-{at}") for name in _STREAMS] for at in (index, index + 1))
        for branch, streams in zip(decoder.family.branches, (before, after), strict=True):
            inner = journal.tape("inner", block.exact[f"{branch.writer}.weight"].shape[1])
            block.advance(branch, streams, after, inner)
        journal.save(str(index), block.stored(index), *after)
        journal.discard(*(f"{name}-{index}" for name in _STREAMS))
        del block
    journal.discard("inner", *(f"{name}-{decoder.depth}" for name in _STREAMS))


def _solve_tables(
    forward: Forward, journal: Journal, findings: Journal | None, choices: Mapping[str, Choice]
) -> None:
    """The embedding and the head come first, so that the blocks see a tied table's errors."""
    decoder, tapes = forward.decoder, [journal.tape(f"{name}-0") for name in _STREAMS]
    stored = decoder.part("position_embd", "output_norm")

    def embed(tape: Tape, table: Tensor) -> None:
        for number, window in enumerate(journal.windows if findings and name == EMBEDDING else ()):
            tape[number] = forward.embed(window, stored | {f"{EMBEDDING}.weight": table})

    for name in track([name for name in (EMBEDDING, HEAD) if name in decoder.paths], "Solving the embedding"):
        release_memory()
        table = decoder.read(f"{name}.weight")
        embed(tapes[0], table)
        if choice := choices.get(name):
            factor = None
            if findings and choice.by_gptq:
                hessian = findings[TABLES][f"{name}.hessian"].to(decoder.device)
                factor = input_factor(hessian, sum(map(len, findings.windows)))
            table, parts = table.clone(), []
            for rows in table.split(_TABLE_ROWS):
                blocks = solve_blocks(rows, choice.kind, factor)
                parts.append(to_bytes(blocks))
                rows.copy_(blocks.values())
        embed(tapes[1], table)
        stored[f"{name}.weight"] = torch.cat(parts) if choice else table
        del table
    journal.save(TABLES, stored, *tapes)


class _Block:
    """`exact` has the original's weights. `rough` has those that the file will hold, once they are solved."""

    def __init__(
        self, forward: Forward, exact: Weights, found: Weights, choices: Mapping[str, Choice]
    ) -> None:
        self.forward, self.exact, self.found, self.choices = forward, exact, found, choices
        self.rough, self._bytes = dict(exact), dict[str, Tensor]()

    def stored(self, index: int) -> Weights:
        return {f"blk.{index}.{name}": tensor for name, tensor in (self.rough | self._bytes).items()}

    def round(
        self,
        name: str,
        weight: Tensor,
        inputs: HessianFactor | None = None,
        outputs: HessianFactor | None = None,
    ) -> None:
        blocks = solve_blocks(weight, self.choices[name].kind, inputs, outputs)
        self.rough[f"{name}.weight"], self._bytes[f"{name}.weight"] = blocks.values(), to_bytes(blocks)

    def advance(self, branch: Branch, before: list[Tape], after: list[Tape], inner: Tape) -> None:
        """Solve a branch. Each list has the exact and the rough stream, and the two may be the same."""
        forward, evidence, sinks = self.forward, Evidence(), []
        for number, (exact, rough) in enumerate(zip(*before, strict=True)):
            after[0][number] = result = forward.branch(exact, self.exact, branch)
            sinks.append(find_sinks(exact, result))
            x = forward.norm(rough, self.exact, branch.norm)
            evidence.add(x, sinks[-1], forward.norm(exact, self.exact, branch.norm) - x)
        for name in branch.readers:
            self._solve(name, evidence, through_weight=True)

        evidence = Evidence()
        for number, (wanted, rough) in enumerate(zip(after[0], before[1], strict=True)):
            inner[number] = x = forward.inner(rough, self.rough, branch)
            misses = wanted - rough - forward.linear(x, self.exact, branch.writer)
            excess = excess_loudness(wanted, sinks[number])
            evidence.add(x / excess, sinks[number], misses.div_(excess))
        self._solve(branch.writer, evidence, through_weight=False)
        for number, (x, rough) in enumerate(zip(inner, before[1], strict=True)):
            after[1][number] = rough + forward.linear(x, self.rough, branch.writer)

    def _solve(self, name: str, evidence: Evidence, through_weight: bool) -> None:
        """`through_weight` says that the evidence's misses are the inputs', and not the outputs'."""
        release_memory()
        weight = self.exact.pop(f"{name}.weight")  # the exact stream is past it
        if name not in self.choices:
            return
        if not self.choices[name].by_gptq:
            self.round(name, weight)
            return
        worth, coupling = float(self.found[f"{name}.worth"]), self.found.get(f"{name}.outputs")
        inputs = input_factor(evidence.hessian(worth), evidence.rows)
        halves = [
            inputs.whiten(weight @ cross if through_weight else cross) for cross in evidence.crosses(worth)
        ]
        if len(halves) == 2:
            weight = weight + inputs.unwhiten(agreed(*halves))
        del halves
        release_memory()
        outputs = None if coupling is None else output_factor(coupling.float(), int(self.found["rows"]))
        self.round(name, weight, inputs, outputs)
