"""The sizes at which a traced graph may not be its model.

A tracer follows one path through `forward`, and notes what it assumed of the sizes on the way: that one is
even, say. No runtime checks those guards, so the graph has to be tried where they fail.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from halka.graph.axes import Shapes, accepts, resize, size_of
from halka.graph.calls import Inputs, tensors_of

LARGEST_TRIED = 8193
_EVERY_SIZE_TO, _LARGEST_SIDE = 1025, 4096
_MOST_SIZES = 16  # for an axis
# Python computes sizes in float64, and an exported file in float32.
_IN_FLOAT32 = {
    "float": np.float32,
    "torch": SimpleNamespace(**vars(torch) | {"sym_float": np.float32}),
    "math": SimpleNamespace(**vars(math) | {"trunc": int}),
}

Test = Callable[[dict[str, int]], bool]  # whether the graph holds, given each symbol's size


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
        self._tests = [(x, _holds) for x in dict.fromkeys(conditions)]
        self._tests += [(x, _same_in_float32) for x in dict.fromkeys(computed) if "Float" in sympy.srepr(x)]

    def trials(
        self, model: nn.Module, shapes: Shapes, allowed: Callable[[Inputs], bool] = bool
    ) -> Iterator[Inputs]:
        """`allowed` calls that `model` takes, where a guard fails or a size is 1, which no guard sees."""
        dims = dict(zip(tensors_of(shapes.example), self._shapes, strict=True))
        for number, axis in enumerate(shapes.axes):
            sizes = (dims[name][dim] for name, dim in axis.members)
            symbols = {str(size.node._expr) for size in sizes if isinstance(size, torch.SymInt)}
            doubtful = dict.fromkeys([1] * bool(number and symbols))
            for expression, kind in self._tests:
                used = set(map(str, expression.free_symbols))
                if used & symbols and used <= self._hints.keys():
                    doubtful |= dict.fromkeys(
                        self._failing(expression, kind, symbols, size_of(shapes.example, axis))
                    )
            calls = (resize(shapes.example, axis.members, size) for size in list(doubtful)[:_MOST_SIZES])
            yield from (inputs for inputs in calls if allowed(inputs) and accepts(model, inputs))

    def _failing(
        self, expression: Any, kind: Callable[[Any], Test], symbols: set[str], near: int
    ) -> list[int]:
        """The nearest size on each side at which it fails."""
        test = kind(_compiled(expression))
        named = (int(x) + step for x in expression.atoms(sympy.Integer) for step in (-1, 0, 1))
        sizes = sorted({*range(2, _EVERY_SIZE_TO + 1), *(x for x in named if 1 < x <= LARGEST_TRIED)})

        def fails(size: int) -> bool:
            try:
                return not test(self._hints | dict.fromkeys(symbols, size))
            except (ArithmeticError, ValueError):  # no tensor has such a size
                return False

        sides = [x for x in reversed(sizes) if x < near], [x for x in sizes if x > near]
        return [found for side in sides if (found := next(filter(fails, side), None))]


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
