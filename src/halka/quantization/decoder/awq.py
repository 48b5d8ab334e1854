"""Where AWQ's scales go in a decoder's block."""

import torch
from torch import Tensor

from halka.decoders import Block, Branch, Decoder, Weights
from halka.quantization.equalize import fold_scales


def sources_of(decoder: Decoder, branch: Branch, group: tuple[str, ...], columns: int) -> Tensor | None:
    """For each input of a group, the channel of the layer before it that the input is in proportion to.

    None where an activation function stands between them.
    """
    inputs = torch.arange(columns, device=decoder.device)
    if group == branch.readers:
        return inputs
    if not branch.attends:
        return inputs if len(branch.readers) == 2 else None
    size = decoder.head_size  # query heads that share values must share their factors
    return inputs // (size * decoder.heads // decoder.kv_heads) * size + inputs % size


def scale_group(
    decoder: Decoder, block: Block, branch: Branch, group: tuple[str, ...], scales: Tensor
) -> None:
    """Multiply the group's columns by `scales`. The norm, the values or the up-projection shrink to match."""
    readers = list(map(block.layer, group))
    writer = block.layer(branch.norm if group == branch.readers else branch.readers[-1])
    fold_scales(1 / scales, [writer], readers, sources_of(decoder, branch, group, readers[0].weight.shape[1]))


def scale_block(decoder: Decoder, block: Block, findings: Weights) -> None:
    """By the scales that the sensitivity pass found."""
    for branch in block.branches:
        for group in reversed(branch.groups):
            if (scales := findings.get(f"{group[0]}.scales")) is not None:
                scale_group(decoder, block, branch, group, scales)
