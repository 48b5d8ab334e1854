"""GPTQ on each of a block's groups of layers in turn.

Before it is rounded, a layer is refitted from the inputs that it now gets to the original's outputs. One that
writes to the residual stream also makes up for what that has lost so far.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from halka.calibration import ActivationCache
from halka.calibration.block_replay import BlockReplay
from halka.calibration.sequential import Activations, sequential
from halka.calibration.sinks import SinkHessian, excess_norm, find_sinks
from halka.decoders import Block, Branch, Group, Weights
from halka.decoders.precision import in_bfloat16
from halka.decoders.streaming import fill
from halka.layers import working_copy
from halka.layers.experts import Experts, routed_to
from halka.memory import release_memory, spare_bytes
from halka.numerics import CompressedTensor, fit_grid
from halka.numerics.block_bytes import to_bytes
from halka.numerics.blocks import Blocks, BlockType
from halka.quantization.decoder.choose import Choice
from halka.quantization.decoder.tune import tune_block
from halka.solvers.block_gptq import HessianFactor, input_factor, output_factor, solve_blocks
from halka.solvers.gptq import gptq
from halka.solvers.refit import agreed

UNREACHED = "unreached"  # after a layer's name in a block's entry: it was rounded without data
Pairs = Iterable[tuple[Activations, Activations]]  # the original's and the rounded model's, for each window


class BlockSolver:
    """`block` gets the weights that the file will hold, as they are solved."""

    def __init__(
        self, block: Block, found: Weights, choices: Mapping[str, Choice], floats: torch.dtype
    ) -> None:
        self.block, self.found, self._choices, self._floats = block, found, choices, floats
        self._solved: dict[str, Blocks | CompressedTensor] = {}
        self._unreached: list[str] = []

    def stored(self, prefix: str) -> Weights:
        tensors: Weights = dict(self.block.module.named_parameters())
        for name, solved in self._solved.items():
            if isinstance(solved, Blocks):
                tensors[f"{name}.weight"] = to_bytes(solved)
            else:
                assert solved.grid.scale is not None
                tensors |= {f"{name}.weight": solved.data, f"{name}.scale": solved.grid.scale}
        tensors |= {f"{name}.{UNREACHED}": torch.zeros(0, device="cpu") for name in self._unreached}
        return {prefix + name: tensor for name, tensor in tensors.items()}

    def round_rest(self) -> None:
        """Without data."""
        self._round_floats()
        for name in (name for name in self._choices if name not in self._solved):
            self._round(name, self.block.layer(name).weight)

    def calibrate(self, before: list[ActivationCache], after: list[ActivationCache], count: int) -> None:
        """Each list has the original's stream and the rounded model's."""
        block, twin = self.block, replace(self.block, module=working_copy(self.block.module))
        self._round_floats()
        with (
            closing(BlockReplay(twin, before[0], after[0], count)) as original,
            closing(BlockReplay(block, before[1], after[1], count)) as rounded,
        ):
            for group, pairs in sequential(original, rounded, block.groups):
                branch = block.groups[group]
                if isinstance(block.layer(group[0]), Experts):
                    self._solve_experts(group[0], branch, pairs)
                    continue
                seen = self._gather(group, branch, pairs)
                for name in group:
                    self._solve(name, seen, name == branch.writer)
                del seen
            self._unreached += [name for name in self._choices if name not in self._solved]
            self.round_rest()
            rounded.finish()

    def tune(self, inputs: ActivationCache, after: list[ActivationCache], count: int, steps: int) -> None:
        blocks = {name: solved for name, solved in self._solved.items() if isinstance(solved, Blocks)}
        if tuned := tune_block(
            self.block, blocks, inputs, after[0], count, self.found["stream"].float(), steps
        ):
            self._solved |= tuned
            for number in range(count):
                after[1][number] = self.block(inputs[number])

    def _run(self, part: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with in_bfloat16(self.block.device, self.block.fast):
            return part(x).float()

    def _round_floats(self) -> None:
        chosen = {f"{name}.weight" for name in self._choices}
        floats = (pair for pair in self.block.module.named_parameters() if pair[0] not in chosen)
        fill(self.block.module, {name: x.to(self._floats).float() for name, x in floats})

    def _gather(self, group: Group, branch: Branch, pairs: Pairs) -> SinkHessian:
        """The misses are those of a writer's outputs, or of the input that other layers share."""
        seen = SinkHessian(self.block.dtype)
        for exact, now in pairs:
            assert not (now.input is None or exact.residual is None or exact.result is None)
            sinks = find_sinks(exact.residual, exact.result)
            if group == (branch.writer,):
                assert exact.output is not None
                misses = (
                    _drift(branch, exact, now)
                    + exact.output
                    - self._run(self.block.layer(group[0]), now.input)
                )
                excess = excess_norm(exact.result, sinks)
                seen.add(now.input / excess, sinks, misses.div_(excess))
            else:
                assert exact.input is not None
                seen.add(now.input, sinks, exact.input - now.input)
        return seen

    def _solve_experts(self, path: str, branch: Branch, pairs: Pairs) -> None:
        """An expert is solved on the tokens that now reach it, each counted by its routing weight."""
        experts, device = list(self.block.layer(path).children()), self.block.device
        keys: list[list[str]] = [[] for _ in experts]
        with closing(ActivationCache(device=device, room=spare_bytes(device))) as cache:
            for number, (exact, now) in enumerate(pairs):
                assert not (
                    now.input is None or exact.input is None or exact.residual is None or exact.result is None
                )
                excess = excess_norm(exact.result, sinks := find_sinks(exact.residual, exact.result))
                # With each expert's part of this in proportion to its weight, the parts add up to the whole.
                drift = _drift(branch, exact, now) / now.routing[1].float().square().sum(
                    1, keepdim=True
                ).clamp(min=1e-6)
                for index, expert in enumerate(experts):
                    tokens, weights = routed_to(index, *now.routing)
                    if len(tokens):
                        wanted = self._run(expert, exact.input[tokens]) + weights * drift[tokens]
                        keys[index].append(key := f"{index}-{number}")
                        parts = now.input, exact.input, sinks, excess
                        cache[key] = [*(each[tokens] for each in parts), weights.float(), wanted]
            for index, expert in enumerate(experts):
                seen = SinkHessian(self.block.dtype)
                for x, original, sinks, _, weights, _ in map(cache.__getitem__, keys[index]):
                    seen.add(x * weights, sinks, (original - x) * weights)
                for role in ("gate_proj", "up_proj"):
                    self._solve(f"{path}.{index}.{role}", seen, writes=False)
                seen = SinkHessian(self.block.dtype)
                for x, _, sinks, excess, weights, wanted in map(cache.__getitem__, keys[index]):
                    neurons, share = self._run(expert.neurons, x), weights / excess
                    seen.add(neurons * share, sinks, (wanted - self._run(expert.down_proj, neurons)) * share)
                self._solve(f"{path}.{index}.down_proj", seen, writes=True)

    def _solve(self, name: str, seen: SinkHessian, writes: bool) -> None:
        if (choice := self._choices.get(name)) is None or not seen.rows:
            return
        release_memory()
        weight = self.block.layer(name).weight.detach()
        if not choice.gptq:
            self._round(name, weight)
            return
        worth, coupling = float(self.found[f"{name}.worth"]), self.found.get(f"{name}.outputs")
        kind = choice.kind if isinstance(choice.kind, BlockType) else None
        inputs = input_factor(seen.hessian(worth), seen.rows, kind)
        halves = [inputs.whiten(cross if writes else weight @ cross) for cross in seen.crosses(worth)]
        if len(halves) == 2:
            weight = weight + inputs.unwhiten(agreed(*halves))
        del halves
        release_memory()
        if kind is None:
            self._round_to_format(name, weight, seen.hessian(worth), seen.rows)
        else:
            outputs = None if coupling is None else output_factor(coupling.float(), int(self.found["rows"]))
            self._round(name, weight, inputs, outputs)

    def _round(
        self,
        name: str,
        weight: Tensor,
        inputs: HessianFactor | None = None,
        outputs: HessianFactor | None = None,
    ) -> None:
        if not isinstance(kind := self._choices[name].kind, BlockType):
            self._round_to_format(name, weight)
            return
        self._solved[name] = blocks = solve_blocks(weight, kind, inputs, outputs)
        fill(self.block.layer(name), {"weight": blocks.cropped(weight.shape[1]).values()})

    def _round_to_format(
        self, name: str, weight: Tensor, hessian: Tensor | None = None, rows: int = 0
    ) -> None:
        format = self._choices[name].kind
        assert not isinstance(format, BlockType)
        grid = fit_grid(weight, format, "mse", None if hessian is None else hessian.diagonal())
        if hessian is not None:
            weight = gptq(weight, hessian[None], rows, lambda j, values: grid.column(j).fake_quantize(values))
        self._solved[name] = matrix = CompressedTensor.from_codes(grid.encode(weight), grid)
        fill(self.block.layer(name), {"weight": matrix.dequantize()})


def _drift(branch: Branch, exact: Activations, now: Activations) -> Tensor:
    """What the branch would have to add to its output, to give the stream back what that has lost."""
    assert exact.residual is not None and now.residual is not None
    return (exact.residual - now.residual).mul_(1 / branch.gain if branch.gain else 0)
