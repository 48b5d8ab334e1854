"""`Footprint`: what a solver must know of the file that a decoder will lie in."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from halka.decoders import Decoder
from halka.numerics.blocks import BLOCK_TYPES

Types = dict[str, str]  # matrix -> block type; a matrix that is absent stays in float


@dataclass(frozen=True)
class Footprint:
    """One way to lay a decoder out.

    Attributes:
        shapes: each matrix's, with its padding.
        bytes_of: (matrix, block type or None for float) -> its bytes.
        other_bytes: those of the tensors that are no matrices.
        pad: the widths that are padded to whole blocks of 256.
        leaders: for a matrix that shares a tensor with another, that one. They need one type.
        exact_zeros: matrices whose padding is read, so that it must decode to zero.
        pinned: parameters that the file has as they were, whatever the solver does.
    """

    shapes: Mapping[str, tuple[int, int]]
    bytes_of: Callable[[str, str | None], int]
    other_bytes: int = 0
    pad: tuple[str, ...] = ()
    leaders: Mapping[str, str] = field(default_factory=dict)
    exact_zeros: Collection[str] = ()
    pinned: frozenset[str] = frozenset()

    @classmethod
    def of_module(cls, decoder: Decoder) -> "Footprint":
        """Where the matrices are just as the module holds them."""

        def bytes_of(matrix: str, kind: str | None) -> int:
            rows, columns = decoder.matrices[matrix]
            return rows * (BLOCK_TYPES[kind].row_bytes(columns) if kind else 2 * columns)

        return cls(decoder.matrices, bytes_of)

    def kinds(self, matrix: str) -> list[str]:
        """The block types that it can take."""
        fit = (kind for kind in BLOCK_TYPES.values() if self.shapes[matrix][1] % kind.block == 0)
        return [kind.name for kind in fit if not (kind.lattice and matrix in self.exact_zeros)]

    def takes(self, types: Mapping[str, str]) -> bool:
        return all(kind in self.kinds(name) for name, kind in types.items())

    def total(self, types: Mapping[str, str]) -> int:
        """The bytes of all tensors."""
        return self.other_bytes + sum(self.bytes_of(name, types.get(name)) for name in self.shapes)
