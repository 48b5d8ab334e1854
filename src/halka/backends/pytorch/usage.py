"""The lines of Python that run a checkpoint from its folder."""

from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from halka.backends.usage import Preparation, script, torch_inputs
from halka.calibration import Batch
from halka.calibration.calling import run_module
from halka.graph import map_tensors, named_outputs, signature_of

_OWN_MODEL = "model = halka.load('.', architecture)  # the original model, with any weights"
ANY_FILE = script(["import halka"], [_OWN_MODEL])


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def usage_lines(
    model: nn.Module, rebuilds: bool, batch: Batch, prepared: Preparation | None, ending: list[str]
) -> str:
    """`rebuilds` says that the checkpoint describes its own architecture."""
    imports, lines, tensors, _ = torch_inputs(batch, prepared)
    kinds = {each.kind for each in signature_of(model).parameters.values()}
    named = kinds.isdisjoint({Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL})
    inputs = map_tensors(batch.inputs, lambda name, _: _Code(tensors[name]))
    body = [
        "model = halka.load('.')" if rebuilds else _OWN_MODEL,
        *lines,
        "with torch.no_grad():",
        "    output = model(",
        *(f"        {f'{name}=' * named}{value!r}," for name, value in inputs.items()),
        "    )" + _path_to_first(run_module(model, batch)),
        *ending,
    ]
    return script(["import halka", "import torch", *imports], body)


def _path_to_first(output: Any) -> str:
    """What picks the first tensor out of a model's output."""
    if isinstance(output, Tensor):
        return ""
    if isinstance(output, Mapping | list | tuple):
        items = output.items() if isinstance(output, Mapping) else enumerate(output)
        steps = {f"[{key!r}]": item for key, item in items}
    else:
        steps = {f".{key}": item for key, item in vars(output).items()}
    return next(step + _path_to_first(item) for step, item in steps.items() if named_outputs(item))
