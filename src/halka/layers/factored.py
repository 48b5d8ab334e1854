"""Layers as products of low-rank factors. Each factor is a plain layer, and is quantized like any other."""

from typing import Any

import torch
from torch import Tensor, nn

from halka.layers.surgery import carry_hooks, is_frozen


class FactoredLinear(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        like: dict[str, Any] = {"device": layer.weight.device, "dtype": layer.weight.dtype}
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.down = nn.Linear(layer.in_features, rank, bias=False, **like)
        self.up = nn.Linear(rank, layer.out_features, **like)

    @property
    def weight(self) -> Tensor:
        """For code that reads it instead of calling the layer."""
        return self.up.weight @ self.down.weight

    @property
    def bias(self) -> Tensor:
        return self.up.bias

    def forward(self, input: Tensor) -> Tensor:
        return self.up(self.down(input))


class FactoredEmbedding(nn.Module):
    """Some `rows` stay whole: each has a slot in `rest`, with what the factors lack. Slot 0 is zeros."""

    slots: Tensor

    def __init__(self, table: nn.Embedding, rank: int, rows: int) -> None:
        super().__init__()
        like: dict[str, Any] = {"device": table.weight.device, "dtype": table.weight.dtype}
        self.num_embeddings, self.embedding_dim = table.num_embeddings, table.embedding_dim
        self.padding_idx = table.padding_idx
        self.down = nn.Embedding(table.num_embeddings, rank, **like)
        self.up = nn.Linear(rank, table.embedding_dim, **like)
        self.rest = nn.Embedding(rows + 1, table.embedding_dim, **like)
        self.register_buffer("slots", table.weight.new_zeros(table.num_embeddings, dtype=torch.int32))

    @property
    def weight(self) -> Tensor:
        return self(torch.arange(self.num_embeddings, device=self.slots.device))

    def forward(self, input: Tensor) -> Tensor:
        slots = self.slots.index_select(0, input.reshape(-1)).view(input.shape)
        return self.up(self.down(input)) + self.rest(slots.long())


def factored(layer: nn.Module, rank: int, rows: int = 0) -> nn.Module:
    """With weights that are still to be filled in."""
    with torch.random.fork_rng(devices=[]):
        if isinstance(layer, nn.Embedding):
            made: nn.Module = FactoredEmbedding(layer, rank, rows)
        elif isinstance(layer, nn.Linear):
            made = FactoredLinear(layer, rank)
        else:
            raise ValueError(f"a {type(layer).__name__} has no factors")
    carry_hooks(layer, made)
    return made.requires_grad_(not is_frozen(layer)).eval()
