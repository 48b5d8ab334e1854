"""The machine's peaks, from loops that do nothing else."""

import torch
from place import THREADS

from halka.kernels import chosen
from halka.kernels.compiler import compiled
from halka.kernels.emit.code import Code, Variable
from halka.kernels.emit.instructions import DOTS

_NAMES, _CHAINS, _STEPS = ("x", "length"), 10, 200_000


def arithmetic(integer: bool):
    """A call that multiplies in registers, and how many products it does."""
    isa, data = chosen(), torch.zeros(1024)
    code = Code(isa, _NAMES)
    kind = code.integers if integer else code.floats
    sums, x = (
        [Variable(code.load(kind, code.given.x + 64 * n)) for n in range(_CHAINS)],
        code.load(kind, code.given.x),
    )
    with code.loop(0, _STEPS) as step:
        for n, total in enumerate(sums):
            weights = code.load(
                kind, code.given.x + (step & 1) * 1024 + 64 * n
            )  # or the product would be hoisted
            total.value = DOTS[isa.dot](total.value, x, weights) if integer else x.fma(weights, total.value)
    for n, total in enumerate(sums):
        code.store(total.value, code.given.x + 2048 + 64 * n)
    run = compiled(code.finish(), _NAMES, isa).bind(THREADS, THREADS, "x")
    return lambda: run(data.data_ptr()), THREADS * _STEPS * _CHAINS * isa.lanes * (4 if integer else 1)


def reading(size: int):
    """A call that only reads so many bytes."""
    isa, data, line = chosen(), torch.ones(size // 4 + 256, dtype=torch.int32), 4 * chosen().lanes
    code = Code(isa, _NAMES)
    sums, length = [Variable(code.constant(0, code.integers)) for _ in range(4)], code.given.length
    with code.loop(code.begin * length, code.end * length, 4 * line) as at:
        for n, total in enumerate(sums):
            total.value += code.load(code.integers, code.given.x + at + n * line)
    code.store(sums[0].value + sums[1].value + sums[2].value + sums[3].value, code.given.x)
    run = compiled(code.finish(), _NAMES, isa).bind(
        THREADS, THREADS, "x", length=size // THREADS // 256 * 256
    )
    return lambda: run(data.data_ptr()), size
