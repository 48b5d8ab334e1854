"""Modules that hold a grid, or packed weights, as buffers."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from halka.errors import HalkaError
from halka.kernels import describe, forget
from halka.layers.kinds import swap_channels, transposed_groups
from halka.numerics import CompressedTensor, Format, Grid
from halka.numerics.block_bytes import from_bytes
from halka.numerics.blocks import Blocks, BlockType

_DECODED_AT_ONCE = 2**20  # weights. A whole embedding's temporaries would be several times its size


class GridHolder(nn.Module):
    """Holds a grid's tensors. They follow the model to a device, but `.half()` and the like spare them."""

    scale: Tensor | None
    zero_point: Tensor | None
    codebook: Tensor | None
    description = ""  # of the format, for the kernels

    def __init__(self, format: Format, grid: Grid | None) -> None:
        super().__init__()
        self.format, self.description = format, describe(format)
        for name in ("scale", "zero_point", "codebook"):
            self.register_buffer(name, getattr(grid, name, None))

    @property
    def grid(self) -> Grid:
        return Grid(self.format, self.scale, self.zero_point, self.codebook)

    @property
    def is_hooked(self) -> bool:
        """Whether someone expects it to be called, which a kernel would not do."""
        return bool(self._forward_hooks or self._forward_pre_hooks or "forward" in self.__dict__)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, buffer in self._buffers.items():
            if buffer is not None:
                changed = fn(buffer)
                exact = changed.dtype == buffer.dtype or name in self._non_persistent_buffers_set
                self._buffers[name] = changed if exact else buffer.to(changed.device)
        return self

    def extra_repr(self) -> str:
        return str(self.format)


class WeightStore(GridHolder):
    """One weight, packed. Tied layers share one store. Calling it gives the weight as the layer had it."""

    data: Tensor
    mask: Tensor | None
    like: Tensor  # empty; its dtype is the one that the model computes in

    def __init__(self, matrix: CompressedTensor, layer: nn.Module, name: str = "weight") -> None:
        super().__init__(matrix.grid.format, matrix.grid)
        weight = getattr(layer, name)
        self.shape = tuple(weight.shape)
        self.matrix_shape = tuple(matrix.shape)
        self.transposed_groups = transposed_groups(layer)
        self.register_buffer("data", matrix.data)
        self.register_buffer("mask", matrix.mask)
        self.register_buffer("like", matrix.data.new_empty(0, dtype=weight.dtype), persistent=False)

    @property
    def matrix(self) -> CompressedTensor:
        return CompressedTensor(self.data, self.grid, self.matrix_shape, self.mask)

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    def forward(self) -> Tensor:
        return self.arrange(self.matrix.dequantize())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        data = self._buffers.get("data")  # a store that trains has none
        if data is not None and data.is_inference():  # whose writes are not counted
            forget(data)

    def arrange(self, matrix: Tensor) -> Tensor:
        """[outputs, inputs × kernel] -> the layer's own layout and dtype."""
        if self.transposed_groups:
            matrix = swap_channels(matrix.view(len(matrix), -1, *self.shape[2:]), self.transposed_groups)
        return matrix.reshape(self.shape).to(self.like.dtype)

    def rows(self, index: Tensor) -> Tensor:
        """[...] -> [..., columns], decoding only the rows that are asked for."""
        flat = index.reshape(-1).long()
        if flat.numel() and not torch.compiler.is_compiling() and flat.min() < 0:
            raise IndexError("index out of range in self")
        return self._rows(flat).view(*index.shape, self.matrix_shape[1]).to(self.like.dtype)

    def _rows(self, index: Tensor) -> Tensor:
        return self.matrix.rows(index)


class BlockStore(WeightStore):
    """A weight in one of GGUF's block types, as the bytes that the file holds. Its rows may be padded."""

    def __init__(self, data: Tensor, kind: BlockType, layer: nn.Module, name: str = "weight") -> None:
        shape = tuple(getattr(layer, name).shape)
        if tuple(data.shape) != (shape[0], kind.row_bytes(shape[1])) or shape[1] % kind.group:
            raise HalkaError(f"Bytes of shape {list(data.shape)} are no {kind.name} matrix of {list(shape)}.")
        super().__init__(CompressedTensor(data, Grid(kind.format), shape), layer, name)
        self.kind, self.description = kind, kind.name

    @property
    def matrix(self) -> CompressedTensor:
        return self._blocks(self.data).plain()

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def forward(self) -> Tensor:
        values = self.data.new_empty(self.shape, dtype=torch.float32)
        rows = max(1, _DECODED_AT_ONCE // self.shape[1])
        for part, data in zip(values.split(rows), self.data.split(rows), strict=True):
            part.copy_(self._blocks(data).values())
        return self.arrange(values)

    def _rows(self, index: Tensor) -> Tensor:
        return self._blocks(self.data.index_select(0, index)).values()

    def _blocks(self, data: Tensor) -> Blocks:
        return from_bytes(data, self.kind).cropped(self.shape[1])

    def extra_repr(self) -> str:
        return self.kind.name


def drop_packed(model: nn.Module) -> None:
    """Free the copies of its weights that the kernels keep. They are made again when it next runs."""
    for module in model.modules():
        if isinstance(module, WeightStore) and (data := module._buffers.get("data")) is not None:
            forget(data)
