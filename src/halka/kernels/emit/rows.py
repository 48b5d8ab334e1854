"""Rounding activations, to the same codes as `Grid.fake_quantize`."""

import numpy as np

from halka.kernels.emit.code import F32, I8, I32, Code, Value, Variable, vector
from halka.kernels.isa import Isa

_FLOAT = np.finfo(np.float32)
ARGUMENTS = "nan", "x", "gain", "out", "scales", "total", "columns", "pitch", "low", "high", "zero"


def round_rows(isa: Isa, dynamic: bool, gained: bool, to_bytes: bool) -> tuple[Code, tuple[str, ...]]:
    """A task is a row of `columns`; the last is short if `total` ends there. Levels run from `low` to `high`.

    Each row's scale is found and written to `scales` if `dynamic`, and otherwise one is read there. With
    `to_bytes`, rows of `pitch` bytes get level + `zero`; without, the rounded floats. `nan` is set if any is.
    """
    code, width = Code(isa, ARGUMENTS), 4 * isa.lanes
    given, floats = code.given, vector(F32, width)
    low, high = (each.to(F32).spread(width) for each in (given.low, given.high))
    unordered = Variable(code.constant(0, code.floats).compare("!=", 0))

    def quarters(values: Value) -> list[Value]:
        return [values.shuffle(range(start, start + isa.lanes)) for start in range(0, width, isa.lanes)]

    with code.loop(code.begin, code.end) as row:
        start = row * given.columns
        columns = given.columns.at_most(given.total - start)

        def read(column: Value, mask: Value | None) -> Value:
            values = code.load(floats, given.x + 4 * (start + column), mask)
            return values * code.load(floats, given.gain + 4 * column, mask) if gained else values

        if dynamic:
            peaks = Variable(code.constant(0, floats))
            with code.loop(0, columns, width) as column:
                for mask in code.masks(columns - column, width):
                    peaks.value = read(column, mask).intrinsic("fabs").at_least(peaks.value)
            a, b, c, d = (
                each.view(code.integers) for each in quarters(peaks.value)
            )  # they order like floats
            peak = a.at_least(b).at_least(c.at_least(d)).intrinsic("vector.reduce.smax", kind=I32).view(F32)
            scale = (peak.at_most(float(_FLOAT.max) / 2) / given.high.to(F32)).at_least(float(_FLOAT.tiny))
            scale = peak.compare("!=", 0).choose(scale, 1)
            if to_bytes:
                code.store(scale, given.scales + 4 * row)
        else:
            scale = code.load(F32, given.scales)
        with code.loop(0, columns, width) as column:
            for mask in code.masks(columns - column, width):
                steps = read(column, mask) / scale
                for part in quarters(steps):
                    unordered.value |= part.compare("!=", part)
                levels = steps.intrinsic("roundeven").at_least(low).at_most(high)
                if to_bytes:
                    codes = (levels.to(I32) + given.zero.to(I32)).to(I8)
                    code.store(codes, given.out + row * given.pitch + column)
                else:
                    code.store(levels * scale, given.out + 4 * (start + column), mask)
    with code.when(unordered.value.intrinsic("vector.reduce.or", kind=unordered.value.type.element)):
        code.store(code.constant(1), code.block)
    return code, ARGUMENTS
