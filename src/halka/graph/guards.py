"""The sizes at which a traced graph may not be its model.

A tracer follows one path through `forward`, and notes what it assumed of the sizes on the way: that one is
even, say. No runtime checks those guards, so the graph has to be tried where they fail.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from halka.graph.axes import Axis, Shapes, accepts, resize, size_of
from halka.graph.calls import Inputs, tensors_of

LARGEST_TRIED = 8193
_EVERY_SIZE_TO, _LARGEST_SIDE = 1025, 4096
_MOST_SIZES = 16  # for an axis
_SMALL = range(64, 128)
# Python computes sizes in float64, and an exported file in float32.
_IN_FLOAT32 = {
    "float": np.float32,
    "torch": SimpleNamespace(**vars(torch) | {"sym_float": np.float32}),
    "math": SimpleNamespace(**vars(math) | {"trunc": int}),
}

Test = Callable[[dict[str, int]], bool]  # whether the graph holds, given each symbol's size


class _Guard:
    def __init__(self, expression: Any, kind: Callable[[Any], Test]) -> None:
        self._expression, self._kind = expression, kind
        self.symbols = set(map(str, expression.free_symbols))

    @cached_property
    def _test(self) -> Test:
        return self._kind(_compiled(self._expression))

    def fails(self, hints: dict[str, int], symbols: set[str], size: int) -> bool:
        """Where `symbols` have that size, and the others their `hints`."""
        try:
            return not self._test(hints | dict.fromkeys(symbols, size))
        except (ArithmeticError, ValueError):  # no tensor has such a size
            return False

    def failing(self, hints: dict[str, int], symbols: set[str], near: int) -> list[int]:
        """The nearest size on each side at which it fails."""
        named = (int(x) + step for x in self._expression.atoms(sympy.Integer) for step in (-1, 0, 1))
        sizes = sorted({*range(2, _EVERY_SIZE_TO + 1), *(x for x in named if 1 < x <= LARGEST_TRIED)})
        sides = [x for x in reversed(sizes) if x < near], [x for x in sizes if x > near]
        fails = partial(self.fails, hints, symbols)
        return [found for side in sides if (found := next(filter(fails, side), None))]


class Guards:
    def __init__(self, program: ExportedProgram) -> None:
        users = program.graph_signature.user_inputs
        self._shapes = [
            x.meta["val"].shape for x in program.graph.find_nodes(op="placeholder") if x.name in users
        ]
        symbolic: list[Any] = [
            size.node for shape in self._shapes for size in shape if isinstance(size, torch.SymInt)
        ]
        self._hints = {str(node._expr): int(node.hint) for node in symbolic if node._expr.is_Symbol}
        conditions = []
        for environment in [node.shape_env for node in symbolic[:1]]:
            asserts = [each for listed in environment.deferred_runtime_asserts.values() for each in listed]
            conditions = [each.expr for each in (*environment.guards, *asserts)]
        values = (node.meta.get("val") for node in program.graph.nodes)
        sizes = (size for value in values for size in getattr(value, "shape", [value]))
        computed = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
        guards = [_Guard(x, _holds) for x in dict.fromkeys(conditions)]
        guards += [_Guard(x, _same_in_float32) for x in dict.fromkeys(computed) if "Float" in sympy.srepr(x)]
        self._guards = [guard for guard in guards if guard.symbols <= self._hints.keys()]

    def trials(
        self, model: nn.Module, shapes: Shapes, allowed: Callable[[Inputs], bool] = bool
    ) -> Iterator[Inputs]:
        """`allowed` calls that `model` takes, where a guard fails or a size is 1, which no guard sees."""
        dims = dict(zip(tensors_of(shapes.example), self._shapes, strict=True))

        def symbols_of(axis: Axis) -> set[str]:
            sizes = (dims[name][dim] for name, dim in axis.members)
            return {str(size.node._expr) for size in sizes if isinstance(size, torch.SymInt)}

        def takes(inputs: Inputs) -> bool:
            return allowed(inputs) and accepts(model, inputs)

        for number, axis in enumerate(shapes.axes):
            base, hints, symbols = shapes.example, self._hints, symbols_of(axis)
            for other in shapes.axes:  # are small meanwhile, or a large image would take minutes
                if size_of(base, other) > _SMALL.stop and (own := symbols_of(other)) and not own & symbols:
                    small = next((x for x in _SMALL if self._hold(hints, own, x)), None)
                    if small and takes(smaller := resize(base, other.members, small)):
                        base, hints = smaller, hints | dict.fromkeys(own, small)
            doubtful = dict.fromkeys([1] * bool(number and symbols))
            for guard in (guard for guard in self._guards if guard.symbols & symbols):
                doubtful |= dict.fromkeys(guard.failing(hints, symbols, size_of(base, axis)))
            calls = (resize(base, axis.members, size) for size in list(doubtful)[:_MOST_SIZES])
            yield from filter(takes, calls)

    def _hold(self, hints: dict[str, int], symbols: set[str], size: int) -> bool:
        return not any(guard.fails(hints, symbols, size) for guard in self._guards if guard.symbols & symbols)


def sizes_together(sizes: Sequence[Any]) -> set[tuple[int, ...]]:
    """The values that expressions of at most one symbol have, over all usual sizes of it."""
    symbols = list(map(str, sympy.Tuple(*sizes).free_symbols))
    codes, found = list(map(_compiled, sizes)), set()
    for size in range(1, 1 + (_LARGEST_SIDE if symbols else 1)):
        with suppress(ArithmeticError, ValueError):  # no tensor has such a size
            found.add(tuple(int(eval(code, SYMPY_INTERP, dict.fromkeys(symbols, size))) for code in codes))
    return {values for values in found if min(values) > 0}


def _compiled(expression: Any) -> Any:
    return compile(PythonPrinter().doprint(expression), "<size>", "eval")


def _holds(code: Any) -> Test:
    return lambda sizes: eval(code, SYMPY_INTERP, sizes)


def _same_in_float32(code: Any) -> Test:
    narrow = SYMPY_INTERP | _IN_FLOAT32
    return lambda sizes: eval(code, SYMPY_INTERP, sizes) == eval(code, narrow, sizes)
