"""Where scales can go in a decoder's block: a layer's columns grow, and what gives their inputs shrinks."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halka.decoders import Block, Decoder, Group, Weights
from halka.layers.experts import Expert, Experts
from halka.layers.surgery import working_copy
from halka.quantization.equalize import fold_scales

_SAME = 1e-3  # of an output's size


class Fold(NamedTuple):
    """Attributes:
    source: a norm, or a layer whose last outputs the group's inputs are in proportion to.
    channels: for each input, which of those.
    offset: what a norm adds to its weight.
    """

    source: str
    channels: Tensor
    offset: int = 0


def candidates(decoder: Decoder, block: Block, group: Group) -> list[Fold]:
    """Those that the shapes allow: the block's norms, and the layers before the group in its branch."""
    columns = block.layer(group[0]).weight.shape[1]
    own = torch.arange(columns, device=block.device)
    earlier = block.groups[group].groups[: block.groups[group].groups.index(group)]
    if not earlier:
        norms = (path for path, x in block.module.named_children() if _shape_of(x) == (columns,))
        return [Fold(path, own, offset) for path in norms for offset in (0, 1)]
    size, sharing = decoder.head_size, max(1, decoder.heads // decoder.kv_heads)
    by_head = own // (size * sharing) * size + own % size  # query heads that share values share their factors
    return [
        Fold(path, channels)
        for path in reversed(earlier[-1])
        for channels in ([own] if sharing == 1 else [by_head, own])
        if len(shape := _shape_of(block.layer(path))) == 2 and shape[0] > channels.max()
    ]


def working_fold(
    decoder: Decoder, block: Block, group: Group, stream: Tensor, pinned: Collection[str]
) -> int | None:
    """The first of the candidates that leaves the block's answers to `stream` as they were."""
    block = replace(block, fast=False)
    before = block.trace(stream, group)
    for position, fold in enumerate(candidates(decoder, block, group)):
        if f"{fold.source}.weight" in pinned or f"{fold.source}.bias" in pinned:
            continue
        scales = 1.5 + torch.arange(int(fold.channels.max()) + 1, device=block.device).sin()
        scale_group(twin := replace(block, module=working_copy(block.module)), group, fold, scales)
        after = twin.trace(stream, group)
        pairs = [(before.outputs[x], after.outputs[x]) for x in group]
        pairs.append((before.result - stream, after.result - stream))
        if all((old - new).norm() < _SAME * old.norm() for old, new in pairs):
            return position
    return None


def scale_group(block: Block, group: Group, fold: Fold, scales: Tensor) -> None:
    """Multiply the group's columns by `scales`."""
    source = block.layer(fold.source)
    if fold.offset:
        source.weight = nn.Parameter(source.weight + fold.offset, requires_grad=False)
    fold_scales(1 / scales, [source], map(block.layer, group), fold.channels)
    if fold.offset:
        source.weight = nn.Parameter(source.weight - fold.offset, requires_grad=False)


def scale_expert(expert: Expert, scales: Tensor) -> None:
    fold_scales(1 / scales, [expert.up_proj], [expert.down_proj])


def scale_block(decoder: Decoder, block: Block, findings: Weights) -> None:
    """By the scales that the sensitivity pass found."""
    for group in reversed(block.groups):
        if isinstance(block.layer(group[0]), Experts):
            for index, expert in block.layer(group[0]).named_children():
                if (scales := findings.get(f"{group[0]}.{index}.scales")) is not None:
                    scale_expert(expert, scales)
        elif (scales := findings.get(f"{group[0]}.scales")) is not None:
            scale_group(
                block, group, candidates(decoder, block, group)[int(findings[f"{group[0]}.fold"])], scales
            )


def _shape_of(module: nn.Module) -> tuple[int, ...]:
    return tuple(getattr(module._parameters.get("weight"), "shape", ()))
