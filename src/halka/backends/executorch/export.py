"""Exporting a model: trace, lower, write, and run the file before letting it stand."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka.backends.backend import ExportInfo, Extent
from halka.backends.executorch import library
from halka.backends.executorch.interface import Interface, bounded
from halka.backends.executorch.lower import DELEGATE, lower, trace
from halka.backends.executorch.program import NAME, Program
from halka.backends.executorch.support import check_model, compromises
from halka.backends.tracing import explained_all, in_float32, probe_example, without_locals
from halka.backends.verify import verify
from halka.calibration import Forward
from halka.errors import ExportError, reason
from halka.files import staged_file
from halka.graph import Shapes, accepts, resize, size_of, tensors_of
from halka.graph.axes import Member
from halka.graph.calls import Inputs
from halka.graph.guards import Guards
from halka.layers import convolve_in_float, make_plain, working_copy
from halka.layers.experts import Experts


def export_pte(
    model: nn.Module, path: Path, example: Any, extent: Extent, forward: Forward | None = None
) -> ExportInfo:
    library.check()
    check_model(model := convolve_in_float(working_copy(model, temporary=True)))
    model = in_float32(make_plain(model))
    mixtures = [module for module in model.modules() if isinstance(module, Experts)]
    for experts in mixtures:
        experts.every_token = True
    probed, notes = probe_example(model, example, forward)
    notes += ["Every expert runs on every token, since the delegate plans for fixed shapes."] * bool(mixtures)
    wanted, most, interface = bounded(model, probed, extent)

    failures: list[Exception] = []
    with staged_file(path) as scratch:
        for shapes in _fallbacks(wanted):
            try:
                error, operators, written = _attempt(model, shapes, most, interface, scratch)
                break
            except OSError:
                raise
            except Exception as failure:
                failures.append(without_locals(failure))
        else:
            raise explained_all(failures, NAME) from failures[0]
    why = f"{NAME} could not keep it free ({reason(failures[0])})." if failures else "tracing fixed it."
    for name, dim in (axis.members[0] for axis in wanted.axes):
        if dim not in (given := written.inputs[name]).free:
            notes.append(f"The file takes only {given.most[dim]} in dimension {dim} of '{name}': {why}")
    notes += _surprises(example, written)
    return ExportInfo([path], error, [*notes, *compromises(model), *_outside(operators)], operators)


def _fallbacks(shapes: Shapes) -> list[Shapes]:
    """Some of the delegate's operators allow one free axis, and a free length is worth more than a batch."""
    whole, *fewer = shapes.fallbacks()
    return [whole, *([shapes.only(shapes.axes[1:])] if len(shapes.axes) > 1 else []), *fewer]


def _attempt(
    model: nn.Module, shapes: Shapes, most: Mapping[Member, int], interface: Interface, path: Path
) -> tuple[float, dict[str, int], Interface]:
    traced = trace(model, shapes, most)
    program, operators = lower(traced, interface)
    guards = Guards(traced)
    path.write_bytes(program)
    del traced, program
    opened = Program(path)
    calls = [x for x in _trials(shapes, opened.interface) if opened.takes(x) and accepts(model, x)]
    calls += guards.trials(model, shapes, opened.takes)
    if not calls:
        raise ExportError("Tracing narrowed the sizes to none that the model takes.")
    with library.captured_log() as first_line:
        try:
            return verify(NAME, opened, model, calls), operators, opened.interface
        except ExportError as error:
            raise ExportError(f"{error} {first_line()}".strip()) from error


def _trials(shapes: Shapes, interface: Interface) -> Iterator[Inputs]:
    """The usual calls, and each axis at its bound."""
    yield from shapes.trials()
    for axis in shapes.axes:
        name, dim = axis.members[0]
        if (most := interface.inputs[name].most[dim]) != size_of(shapes.example, axis):
            yield resize(shapes.example, axis.members, most)
        if most > 3:
            yield resize(shapes.example, axis.members, min(most, size_of(shapes.example, axis) + 2) - 1)


def _surprises(example: Any, interface: Interface) -> list[str]:
    """Where the file would misread or refuse the example as it was given."""
    given, names = tensors_of(example), list(interface.inputs)
    keys = [key for key in given if key in names]
    notes = {
        f"The file takes its inputs in the order of forward's arguments: {', '.join(names)}.": keys
        != [name for name in names if name in keys],
        "The file takes and gives float32, whatever the example's precision.": any(
            x.dtype in (torch.float16, torch.bfloat16) for x in given.values()
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _outside(operators: dict[str, int]) -> list[str]:
    listed = ", ".join(f"{name} ({count})" for name, count in operators.items() if name != DELEGATE)
    return [f"Outside the XNNPACK delegate, on ExecuTorch's own kernels: {listed}."] * bool(listed)
