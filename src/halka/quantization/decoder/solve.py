"""The second pass: GPTQ on each group of layers in turn, by sequential calibration.

Before it is rounded, a layer is refitted from the inputs that it now gets to the original's outputs. A writer
also makes up for what the residual stream has lost so far.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from halka.calibration import ActivationCache
from halka.calibration.block_replay import BlockReplay
from halka.calibration.sequential import Activations, LayerGroup, sequential
from halka.calibration.sinks import SinkHessian, excess_norm, find_sinks
from halka.decoders import EMBEDDING, HEAD, Block, Streamed, Weights
from halka.decoders.streaming import fill
from halka.layers import working_copy
from halka.memory import release_memory
from halka.numerics.block_bytes import to_bytes
from halka.numerics.blocks import BlockType
from halka.progress import say, track
from halka.quantization.decoder.awq import scale_block
from halka.quantization.decoder.stage import TABLES, Stage
from halka.solvers.block_gptq import HessianFactor, input_factor, output_factor, solve_blocks
from halka.solvers.refit import agreed

_TABLE_ROWS = 8192  # rounded at a time


class Choice(NamedTuple):
    """How one layer is rounded."""

    kind: BlockType
    gptq: bool = True


def solve(model: Streamed, stage: Stage, findings: Stage | None, choices: Mapping[str, Choice]) -> None:
    """Fill `stage` with each block's tensors, the chosen ones as bytes. Without `findings`, just round."""
    decoder, depth = model.decoder, model.decoder.depth
    done = next((index for index in range(depth) if index not in stage), depth)
    has_streams = done == depth or findings is None or all(name in stage.journal for name in _streams(done))
    if TABLES not in stage or not has_streams:
        done = 0
        _solve_tables(model, stage, findings, choices)
    if done:
        say(f"Resuming after {done} of {depth} blocks.")
    for index in track(range(done, depth), "Solving each block"):
        own = {n: choices[key] for n in decoder.family.inner if (key := f"blk.{index}.{n}") in choices}
        solver = _BlockSolver(model.block(index), findings.read(index) if findings else {}, own)
        if findings is None:
            for name in own:
                solver.round(name, solver.block.layer(name).weight)
            stage.save(index, solver.stored(index))
            continue
        scale_block(decoder, solver.block, solver.found)
        before, after = (list(map(stage.stream, _streams(at))) for at in (index, index + 1))
        solver.calibrate(before, after, len(stage.windows))
        stage.save(index, solver.stored(index), *_streams(index + 1))
        stage.journal.discard(*_streams(index))
        del solver
    stage.journal.discard(*_streams(depth))


def _streams(index: int) -> tuple[str, str]:
    """That enter a block."""
    return f"original-{index}", f"rounded-{index}"


def _solve_tables(
    model: Streamed, stage: Stage, findings: Stage | None, choices: Mapping[str, Choice]
) -> None:
    """The embedding and the head come first, so that the blocks see a tied table's errors."""
    decoder = model.decoder
    tables = [name for name in (EMBEDDING, HEAD) if name in decoder.paths]
    outer = (
        name for name in decoder.shapes if not name.startswith(("blk.", *(f"{x}.weight" for x in tables)))
    )
    stored = {name: decoder.read(name) for name in outer}

    def embed(stream: str, table: Tensor) -> None:
        cache = stage.stream(stream)
        for number, x in enumerate(model.embed(stage.windows, table)):
            cache[number] = x

    for name in track(tables, "Solving the embedding"):
        release_memory()
        table = stored[f"{name}.weight"] = decoder.read(f"{name}.weight")
        if name == EMBEDDING:
            embed(_streams(0)[0], table)
        if choice := choices.get(name):
            factor = None
            if findings and choice.gptq:
                hessian = findings.mapped(TABLES)[f"{name}.hessian"].to(decoder.device)
                factor = input_factor(hessian, findings.tokens)
            table, parts = table.clone(), []
            del stored[f"{name}.weight"]
            for rows in table.split(_TABLE_ROWS):
                blocks = solve_blocks(rows, choice.kind, factor)
                parts.append(to_bytes(blocks))
                rows.copy_(blocks.values())
            stored[f"{name}.weight"] = torch.cat(parts)
        if name == EMBEDDING:
            embed(_streams(0)[1], table)
        del table
    stage.save(TABLES, stored, *_streams(0))


class _BlockSolver:
    """`block` gets the weights that the file will hold, as they are solved."""

    def __init__(self, block: Block, found: Weights, choices: Mapping[str, Choice]) -> None:
        self.block, self.found, self._choices = block, found, choices
        self._bytes: Weights = {}

    def stored(self, index: int) -> Weights:
        tensors = {
            f"{name}.{part}": tensor
            for name in self.block.family.inner
            for part, tensor in self.block.layer(name).named_parameters()
        }
        return {f"blk.{index}.{name}": tensor for name, tensor in (tensors | self._bytes).items()}

    def round(
        self,
        name: str,
        weight: Tensor,
        inputs: HessianFactor | None = None,
        outputs: HessianFactor | None = None,
    ) -> None:
        blocks = solve_blocks(weight, self._choices[name].kind, inputs, outputs)
        self._bytes[f"{name}.weight"] = to_bytes(blocks)
        fill(self.block.layer(name), {"weight": blocks.values()})

    def calibrate(self, before: list[ActivationCache], after: list[ActivationCache], count: int) -> None:
        """Each list has the original's stream and the rounded model's."""
        block = self.block
        groups = [group for branch in block.branches for group in branch.groups]
        with (
            closing(
                BlockReplay(replace(block, module=working_copy(block.module)), before[0], after[0], count)
            ) as original,
            closing(BlockReplay(block, before[1], after[1], count)) as rounded,
        ):
            for group, pairs in sequential(original, rounded, groups):
                writes = any(group == (branch.writer,) for branch in block.branches)
                seen = self._gather(group, pairs, writes)
                for name in group:
                    self._solve(name, seen, writes)
                del seen
            rounded.finish()

    def _gather(
        self, group: LayerGroup, pairs: Iterable[tuple[Activations, Activations]], writes: bool
    ) -> SinkHessian:
        """The misses are those of a writer's outputs, or of the input that readers share."""
        seen = SinkHessian()
        for exact, now in pairs:
            assert not (
                now.input is None or now.residual is None or exact.residual is None or exact.result is None
            )
            sinks = find_sinks(exact.residual, exact.result)
            if writes:
                misses = exact.result - now.residual - self.block.layer(group[0])(now.input)
                excess = excess_norm(exact.result, sinks)
                seen.add(now.input / excess, sinks, misses.div_(excess))
            else:
                assert exact.input is not None
                seen.add(now.input, sinks, exact.input - now.input)
        return seen

    def _solve(self, name: str, seen: SinkHessian, writes: bool) -> None:
        release_memory()
        if name not in self._choices:
            return
        weight = self.block.layer(name).weight.detach()
        if not self._choices[name].gptq:
            self.round(name, weight)
            return
        worth, coupling = float(self.found[f"{name}.worth"]), self.found.get(f"{name}.outputs")
        inputs = input_factor(seen.hessian(worth), seen.rows)
        halves = [inputs.whiten(cross if writes else weight @ cross) for cross in seen.crosses(worth)]
        if len(halves) == 2:
            weight = weight + inputs.unwhiten(agreed(*halves))
        del halves
        release_memory()
        outputs = None if coupling is None else output_factor(coupling.float(), int(self.found["rows"]))
        self.round(name, weight, inputs, outputs)
