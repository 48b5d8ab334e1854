"""Checking a written file against the model that it stands for."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from halka.errors import ExportError
from halka.graph import call, map_tensors, named_outputs
from halka.graph.calls import Inputs
from halka.layers import ActivationQuantizer
from halka.targets.onnx.runner import Runner

_FLOAT_TOLERANCE = 2e-3
# Float rounding tips a few activations to the next code, and each tips more in the next layer. So two
# correct runs may differ by as much as two independent roundings of all the activations.
_ROUNDINGS = 2.5


def verify(path: Path, model: nn.Module, calls: Iterable[Inputs]) -> float:
    """The largest relative difference between an output of the file and of the model. Raises ExportError."""
    runner = Runner(path, spin=False)
    quantizers = [module for module in model.modules() if isinstance(module, ActivationQuantizer)]
    sums: dict[str, Tensor] = {}  # squares of: the file's error, the activations' rounding, the output
    for inputs in calls:
        expected, found = _run(model, inputs), list(runner(inputs).values())
        unrounded = _run(model, inputs, bypass=quantizers) if quantizers else expected
        for (name, exact), ours in zip(expected.items(), found, strict=True):
            if ours.shape != exact.shape:
                raise ExportError(
                    f"The file's '{name}' is {list(ours.shape)}, the model's {list(exact.shape)}."
                )
            other = unrounded[name] if unrounded[name].shape == exact.shape else exact
            finite = exact.isfinite()
            if exact.numel() and exact.isnan().all():
                raise ExportError(
                    f"The model's '{name}' is all NaN on the example, so the file cannot be checked."
                )
            ours, other, exact = (x[finite].double() for x in (ours, other, exact))
            squares = torch.stack([x.square().sum() for x in (ours - exact, other - exact, exact)])
            sums[name] = sums.get(name, 0) + squares
    worst = 0.0
    for name, squares in sums.items():
        error, rounding, size = squares.sqrt().tolist()
        allowed = _FLOAT_TOLERANCE * size + _ROUNDINGS * (rounding if math.isfinite(rounding) else 0) + 1e-6
        if not error <= allowed:
            raise ExportError(
                f"In ONNX Runtime, '{name}' differs from the model's by {error / max(size, 1e-30):.2%}, "
                f"where rounding explains {allowed / max(size, 1e-30):.2%}."
            )
        worst = max(worst, error / size if size else 0.0)
    return worst


def _run(model: nn.Module, inputs: Inputs, bypass: Iterable[nn.Module] = ()) -> dict[str, Tensor]:
    hooks = [module.register_forward_hook(lambda _, args, output: args[0]) for module in bypass]
    try:
        with torch.no_grad():
            return named_outputs(call(model, map_tensors(inputs, lambda _, x: x.clone())))
    finally:
        for hook in hooks:
            hook.remove()


def operators_after_optimization(path: Path) -> dict[str, int]:
    """What the runtime really runs: a count of each operator, after its own fusions."""
    with tempfile.TemporaryDirectory(prefix="halka-") as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        Runner(path, threads=1, options=options)
        nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
        return dict(Counter(node.op_type for node in nodes).most_common())
