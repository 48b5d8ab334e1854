"""Running an ONNX file in ONNX Runtime, with tensors in and out."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from halka.errors import ExportError, brief
from halka.graph import tensors_of

IO_KEY = "halka.io"  # metadata: the scale and zero point of each 8-bit input and output
_DTYPES = {"float": "float32", "double": "float64"}


class Runner:
    """A session with the runtime's default optimizations."""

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
        self.io_grids = json.loads(self.session.get_modelmeta().custom_metadata_map.get(IO_KEY, "{}"))

    def feed(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The arrays that the session takes."""
        tensors, feed = tensors_of(inputs), {}
        for name, dtype in self._dtypes.items():
            if name not in tensors:
                raise ExportError(f"The file takes {', '.join(self._dtypes)}, and the batch has no '{name}'.")
            x = tensors[name].detach().cpu()
            if grid := self.io_grids.get(name):
                x = (x.float() / grid["scale"]).round() + grid["zero_point"]
                x = x.clamp(np.iinfo(dtype).min, np.iinfo(dtype).max)
            feed[name] = (
                (x.float() if x.dtype == torch.bfloat16 else x).contiguous().numpy().astype(dtype, copy=False)
            )
        return feed

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        feed = self.feed(inputs)
        try:
            arrays = self.session.run(None, feed)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            raise ExportError(f"ONNX Runtime fails on {shapes}: {brief(error)}") from error
        outputs = {name: torch.from_numpy(array) for name, array in zip(self._outputs, arrays, strict=True)}
        for name in outputs.keys() & self.io_grids.keys():
            grid = self.io_grids[name]
            outputs[name] = (outputs[name].float() - grid["zero_point"]) * grid["scale"]
        return outputs
