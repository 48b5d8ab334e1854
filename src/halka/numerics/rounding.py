"""The three ways to round."""

import torch
from torch import Generator, Tensor


def uniform_like(x: Tensor, generator: Generator | None) -> Tensor:
    """Noise in [0, 1), drawn on the generator's device, so that a CPU seed serves any tensor."""
    device = x.device if generator is None else generator.device
    return torch.rand(x.shape, generator=generator, device=device).to(x.device)


def round_(x: Tensor, rounding: str, generator: Generator | None) -> Tensor:
    """Round to whole numbers, in place."""
    if rounding == "nearest":
        return x.round_()
    if rounding == "truncate":
        return x.trunc_()
    # floor(x + noise) would sometimes move a whole number, because the sum is itself rounded.
    up = uniform_like(x, generator) < x - x.floor()
    return x.floor_().add_(up)
