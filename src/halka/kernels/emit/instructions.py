"""The three operations that instruction sets spell differently, by the names that `isa.py` gives them.

dot(sums, inputs, weights)  adds to each 32-bit lane the products of its four pairs of bytes
permute(values, places)     picks lanes by the low bits of `places`
expand(address, bits)       loads consecutive floats into the lanes whose bit is set, and zeros the rest
"""

from collections.abc import Callable
from functools import reduce
from itertools import product

from llvmlite import ir

from halka.kernels.emit.code import F32, I8, I16, I32, I64, Value, suffix, vector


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


def _plain_dot(sums: Value, inputs: Value, weights: Value) -> Value:
    """What the others mean, in operations that any processor has."""

    def byte(words: Value, place: int, signed: bool) -> Value:
        return (words << 24 - 8 * place).signed_shift(24) if signed else words >> 8 * place & 255

    signed = sums.code.isa.signed_inputs
    return reduce(lambda total, n: total + byte(inputs, n, signed) * byte(weights, n, True), range(4), sums)


DOTS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "pairs": _in_pairs,
    "split pairs": _in_split_pairs,
    "vnni": _vnni,
    "sdot": _sdot,
    "plain": _plain_dot,
}


def _vpermps(values: Value, places: Value) -> Value:
    name = {8: "avx2.permps", 16: "avx512.permvar.sf.512"}[values.lanes]
    return values.code.call(f"llvm.x86.{name}", values.type, values, places)


def _tbl(values: Value, places: Value) -> Value:
    table, picks = _bytes(values), _bytes((places & 3) * 0x04040404 + 0x03020100)
    return values.code.call("llvm.aarch64.neon.tbl1.v16i8", table.type, table, picks).view(values.type)


def _plain_permute(values: Value, places: Value) -> Value:
    builder, picks, result = values.code.builder, (places & values.lanes - 1).ir, values.ir
    for lane in map(I32, range(values.lanes)):
        picked = builder.extract_element(values.ir, builder.extract_element(picks, lane))
        result = builder.insert_element(result, picked, lane)
    return Value(values.code, result)


PERMUTES: dict[str, Callable[[Value, Value], Value]] = {
    "vpermps": _vpermps,
    "tbl": _tbl,
    "plain": _plain_permute,
}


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
    if code.isa.permute == "plain":
        places = picks.view(code.integers) & 255
        starts = code.constant([lane // 4 * 4 for lane in range(lanes)], code.integers)
        return places.compare("<", 128).choose(_plain_permute(values, (places >> 2) + starts), 0)
    name = "llvm.x86.avx2.pshuf.b" if lanes == 8 else "llvm.aarch64.neon.tbl1.v16i8"
    return code.call(name, picks.type, _bytes(values), picks).view(code.floats)
