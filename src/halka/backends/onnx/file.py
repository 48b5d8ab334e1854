"""Running an ONNX file in ONNX Runtime, with tensors in and out."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from itertools import islice, takewhile
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from halka.errors import DataError, ExportError, ModelError, brief
from halka.graph import tensors_of

IO_KEY = "halka.io"  # metadata: the scale and zero point of each 8-bit input and output
PAST, PRESENT = "past_key_values", "present"  # a cache's inputs and outputs, as "present.0.key"
_DTYPES = {"float": "float32", "double": "float64"}


class OnnxFile:
    """A session with the runtime's default optimizations.

    Attributes:
        caches: whether the file is a language model with a KV cache. It is called like one
            without: it needs only `input_ids`, and gives only `logits`.
        shapes: of the inputs, less a cached file's positions and past.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        threads: int | None = None,
        spin: bool = True,
        options: onnxruntime.SessionOptions | None = None,
    ) -> None:
        options = options or onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised as well
        options.intra_op_num_threads = threads or 0
        if not spin:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self.session = onnxruntime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ExportError(f"ONNX Runtime cannot open {os.path.basename(path)}: {brief(error)}") from error
        inputs = self.session.get_inputs()
        self.shapes: dict[str, list[int | str]] = {item.name: item.shape for item in inputs}
        kinds = {item.name: item.type.removeprefix("tensor(").removesuffix(")") for item in inputs}
        self._dtypes = {name: np.dtype(_DTYPES.get(kind, kind)) for name, kind in kinds.items()}
        self._outputs = [item.name for item in self.session.get_outputs()]
        self.caches = f"{PAST}.0.key" in self.shapes and "logits" in self._outputs
        self._past: dict[str, Any] = {
            item.name: item.shape for item in inputs if item.name.startswith(f"{PAST}.")
        }
        if self.caches:
            self._outputs = ["logits"]
            self.shapes = {name: ["batch", "sequence"] for name in ("input_ids", "attention_mask")}
        self.io_grids = json.loads(self.session.get_modelmeta().custom_metadata_map.get(IO_KEY, "{}"))

    def feed(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The arrays that the session takes."""
        tensors, feed = tensors_of(inputs), {}
        if self.caches and "input_ids" in tensors:
            tensors = self._first_call(tensors["input_ids"], tensors.get("attention_mask")) | tensors
        for name, dtype in self._dtypes.items():
            if name not in tensors:
                raise ExportError(f"The file takes {', '.join(self.shapes)}, and the batch has no '{name}'.")
            x = tensors[name].detach().cpu()
            if grid := self.io_grids.get(name):
                x = (x.float() / grid["scale"]).round() + grid["zero_point"]
                x = x.clamp(np.iinfo(dtype).min, np.iinfo(dtype).max)
            feed[name] = (
                (x.float() if x.dtype == torch.bfloat16 else x).contiguous().numpy().astype(dtype, copy=False)
            )
        return feed

    def _first_call(self, ids: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """What a cached file takes beside the tokens, when nothing came before them."""
        mask = torch.ones_like(ids) if mask is None else mask.long()
        # Tokens are counted without padding, as `generate()` counts them. Padding keeps its place.
        positions = torch.where(mask != 0, mask.cumsum(-1), torch.ones_like(mask).cumsum(-1)) - 1
        past = {name: torch.empty(len(ids), shape[1], 0, shape[3]) for name, shape in self._past.items()}
        return {"attention_mask": mask, "position_ids": positions, **past}

    def run(self, outputs: list[str], feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        """The session's `run`, with a failure explained."""
        try:
            return self.session.run(outputs, feed)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(feed[name].shape)}" for name in self.shapes)
            raise ExportError(f"ONNX Runtime fails on {shapes}: {brief(error)}") from error

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        arrays = self.run(self._outputs, self.feed(inputs))
        outputs = {name: torch.from_numpy(array) for name, array in zip(self._outputs, arrays, strict=True)}
        for name in outputs.keys() & self.io_grids.keys():
            grid = self.io_grids[name]
            outputs[name] = (outputs[name].float() - grid["zero_point"]) * grid["scale"]
        return outputs


def greedy(runner: OnnxFile, prompt: list[int], tokens: int, stop: Collection[int] = ()) -> Iterator[int]:
    """Up to `tokens` new tokens, each computed on demand. One in `stop` ends them, and is left out."""
    if not runner.caches:
        raise ModelError("This file has no KV cache, so it cannot generate text.")
    if not prompt:
        raise DataError("The prompt has no tokens.")
    chosen = (int(logits[-1].argmax()) for logits in greedy_logits(runner, prompt))
    return takewhile(lambda token: token not in stop, islice(chosen, max(tokens, 0)))


def greedy_logits(runner: OnnxFile, prompt: list[int]) -> Iterator[np.ndarray]:
    """The logits [tokens, vocabulary] of the prompt, and then of each likeliest next token, without end."""
    feed, length = runner.feed({"input_ids": torch.tensor([prompt])}), len(prompt)
    past = [name for name in feed if name.startswith(PAST)]
    outputs = ["logits", *(PRESENT + name.removeprefix(PAST) for name in past)]
    while True:
        logits, *present = runner.run(outputs, feed)
        yield logits[0]
        feed = dict(zip(past, present, strict=True)) | {
            "input_ids": logits[:, -1:].argmax(-1).astype(np.int64),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.full((1, 1), length, np.int64),
        }
        length += 1
