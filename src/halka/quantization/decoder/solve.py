"""The second pass: the tables, and then each block in turn, by sequential calibration."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from halka.decoders import Streamed
from halka.memory import release_memory
from halka.numerics.block_bytes import to_bytes
from halka.numerics.blocks import BlockType
from halka.progress import say, track
from halka.quantization.decoder.awq import scale_block
from halka.quantization.decoder.block_solver import BlockSolver
from halka.quantization.decoder.choose import Choice
from halka.quantization.decoder.stage import TABLES, Stage
from halka.quantization.decoder.tune import Schedule
from halka.solvers.block_gptq import input_factor, solve_blocks

_TABLE_ROWS = 8192  # rounded at a time
TUNED = "tuned"  # in a block's entry: the steps that it was tuned for


def solve(
    model: Streamed,
    stage: Stage,
    findings: Stage | None,
    choices: Mapping[str, Choice],
    floats: torch.dtype,
    schedule: Schedule,
) -> None:
    """Fill `stage` with each block's tensors. Those not chosen get the values of the type `floats`.

    Without `findings`, just round.
    """
    decoder, depth = model.decoder, model.decoder.depth
    done = next((index for index in range(depth) if index not in stage), depth)
    has_streams = done == depth or findings is None or all(name in stage.journal for name in _streams(done))
    if TABLES not in stage or not has_streams:
        done = 0
        _solve_tables(model, stage, findings, choices, floats)
    if done:
        say(f"Resuming after {done} of {depth} blocks.")
    coarse = any(each.kind.bits < 8 for each in choices.values())  # bfloat16 is not much finer than 8 bits
    fast = coarse and findings is not None and done < depth and model.suits_bfloat16(stage.windows[0])
    for index in track(range(done, depth), "Solving each block"):
        prefix, started = decoder.in_block(index), time.monotonic()
        own = {
            layer.removeprefix(prefix): choices[matrix]
            for layer, matrix in decoder.matrix_of.items()
            if layer.startswith(prefix) and matrix in choices
        }
        if findings is None:
            solver = BlockSolver(model.block(index), {}, own, floats)
            solver.round_rest()
            stage.save(index, solver.stored(prefix))
            continue
        solver = BlockSolver(model.dissected(index, fast), findings.read(index), own, floats)
        scale_block(decoder, solver.block, solver.found)
        before, after = (list(map(stage.stream, _streams(at))) for at in (index, index + 1))
        solver.calibrate(before, after, len(stage.windows))
        steps = schedule.steps(index, depth, time.monotonic() - started, len(stage.windows))
        solver.tune(before[1], after, len(stage.windows), steps)
        tuned = {TUNED: torch.tensor(steps, device="cpu")}
        stage.save(index, solver.stored(prefix) | tuned, *_streams(index + 1))
        stage.journal.discard(*_streams(index))
        del solver
    stage.journal.discard(*_streams(depth))


def _streams(index: int) -> tuple[str, str]:
    """That enter a block."""
    return f"original-{index}", f"rounded-{index}"


def _solve_tables(
    model: Streamed, stage: Stage, findings: Stage | None, choices: Mapping[str, Choice], floats: torch.dtype
) -> None:
    """The embedding and the head come first, so that the blocks see a tied table's errors."""
    decoder = model.decoder
    tables = list(dict.fromkeys([decoder.embedding, decoder.head]))
    others = (f"{decoder.blocks}.", *(f"{name}.weight" for name in tables))
    stored = {x: decoder.read(x).to(floats).float() for x in decoder.shapes if not x.startswith(others)}

    def embed(stream: str, table: Tensor) -> None:
        cache = stage.stream(stream)
        for number, x in enumerate(model.embed(stage.windows, table)):
            cache[number] = x

    for name in track(tables, "Solving the embedding"):
        release_memory()
        table = decoder.read(f"{name}.weight")
        if name == decoder.embedding:
            embed(_streams(0)[0], table)
        if choice := choices.get(name):
            kind, factor = choice.kind, None
            assert isinstance(kind, BlockType)
            if findings and choice.gptq:
                hessian = findings.mapped(TABLES)[f"{name}.hessian"].to(decoder.device)
                factor = input_factor(hessian, findings.tokens, kind)
            table, parts = table.clone(), []
            for rows in table.split(_TABLE_ROWS):
                blocks = solve_blocks(rows, kind, factor)
                parts.append(to_bytes(blocks))
                rows.copy_(blocks.cropped(rows.shape[1]).values())
            stored[f"{name}.weight"] = torch.cat(parts)
        else:
            table = stored[f"{name}.weight"] = table.to(floats).float()
        if name == decoder.embedding:
            embed(_streams(0)[1], table)
        del table
    stage.save(TABLES, stored, *_streams(0))
