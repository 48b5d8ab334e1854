"""One weight as the kernels can take it. Each layout is packed when a call first needs it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from halka.kernels import layouts
from halka.kernels.compiler import lock
from halka.kernels.decoded import Decoded, Levels
from halka.kernels.isa import Isa
from halka.kernels.layouts import RUN, Encoding, Packed
from halka.numerics import CompressedTensor
from halka.spec.target import SAFE_INT8_LIMIT

_SLABS = 96, 128, 192, 256
_WORDS_IN_A_ROW = 12  # of a slab. With fewer, loading and storing the row's sums is much of the work


class Matrix:
    """It keeps what it has packed, and takes the weight again to pack more.

    Attributes:
        encoding: for the dense float kernels, if they can decode this weight.
        integer: whether its weights are bytes with one scale for each row. `wide` if some are beyond ±64.
        entries: the words that are not zero, as floats (False) and as integers (True).
    """

    def __init__(self, weight: Decoded, isa: Isa) -> None:
        shape, found, codes = weight.parts.shape, weight.levels, weight.integers
        self.isa, self.rows, self.inputs, self.taps = isa, *shape[:2], math.prod(shape[2:])
        self._packed: dict[str, Packed] = {}
        self.encoding, self.integer, self.wide = self._encoding(weight), codes is not None, False
        self.entries = {False: int((weight.values if codes is None else codes).count_nonzero())}
        self.zeros = torch.zeros(self.rows, dtype=torch.float32)
        self.rescaling = Packed()
        if codes is not None and found is not None and found.scale is not None:
            self.wide = max(-int(codes.min()), int(codes.max())) > SAFE_INT8_LIMIT
            self.entries[True] = int(layouts.words_of(codes).count_nonzero())
            scales = found.scale.float().expand(self.rows, 1).clone()
            self.rescaling = Packed(scales=scales, sums=codes.sum((1, 2), dtype=torch.int32))

    def words(self, integer: bool) -> int:
        """For each tap."""
        return -(-self.inputs // 4) if integer else self.inputs

    def slab(self, integer: bool) -> int:
        density = self.entries[integer] / (self.rows * self.taps * self.words(integer))
        return next((size for size in _SLABS if size * density >= _WORDS_IN_A_ROW), _SLABS[-1])

    def sparse(self, weight: Decoded, integer: bool) -> Packed:
        def pack() -> Packed:
            words = _words(weight) if integer else weight.by_tap(weight.values)
            return layouts.sparse_rows(words, self.slab(integer), self.isa)

        return self._once(f"sparse {integer}", pack)

    def dense(self, weight: Decoded, integer: bool) -> Packed:
        def pack() -> Packed:
            if integer:
                return layouts.integer_tiles(_words(weight), self.isa)
            found, encoding = weight.levels, self.encoding
            assert encoding is not None
            found = Levels(weight.values) if found is None or encoding.codes == "masked" else found
            parameters = [x.expand(self.rows, -1) for x in found.parameters()]
            levels = weight.by_tap(found.levels).flatten(1)
            return layouts.float_tiles(
                levels, encoding, parameters, found.group or 2**31, found.lookup, self.isa
            )

        return self._once(f"dense {integer}", pack)

    def _once(self, name: str, pack: Callable[[], Packed]) -> Packed:
        with lock:
            if name not in self._packed:
                self._packed[name] = pack()
        return self._packed[name]

    def _encoding(self, weight: Decoded) -> Encoding | None:
        """A group must be whole runs, and the kernels take a convolution's columns in another order."""
        matrix, found = weight.matrix, weight.levels
        pruned = isinstance(matrix, CompressedTensor) and matrix.mask is not None
        if (
            found is None
            or (pruned and found.scale is None)
            or (found.group and (found.group % RUN or self.taps > 1))
        ):
            return Encoding("masked") if pruned else None
        if found.scale is None:
            return Encoding("fp16" if found.levels.dtype == torch.float16 else "bf16")
        given = found.parameters()
        narrow = len(given) > 1 and int(found.levels.min()) >= 0 and int(found.levels.max()) < 16
        return Encoding(
            "lookup"
            if found.lookup is not None
            else "fp16"
            if found.levels.is_floating_point()
            else "nibbles"
            if narrow
            else "bytes",
            True,
            "zero" if found.zero is not None else "offset" if found.offset is not None else None,
            bool(found.group) and all(torch.equal(x.half().float(), x) for x in given),
        )


def _words(weight: Decoded) -> Tensor:
    assert weight.integers is not None
    return layouts.words_of(weight.integers)
