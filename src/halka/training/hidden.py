"""Pairing a student's hidden states with its teacher's, and recording them."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import Batch
from halka.errors import ModelError
from halka.graph import named_outputs
from halka.layers import stores_of, weight_names

_LARGEST_ERROR = 0.9  # of a state that still counts as a version of the teacher's
_COMPARED_VALUES = 2**14


def recorded(
    model: nn.Module, batch: Batch, paths: Iterable[str], keep: Callable[[Tensor], Any] = Tensor.clone
) -> tuple[Any, dict[str, Any]]:
    """The model's output, and what `keep` makes of the first output of each of these modules."""
    states: dict[str, Any] = {}

    def record(path: str, module: nn.Module, args: Any, output: Any) -> None:
        state = next(iter(named_outputs(output).values()), None)
        if state is not None and state.is_floating_point() and state.ndim > 1 and path not in states:
            states[path] = keep(state)  # at once, since what follows may write to it

    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(model.get_submodule(path).register_forward_hook(partial(record, path)))
        return batch.run(model), states


def _blocks(model: nn.Module) -> list[str]:
    """The items of lists that hold several layers each, and no further such items."""
    found = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        for name, child in module.named_children()
        if len(_layers(child)) > 1
    ]
    return [path for path in found if not any(other.startswith(f"{path}.") for other in found)]


def _layers(model: nn.Module) -> list[str]:
    return [path for path, module in model.named_modules() if weight_names(module) or stores_of(module)]


@torch.no_grad()
def pair_states(student: nn.Module, teacher: nn.Module, batch: Batch, taught: Batch) -> dict[str, str]:
    """For each of the student's blocks, or else its layers, the teacher's module that answers most like it.

    Names alone would not do: blocks are renumbered when some are dropped, and BatchNorm gets folded.
    """

    def sketch(state: Tensor) -> tuple[torch.Size, Tensor]:
        return state.shape, state.flatten()[:: 1 + 2 * (state.numel() // _COMPARED_VALUES)].float().clone()

    theirs = recorded(teacher, taught, [path for path, _ in teacher.named_modules() if path], sketch)[1]
    blocks = [path for path in _blocks(teacher) if path in theirs]
    for candidates, partners in ((_blocks(student), blocks), (_layers(student), list(theirs))):
        ours, pairs = recorded(student, batch, candidates, sketch)[1], {}
        for path, (shape, values) in ours.items():
            errors = {
                name: float((values - theirs[name][1]).norm() / theirs[name][1].norm())
                for name in partners
                if theirs[name][0] == shape and theirs[name][1].any()
            }
            if path in errors and list(ours) == partners:
                pairs[path] = path
            elif errors and errors[best := min(errors, key=errors.__getitem__)] < _LARGEST_ERROR:
                pairs[path] = best
        for path, partner in pairs.items() if partners is blocks else ():
            # A block does the work of the dropped ones after it too.
            for later in blocks[blocks.index(partner) + 1 :]:
                if later in pairs.values() or theirs[later][0] != ours[path][0]:
                    break
                pairs[path] = later
        if pairs:
            return pairs
    raise ModelError("No hidden state of the model matches one of the teacher's. Leave out hidden=True.")
