"""Tuning a solved block's scales and rounding against the original's outputs, by signed gradient descent.

This is SignRound (Cheng et al., 2024), which auto-round runs. Here it starts from GPTQ's solution, and an
error in the block's output counts by what it costs in KL divergence.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from halka.calibration import ActivationCache
from halka.calibration.sinks import excess_norm, find_sinks
from halka.deadline import check_deadline, seconds_left
from halka.decoders import Block
from halka.decoders.streaming import fill
from halka.numerics.blocks import Blocks
from halka.solvers.block_scales import to_fp16

_FEWEST_STEPS, _MOST_STEPS = 32, 256
_HELD_BACK = 8  # one window in so many
# The first step: in codes, and as a share of a scale. Three times these lost accuracy on GPT-2 and SmolLM2.
_CODE_RATE, _SCALE_RATE = 6e-4, 8e-4
_MOMENTUM, _DAMPING = 0.9, 0.1
# In units of the time that solving a block took for each window: a step; and what is kept free, for each
# window and block, to write and measure the file.
_STEP_TIME, _RESERVE = 0.8, 0.5
_LEAST_RESERVE = 30  # seconds


class Schedule(NamedTuple):
    """How long each block is tuned: `given` steps, or else for its share of what a time limit leaves."""

    given: int | Sequence[int] | None

    def steps(self, index: int, depth: int, solve_seconds: float, windows: int) -> int:
        if self.given is not None:
            return self.given if isinstance(self.given, int) else self.given[index]
        if math.isinf(left := seconds_left()):
            return 0
        left -= _LEAST_RESERVE + (_RESERVE * depth + depth - index - 1) * solve_seconds
        steps = int(left / (depth - index) / (_STEP_TIME * solve_seconds / windows)) - windows // 2
        return min(steps, _MOST_STEPS) if steps >= _FEWEST_STEPS else 0


class _Tuned:
    """A matrix whose codes and units have continuous stand-ins. A lattice's codes stay as they are."""

    def __init__(self, start: Blocks, columns: int, moves_codes: bool) -> None:
        self._moves_codes = moves_codes and not start.kind.lattice
        self.blocks, self._columns = start, columns
        self._codes, self._units, self._sizes = (
            start.codes.float(),
            start.units.float(),
            start.units.float().abs(),
        )
        # Scattered within their ranges, codes change a few at a time, and not all of a row together.
        noise = torch.rand(self._codes.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        self._codes += 0.98 * (noise.to(self._codes.device) - 0.5)
        self._momentum: list[Tensor | float] = [0.0, 0.0]

    def weight(self) -> Tensor:
        return self.blocks.cropped(self._columns).values()

    def step(self, gradient: Tensor, rate: float) -> None:
        """gradient: at the weight. rate: as a share of the first step's."""
        blocks, kind = self.blocks, self.blocks.kind
        gradient = torch.nn.functional.pad(gradient, (0, blocks.codes.shape[1] - self._columns))
        by_group = gradient.unflatten(1, (-1, kind.group))
        of_scales = [(by_group * kind.levels(blocks.codes).view_as(by_group)).sum(2)]
        of_units = torch.stack(of_scales + [by_group.sum(2)] * kind.offsets, 2)
        if blocks.multiples is not None:
            of_units = (of_units * blocks.multiples).unflatten(1, (blocks.units.shape[1], -1)).sum(2)
        self._units -= self._direction(0, of_units) * self._sizes * (_SCALE_RATE * rate)
        units = to_fp16(self._units.bfloat16().float() if kind.bfloat16_scales else self._units).half()
        if self._moves_codes:
            of_codes = (by_group * blocks.scales()[..., :1]).flatten(1)
            self._codes.sub_(self._direction(1, of_codes), alpha=_CODE_RATE * rate)
            lowest = 0 if kind.table else kind.ends[0] + kind.zero
            self._codes.clamp_(lowest - 0.49, 2**kind.bits - 0.51)
        self.blocks = replace(blocks, codes=self._codes.round().byte(), units=units)

    def _direction(self, part: int, gradient: Tensor) -> Tensor:
        self._momentum[part] = mean = gradient.add_(self._momentum[part], alpha=_MOMENTUM)
        return mean.sign()


def tune_block(
    block: Block,
    solved: Mapping[str, Blocks],
    inputs: ActivationCache,
    wanted: ActivationCache,
    count: int,
    hessian: Tensor,
    steps: int,
) -> dict[str, Blocks]:
    """The new solution, which `block` then holds; or nothing, if it is no better on windows held back.

    Half of the steps move the scales alone. The others move the codes too, which after GPTQ seldom gains.
    hessian: [features, features], of the block's output.
    """
    if not (steps and solved and count > 1):
        return {}
    held = range(count)[1::_HELD_BACK]
    training = [number for number in range(count) if number not in held]
    metric = hessian + _DAMPING * hessian.diagonal().mean() * torch.eye(len(hessian), device=hessian.device)

    def loss(number: int) -> Tensor:
        x, y = inputs[number], wanted[number]
        errors = (block(x) - y) / excess_norm(y, find_sinks(x, y))
        return (errors @ metric * errors).sum()

    best, least, order = dict(solved), sum(map(loss, held)), cycle(training)
    for moves_codes in (False, True):
        start = {f"{name}.weight": block.layer(name).weight.detach() for name in solved}
        tuned = {name: _Tuned(x, block.layer(name).weight.shape[1], moves_codes) for name, x in best.items()}
        half = -(-steps // 2)
        for step in range(half):
            check_deadline()
            with torch.enable_grad():
                weights = [block.layer(name).weight.requires_grad_() for name in tuned]
                gradients = torch.autograd.grad(loss(next(order)), weights, allow_unused=True)
            for (name, each), gradient in zip(tuned.items(), gradients, strict=True):
                if gradient is not None:
                    each.step(gradient, 1 - step / half)
                fill(block.layer(name), {"weight": each.weight()})
        if (found := sum(map(loss, held))) < least:
            best, least = {name: each.blocks for name, each in tuned.items()}, found
        else:
            fill(block.module, start)
    return {name: blocks for name, blocks in best.items() if blocks is not solved[name]}
