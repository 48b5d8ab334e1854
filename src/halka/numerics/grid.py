"""`Grid`: a format with its fitted scales. It turns values into codes and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from halka.errors import HalkaError
from halka.numerics import codebooks, floats
from halka.numerics.format import Format
from halka.numerics.names import FLOATS
from halka.numerics.rounding import round_

_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True, eq=False)
class Grid:
    """The values that a tensor, seen as [..., columns], may take.

    Attributes:
        scale: [1, 1] per tensor, [rows, 1] per row, or [rows, groups], where the last group may be short.
            None for a plain cast.
        zero_point: the code of real zero, shaped like `scale`. None when symmetric.
        codebook: the ascending float32 table of a k-means format.
    """

    format: Format
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    codebook: Tensor | None = None

    def encode(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """The int32 code of each value (int64 for fp32). Values beyond the grid saturate."""
        aligned, scale, zero_point = self._align(x.detach().float())
        rounded = self._round(aligned if scale is None else aligned / scale, zero_point, generator)
        if zero_point is not None:
            rounded.add_(zero_point)
        codes = floats.to_patterns(rounded, self.format) if self.format.kind == "float" else rounded.int()
        return codes.reshape(x.shape)

    def decode(self, codes: Tensor) -> Tensor:
        """The float32 value of each code. Codes may have any integer dtype."""
        if self.scale is None:
            return floats.from_patterns(codes, self.format)
        table = self.table()
        steps = codes.to(torch.float32, copy=True) if table is None else codebooks.look_up(table, codes)
        return _rescale_(*self._align(steps)).reshape(codes.shape)

    def fake_quantize(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """`decode(encode(x))` in the dtype of `x`.

        The gradient passes straight through, except to values that were clipped, where it is zero. A scale
        that requires one gets LSQ's (Esser et al., 2020), and a codebook's entry the sum of its users'.
        """
        aligned, scale, zero_point = self._align(x.float())
        if torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (x, scale, self.codebook)
        ):
            result = _StraightThrough.apply(aligned, scale, self.codebook, zero_point, self, generator)
        else:
            rounded = self._round(aligned if scale is None else aligned / scale, zero_point, generator)
            result = _rescale_(self._levels(rounded), scale, None)
        return result.reshape(x.shape).to(x.dtype)

    def to_nearest(self) -> "Grid":
        """The grid with rounding to nearest, which alone is sure to find its own values again."""
        return replace(self, format=replace(self.format, rounding="nearest"))

    def column(self, j: int) -> "Grid":
        """The grid of column `j` alone, for a [rows, 1] tensor."""
        if self.scale is None or self.format.group_size is None or self.scale.shape[1] == 1:
            return self
        group = j // self.format.group_size
        return self._select(lambda blocks: blocks.narrow(1, group, 1))

    def rows(self, index: Tensor | slice) -> "Grid":
        """The grid of some rows alone."""
        if self.scale is None or self.scale.shape[0] == 1:
            return self
        return self._select(lambda blocks: blocks[index])

    def table(self) -> Tensor | None:
        """Each code's value before scaling, for codebooks and floats of 8 bits or fewer."""
        if self.format.kind == "int" or not self.format.scaled:
            return None
        if self.format.kind == "codebook":
            return self._codebook()
        return self._constant(floats.float_table(self.format.name))

    def _codebook(self) -> Tensor:
        return self._constant(codebooks.fixed_table(self.format)) if self.codebook is None else self.codebook

    def _constant(self, values: tuple[float, ...]) -> Tensor:
        device = None if self.scale is None else self.scale.device
        return torch.tensor(values, dtype=torch.float32, device=device)

    def _select(self, pick: Callable[[Tensor], Tensor]) -> "Grid":
        scale, zero_point = (None if part is None else pick(part) for part in (self.scale, self.zero_point))
        return Grid(self.format, scale, zero_point, self.codebook)

    def _align(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`x`, and the scale and zero point in float32, shaped to broadcast together."""
        if self.scale is None:
            return x, None, None
        (rows, groups), size = self.scale.shape, self.format.group_size or 1
        if rows == groups == 1:
            return x, *self._parameters(lambda part: part.reshape(()))
        columns = x.shape[-1]
        if rows * columns != x.numel() or groups not in (1, -(-columns // size)):
            raise HalkaError(
                f"Scales of shape {[rows, groups]} do not fit a tensor of shape {list(x.shape)}."
            )
        leading = x.shape[:-1]
        if groups == 1:
            return x, *self._parameters(lambda part: part.reshape(*leading, 1))
        if columns == groups * size:
            return x.unflatten(-1, (groups, size)), *self._parameters(
                lambda p: p.reshape(*leading, groups, 1)
            )
        return x, *self._parameters(
            lambda part: part.repeat_interleave(size, 1)[:, :columns].reshape(x.shape)
        )

    def _parameters(self, shape: Callable[[Tensor], Tensor]) -> tuple[Tensor | None, Tensor | None]:
        scale, zero_point = (None if p is None else shape(p.float()) for p in (self.scale, self.zero_point))
        return scale, zero_point

    def _round(self, steps: Tensor, zero_point: Tensor | None, generator: Generator | None) -> Tensor:
        """Integer codes less the zero point (in place), a float format's values, or a codebook's indices."""
        format = self.format
        if format.kind == "float":
            return floats.round_saturating(steps, format, generator)
        if format.kind == "codebook":
            return codebooks.find_codes(steps, self._codebook(), format.rounding, generator)
        round_(steps, format.rounding, generator)
        low, high = format.code_range
        if (shift := _one_number(zero_point)) is not None:
            return steps.clamp_(low - shift, high - shift)
        assert zero_point is not None
        return steps.add_(zero_point).clamp_(low, high).sub_(zero_point)

    def _levels(self, rounded: Tensor) -> Tensor:
        """What `_round` gave, as values before scaling."""
        return codebooks.look_up(self._codebook(), rounded) if self.format.kind == "codebook" else rounded

    def _unclipped(self, gradient: Tensor, steps: Tensor, zero_point: Tensor | None) -> Tensor:
        """`gradient`, with zeros where `steps` lie beyond the grid."""
        low, high = self.format.code_range[0] - 0.5, self.format.code_range[1] + 0.5
        if self.format.kind != "int":
            # The value that set the scale can land a rounding error beyond the peak.
            high = min(_peak(self.format) * (1 + 8 * _FLOAT32.eps), _FLOAT32.max)
            low = -high
        elif (shift := _one_number(zero_point)) is not None:
            low, high = low - shift, high - shift
        elif zero_point is not None:
            steps = steps + zero_point
        return torch.ops.aten.hardtanh_backward(gradient, steps, low, high)  # one pass, and no mask


def _one_number(zero_point: Tensor | None) -> float | None:
    """The zero point, where reading it as a number is free. That saves two passes over the values."""
    if zero_point is None:
        return 0
    readable = zero_point.numel() == 1 and zero_point.is_cpu and not torch.compiler.is_compiling()
    return float(zero_point) if readable else None


class _StraightThrough(torch.autograd.Function):
    """`Grid.fake_quantize` of tensors that are already aligned."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        codebook: Tensor | None,
        zero_point: Tensor | None,
        grid: Grid,
        generator: Generator | None,
    ) -> Tensor:
        steps = x if scale is None else x / scale
        rounded = grid._round(steps.clone(), zero_point, generator)
        learns = any(ctx.needs_input_grad[1:3])
        ctx.grid = grid
        ctx.save_for_backward(
            x.clone() if scale is None else steps, rounded if learns else None, scale, zero_point
        )
        return rounded if scale is None else grid._levels(rounded) * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (steps, rounded, scale, zero_point), grid = ctx.saved_tensors, ctx.grid
        for_x, for_scale, for_codebook = grid._unclipped(gradient, steps, zero_point), None, None
        if ctx.needs_input_grad[1]:
            levels = grid._levels(rounded)
            for_scale = (gradient * levels).addcmul_(for_x, steps, value=-1).sum_to_size(scale.shape)
        if ctx.needs_input_grad[2]:
            for_codebook = torch.zeros_like(grid.codebook)
            for_codebook.index_add_(0, rounded.flatten(), (gradient * scale).flatten())
        return for_x, for_scale, for_codebook, None, None, None


