"""Checking a written file against the model that it stands for."""

import math
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from halka.decoders import EMBEDDING, Decoder
from halka.errors import ExportError
from halka.graph import call, map_tensors, named_outputs
from halka.graph.calls import Inputs
from halka.layers import ActivationQuantizer
from halka.targets.onnx.decoding import greedy_logits
from halka.targets.onnx.runner import Runner

_FLOAT_TOLERANCE = 2e-3
# Float rounding tips a few activations to the next code, and each tips more in the next layer. So two
# correct runs may differ by as much as two independent roundings of all the activations.
_ROUNDINGS = 2.5
_PROMPT, _STEPS = 16, 8  # tokens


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
    return max((_judge(name, *squares.sqrt().tolist()) for name, squares in sums.items()), default=0.0)


def verify_decoding(path: Path, decoder: Decoder, added: Collection[nn.Module]) -> float:
    """As `verify`, for the logits of a prompt and of greedy steps that use the file's cache.

    `added` are the quantizers that only stand for the runtime's own rounding.
    """
    model, config = decoder.model, decoder.config
    length = min(_PROMPT + _STEPS, config.max_position_embeddings)
    generator = torch.Generator().manual_seed(0)
    vocabulary = decoder.shapes[f"{EMBEDDING}.weight"][0]
    prompt = torch.randint(vocabulary, (max(1, length - _STEPS),), generator=generator).tolist()
    calls = list(islice(greedy_logits(Runner(path, spin=False), prompt), 1 + length - len(prompt)))
    tokens = prompt + [int(logits[-1].argmax()) for logits in calls[:-1]]

    inputs = {"input_ids": torch.tensor([tokens]), "use_cache": False, "return_dict": True}
    quantizers = [module for module in model.modules() if isinstance(module, ActivationQuantizer)]
    rounded = _run(model, inputs)["logits"][0]
    unrounded = _run(model, inputs, bypass=quantizers)["logits"][0] if quantizers else rounded
    exact = unrounded if len(added) == len(quantizers) else rounded
    if not exact.isfinite().all():
        raise ExportError("The model's logits are not finite, so the file cannot be checked.")
    # A shift of all of a token's logits means nothing, and GPT-2's is large enough to hide an error.
    parts = torch.from_numpy(np.concatenate(calls)) - exact, rounded - unrounded, exact
    return _judge("logits", *(float((x - x.mean(-1, keepdim=True)).double().norm()) for x in parts))


def _judge(name: str, error: float, rounding: float, size: float) -> float:
    """The relative error, if rounding explains it. The arguments are norms."""
    allowed = _FLOAT_TOLERANCE * size + _ROUNDINGS * (rounding if math.isfinite(rounding) else 0) + 1e-6
    if not error <= allowed:
        raise ExportError(
            f"In ONNX Runtime, '{name}' differs from the model's by {error / max(size, 1e-30):.2%}, "
            f"where rounding explains {allowed / max(size, 1e-30):.2%}."
        )
    return error / size if size else 0.0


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
