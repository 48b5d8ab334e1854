"""Trying an edit on a copy of the model."""

from typing import Any

from torch import nn

from halka.errors import brief
from halka.graph import call, same_outputs
from halka.graph.calls import Inputs
from halka.layers import Edit, apply_edit, working_copy


def edited(model: nn.Module, edit: Edit) -> nn.Module:
    copy = working_copy(model)
    apply_edit(copy, edit)
    return copy


def failure_with(
    model: nn.Module, edit: Edit, example: Inputs, expected: Any = None, values: bool = False
) -> str | None:
    """What the edited model does wrong, if its outputs lack the `expected` shapes, or also their `values`."""
    expected = call(model, example) if expected is None else expected
    try:
        same = same_outputs(call(edited(model, edit), example), expected, values)
    except Exception as error:
        return f"fails ({brief(error)})"
    return None if same else "has other outputs"
