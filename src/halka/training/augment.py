"""New inputs for a teacher to label (Beyer et al., 2022): samples are shifted, and mixed with each other.

No label is kept, so nothing is assumed of what a shift or a mix does to the right answer.
"""

from dataclasses import replace

import torch
from torch import Tensor

from halka.calibration import Batch
from halka.graph import map_tensors

_SHORTEST_SIDE = 16  # shorter axes are more likely channels or coefficients than time or space
_MOST_SHIFT = 1 / 12


def can_augment(batch: Batch) -> bool:
    tensors = batch.tensors.values()
    return batch.forward is None and all(x.is_floating_point() and len(x) == batch.size for x in tensors)


def augmented(batch: Batch) -> Batch:
    """It draws on PyTorch's global random numbers. Most mixes are mostly one sample."""
    others, shares = torch.randperm(batch.size), torch.rand(batch.size).square() / 2

    def mixed(_: str, x: Tensor) -> Tensor:
        return _shifted(x).lerp(_shifted(x[others]), shares.to(x).view(-1, *[1] * (x.ndim - 1)))

    return replace(batch, inputs=map_tensors(batch.inputs, mixed), label=None)


def _shifted(x: Tensor) -> Tensor:
    """Around the ends, along the axes of time and space."""
    dims = [dim for dim in range(1, x.ndim) if x.ndim > 2 and x.shape[dim] >= _SHORTEST_SIDE]
    reaches = (round(_MOST_SHIFT * x.shape[dim]) for dim in dims)
    return x.roll([int(torch.randint(-most, most + 1, ())) for most in reaches], dims) if dims else x
