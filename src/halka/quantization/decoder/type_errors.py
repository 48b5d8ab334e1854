"""What rounding a weight to each block type would cost, as KL divergence from the original model."""

import torch
from torch import Tensor

from halka.numerics.blocks import BLOCK_TYPES
from halka.solvers.block_gptq import round_blocks

_WEIGHTS_TRIED = 2**15
_PEAK = 2.5  # the largest of a block of like inputs, over their root mean square


def typical_rows(weight: Tensor, row_costs: Tensor, count: int) -> Tensor:
    """`count` rows, the costly ones likelier, scaled so that their squared errors sum to the whole's loss."""
    norms = weight.norm(dim=1)
    shares = (row_costs * norms.square()).double().cumsum(0)
    marks = (torch.arange(count, device=weight.device) + 0.5) / count * shares[-1]
    rows = torch.searchsorted(shares, marks).clamp(max=len(weight) - 1)
    return (weight[rows] / norms[rows, None]).nan_to_num(0) * float(shares[-1] / count) ** 0.5


def _input_noise(energy: Tensor, block: int) -> Tensor:
    """The variance of rounding each input to 8 bits, on a scale that a block of them shares."""
    blocks = energy.view(-1, block)
    peaks = torch.maximum(blocks.amax(1), _PEAK**2 * blocks.mean(1))
    return peaks.repeat_interleave(block) / (12 * 127**2)


def type_errors(weight: Tensor, row_costs: Tensor, column_costs: Tensor, energy: Tensor) -> Tensor:
    """One for each of `BLOCK_TYPES`, found by rounding some rows; infinite where they are too short.

    A cost is that of a unit error, after GPTQ has made up for it. To second order the divergence is half
    of the squared errors, weighted by the Fisher information that those costs come from. `energy`
    is each input's mean square, from which follows what llama.cpp's rounding of the inputs adds.
    """
    sample = typical_rows(weight, row_costs, max(16, _WEIGHTS_TRIED // weight.shape[1]))
    size = float(sample.abs().max()) or 1.0  # fp16 scales need weights of an ordinary size
    sample = sample / size
    losses = [
        float(((round_blocks(sample, kind, column_costs).values() - sample).square() * column_costs).sum())
        + float(sample.square().sum(0) @ _input_noise(energy, kind.block))
        if weight.shape[1] % kind.block == 0
        else torch.inf
        for kind in BLOCK_TYPES.values()
    ]
    return torch.tensor(losses, dtype=torch.float64) * size**2 / 2
