"""What rounding a matrix to each block type would cost, as KL divergence from the original model."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.numerics.blocks import BLOCK_TYPES, BlockType
from halka.solvers.block_gptq import round_blocks

_WEIGHTS_TRIED, _FEWEST_ROWS = 2**14, 16
_PEAK = 2.5  # the largest of a block of like inputs, over their root mean square
_UNSEEN = 1e3  # the divergence at no bits that is assumed of a matrix which no token reached


class Sample(NamedTuple):
    """Some of a matrix's rows, which stand for all.

    A cost is that of a unit error, after GPTQ has made up for it. To second order the divergence is half of
    the squared errors, weighted by the Fisher information that those costs come from.

    Attributes:
        rows: as `typical_rows` gives them.
        costs: [1 or rows, columns].
        energy: [columns], each input's mean square, which gives what llama.cpp's rounding of them adds.
    """

    rows: Tensor
    costs: Tensor
    energy: Tensor

    @classmethod
    def of(cls, weight: Tensor, row_costs: Tensor, costs: Tensor, energy: Tensor, among: int = 1) -> "Sample":
        """`among`: the number of layers whose samples will be joined."""
        count = -(-max(_FEWEST_ROWS, _WEIGHTS_TRIED // weight.shape[1]) // among)
        return cls(typical_rows(weight, row_costs, count), costs[None].clone(), energy.clone())

    @classmethod
    def joined(cls, samples: list["Sample"]) -> "Sample":
        costs = torch.cat([each.costs.expand_as(each.rows) for each in samples])
        return cls(
            torch.cat([x.rows for x in samples]), costs, torch.stack([x.energy for x in samples]).mean(0)
        )

    def named(self, matrix: str) -> dict[str, Tensor]:
        return {f"{matrix}.sample_{part}": tensor for part, tensor in self._asdict().items()}

    def error(self, kind: BlockType) -> float:
        size = float(self.rows.abs().max()) or 1.0  # fp16 scales need weights of an ordinary size
        rows, columns = self.rows / size, self.rows.shape[1]
        misses = round_blocks(rows, kind, self.costs).values()[:, :columns] - rows
        noise = _input_noise(F.pad(self.energy, (0, -columns % kind.block)), kind.block)[:columns]
        return float((misses.square() * self.costs).sum() + rows.square().sum(0) @ noise) * size**2 / 2


class TypeErrors:
    """Called with a matrix and a type's name. Each error is found when it is first asked for."""

    def __init__(self, findings: Mapping[str, Tensor]) -> None:
        self._findings = findings
        self._known: dict[tuple[str, str], float] = {}

    def __call__(self, matrix: str, kind: str) -> float:
        if f"{matrix}.sample_rows" not in self._findings:
            return _UNSEEN / 4 ** (8 * BLOCK_TYPES[kind].block_bytes / BLOCK_TYPES[kind].block)
        if (matrix, kind) not in self._known:
            sample = Sample(*(self._findings[f"{matrix}.sample_{part}"] for part in Sample._fields))
            self._known[matrix, kind] = sample.error(BLOCK_TYPES[kind])
        return self._known[matrix, kind]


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
