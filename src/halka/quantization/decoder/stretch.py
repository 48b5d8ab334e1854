"""Folding the stretch of a layer's columns into whatever makes its input, so the model stays the same."""

import torch
from torch import Tensor

from halka.decoders import Branch, Decoder, Weights


def sources_of(decoder: Decoder, branch: Branch, columns: int) -> Tensor | None:
    """For each input of the writer, the row that it is in proportion to, among the last of the last reader.

    None where an activation function stands between them.
    """
    inputs = torch.arange(columns, device=decoder.device)
    if not branch.attends:
        return inputs if len(branch.readers) == 2 else None
    size = decoder.head_size  # query heads that share values must share their factors
    return inputs // (size * decoder.heads // decoder.kv_heads) * size + inputs % size


def row_factors(stretch: Tensor, rows: int) -> Tensor:
    """[rows]: what the last reader's outputs are divided by. In a fused layer the values come last."""
    return torch.cat([stretch.new_ones(rows - len(stretch)), stretch])


def stretch_writer(decoder: Decoder, weights: Weights, branch: Branch, stretch: Tensor) -> None:
    name, source = f"{branch.writer}.weight", branch.readers[-1]
    weights[name] = weights[name] * stretch[sources_of(decoder, branch, weights[name].shape[1])]
    _divide(weights, source, row_factors(stretch, len(weights[f"{source}.weight"])))


def stretch_readers(weights: Weights, branch: Branch, stretch: Tensor) -> None:
    for name in branch.readers:
        weights[f"{name}.weight"] = weights[f"{name}.weight"] * stretch
    _divide(weights, branch.norm, stretch)


def stretched(decoder: Decoder, weights: Weights, findings: Weights) -> Weights:
    """A block's weights, with the stretches that its study found."""
    for branch in decoder.family.branches:
        if (stretch := findings.get(f"{branch.writer}.stretch")) is not None:
            stretch_writer(decoder, weights, branch, stretch)
        if (stretch := findings.get(f"{branch.norm}.stretch")) is not None:
            stretch_readers(weights, branch, stretch)
    return weights


def _divide(weights: Weights, layer: str, factors: Tensor) -> None:
    for name in weights.keys() & {f"{layer}.weight", f"{layer}.bias"}:
        weights[name] = weights[name] / factors.view(-1, *[1] * (weights[name].ndim - 1))
