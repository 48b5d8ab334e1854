"""Codes of any width as a little-endian bit stream: the first code takes the lowest bits."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from halka.errors import HalkaError

# bits: a type with one byte for each code of a packed byte, and the (shift, mask) steps that spread them.
_SPREAD = {
    4: (torch.int16, [(4, 0x0F0F)]),
    2: (torch.int32, [(12, 0x000F000F), (6, 0x03030303)]),
}


def pack(codes: Tensor, bits: int) -> Tensor:
    """Unsigned `codes` [rows, columns] as uint8 [rows, ceil(columns * bits / 8)]."""
    codes_per_run, bytes_per_run = _run(bits)
    if codes.dim() != 2 or codes.is_floating_point():
        raise HalkaError(f"pack takes a matrix of integers, not {codes.dtype} of shape {list(codes.shape)}.")
    if codes.numel() and not 0 <= int(codes.min()) <= int(codes.max()) < 1 << bits:
        raise HalkaError(
            f"{bits} bits hold 0 to {(1 << bits) - 1}, not {int(codes.min())} to {int(codes.max())}."
        )
    runs = _in_runs(codes.to(_work_dtype(bits)), codes_per_run)
    data = runs.new_zeros((*runs.shape[:2], bytes_per_run), dtype=torch.uint8)
    for code, byte, shift in _overlaps(bits):
        data[..., byte] |= _shift_left(runs[..., code], shift).to(torch.uint8)
    return data.flatten(1)[:, : _row_bytes(codes.shape[1], bits)].contiguous()


def unpack(data: Tensor, bits: int, columns: int) -> Tensor:
    """The inverse of `pack`: int32 [rows, columns] (int64 for 32 bits)."""
    return unpack_narrow(data, bits, columns).to(torch.int32 if bits < 32 else torch.int64)


def unpack_narrow(data: Tensor, bits: int, columns: int) -> Tensor:
    """As `unpack`, but uint8 for 8 bits or fewer."""
    codes_per_run, bytes_per_run = _run(bits)
    if data.dtype != torch.uint8 or data.dim() != 2 or data.shape[1] != _row_bytes(columns, bits):
        raise HalkaError(
            f"{columns} columns of {bits} bits are uint8 rows of {_row_bytes(columns, bits)} bytes, "
            f"not {data.dtype} of shape {list(data.shape)}."
        )
    if bits in _SPREAD and data.numel():
        dtype, steps = _SPREAD[bits]
        wide = data.flatten().to(dtype)
        for shift, mask in steps:
            wide.bitwise_or_(wide << shift).bitwise_and_(mask)
        return wide.view(torch.uint8).view(len(data), -1)[:, :columns]
    runs = _in_runs(data, bytes_per_run).to(_work_dtype(bits))
    codes = runs.new_zeros((*runs.shape[:2], codes_per_run))
    for code, byte, shift in _overlaps(bits):
        codes[..., code] |= _shift_left(runs[..., byte], -shift)
    return codes.bitwise_and_((1 << bits) - 1).flatten(1)[:, :columns]


def _run(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes that is."""
    if not 1 <= bits <= 32:
        raise HalkaError(f"Codes are 1 to 32 bits wide, not {bits}.")
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def _overlaps(bits: int) -> Iterator[tuple[int, int, int]]:
    """Each code and byte of a run that share bits, and how far above the byte's start the code starts."""
    for code in range(_run(bits)[0]):
        start = code * bits
        for byte in range(start // 8, (start + bits - 1) // 8 + 1):
            yield code, byte, start - 8 * byte


def _in_runs(matrix: Tensor, length: int) -> Tensor:
    runs = -(-matrix.shape[1] // length)
    return pad(matrix, (0, runs * length - matrix.shape[1])).reshape(len(matrix), runs, length)


def _row_bytes(columns: int, bits: int) -> int:
    return (columns * bits + 7) // 8


def _work_dtype(bits: int) -> torch.dtype:
    return torch.uint8 if bits <= 8 else torch.int32 if bits < 32 else torch.int64


def _shift_left(x: Tensor, shift: int) -> Tensor:
    return x << shift if shift >= 0 else x >> -shift
