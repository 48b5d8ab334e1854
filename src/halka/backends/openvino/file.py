"""Running an OpenVINO file on the CPU, with tensors in and out."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halka.errors import ExportError, require
from halka.graph import tensors_of
from halka.graph.kv_cache import TOKENS, Decode, first_call
from halka.lifting.held import Held

# On a CPU that has bf16 or fp16, OpenVINO would compute the float parts in that. No file can forbid it.
IN_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}
BEAMS = "beam_idx"  # an input of a decoder: for each row, the row of the cache that it continues


def library() -> Any:
    return require("openvino", "openvino")


@cache
def core() -> Any:
    """One for the process. Each sets the stack that signals run on, and if two end in the order in which they
    began, that stack is freed memory: Ctrl-C would then crash.
    """
    return library().Core()


def cause(error: Exception) -> str:
    """Its messages begin with the places in its source that they passed through."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    told = [line for line in lines if not line.startswith(("Exception from", "Check '"))]
    return " ".join(told or lines)[:300]


def compile_model(model: Any, threads: int | None, profiled: bool = False) -> Any:
    settings = {"INFERENCE_NUM_THREADS": threads or 0, "PERF_COUNT": profiled}
    return core().compile_model(model, "CPU", IN_FLOAT32 | settings)


def _hold(model: Any, held: Held) -> None:
    """Make the held values inputs, and the watched ones outputs."""
    model.add_outputs(held.watched)
    for port in [port for node in model.get_ordered_ops() for port in node.outputs()]:
        if name := next((name for name in held.names if name in port.get_names()), None):
            given = library().opset13.parameter(port.get_partial_shape(), port.get_element_type())
            given.output(0).set_names({name})
            for reader in port.get_target_inputs():
                reader.replace_source_output(given.output(0))
            model.add_parameters([given])


class OpenVinoFile:
    def __init__(
        self,
        path: Path,
        threads: int | None = None,
        profiled: Mapping[str, Tensor] | None = None,
        held: Held | None = None,
    ) -> None:
        """To be `profiled` on some inputs, it counts each node's time, and is compiled for their shapes.

        One that `caches` is a decoder with a KV cache, whose shapes change. It is called like one without.
        """
        try:
            model = core().read_model(os.fspath(path))
            self.caches, self._held = bool(model.get_sinks()), held
            if held:
                _hold(model, held)
            if profiled and not self.caches:
                model.reshape({port.any_name: list(profiled[port.any_name].shape) for port in model.inputs})
            self.compiled = compile_model(model, threads, bool(profiled))
        except RuntimeError as error:
            raise ExportError(f"OpenVINO cannot open {path.name}: {cause(error)}") from error
        self.request = self.compiled.create_infer_request()
        self.inputs = {port.any_name: port for port in self.compiled.inputs}

    def feed(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The arrays that the request takes."""
        tensors, feed = tensors_of(inputs), {}
        tensors |= self._held.values(tensors) if self._held else {}
        if self.caches and TOKENS in tensors:
            tensors = first_call(tensors) | {BEAMS: torch.arange(len(tensors[TOKENS]))}
        for name, port in self.inputs.items():
            if name not in tensors:
                raise ExportError(f"The file takes {', '.join(self.inputs)}, and the batch has no '{name}'.")
            x = tensors[name].detach().cpu()
            x = x.float() if x.dtype == torch.bfloat16 else x
            feed[name] = x.contiguous().numpy().astype(port.element_type.to_dtype(), copy=False)
        return feed

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        self.request.reset_state()
        return self._infer(self.request, inputs)

    def decoder(self, request: Any = None) -> Decode:
        """Its cache is in `request`, which by default it shares with every other call of the file."""
        (request := request or self.request).reset_state()
        return lambda inputs: next(iter(self._infer(request, inputs).values()))

    def _infer(self, request: Any, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        feed = self.feed(inputs)
        try:
            results = request.infer(feed, share_inputs=self.caches)
        except RuntimeError as error:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in feed.items())
            raise ExportError(f"OpenVINO fails on {shapes}: {cause(error)}") from error
        return {port.any_name: torch.from_numpy(results[port]) for port in self.compiled.outputs}
