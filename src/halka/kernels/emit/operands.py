"""What both products share: finding a token's inputs, and finishing its outputs.

A token is a row of a linear layer's input, or an output pixel of a convolution. Its inputs are `taps` rows
of `x`, each of `words` 32-bit words: floats, or four codes. For a convolution, `table` [pixels, taps] has the
rows' numbers within an image of `sources` rows, and -1 where the row is `padding`.
"""

from halka.kernels.emit.code import F32, I32, I64, Code, Value

ARGUMENTS = (
    *("x", "pitch", "words", "tokens", "out", "outputs", "bias"),
    *("taps", "table", "pixels", "sources", "padding"),
    *("input_scales", "scale_step", "zero", "scales", "sums"),  # of integer products
)


class Token:
    """Beyond the last token it is the last again, so a short tile needs no code of its own."""

    def __init__(self, code: Code, number: Value, tabled: bool = False) -> None:
        given = code.given
        self.code, self.number, self._tabled = code, number.at_most(given.tokens - 1), tabled
        if tabled:
            self._first = self.number // given.pixels * given.sources
            self._table = given.table + 4 * (self.number % given.pixels) * given.taps

    def inputs(self, tap: Value) -> Value:
        given = self.code.given
        if not self._tabled:
            return given.x + self.number * given.pitch
        row = self.code.load(I32, self._table + 4 * tap).to(I64)
        return row.compare(">=", 0).choose(given.x + (self._first + row) * given.pitch, given.padding)


class Outputs:
    """One vector of outputs, from number `first` on. `mask` has those that exist, unless all do."""

    def __init__(self, code: Code, first: Value, mask: Value | None, integer: bool) -> None:
        given = code.given
        self._code, self._first, self._mask, self._integer = code, first, mask, integer
        self._bias = code.load(code.floats, given.bias + 4 * first, mask)
        if integer:
            self._scales = code.load(code.floats, given.scales + 4 * first, mask)
            self._excess = code.load(code.integers, given.sums + 4 * first, mask) * given.zero.to(I32)

    def write(self, token: Token, sums: Value) -> None:
        code, given = self._code, self._code.given
        if self._integer:
            scale = code.load(F32, given.input_scales + token.number * given.scale_step)
            values = ((sums.view(code.integers) - self._excess).to(F32) * self._scales).fma(scale, self._bias)
        else:
            values = sums + self._bias
        code.store(values, given.out + 4 * (token.number * given.outputs + self._first), self._mask)
