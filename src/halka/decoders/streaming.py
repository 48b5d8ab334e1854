"""Running a decoder's own code in float32, with only a part of its weights in memory at a time."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.decoders.block import Arguments, Block, arguments_at
from halka.decoders.decoder import Decoder, Weights
from halka.decoders.families import EMBEDDING, HEAD
from halka.layers import make_plain, stores_of
from halka.layers.source import attach_source
from halka.layers.surgery import hollow_copy
from halka.memory import release_memory


def hollow(decoder: Decoder) -> Any:
    """A copy of the model with plain float32 layers, all on the meta device."""
    shells: dict[nn.Module, nn.Module] = {}
    for name, path in decoder.layers.items():
        if stores := stores_of(layer := decoder.model.get_submodule(path)):
            rows, columns = stores["weight"].shape
            shells[layer] = (
                nn.Embedding(rows, columns, device="meta")
                if name.endswith("_embd")
                else nn.Linear(columns, rows, bias=layer.bias is not None, device="meta")
            )
    model: Any = make_plain(hollow_copy(decoder.model, shells))
    attach_source(model, None)
    model.config.dtype = torch.float32
    if decoder.rotary is not None:
        model.base_model.rotary_emb = copy.deepcopy(decoder.rotary).cpu()
    return model


def fill(layer: nn.Module, tensors: Weights) -> None:
    for part, tensor in tensors.items():
        layer.register_parameter(part, nn.Parameter(tensor, requires_grad=False))


class Streamed:
    """A decoder whose layers are read when they are wanted. Windows are [tokens]."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._model = decoder, hollow(decoder)
        self._model.config._attn_implementation = "sdpa"  # which takes float32 on any device
        if decoder.rotary is not None:
            self._model.base_model.rotary_emb = decoder.rotary
        self._blocks = self._model.get_submodule(decoder.family.blocks)
        self._arguments = lru_cache(8)(self._find_arguments)

    def layer(self, name: str) -> nn.Module:
        return self._model.get_submodule(self.decoder.layers[name])

    def block(self, index: int) -> Block:
        """A copy that holds its weights. They may be the model's own, to be replaced but not written to."""
        release_memory()
        block = Block(hollow_copy(self._blocks[index], {}), self.decoder.family, self._arguments)
        for name in self.decoder.family.inner:
            fill(block.layer(name), self.decoder.tensors(f"blk.{index}.{name}"))
        return block

    def embed(self, windows: Sequence[Tensor], table: Tensor | None = None) -> Iterator[Tensor]:
        """The stream that enters the first block, with the embedding's own `table` or another."""
        tables = self._positions() | {
            EMBEDDING: self.decoder.tensors(EMBEDDING) if table is None else {"weight": table}
        }
        with self._holding(tables):
            for window in windows:
                yield self._enter(input_ids=window[None].to(self.decoder.device))[0][0][0]

    @contextmanager
    def head(self) -> Iterator[tuple[nn.Module, nn.Module]]:
        """The last norm, and the layer that gives the logits."""
        release_memory()
        with self._holding({name: self.decoder.tensors(name) for name in ("output_norm", HEAD)}):
            yield self.layer("output_norm"), self.layer(HEAD)

    @contextmanager
    def _holding(self, layers: Mapping[str, Weights]) -> Iterator[None]:
        """Give these layers these tensors for the length of the block."""
        for name, tensors in layers.items():
            fill(self.layer(name), tensors)
        try:
            yield
        finally:
            for name in layers:
                fill(self.layer(name), {part: x.to("meta") for part, x in layers[name].items()})

    def _positions(self) -> dict[str, Weights]:
        return {name: self.decoder.tensors(name) for name in self.decoder.paths.keys() & {"position_embd"}}

    def _enter(self, **inputs: Tensor) -> Arguments:
        return arguments_at(self._blocks[0], partial(self._model, **inputs, use_cache=False))

    def _find_arguments(self, tokens: int) -> Arguments:
        """Within `context`, all blocks get the first one's positions and mask."""
        stream = torch.zeros(1, tokens, self.decoder.config.hidden_size, device=self.decoder.device)
        with self._holding(self._positions()), torch.no_grad():
            args, kwargs = self._enter(inputs_embeds=stream)
        return args[1:], kwargs
