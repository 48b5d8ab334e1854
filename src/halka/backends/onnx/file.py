"""Running an ONNX file in ONNX Runtime, with tensors in and out."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from halka.errors import ExportError, brief
from halka.graph import tensors_of
from halka.graph.kv_cache import PAST, PRESENT, TOKENS, Decode, first_call
from halka.lifting.examples import LATER_STEP
from halka.lifting.held import Held
from halka.lifting.ports import named_axes

IO_KEY = "halka.io"  # metadata: the scale and zero point of each 8-bit input and output
_DTYPES = {"float": "float32", "double": "float64"}


class OnnxFile:
    """A session with the runtime's default optimizations.

    Attributes:
        caches: whether the file is a decoder that halka gave a KV cache. It is called like one without, and
            gives only `logits`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        threads: int | None = None,
        spin: bool = True,
        options: onnxruntime.SessionOptions | None = None,
        held: Held | None = None,
    ) -> None:
        options, self._held = options or onnxruntime.SessionOptions(), held
        source = _holding(Path(path), held, options) if held else os.fspath(path)
        options.log_severity_level = 4  # its errors are raised as well
        options.intra_op_num_threads = threads or 0
        if not spin:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ExportError(f"ONNX Runtime cannot open {os.path.basename(path)}: {brief(error)}") from error
        inputs = self.session.get_inputs()
        self.shapes: dict[str, list[int | str]] = {item.name: item.shape for item in inputs}
        kinds = {item.name: item.type.removeprefix("tensor(").removesuffix(")") for item in inputs}
        self._dtypes = {name: np.dtype(_DTYPES.get(kind, kind)) for name, kind in kinds.items()}
        self._outputs = [item.name for item in self.session.get_outputs()]
        traced = self.session.get_modelmeta().producer_name == "halka"
        self.shapes = self.shapes if traced else named_axes(self.shapes)
        self._past = {name: self.shapes.pop(name) for name in kinds if traced and name.startswith(f"{PAST}.")}
        self.caches = bool(self._past)
        if self.caches:
            self._outputs = ["logits"]
        self.io_grids = json.loads(self.session.get_modelmeta().custom_metadata_map.get(IO_KEY, "{}"))

    def feed(
        self, inputs: Mapping[str, Any], past: dict[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """The arrays that the session takes. A decoder's `past` is empty by default."""
        tensors, feed = tensors_of(inputs), {}
        tensors |= self._held.values(tensors) if self._held else {}
        if self.caches and TOKENS in tensors and not past:
            tensors, past = first_call(tensors), self._no_past(len(tensors[TOKENS]))
        for name, dtype in self._dtypes.items():
            if past and name in past:
                feed[name] = past[name]
                continue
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

    def _no_past(self, rows: int) -> dict[str, np.ndarray]:
        sizes = {
            name: [x if isinstance(x, int) else 0 for x in shape[1:]] for name, shape in self._past.items()
        }
        past = {name: np.zeros((rows, *rest), np.float32) for name, rest in sizes.items()}
        return past | {LATER_STEP: np.array([False])}

    def decoder(self, past: dict[str, np.ndarray] | None = None) -> Decode:
        """It keeps its cache in `past`."""
        kept = {} if past is None else past

        def decode(inputs: dict[str, Tensor]) -> Tensor:
            new = [name for name in self._past if not (kept and ".encoder." in name)]
            outputs = ["logits", *(PRESENT + name.removeprefix(PAST) for name in new)]
            logits, *present = self.run(outputs, self.feed(inputs, kept))
            kept.update(zip(new, present, strict=True), **{LATER_STEP: np.array([True])})
            return torch.from_numpy(logits)

        return decode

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


def _holding(path: Path, held: Held, options: onnxruntime.SessionOptions) -> bytes:
    """The file, with the held values as inputs and the watched ones as outputs."""
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    model = onnx.load(path, load_external_data=False)
    graph, inferred = model.graph, onnx.shape_inference.infer_shapes(model).graph
    if absent := {*held.names, *held.watched} - {name for node in graph.node for name in node.output}:
        raise ExportError(f"{path.name} lacks the original's {min(absent)!r}, so the two cannot be lined up.")
    dtypes = {x.name: x.type.tensor_type.elem_type for x in (*inferred.value_info, *inferred.output)}
    for node in graph.node:
        for at, name in enumerate(node.output):
            if name in held.names:
                node.output[at] = f"{name}_unheld"
                dtype = dtypes.get(name) or int(held.names[name])  # inference stops at the runtime's nodes
                graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, None))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in held.watched)
    return model.SerializeToString()