def grid_for_range(low: Tensor, high: Tensor, format: Format, codebook: Tensor | None = None) -> Grid:
    """The grid that covers `low` to `high` (shaped like its scale), widened to hold zero exactly."""
    if not format.scaled:
        return Grid(format)
    low, high = (torch.atleast_2d(end.detach().float()).nan_to_num() for end in (low, high))
    low, high = low.clamp_(max=0), high.clamp_(min=0)
    span = torch.maximum(-low, high) if format.symmetric else high - low
    # A block of zeros is exact at any scale. 1 keeps products of scales, such as a bias's, usable.
    scale = (
        (span.clamp(max=_FLOAT32.max / 2) / _peak(format))
        .clamp_(min=_FLOAT32.tiny)
        .masked_fill_(span == 0, 1)
    )
    if format.scale_dtype != "fp32":
        scale = _rounded_up(scale, floats.NATIVE[format.scale_dtype][0])
    if format.symmetric:
        return Grid(format, scale, None, codebook)
    zero_point = (-low / scale).round_().clamp_(*format.code_range)
    return Grid(format, scale, zero_point.to(torch.uint8 if format.bits <= 8 else torch.int32))


def _peak(format: Format) -> float:
    """The largest value before scaling."""
    if format.kind == "float":
        return FLOATS[format.name].largest
    return format.code_range[1] if format.kind == "int" else 1


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """To 16 bits. Upward, so that a scale never becomes zero and its grid still covers the range."""
    scale = scale.clamp(max=torch.finfo(dtype).max)
    nearest = scale.to(dtype)
    return (nearest.view(torch.int16) + (nearest < scale)).view(dtype)


def _rescale_(steps: Tensor, scale: Tensor | None, zero_point: Tensor | None) -> Tensor:
    if zero_point is not None:
        steps.sub_(zero_point)
    return steps if scale is None else steps.mul_(scale)
