"""`CompressedTensor`: packed codes with their grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from halka.errors import HalkaError
from halka.numerics.fit import fit_grid
from halka.numerics.floats import NATIVE, report_overflow, to_patterns
from halka.numerics.format import Format, as_format
from halka.numerics.grid import Grid
from halka.numerics.methods import Calibration
from halka.numerics.packing import pack, unpack_narrow


@dataclass(eq=False)
class CompressedTensor:
    """A tensor of `shape`, held as a matrix [shape[0], prod(shape[1:])] of codes. A vector is one row.

    `data` has one row for each row of the matrix. It is int8, uint8, int16, float16, bfloat16 or float32
    where the codes fit one exactly. Otherwise it is a bit stream (see `pack`), in which signed codes are
    offset by 2**(bits - 1).

    A sparse tensor has a `mask`, one packed bit for each weight, and `data` is a single row that holds the
    codes of the set bits alone. The other weights are zero.
    """

    data: Tensor
    grid: Grid
    shape: tuple[int, ...]
    mask: Tensor | None = None

    @classmethod
    def from_codes(
        cls, codes: Tensor, grid: Grid, shape: Sequence[int] | None = None, mask: Tensor | None = None
    ) -> "CompressedTensor":
        """Pack `codes` [rows, columns]; with a boolean `mask` of that shape, only where it is true."""
        format = grid.format
        if mask is not None:
            kept = cls.from_codes(codes[mask][None], grid)
            return cls(kept.data, grid, tuple(codes.shape if shape is None else shape), pack(mask.byte(), 1))
        if format.name in NATIVE:
            dtype, same_width = NATIVE[format.name]
            data = codes.to(same_width).view(dtype)
        elif (native := _integer_dtype(format)) is not None:
            data = codes.to(native)
        else:
            data = pack(codes + _offset(format), format.bits)
        return cls(data.contiguous(), grid, tuple(codes.shape if shape is None else shape))

    def check(self) -> None:
        """Raise `HalkaError` unless the parts fit each other, as those from a file may not."""
        grid, format, rows = self.grid, self.grid.format, len(self.data if self.mask is None else self.mask)
        columns = math.prod(self.shape) // max(rows, 1)
        lines, count = (rows, columns) if self.mask is None else (1, int(self.kept().sum()))
        dtype = NATIVE[format.name][0] if format.name in NATIVE else _integer_dtype(format)
        groups = -(-columns // (format.group_size or max(columns, 1)))
        scales = None if grid.scale is None else tuple(grid.scale.shape)
        fits = {
            "rows": rows == (self.shape[0] if len(self.shape) > 1 else 1),
            "codes": (self.data.dtype, self.data.shape)
            == (dtype or torch.uint8, (lines, count if dtype else -(-count * format.bits // 8))),
            "scales": scales in (((1, 1), (rows, 1), (rows, groups)) if format.scaled else (None,)),
            "zero points": (None if grid.zero_point is None else tuple(grid.zero_point.shape))
            == (None if format.symmetric else scales),
            "codebook": grid.codebook is None or grid.codebook.shape == (1 << format.bits,),
        }
        if wrong := [name for name, right in fits.items() if not right]:
            raise HalkaError(
                f"The {wrong[0]} of a compressed weight do not fit its shape, {list(self.shape)}."
            )

    def codes(self) -> Tensor:
        """int32 [rows, columns] (int64 for fp32)."""
        if self.mask is not None:
            kept = self.kept()
            codes = self.grid.encode(torch.zeros(kept.shape, device=kept.device))
            return codes.masked_scatter_(kept, self._values(kept).codes())
        if self.data.is_floating_point():
            return to_patterns(self.data, self.grid.format)
        return self._unpack(self.data).int()

    def dequantize(self) -> Tensor:
        """float32, of `shape`."""
        if self.mask is None:
            return self._decode(self.data, self.grid).reshape(self.shape)
        if self.grid.format.scaled:
            return self.grid.decode(self.codes()).reshape(self.shape)
        kept = self.kept()
        zeros = torch.zeros(kept.shape, device=kept.device)
        return zeros.masked_scatter_(kept, self._values(kept).dequantize()).reshape(self.shape)

    def kept(self) -> Tensor:
        """Boolean [rows, columns]: the weights that are stored."""
        rows = len(self.data if self.mask is None else self.mask)
        columns = math.prod(self.shape) // max(rows, 1)
        if self.mask is None:
            return torch.ones(rows, columns, dtype=torch.bool, device=self.data.device)
        return unpack_narrow(self.mask, 1, columns).bool()

    def _values(self, kept: Tensor) -> "CompressedTensor":
        return CompressedTensor(self.data, self.grid, (1, int(kept.sum())))

    def rows(self, index: Tensor) -> Tensor:
        """float32 [len(index), columns]. Of a dense tensor, only these rows are decoded."""
        if self.mask is not None:
            return self.dequantize().reshape(len(self.mask), -1).index_select(0, index)
        return self._decode(self.data.index_select(0, index), self.grid.rows(index))

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, mask, scales, zero points and codebook."""
        parts = (self.data, self.mask, self.grid.scale, self.grid.zero_point, self.grid.codebook)
        return sum(part.nbytes for part in parts if part is not None)

    def _decode(self, data: Tensor, grid: Grid) -> Tensor:
        return (
            data.to(torch.float32, copy=True) if data.is_floating_point() else grid.decode(self._unpack(data))
        )

    def _unpack(self, data: Tensor) -> Tensor:
        """The codes, in the narrowest integer type."""
        format = self.grid.format
        if _integer_dtype(format) is not None:
            return data
        columns = math.prod(self.shape) // len(self.data) if len(self.data) else math.prod(self.shape[1:])
        codes = unpack_narrow(data, format.bits, columns)
        return codes.view(torch.int8).sub_(offset) if (offset := _offset(format)) else codes


def quantize_tensor(
    x: Tensor, format: Format | str, calibration: Calibration = "minmax", generator: Generator | None = None
) -> CompressedTensor:
    """Fit a grid to `x`, round to it, and pack the codes. The first axis holds the channels."""
    format, x = as_format(format), x.detach()
    matrix = x.flatten(1) if x.dim() > 1 else x.reshape(1, x.numel())
    if not matrix.isfinite().all():
        raise HalkaError(f"The tensor holds NaN or infinity, which cannot be quantized to {format.name}.")
    if not format.scaled:
        report_overflow(matrix, format)
    grid = fit_grid(matrix, format, calibration)
    return CompressedTensor.from_codes(grid.encode(matrix, generator), grid, x.shape)


def saves_bytes(mask: Tensor, format: Format) -> bool:
    """Whether a matrix is smaller stored with this mask than with its zeros."""
    return (mask.numel() - int(mask.sum())) * format.bits > mask.numel() + 8 * len(mask)


def _integer_dtype(format: Format) -> torch.dtype | None:
    """The dtype that holds the codes with no packing."""
    signed = format.code_range[0] < 0
    return {(8, True): torch.int8, (8, False): torch.uint8, (16, True): torch.int16}.get(
        (format.bits, signed)
    )


def _offset(format: Format) -> int:
    return 1 << (format.bits - 1) if format.code_range[0] < 0 else 0
