"""Transposing matrices of floats, which moves an image's channels to the last axis or back."""

from halka.kernels.emit.code import Code, transposed
from halka.kernels.isa import Isa

ARGUMENTS = "x", "out", "rows", "columns"


def turn(isa: Isa) -> tuple[Code, tuple[str, ...]]:
    """x: [images, rows, columns], with at least a vector of each. A task is a vector of one image's rows.

    The last square on each side overlaps the one before it, and writes the same values again.
    """
    code = Code(isa, ARGUMENTS)
    given, lanes = code.given, isa.lanes
    strips = (given.rows + lanes - 1) // lanes
    with code.loop(code.begin, code.end) as task:
        image, row = (
            task // strips * given.rows * given.columns,
            (task % strips * lanes).at_most(given.rows - lanes),
        )
        with code.loop(0, given.columns, lanes) as start:
            column = start.at_most(given.columns - lanes)
            source, place = image + row * given.columns + column, image + column * given.rows + row
            square = [
                code.load(code.floats, given.x + 4 * (source + n * given.columns)) for n in range(lanes)
            ]
            for n, values in enumerate(transposed(square)):
                code.store(values, given.out + 4 * (place + n * given.rows))
    return code, ARGUMENTS
