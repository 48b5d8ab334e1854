"""Products in which a vector spans outputs, and each input is spread over it.

A task is one tile of outputs for a `block` of tokens, of which `height` at a time sum in registers.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import add

from halka.kernels.emit import decoding, operands
from halka.kernels.emit.code import F32, I32, Code, Value, Variable, vector
from halka.kernels.emit.decoding import Tile
from halka.kernels.emit.instructions import DOTS
from halka.kernels.emit.operands import Outputs, Token
from halka.kernels.isa import Isa
from halka.kernels.layouts import RUN, Encoding

ARGUMENTS = *operands.ARGUMENTS, *decoding.ARGUMENTS, "block"
_CHAINS = 8  # of additions that must be under way at once to hide their latency
_MOST_SETS = 2

Sums = list[list[Variable]]  # by token, and by vector of outputs


def integer_product(isa: Isa, dot: str, height: int, tabled: bool) -> tuple[Code, tuple[str, ...]]:
    code = Code(isa, ARGUMENTS)
    with code.loop(code.begin, code.end) as task:
        tile, first = _place(code, task)
        weights = code.given.codes + tile * code.given.columns * isa.tile
        _multiply(code, tile, first, weights, height, tabled, DOTS[dot])
    return code, ARGUMENTS


def float_product(isa: Isa, encoding: Encoding, height: int, tabled: bool) -> tuple[Code, tuple[str, ...]]:
    """For many tokens: a tile is decoded into the cache once, and used for all of the block."""
    code = Code(isa, ARGUMENTS)
    weights = code.scratch(code.given.columns * (4 * isa.tile))
    with code.loop(code.begin, code.end) as task:
        tile, first = _place(code, task)
        packed = Tile(code, encoding, tile)
        with packed.groups() as group, code.loop(group.start, group.stop, RUN) as run:
            for place, levels in enumerate(packed.run(run)):
                for part, values in enumerate(levels):
                    if group.offsets:
                        values = values.fma(group.scales[part], group.offsets[part])
                    elif group.scales:
                        values *= group.scales[part]
                    code.store(
                        values, weights + run * (4 * isa.tile) + 4 * (place * isa.tile + part * isa.lanes)
                    )
        _multiply(code, tile, first, weights, height, tabled, None)
    return code, ARGUMENTS


def direct_product(isa: Isa, encoding: Encoding, height: int) -> tuple[Code, tuple[str, ...]]:
    """For a few tokens, `height` of them, whose rows hold whole runs. Levels are used as they are decoded.

    Scales and offsets are applied to each group's sums.
    """
    code = Code(isa, ARGUMENTS)
    tokens = [Token(code, code.constant(n)) for n in range(height)]
    rows = [_prepared(code, token.inputs(code.constant(0)), encoding) for token in tokens]
    chains = max(1, _CHAINS // (height * isa.tile // isa.lanes) // (2 if encoding.codes == "masked" else 1))
    with code.loop(code.begin, code.end) as tile:
        packed, totals = Tile(code, encoding, tile), _zeros(code, height, False)
        with packed.groups() as group:
            sets = [_zeros(code, height, False) for _ in range(min(chains, _MOST_SETS))]
            inputs = [Variable(code.constant(0, code.floats)) for _ in rows]
            with code.loop(group.start, group.stop, RUN) as run:
                for place, levels in enumerate(packed.run(run, masked_in_place=True)):
                    for (row, _), sums in zip(rows, sets[place % len(sets)], strict=True):
                        x = code.load(F32, row + 4 * run + 4 * place)
                        for values, total in zip(levels, sums, strict=True):
                            total.value = values.fma(x, total.value)
                for (_, run_sums), total in zip(rows, inputs, strict=True) if group.offsets else ():
                    total.value += code.load(F32, run_sums + (run >> 1))
            for token, part in product(range(height), range(len(packed.parts))):
                total, found = totals[token][part], reduce(add, (each[token][part].value for each in sets))
                total.value = (
                    found.fma(group.scales[part], total.value) if group.scales else total.value + found
                )
                if group.offsets:
                    total.value = inputs[token].value.fma(group.offsets[part], total.value)
        _write(code, tile, tokens, totals, False)
    return code, ARGUMENTS


def _prepared(code: Code, row: Value, encoding: Encoding) -> tuple[Value, Value]:
    """The addresses of a row of inputs that suits the levels, and of each of its runs' sums."""
    if encoding.shift is None:
        return row, row
    columns, kind = code.given.columns, vector(F32, RUN)
    scaled, sums = code.scratch(4 * columns), code.scratch(4 * columns // RUN)
    factors = [1 / factor for factor in decoding.NIBBLE_FACTORS] if encoding.codes == "nibbles" else 1
    with code.loop(0, columns, RUN) as run:
        x = code.load(kind, row + 4 * run)
        code.store(x * code.constant(factors, kind), scaled + 4 * run)
        for half in (4, 2, 1):
            x += x.shuffle([n ^ half for n in range(RUN)])
        code.store(x.shuffle([0]), sums + 4 * run // RUN)
    return scaled, sums


def _place(code: Code, task: Value) -> tuple[Value, Value]:
    """A task's tile, and its first token."""
    tiles = (code.given.outputs + code.isa.tile - 1) // code.isa.tile
    return task % tiles, task // tiles * code.given.block


def _zeros(code: Code, height: int, integer: bool) -> Sums:
    zero = code.constant(0, code.integers if integer else code.floats)
    return [[Variable(zero) for _ in range(code.isa.tile // code.lanes)] for _ in range(height)]


def _multiply(
    code: Code,
    tile: Value,
    first: Value,
    weights: Value,
    height: int,
    tabled: bool,
    dot: Callable[..., Value] | None,
) -> None:
    """weights: [taps × words, the tile's outputs] words. Without `dot` they are floats."""
    given, step, kind = code.given, 4 * code.isa.tile, code.integers if dot else code.floats
    with code.loop(first, (first + given.block).at_most(given.tokens), height) as start:
        tokens, sums = (
            [Token(code, start + n, tabled) for n in range(height)],
            _zeros(code, height, bool(dot)),
        )
        with code.loop(0, given.taps if tabled else 1) as tap:
            rows, base = [token.inputs(tap) for token in tokens], weights + tap * given.words * step
            with code.loop(0, given.words) as word:
                column = [code.load(kind, base + word * step + at) for at in range(0, step, 4 * code.lanes)]
                for row, totals in zip(rows, sums, strict=True):
                    x = code.load(I32 if dot else F32, row + 4 * word).spread(code.lanes)
                    for values, total in zip(column, totals, strict=True):
                        total.value = dot(total.value, x, values) if dot else values.fma(x, total.value)
        _write(code, tile, tokens, sums, bool(dot))


def _write(code: Code, tile: Value, tokens: Sequence[Token], sums: Sums, integer: bool) -> None:
    for part, totals in enumerate(zip(*sums, strict=True)):
        first = tile * code.isa.tile + part * code.lanes
        for mask in code.masks(code.given.outputs - first):
            outputs = Outputs(code, first, mask, integer)
            for token, total in zip(tokens, totals, strict=True):
                outputs.write(token, total.value)
