"""Writing OpenVINO's own format. Its ONNX reader does the translation, and leaves codes and scales alone."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from torch import nn

from halka.backends.onnx.attention import attention
from halka.backends.onnx.builder import Builder
from halka.backends.onnx.export import Dialect, write
from halka.backends.onnx.lower import lower
from halka.backends.onnx.opset import downgrade
from halka.backends.onnx.skeleton import OPSET, Parts
from halka.backends.onnx.tune import narrow_last_steps
from halka.backends.openvino.file import OpenVinoFile, cause, core, library
from halka.backends.openvino.lower import OpenVinoLowering, add_biases_apart
from halka.backends.openvino.profile import kernels_of
from halka.backends.openvino.states import keep_in_states
from halka.backends.openvino.target import TARGET, looks_up_packed, rounds_in_kernel
from halka.backends.openvino.weights import stored_bits
from halka.errors import ExportError
from halka.graph import StaticModel
from halka.layers import CompressedLinear, is_table, name_some, stores_of
from halka.lifting import OnnxModel
from halka.scratch import scratch_folder
from halka.spec.target import GROUP

AXES_KEY = ["halka", "axes"]  # in a file's run-time information: each input's shape, with named free axes
_ROUNDING_KEY = ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"]


def _lower(onnx_model: ir.Model, model: nn.Module) -> None:
    if isinstance(model, StaticModel) and model.io_dtype:
        raise ExportError("8-bit inputs and outputs (io) are for ONNX files. Leave out io.")
    narrow_last_steps(onnx_model, Parts(model))
    passes.TopologicalSortPass()(onnx_model)
    passes.RemoveUnusedNodesPass()(onnx_model)
    downgrade(onnx_model, _attention)
    _lower_layers(onnx_model, model)


def _lower_layers(onnx_model: ir.Model, model: nn.Module) -> None:
    lower(onnx_model, model, OpenVinoLowering)
    add_biases_apart(onnx_model.graph)


def _attention(
    b: Builder, *operands: Any, q_num_heads: int = 0, kv_num_heads: int = 0, **options: Any
) -> ir.Value:
    """With the batch first, which is the form that the runtime fuses into one kernel."""
    if not q_num_heads:
        return attention(b, *operands, by_groups=False, **options)
    apart = []
    for x, heads in zip(operands, (q_num_heads, kv_num_heads, kv_num_heads), strict=False):
        batch, tokens, width = x.shape
        apart.append(b.op("Transpose", b.op("Reshape", x, [0, 0, heads, width // heads]), perm=[0, 2, 1, 3]))
        apart[-1].type, apart[-1].shape = x.type, ir.Shape([batch, heads, tokens, width // heads])
    y = b.op("Transpose", _attention(b, *apart, *operands[3:], **options), perm=[0, 2, 1, 3])
    return b.op("Reshape", y, [0, 0, q_num_heads * apart[2].shape[3]])  # type: ignore[index, operator]


def translated(onnx_file: Path, model: nn.Module) -> Any:
    """OpenVINO's graph for the lowered `model`."""
    try:
        graph = core().read_model(str(onnx_file))
    except RuntimeError as error:
        raise ExportError(f"OpenVINO cannot hold the model: {cause(error)}") from error
    # By default the runtime would round the inputs of every linear layer that has narrow weights.
    rounds = any(rounds_in_kernel(x) for x in model.modules() if isinstance(x, CompressedLinear))
    graph.set_rt_info(str(GROUP * rounds), _ROUNDING_KEY)
    return graph


def _write(onnx_model: ir.Model, model: nn.Module, path: Path) -> None:
    inputs, outputs = [x for x in onnx_model.graph.inputs if not x.is_initializer()], onnx_model.graph.outputs
    axes = {x.name: [size if isinstance(size, int) else str(size) for size in x.shape or ()] for x in inputs}
    with scratch_folder() as scratch:
        write(onnx_model, scratch / "model.onnx")
        graph = translated(scratch / "model.onnx", model)
        # The reader gives a tensor the names of all the nodes that it found to change nothing.
        for port, value in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
            port.get_tensor().set_names({value.name})
        if isinstance(model, OnnxModel):
            axes = {name: port.shape or [] for name, port in model.lifted.ports.items()}
        else:
            graph = keep_in_states(graph)
        graph.set_rt_info(json.dumps(axes), AXES_KEY)
        try:
            library().save_model(graph, str(path), compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(cause(error)) from error


def _operators(path: Path) -> dict[str, int]:
    return dict(Counter(kernel.kind for kernel in kernels_of(OpenVinoFile(path, 1).compiled)).most_common())


def _notes(model: nn.Module) -> list[str]:
    stores = (
        (name, x)
        for name, layer in model.named_modules()
        for x in stores_of(layer).values()
        if not (is_table(layer) and looks_up_packed(x.format, x.matrix_shape[1]))
    )
    widened = [name for name, x in stores if x.format.scaled and stored_bits(x.format.bits) > x.format.bits]
    why = (
        "OpenVINO has integers of 4, 8 and 16 bits, so the file holds these codes in the next wider of those"
    )
    return [f"{name_some(widened)}: {why}."] if widened else []


DIALECT = Dialect(
    TARGET, "OpenVINO", _lower, _lower_layers, (OPSET,), _write, OpenVinoFile, _operators, _notes
)
