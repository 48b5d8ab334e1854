"""The sparse product. A vector spans tokens, and each stored word of weights is spread over it.

A word is one float, or four codes. A task is a panel of tokens for `span` bands of outputs. It takes the
inputs a slab at a time, turned so that tokens lie side by side, and small enough to stay in the first cache.
"""

from halka.kernels.emit import operands
from halka.kernels.emit.code import F32, I8, I32, I64, Code, Value, Variable, transposed
from halka.kernels.emit.instructions import DOTS
from halka.kernels.emit.operands import Outputs, Token
from halka.kernels.isa import Isa
from halka.kernels.layouts import BAND, COUNT_BITS

ARGUMENTS = *operands.ARGUMENTS, "values", "places", "rows", "starts", "slab", "span"


def sparse_product(
    isa: Isa, dot: str | None, vectors: int, tabled: bool, ragged: bool
) -> tuple[Code, tuple[str, ...]]:
    """A panel has so many `vectors`. `ragged` says that rows of `x` do not end with a whole vector."""
    code = Code(isa, ARGUMENTS)
    given, lanes, panel = code.given, isa.lanes, vectors * isa.lanes
    line = 4 * panel  # the bytes of one input or output, for all of a panel
    bands = (given.outputs + BAND - 1) // BAND
    groups, across = (bands + given.span - 1) // given.span, (given.words + lanes - 1) // lanes
    slab, sums, sources = (
        code.scratch(n) for n in (given.slab * line, given.span * BAND * line, given.taps * 8 * panel)
    )
    with code.loop(code.begin, code.end) as task:
        first_token, first_band = task // groups * panel, task % groups * given.span
        last_band = (first_band + given.span).at_most(bands)
        first, last = first_band * BAND, (last_band * BAND).at_most(given.outputs)
        with code.loop(0, panel) as place:
            token = Token(code, first_token + place, tabled)
            with code.loop(0, given.taps) as tap:
                code.store(token.inputs(tap), sources + 8 * (tap * panel + place))
        with code.loop(0, (last - first + lanes - 1) // lanes * lanes * line, 4 * lanes) as at:
            code.store(code.constant(0, code.floats), sums + at)
        total, each = given.taps * across, given.slab // lanes  # in squares of lanes × lanes words
        with code.loop(0, total, each) as start:
            with code.loop(start, (start + each).at_most(total)) as square:
                rows, word = sources + square // across * (8 * panel), square % across * lanes
                _turn(code, rows, word, slab + (square - start) * (lanes * line), vectors, ragged)
            starts = given.starts + 16 * (start // each * bands)
            _accumulate(
                code,
                starts + 16 * first_band,
                starts + 16 * last_band,
                slab,
                sums - first * line,
                vectors,
                dot,
            )
        with code.loop(0, (given.tokens - first_token).at_most(panel), lanes) as place:
            tokens = [Token(code, first_token + place + n) for n in range(lanes)]
            with code.loop(first, last, lanes) as output:
                base = sums + (output - first) * line + 4 * place
                turned = transposed([code.load(code.floats, base + n * line) for n in range(lanes)])
                for mask in code.masks(given.outputs - output):
                    outputs = Outputs(code, output, mask, dot is not None)
                    for token, values in zip(tokens, turned, strict=True):
                        outputs.write(token, values)
    return code, ARGUMENTS


def _turn(code: Code, rows: Value, word: Value, into: Value, vectors: int, ragged: bool) -> None:
    """Copy a vector of words from each of a panel's `rows`, so that each word gets a line."""
    lanes, mask = code.lanes, code.first(code.given.words - word) if ragged else None
    with code.loop(0, vectors * lanes, lanes) as place:
        sources = (code.load(I64, rows + 8 * (place + n)) for n in range(lanes))
        for n, values in enumerate(
            transposed([code.load(code.floats, row + 4 * word, mask) for row in sources])
        ):
            code.store(values, into + 4 * place + n * 4 * lanes * vectors)


def _accumulate(
    code: Code, start: Value, stop: Value, slab: Value, sums: Value, vectors: int, dot: str | None
) -> None:
    """Add one slab's part to each row that has any. `start` and `stop` point at (row, entry) numbers."""
    given, kind, line = code.given, code.integers if dot else code.floats, 4 * code.lanes * vectors
    offsets, entry = range(0, line, 4 * code.lanes), Variable(code.load(I64, start + 8))
    with code.loop(code.load(I64, start), code.load(I64, stop)) as number:
        row = code.load(I32, given.rows + 4 * number).to(I64, False)
        address, end = sums + (row >> COUNT_BITS) * line, entry.value + (row & (1 << COUNT_BITS) - 1)
        totals = [Variable(code.load(kind, address + at)) for at in offsets]
        with code.loop(entry.value, end) as index:
            weight = code.load(I32 if dot else F32, given.values + 4 * index).spread(code.lanes)
            inputs = slab + code.load(I8, given.places + index).to(I64, False) * line
            for at, total in zip(offsets, totals, strict=True):
                x = code.load(kind, inputs + at)
                total.value = DOTS[dot](total.value, x, weight) if dot else x.fma(weight, total.value)
        entry.value = end
        for at, total in zip(offsets, totals, strict=True):
            code.store(total.value, address + at)
