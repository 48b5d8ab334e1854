"""The operations that instruction sets spell differently, by the names that `isa.py` gives them.

dot(sums, inputs, weights)  adds to each 32-bit lane the products of its four pairs of bytes
permute(values, places)     picks lanes by the low bits of `places`
shuffle(table, picks)       picks bytes within each 16, and gives zero for a pick of 128
expand(address, bits)       loads consecutive floats into the lanes whose bit is set, and zeros the rest
"""

from collections.abc import Callable
from itertools import product

from llvmlite import ir

from halka.kernels.emit.code import F32, I8, I16, I64, Value, suffix, vector


def _bytes(words: Value) -> Value:
    return words.view(vector(I8, 4 * words.lanes))


def _in_pairs(sums: Value, inputs: Value, weights: Value) -> Value:
    """Pairs are summed in 16 bits, which holds for weights within ±64 or inputs up to 128."""
    code, halves = sums.code, vector(I16, 2 * sums.lanes)
    names = {8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"), 16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")}
    first, second = (f"llvm.x86.{name}" for name in names[sums.lanes])
    pairs = code.call(first, halves, _bytes(inputs), _bytes(weights))
    return sums + code.call(second, sums.type, pairs, code.constant(1, halves))


def _in_split_pairs(sums: Value, inputs: Value, weights: Value) -> Value:
    """For any weights: the inputs' top bits are multiplied apart."""
    return _in_pairs(_in_pairs(sums, inputs & 0x7F7F7F7F, weights), inputs & -0x7F7F7F80, weights)


def _vnni(sums: Value, inputs: Value, weights: Value) -> Value:
    return sums.code.call(f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}", sums.type, sums, inputs, weights)


def _sdot(sums: Value, inputs: Value, weights: Value) -> Value:
    return sums.code.call(
        "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, _bytes(inputs), _bytes(weights)
    )


DOTS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "pairs": _in_pairs,
    "split pairs": _in_split_pairs,
    "vnni": _vnni,
    "sdot": _sdot,
}


def _vpermps(values: Value, places: Value) -> Value:
    name = {8: "avx2.permps", 16: "avx512.permvar.sf.512"}[values.lanes]
    return values.code.call(f"llvm.x86.{name}", values.type, values, places)


def _vpshufb(table: Value, picks: Value) -> Value:
    return table.code.call("llvm.x86.avx2.pshuf.b", table.type, table, picks)


def _tbl(table: Value, picks: Value) -> Value:
    return table.code.call("llvm.aarch64.neon.tbl1.v16i8", table.type, table, picks)


def _permute_by_tbl(values: Value, places: Value) -> Value:
    return _tbl(_bytes(values), _bytes((places & 3) * 0x04040404 + 0x03020100)).view(values.type)


PERMUTES: dict[str, Callable[[Value, Value], Value]] = {"vpermps": _vpermps, "tbl": _permute_by_tbl}
SHUFFLES: dict[str, Callable[[Value, Value], Value]] = {"vpermps": _vpshufb, "tbl": _tbl}


def expand(address: Value, bits: Value) -> Value:
    """It may read a whole vector. 16 lanes have an instruction; fewer shuffle bytes within each four."""
    code, lanes = address.code, address.code.lanes
    if lanes > 8:
        mask, zeros = bits.view(vector(ir.IntType(1), lanes)), code.constant(0, code.floats)
        name = f"llvm.masked.expandload.{suffix(code.floats)}"
        return code.call(name, code.floats, code.pointer(F32, address), mask, zeros)
    rows = [
        4 * (mask >> lane // 4 * 4 & (1 << lane % 4) - 1).bit_count() + byte if mask >> lane & 1 else 128
        for mask, lane, byte in product(range(1 << lanes), range(lanes), range(4))
    ]
    bits, four = bits.to(I64, False), vector(F32, 4)
    picks = code.load(vector(I8, 4 * lanes), code.table("picks", rows) + bits * (4 * lanes))
    values = code.load(four, address)
    if lanes == 8:
        values = values.shuffle(range(8), code.load(four, address + 4 * (bits & 15).intrinsic("ctpop")))
    return SHUFFLES[code.isa.permute](_bytes(values), picks).view(code.floats)
