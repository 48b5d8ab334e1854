"""`Layout`: which tensors a file has, and which of the model's rows each is made of."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.decoders import Decoder
from halka.errors import ExportError
from halka.layers import BlockStore, stores_of
from halka.numerics.blocks import BLOCK_TYPES
from halka.quantization.decoder.footprint import Footprint

ALIGNMENT = 32
FLOATS = {"f16": torch.float16, "f32": torch.float32}


class Entry(NamedTuple):
    """One of the file's tensors. Its rows are padded with zeros at their ends.

    Attributes:
        sources: the model's parameters. Their rows, or a vector's values, are counted through them all.
        rows: for each of its own, which of those it is, or -1 for zeros. None if it has them in turn.
        factor, offset: a float tensor is the sum of the offset and the model's, times the factor.
        constant: its values, if it has no sources.
    """

    name: str
    shape: tuple[int, ...]
    sources: tuple[str, ...] = ()
    rows: Tensor | None = None
    factor: float = 1
    offset: float = 0
    constant: Tensor | None = None

    def nbytes(self, type: str) -> int:
        """In one of `BLOCK_TYPES` or `FLOATS`."""
        if kind := BLOCK_TYPES.get(type):
            return math.prod(self.shape[:-1]) * kind.row_bytes(self.shape[-1])
        return math.prod(self.shape) * FLOATS[type].itemsize

    def arranged(self, parts: list[Tensor]) -> Tensor:
        """The sources' values or bytes, in its order and with its rows of zeros."""
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.rows is None:
            return joined
        picked = joined[self.rows]
        picked[self.rows < 0] = 0
        return picked


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


@dataclass
class Layout:
    """Attributes:
    metadata: by key, each value with its `gguf.GGUFValueType` and, for an array, that of its items.
    pad, exact_zeros, pinned: as a `Footprint`'s.
    """

    decoder: Decoder
    architecture: str
    entries: list[Entry]
    metadata: dict[str, tuple[Any, ...]]
    pad: tuple[str, ...] = ()
    exact_zeros: tuple[str, ...] = ()
    pinned: frozenset[str] = frozenset()
    notes: list[str] = field(default_factory=list)

    @property
    def context(self) -> int:
        return self.metadata[f"{self.architecture}.context_length"][0]

    @cached_property
    def matrices(self) -> dict[str, list[str]]:
        """By entry, the decoder's that it draws on."""
        owners = self.decoder.matrix_of
        found = {
            x.name: [owners.get(name.removesuffix(".weight")) for name in x.sources] for x in self.entries
        }
        return {name: list(dict.fromkeys(filter(None, each))) for name, each in found.items()}

    def types(self, types: Mapping[str, str]) -> dict[str, str]:
        """By entry, if the decoder's matrices have these block types and the others are in float."""
        found = {}
        for entry in self.entries:
            matrices = self.matrices[entry.name]
            if len(kinds := {types.get(name) for name in matrices}) > 1:
                raise ExportError(
                    f"{' and '.join(matrices)} are one tensor in the file, so they need one type."
                )
            found[entry.name] = self._type(entry, next(iter(kinds), None))
        return found

    @cached_property
    def footprint(self) -> Footprint:
        leaders: dict[str, str] = {}
        for names in self.matrices.values():
            leaders |= {name: leaders.get(names[0], names[0]) for name in names[1:]}
        owned, shapes = defaultdict(list), dict(self.decoder.matrices)
        for entry in self.entries:
            names = self.matrices[entry.name]
            owned[names[0] if names else None].append(entry)
            if len(names) == 1 and math.prod(entry.shape) > math.prod(shapes[names[0]]):
                shapes[names[0]] = math.prod(entry.shape[:-1]), entry.shape[-1]

        @cache
        def bytes_of(matrix: str | None, kind: str | None) -> int:
            return sum(aligned(entry.nbytes(self._type(entry, kind))) for entry in owned[matrix])

        return Footprint(
            shapes, bytes_of, bytes_of(None, None), self.pad, leaders, self.exact_zeros, self.pinned
        )

    def values(self, entry: Entry) -> Tensor:
        """float32 [rows, columns] on the CPU, without the padding at the rows' ends."""
        if entry.constant is not None:
            return entry.constant.reshape(-1, entry.shape[-1])
        parts = [self.decoder.read(name).cpu() for name in entry.sources]
        if not self.matrices[entry.name]:
            parts = [(part + entry.offset) * entry.factor for part in parts]
        values = entry.arranged(parts)
        return (
            values.reshape(-1, entry.shape[-1])
            if values.numel() == math.prod(entry.shape)
            else torch.atleast_2d(values)
        )

    def contents(self, entry: Entry, type: str) -> Tensor:
        """uint8 [rows, the bytes of a row], as the file holds them. Zero bytes are zeros in every type."""
        if type in FLOATS:
            data = self.values(entry).to(FLOATS[type]).contiguous().view(torch.uint8)
        else:
            layers = (self.decoder.layer(name.removesuffix(".weight")) for name in entry.sources)
            data = entry.arranged([stores_of(layer)["weight"].data.cpu() for layer in layers])
        missing = entry.nbytes(type) // len(data) - data.shape[1]
        return F.pad(data, (0, missing)) if missing else data

    def _type(self, entry: Entry, kind: str | None) -> str:
        """Only for a matrix in float are the weights read, to see whether they fit in fp16."""
        if not (matrices := self.matrices[entry.name]):
            return "f32"
        if kind is not None and entry.shape[-1] % (block := BLOCK_TYPES[kind].block):
            raise ExportError(
                f"'{matrices[0]}' has rows of {entry.shape[-1]} weights, and {kind} needs a multiple "
                f"of {block}."
            )
        if kind is not None:
            return kind
        ends = torch.stack([end for name in entry.sources for end in self.decoder.read(name).aminmax()])
        if not ends.isfinite().all():
            raise ExportError(f"'{matrices[0]}' has weights that are infinite or not a number.")
        return "f16" if ends.half().isfinite().all() else "f32"


def block_types(decoder: Decoder) -> dict[str, str]:
    """Of the matrices that have one. Raises `ExportError` for compression that GGUF cannot hold."""
    found = defaultdict(set)
    for path, layer in decoder.model.named_modules():
        store, cause = stores_of(layer).get("weight"), None
        if getattr(layer, "gain", None) is not None:
            cause = "scales its inputs"
        elif any(getattr(layer, f"{side}_quantizer", None) is not None for side in ("input", "output")):
            cause = "rounds its activations"
        elif store is not None and not isinstance(store, BlockStore) and store.format.scaled:
            cause = f"has {store.format} weights"
        if cause:
            raise ExportError(
                f"'{path}' {cause}, which GGUF cannot hold. Start from the float model, and call "
                f'halka.quantize(model, data, weights="q4_0", target="gguf").'
            )
        if path in decoder.matrix_of:
            found[decoder.matrix_of[path]].add(store.kind.name if isinstance(store, BlockStore) else None)
    if mixed := next((name for name, kinds in found.items() if len(kinds) > 1), None):
        raise ExportError(f"The experts '{mixed}' are one tensor in the file, so they need one type.")
    return {name: kind for name, [kind] in found.items() if kind}
