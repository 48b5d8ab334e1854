"""Which kernel is fastest for a weight and a number of tokens, and how its work is split.

The costs are rough cycles on one core. They need only be right about where two paths cross.
"""

from typing import NamedTuple

from halka.kernels.layouts import BAND, MOST_ROWS
from halka.kernels.matrix import Matrix

_DOT = {"vnni": 0.5, "sdot": 0.4, "pairs": 1.1, "split pairs": 2.4}  # for one vector
_FMA, _DECODING = (
    0.55,
    {"nibbles": 0.65, "bytes": 0.6, "lookup": 3.5, "fp16": 1.0, "bf16": 1.0, "masked": 1.8},
)
_WORTH_A_THREAD = 12_000
_PANEL, _MOST_BANDS = 64, 12  # tokens, and bands whose sums for those stay in the second cache
_MOST_DIRECT, _BLOCK_BYTES, _FEWEST_IN_A_BLOCK = 4, 1 << 19, 96


class Path(NamedTuple):
    cycles: float
    sparse: bool
    writer: str
    variant: tuple[object, ...]
    tasks: int
    arguments: dict[str, int]


def threads_for(cycles: float, threads: int) -> int:
    return max(1, min(threads, int(cycles // _WORTH_A_THREAD)))


def paths(matrix: Matrix, tokens: int, integer: bool, tabled: bool, threads: int) -> list[Path]:
    """Those that can compute it, the fastest first."""
    found = [_dense(matrix, tokens, integer, tabled, threads)] if integer or matrix.encoding else []
    words = matrix.rows * matrix.taps * matrix.words(integer)
    # A sparse layout with few zeros would be a float copy.
    if matrix.rows < MOST_ROWS and matrix.entries[integer] < 0.8 * words:
        found += [_sparse(matrix, tokens, integer, tabled, threads)]
    return sorted(found, key=lambda path: path.cycles)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _dense(matrix: Matrix, tokens: int, integer: bool, tabled: bool, threads: int) -> Path:
    isa, encoding, dot = matrix.isa, matrix.encoding, matrix.isa.exact_dot(matrix.wide)
    tiles, across, columns = (
        _ceil(matrix.rows, isa.tile),
        isa.tile // isa.lanes,
        matrix.taps * matrix.words(integer),
    )
    vectors = tiles * across * columns
    decoding = 0 if integer or encoding is None else _DECODING[encoding.codes]
    if not integer and not tabled and tokens <= _MOST_DIRECT:
        return Path(
            vectors * (decoding + tokens * _FMA), False, "dense.direct_product", (encoding, tokens), tiles, {}
        )
    spare = {"pairs": 6, "split pairs": 8}.get(dot, 2) if integer else 2
    tallest = min(6, (isa.registers - across - spare) // across)
    height = min(tallest, tokens) if integer else tallest
    # A block's inputs stay in the second cache while the tiles pass.
    blocks = _ceil(tokens, max(_FEWEST_IN_A_BLOCK, _BLOCK_BYTES // (4 * matrix.words(integer))))
    while blocks * tiles % threads and blocks * tiles < 8 * threads and tokens > 2 * height * blocks:
        blocks += 1
    block = height * _ceil(tokens, height * blocks)
    blocks, each = _ceil(tokens, block), _DOT[dot] if integer else _FMA
    cycles = vectors * (blocks * (1.5 if integer else decoding + 1) + height * _ceil(tokens, height) * each)
    writer, first = ("dense.integer_product", dot) if integer else ("dense.float_product", encoding)
    return Path(cycles, False, writer, (first, height, tabled), blocks * tiles, {"block": block})


def _sparse(matrix: Matrix, tokens: int, integer: bool, tabled: bool, threads: int) -> Path:
    isa, entries, words = matrix.isa, matrix.entries[integer], matrix.words(integer)
    dot = isa.exact_dot(matrix.wide) if integer else None
    columns, bands = matrix.taps * _ceil(words, isa.lanes) * isa.lanes, _ceil(matrix.rows, BAND)
    visits = min(entries, matrix.rows * _ceil(columns, matrix.slab(integer)))

    def plan(vectors: int, span: int) -> tuple[float, int, int, int]:
        panels, groups = _ceil(tokens, vectors * isa.lanes), _ceil(bands, span)
        products = entries * max(2.7, 1 + vectors * (max(_DOT[dot], 0.55) if dot else 0.55)) + visits * (
            6 + 1.5 * vectors
        )
        task = (products + 5 * vectors * matrix.rows) * span / bands + 3 * vectors * columns
        return task * _ceil(panels * groups, threads) * threads, vectors, span, panels * groups

    sizes = range(1, min(_PANEL // isa.lanes, _ceil(tokens, isa.lanes)) + 1)
    cycles, vectors, span, tasks = min(
        plan(v, s) for v in sizes for s in range(1, min(bands, _MOST_BANDS) + 1)
    )
    ragged = not integer and words % isa.lanes != 0
    return Path(cycles, True, "sparse.sparse_product", (dot, vectors, tabled, ragged), tasks, {"span": span})
