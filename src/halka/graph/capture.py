"""Capturing a model with `torch.export`."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from halka.graph.calls import Inputs, call, tensors_of, with_tensors

PREFIX = "model."  # of every parameter's and module's path in a captured program
Spelling = type[torch.overrides.TorchFunctionMode]  # traces some of PyTorch's functions as others


class _Flat(nn.Module):
    """The model as a function of its input tensors alone."""

    def __init__(
        self, model: nn.Module, inputs: Inputs, finish: Callable[[Any], Any], spellings: Sequence[Spelling]
    ) -> None:
        super().__init__()
        self.model, self.spellings = model, spellings
        names = list(tensors_of(inputs))
        self.run = lambda tensors: finish(
            call(model, with_tensors(inputs, dict(zip(names, tensors, strict=True))))
        )

    def forward(self, tensors: tuple[Tensor, ...]) -> Any:  # PyTorch 2.9 cannot guard the sizes of *args
        with _symbolic_len(self.model), ExitStack() as stack:
            for spelling in self.spellings:
                stack.enter_context(spelling())
            return self.run(tensors)


@contextmanager
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """Make `len(x)` in a user's `forward` mean `x.shape[0]`. Python's own would fix the batch size."""
    spaces = (getattr(type(module).forward, "__globals__", {}) for module in model.modules())
    patched = [x for x in spaces if "len" not in x and not x.get("__name__", "torch.").startswith("torch.")]
    for space in patched:
        space["len"] = lambda x: x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)
    try:
        yield
    finally:
        for space in patched:
            space.pop("len", None)


@contextmanager
def quietly() -> Iterator[None]:
    """Keep the tracer's warnings, logs and graph dumps off the screen. Its failures are still raised."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def traceable(
    model: nn.Module,
    inputs: Inputs,
    free: Mapping[str, Sequence[int]],
    finish: Callable[[Any], Any] = lambda output: output,
    most: Mapping[tuple[str, int], int] | None = None,
    spellings: Sequence[Spelling] = (),
) -> tuple[nn.Module, tuple[Any, ...], tuple[Any, ...]]:
    """A module that takes `tensors_of(inputs)` and returns `finish(output)`; its arguments; their shapes.

    `free` names the dimensions to keep symbolic; the tracer may still fix some of them. `most` bounds them.
    """
    # Copies, because the tracer takes one tensor passed twice for one input.
    tensors = {
        name: x.detach().clone(memory_format=torch.contiguous_format)
        for name, x in tensors_of(inputs).items()
    }
    shapes = tuple(
        {dim: Dim.AUTO(max=most[name, dim]) if most else Dim.AUTO for dim in free.get(name, ())}
        for name in tensors
    )
    return _Flat(model, inputs, finish, spellings).eval(), (tuple(tensors.values()),), (shapes,)


def capture(model: nn.Module, inputs: Inputs, free: Mapping[str, Sequence[int]]) -> ExportedProgram:
    """Trace one call."""
    module, args, shapes = traceable(model, inputs, free)
    with quietly(), torch.no_grad():
        return torch.export.export(module, args, dynamic_shapes=shapes, strict=False)


def size_limits(program: ExportedProgram) -> list[list[tuple[int, int | None]]]:
    """For each input and each of its dimensions, the least and most sizes that the program holds for."""
    users = set(program.graph_signature.user_inputs)
    return [
        [_limits(size, program) for size in node.meta["val"].shape]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in users
    ]


def _limits(size: int | torch.SymInt, program: ExportedProgram) -> tuple[int, int | None]:
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size), int(size)
    bounds = program.range_constraints.get(size.node.expr)
    if bounds is None:
        return 0, None
    # The tracer assumes sizes of 2 or more without the graph depending on it.
    return int(bounds.lower) if bounds.lower > 2 else 0, int(
        bounds.upper
    ) if bounds.upper.is_Integer else None
