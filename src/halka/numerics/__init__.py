"""Number formats, rounding, ranges, codebooks and bit packing, on plain tensors."""

from halka.numerics.compressed import CompressedTensor, quantize_tensor
from halka.numerics.fit import fit_grid
from halka.numerics.floats import count_overflow, round_float
from halka.numerics.format import Format
from halka.numerics.grid import Grid, grid_for_range
from halka.numerics.masks import Pattern
from halka.numerics.methods import Calibration, check_calibration
from halka.numerics.observer import RangeObserver
from halka.numerics.packing import pack, unpack

__all__ = [
    "Calibration",
    "CompressedTensor",
    "Format",
    "Grid",
    "Pattern",
    "RangeObserver",
    "check_calibration",
    "count_overflow",
    "fit_grid",
    "grid_for_range",
    "pack",
    "quantize_tensor",
    "round_float",
    "unpack",
]
