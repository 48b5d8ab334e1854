"""The trainable forms of stores, quantizers and integer convolutions.

`thaw` turns a module into its trainable form in place, and `freeze` turns it back, so ties and hooks hold.
"""

from collections.abc import Callable
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.layers import ActivationQuantizer, CompressedConv, WeightStore, bias_step
from halka.layers.compressed import LARGEST_BIAS_CODE
from halka.layers.store import GridHolder
from halka.numerics import CompressedTensor, Grid
from halka.numerics.compressed import saves_bytes


def _standing_for(exact: Tensor, rounded: Tensor) -> Tensor:
    """The values of `rounded`, with the gradient of `exact`."""
    return rounded.detach() + (exact - exact.detach())


def _scattered(values: Tensor, matrix: CompressedTensor) -> Tensor:
    """`values`, each moved at random within the range that rounds to its code.

    From the centres, no code would change for many steps, and then many would at once and wreck the model.
    """
    grid = matrix.grid
    if grid.format.kind == "float":
        return values
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0)).to(values.device) - 0.5
    neighbours = matrix.codes() + noise.sign().int()
    if grid.format.kind == "codebook":
        neighbours.clamp_(*grid.format.code_range)
    return values.lerp(grid.decode(neighbours), 0.9 * noise.abs())


class LearnedGrid(GridHolder):
    """A grid whose scales and codebook are learned. Zero points stay, so real zero stays exact.

    A scale is its first value times exp(`stretch`). So it stays positive, one learning rate suits scales of
    any size, and weight decay pulls it toward where it began.
    """

    stretch: nn.Parameter | None
    table: nn.Parameter | None

    def _thaw_grid(self) -> None:
        scale, codebook = self.scale, self.codebook
        self.stretch = None if scale is None else nn.Parameter(torch.zeros_like(scale, dtype=torch.float32))
        self.table = None if codebook is None else nn.Parameter(codebook.clone())

    def _freeze_grid(self) -> None:
        grid = self._stored_grid()
        self.scale, self.codebook = grid.scale, grid.codebook
        del self.stretch, self.table

    @property
    def grid(self) -> Grid:
        scale, codebook = self.scale, self.codebook
        if scale is not None and self.stretch is not None:
            exact, limits = scale.float() * self.stretch.exp(), torch.finfo(scale.dtype)
            least = limits.tiny * (limits.eps if scale.dtype == torch.float16 else 1)
            scale = _standing_for(exact, exact.clamp(least, limits.max).to(scale.dtype).float())
        if codebook is not None and self.table is not None:
            codebook = self.table.masked_fill(codebook == 0, 0).clamp(-1, 1).sort().values
        return Grid(self.format, scale, self.zero_point, codebook)

    @torch.no_grad()
    def _stored_grid(self) -> Grid:
        grid = self.grid
        scale = None if grid.scale is None or self.scale is None else grid.scale.to(self.scale.dtype)
        return Grid(self.format, scale, self.zero_point, grid.codebook)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn)
        nn.Module._apply(self, lambda x: x.to(fn(x.new_empty(0)).device))  # the parameters stay float32
        return self


class TrainableStore(LearnedGrid, WeightStore):
    """A float32 master matrix, which every call masks and rounds anew.

    Whatever an optimizer does to the master of a pruned weight, the weight is zero.
    """

    master: nn.Parameter
    kept: Tensor | None

    @classmethod
    def thaw(cls, store: WeightStore, pruned: bool) -> None:
        """With `pruned`, the zeros of a store that has no mask are held too."""
        matrix, self = store.matrix, cast(TrainableStore, store)
        values = matrix.dequantize()
        del store.data, store.mask
        store.__class__ = cls
        self.master = nn.Parameter(_scattered(values, matrix))
        self.register_buffer(
            "kept", matrix.kept() if matrix.mask is not None else values != 0 if pruned else None
        )
        self._thaw_grid()

    def freeze(self) -> None:
        matrix = self.matrix
        self._freeze_grid()
        del self.master, self.kept
        self.__class__ = WeightStore  # type: ignore[assignment]
        self.register_buffer("data", matrix.data)
        self.register_buffer("mask", matrix.mask)

    @property
    def matrix(self) -> CompressedTensor:
        grid, kept = self._stored_grid(), self.kept
        codes = grid.to_nearest().encode(self.masked())
        masked = kept is not None and (not grid.format.scaled or saves_bytes(kept, grid.format))
        return CompressedTensor.from_codes(codes, grid, mask=kept if masked else None)

    def masked(self) -> Tensor:
        return self.master if self.kept is None else self.master.where(self.kept, 0)

    def forward(self) -> Tensor:
        return self.arrange(self._rounded(self.masked(), self.grid))

    def _rows(self, index: Tensor) -> Tensor:
        return self._rounded(F.embedding(index, self.masked()), self.grid.rows(index))

    def _rounded(self, values: Tensor, grid: Grid) -> Tensor:
        return values if self.format.name == "fp32" else grid.to_nearest().fake_quantize(values)


class TrainableQuantizer(LearnedGrid, ActivationQuantizer):
    @classmethod
    def thaw(cls, quantizer: ActivationQuantizer) -> None:
        quantizer.__class__ = cls
        cast(TrainableQuantizer, quantizer)._thaw_grid()

    def freeze(self) -> None:
        self._freeze_grid()
        self.__class__ = ActivationQuantizer  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        # A graph's edge and the convolution that reads it share a quantizer, and once is enough.
        if x.requires_grad and getattr(x, "_rounded_by", None) == (id(self), x._version):
            return x
        y = super().forward(x)
        if y.requires_grad:
            y._rounded_by = (id(self), y._version)  # type: ignore[attr-defined]
        return y


class TrainableConv(CompressedConv):
    """Rounds its bias as an integer kernel holds it, on a step that follows the learned scales."""

    @classmethod
    def thaw(cls, conv: CompressedConv) -> None:
        conv.__class__ = cls

    def freeze(self) -> None:
        if self.bias is not None:
            self.bias = nn.Parameter(cast(Tensor, self._rounded_bias()).detach(), self.bias.requires_grad)
        self.__class__ = CompressedConv  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        return self.convolve(input, self.store(), self._rounded_bias())

    def _rounded_bias(self) -> Tensor | None:
        with torch.no_grad():
            step = bias_step(self.input_quantizer, self.store.grid)
            if self.bias is None or step is None:
                return self.bias
            codes = (
                (self.bias.float() / step).round().clamp(-1.9 * LARGEST_BIAS_CODE, 1.9 * LARGEST_BIAS_CODE)
            )
        return _standing_for(self.bias, (codes * step).to(self.bias.dtype))


TRAINABLE = (TrainableStore, TrainableQuantizer, TrainableConv)
