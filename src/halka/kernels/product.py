"""Running a linear layer or a convolution on the kernels."""

import math
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.kernels import rounding
from halka.kernels.compiler import kernel, threads
from halka.kernels.decoded import Decoded
from halka.kernels.isa import Isa
from halka.kernels.layouts import RUN
from halka.kernels.matrix import Matrix
from halka.kernels.parts import Parts, format_of
from halka.kernels.paths import Path, paths, threads_for

_tables: WeakValueDictionary[object, Tensor] = WeakValueDictionary()  # shared by the calls that hold them


class Call:
    """All that is settled by the shape of the input: the path, its arguments and its split among threads."""

    def __init__(
        self, matrix: Matrix, weight: Decoded, shape: Sequence[int], gained: bool, path: Path
    ) -> None:
        parts = weight.parts
        isa, self.tabled, self.integer = matrix.isa, bool(parts.geometry), in_integers(matrix, parts)
        self.matrix, self.rows = matrix, math.prod(shape) // matrix.inputs
        self.shape = output_shape(parts, shape)
        self.padding = -matrix.inputs % RUN if path.writer == "dense.direct_product" else 0
        pitch, zero = 4 * (matrix.inputs + self.padding), 0
        self.held = [x for x in parts[5:7] if x is not None]  # whose addresses are relied on
        if self.integer:
            format, static = format_of(parts.inputs), parts.input_scale is not None
            given = 0 if parts.input_zero_point is None else int(parts.input_zero_point)
            zero = given + 128 * (format.symmetric - isa.signed_inputs)
            pitch = -(-matrix.inputs // (4 * isa.lanes)) * 4 * isa.lanes
            sizes = math.prod(shape), matrix.inputs
            self.round = rounding.rounder(isa, format, given if static else None, *sizes, gained, pitch, zero)
            self.code_bytes = self.rows * pitch
        arguments = {
            "pitch": pitch,
            "words": matrix.words(self.integer),
            "taps": matrix.taps,
            "outputs": matrix.rows,
        }
        arguments |= {"tokens": math.prod(self.shape) // matrix.rows, "zero": zero, **path.arguments}
        arguments |= {"scale_step": 4 * (parts.input_scale is None), **matrix.rescaling.arguments}
        if self.tabled:
            table = _sources(
                tuple(shape[2:]), tuple(parts.output_sides(shape[2:])), tuple(parts.shape[2:]), *parts.axes()
            )
            self.held += [table, torch.full((pitch,), zero & 255, dtype=torch.uint8)]
            arguments |= {"table": table.data_ptr(), "pixels": len(table), "sources": math.prod(shape[2:])}
            self.turns = (
                _turner(isa, shape[0], matrix.inputs, math.prod(shape[2:])),
                _turner(isa, shape[0], len(table), matrix.rows),
            )
            arguments["padding"] = self.held[-1].data_ptr()
        packed = (matrix.sparse if path.sparse else matrix.dense)(weight, self.integer)
        split = path.tasks, threads_for(path.cycles, threads())
        self.multiply = kernel(path.writer, isa, *path.variant).bind(
            *split, "x", "out", "bias", "input_scales", **arguments, **packed.arguments
        )

    def __call__(self, x: Tensor, bias: Tensor | None, gain: Tensor | None, parts: Parts) -> Tensor | None:
        """All are float32, and `bias` and `gain` contiguous. None if integers would hide a NaN."""
        if not self.integer:
            x = x if gain is None else x * gain
            if parts.inputs:
                format, isa = format_of(parts.inputs), self.matrix.isa
                rounded = rounding.fake_quantize(x, format, parts.input_scale, parts.input_zero_point, isa)
                x = parts.rounded(x) if rounded is None else rounded
        channels_first = self.tabled and x.is_contiguous()
        if channels_first and self.turns[0]:
            x = _turned(x, self.turns[0], x.shape)
        else:
            x = (
                x.movedim(1, -1) if self.tabled else F.pad(x, (0, self.padding)) if self.padding else x
            ).contiguous()
        inputs, scales = x.data_ptr(), 0
        if self.integer:
            codes = x.new_empty(self.code_bytes // 4 + self.rows)
            source, inputs = inputs, codes.data_ptr()
            scales = inputs + self.code_bytes if parts.input_scale is None else parts.input_scale.data_ptr()
            if self.round(source, 0 if gain is None else gain.data_ptr(), inputs, scales):
                return None
        out = x.new_empty(self.shape)
        self.multiply(
            inputs, out.data_ptr(), (self.matrix.zeros if bias is None else bias).data_ptr(), scales
        )
        result = out.movedim(-1, 1) if self.tabled else out
        return _turned(out, self.turns[1], result.shape) if channels_first and self.turns[1] else result


def _turner(isa: Isa, images: int, rows: int, columns: int) -> Callable[..., int] | None:
    """PyTorch takes several times as long to change an image's memory format."""
    if min(rows, columns) < isa.lanes:
        return None
    split = images * -(-rows // isa.lanes), threads_for(images * rows * columns, threads())
    return kernel("transpose.turn", isa).bind(*split, "x", "out", rows=rows, columns=columns)


def _turned(x: Tensor, turn: Callable[..., int], shape: Sequence[int]) -> Tensor:
    result = x.new_empty(shape)
    turn(x.data_ptr(), result.data_ptr())
    return result


def in_integers(matrix: Matrix, parts: Parts) -> bool:
    if not parts.inputs or not matrix.integer:
        return False
    format, static = format_of(parts.inputs), parts.input_scale is not None
    by_token = not format.group_size and not parts.geometry
    return rounding.has_kernel(format, parts.input_scale, parts.input_zero_point) and (static or by_token)


def output_shape(parts: Parts, shape: Sequence[int]) -> tuple[int, ...]:
    """With the channels last."""
    return (
        (shape[0], *parts.output_sides(shape[2:]), parts.shape[0])
        if parts.geometry
        else (*shape[:-1], parts.shape[0])
    )


def paths_for(matrix: Matrix, parts: Parts, shape: Sequence[int]) -> list[Path]:
    tokens = math.prod(output_shape(parts, shape)[:-1])
    return paths(matrix, tokens, in_integers(matrix, parts), bool(parts.geometry), threads())


def _sources(*axes: tuple[int, ...]) -> Tensor:
    """int32 [output pixels, taps]: the input pixel under each tap, or -1 in the padding."""
    if (table := _tables.get(axes)) is not None:
        return table
    table = torch.zeros(1, 1, dtype=torch.long)
    for side, outputs, taps, stride, before, _, gap in zip(*axes, strict=True):
        places = torch.arange(outputs)[:, None] * stride + torch.arange(taps) * gap - before
        earlier, places = table[:, None, :, None], places[None, :, None, :]
        inside = (earlier >= 0) & (places >= 0) & (places < side)
        table = torch.where(inside, earlier * side + places, -1).flatten(2).flatten(0, 1)
    _tables[axes] = table = table.int().contiguous()
    return table
