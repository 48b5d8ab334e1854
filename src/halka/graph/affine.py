"""Constant factors and offsets for each of a convolution's outputs, as a frozen BatchNorm has.

Detectors' backbones spell that norm out, with arithmetic on its buffers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from halka.graph.rules import operator_name, stored_tensor

_ARITHMETIC = ("add", "sub", "mul", "div")
_ON_CONSTANTS = (*_ARITHMETIC, "reshape", "view", "unsqueeze", "sqrt", "rsqrt", "reciprocal", "neg", "to")


class Affine(NamedTuple):
    """y × gain + offset, both [channels], which `steps` compute in turn with the help of `constants`."""

    gain: Tensor
    offset: Tensor
    steps: list[fx.Node]
    constants: list[fx.Node]


def affine_after(node: fx.Node, conv: Any, root: nn.Module) -> Affine | None:
    """The arithmetic that alone reads the output of `conv` at `node`, if it can fold into that."""
    weight = conv.weight
    gain = torch.ones(len(weight), device=weight.device)
    found = Affine(gain, torch.zeros_like(gain), [], [])
    values: dict[fx.Node, Tensor] = {}
    while len(node.users) == 1 and node.meta["rank"] == weight.ndim:
        step = next(iter(node.users))
        if (name := operator_name(step)) not in _ARITHMETIC or len(step.args) != 2 or step.kwargs:
            break
        swapped = step.args[0] is not node
        if swapped and (name in ("sub", "div") or _writes(step)):
            break
        other = step.args[0 if swapped else 1]
        value = _constant(other, root, values) if isinstance(other, fx.Node) else None
        if value is None or value.dtype != weight.dtype or not _by_channel(value, weight):
            break
        by = value.detach().float().flatten()
        if name in ("add", "sub"):
            found = found._replace(offset=found.offset + (by if name == "add" else -by))
        else:
            by = by if name == "mul" else 1 / by
            found = found._replace(gain=found.gain * by, offset=found.offset * by)
        found.steps.append(node := step)
    # A constant that something else writes to, if only through a view, is none.
    own = {*values, *found.steps}
    if not found.steps or any(x.op != "get_attr" and not own.issuperset(x.users) for x in values):
        return None
    return found._replace(constants=sorted(values))


def _writes(node: Any) -> bool:
    return bool(node.target._schema.is_mutable)


def _by_channel(value: Tensor, weight: Tensor) -> bool:
    shape = (*[1] * (weight.ndim - value.ndim), *value.shape)
    return shape in ((1, len(weight), *[1] * (weight.ndim - 2)), (1,) * weight.ndim)


def _constant(node: fx.Node, root: nn.Module, values: dict[fx.Node, Tensor]) -> Tensor | None:
    """Its value, if that follows from the model's own tensors. `values` then gets those on the way."""
    found, pending = {node}, [node]
    while pending:
        each = pending.pop()
        if each.op != "get_attr" and (operator_name(each) not in _ON_CONSTANTS or _writes(each)):
            return None
        pending += set(each.all_input_nodes) - found
        found.update(each.all_input_nodes)
    for each in sorted(found - values.keys()):
        if each.op == "get_attr":
            values[each] = stored_tensor(root, each)
        else:
            args, kwargs = fx.node.map_arg((each.args, each.kwargs), values.__getitem__)
            values[each] = each.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]
