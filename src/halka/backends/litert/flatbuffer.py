"""A `Network` as the bytes of a .tflite file, and back, through the schema's classes that LiteRT ships."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halka.backends.litert.network import Array, Grid, Network, Operator, Port
from halka.errors import ModelError, brief, require

EXTRA = "litert"
METADATA, VERSION = "halka", 1
_IDENTIFIER, _SCHEMA_VERSION = b"TFL3", 3
_ALIGNMENT = 16  # of a constant's bytes, as the schema asks


class Builtin(NamedTuple):
    method: str  # of MicroMutableOpResolver, after "Add"
    options: str = ""  # the name of their table, before "Options"
    version: int = 2  # that has int8


BUILTINS = {
    "ADD": Builtin("Add", "Add"),
    "AVERAGE_POOL_2D": Builtin("AveragePool2D", "Pool2D"),
    "CONCATENATION": Builtin("Concatenation", "Concatenation"),
    "CONV_2D": Builtin("Conv2D", "Conv2D", 3),
    "DEPTHWISE_CONV_2D": Builtin("DepthwiseConv2D", "DepthwiseConv2D", 3),
    "FULLY_CONNECTED": Builtin("FullyConnected", "FullyConnected", 4),
    "HARD_SWISH": Builtin("HardSwish", version=1),
    "LOGISTIC": Builtin("Logistic"),
    "MAX_POOL_2D": Builtin("MaxPool2D", "Pool2D"),
    "MEAN": Builtin("Mean", "Reducer"),
    "MIRROR_PAD": Builtin("MirrorPad", "MirrorPad"),
    "MUL": Builtin("Mul", "Mul"),
    "PAD": Builtin("Pad"),
    "PADV2": Builtin("PadV2"),
    "QUANTIZE": Builtin("Quantize"),
    "REDUCE_MAX": Builtin("ReduceMax", "Reducer"),
    "RELU": Builtin("Relu"),
    "RELU6": Builtin("Relu6"),
    "RESHAPE": Builtin("Reshape", version=1),
    "RESIZE_BILINEAR": Builtin("ResizeBilinear", "ResizeBilinear", 3),
    "SLICE": Builtin("Slice"),
    "SOFTMAX": Builtin("Softmax", "Softmax"),
    "SUB": Builtin("Sub", "Sub"),
    "TANH": Builtin("Tanh"),
    "TRANSPOSE": Builtin("Transpose"),
}
_ENUMS = {"padding": "Padding", "fusedActivationFunction": "ActivationFunctionType", "mode": "MirrorPadMode"}


def _schema() -> Any:
    return require("ai_edge_litert.schema_py_generated", EXTRA)


def to_bytes(network: Network) -> bytes:
    """Only inputs and outputs have names. The size depends on the shapes alone, and not on the values."""
    schema, arrays, kinds = _schema(), network.arrays, list(network.counts)
    ports, index = [*network.inputs, *network.outputs], {array: at for at, array in enumerate(arrays)}
    names, buffers = {port.array: port.name for port in ports}, [schema.BufferT()]

    def buffer(data: bytes) -> int:
        buffers.append(schema.BufferT(np.frombuffer(data, np.uint8)))
        return len(buffers) - 1

    def positions(some: list[Array]) -> np.ndarray:
        return np.array([index[array] for array in some], np.int32)

    graph = schema.SubGraphT(tensors=[], operators=[])
    graph.inputs, graph.outputs = (positions([x.array for x in y]) for y in (network.inputs, network.outputs))
    for array in arrays:
        tensor = schema.TensorT(np.array(array.shape, np.int32), name=names.get(array))
        tensor.type, tensor.quantization = getattr(schema.TensorType, array.dtype.name.upper()), _grid(array)
        tensor.buffer = 0 if array.data is None else buffer(array.data.tobytes())
        graph.tensors.append(tensor)
    for each in network.operators:
        operator = schema.OperatorT(kinds.index(each.kind), positions(each.inputs), positions([each.output]))
        if table := BUILTINS[each.kind].options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            enums = {
                key: getattr(getattr(schema, _ENUMS[key]), x)
                for key, x in each.options.items()
                if key in _ENUMS
            }
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**each.options | enums)
        graph.operators.append(operator)
    moved = [at for at, port in enumerate(ports) if port.channels_last]
    interface = json.dumps({"version": VERSION, "channels_last": moved}, separators=(",", ":"))
    model = schema.ModelT(_SCHEMA_VERSION, list(map(_operator_code, kinds)), [graph], buffers=buffers)
    model.metadata = [schema.MetadataT(METADATA, buffer(interface.encode()))]
    builder = _builder()
    builder.Finish(model.Pack(builder), _IDENTIFIER)
    return bytes(builder.Output())


def _grid(array: Array) -> Any:
    if array.grid:
        scales, zero_points = np.array([array.grid.scale]), np.array([array.grid.zero_point])
    elif array.scales is not None:
        scales, zero_points = array.scales, np.zeros(len(array.scales))
    else:
        return None
    return _schema().QuantizationParametersT(
        scale=scales.astype(np.float32), zeroPoint=zero_points.astype(np.int64), quantizedDimension=array.axis
    )


def _operator_code(kind: str) -> Any:
    code = getattr((schema := _schema()).BuiltinOperator, kind)
    return schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=BUILTINS[kind].version)


def _builder() -> Any:
    """One that writes equal vectors once. The weights' zero points would take 16 bytes for each channel."""
    written: dict[object, int] = {}

    class Builder(require("flatbuffers", EXTRA).Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, x: np.ndarray) -> int:
            key = x.dtype, x.tobytes()
            if x.size == 1 or key not in written:
                if x.dtype == np.uint8:
                    self.Prep(_ALIGNMENT, x.size)
                written[key] = super().CreateNumpyVector(x)
            return written[key]

    return Builder()


def read_network(path: Path) -> Network:
    """Its shapes and grids. Constants have no values, and operators no options."""
    schema = _schema()
    try:
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
        [graph], kinds = model.subgraphs, {code: name for name, code in vars(schema.BuiltinOperator).items()}
        own = (model.buffers[x.buffer].data for x in model.metadata or () if x.name == METADATA.encode())
        interface = json.loads(bytes(next(own, b"{}")))
        arrays = [_array(x, model.buffers[x.buffer].data is not None) for x in graph.tensors]
        ports = [
            Port(graph.tensors[index].name.decode(), arrays[index], at in interface.get("channels_last", ()))
            for at, index in enumerate([*graph.inputs, *graph.outputs])
        ]
        codes = [max(each.builtinCode, each.deprecatedBuiltinCode) for each in model.operatorCodes]
        operators = [
            Operator(
                kinds[codes[x.opcodeIndex]], [arrays[i] for i in x.inputs if i >= 0], arrays[x.outputs[0]]
            )
            for x in graph.operators
        ]
    except Exception as error:
        raise ModelError(f"{path} is damaged, or is no .tflite file ({brief(error)}).") from error
    if interface.get("version", VERSION) > VERSION:
        raise ModelError(f"{path} was written by a newer halka. Upgrade halka.")
    return Network(ports[: len(graph.inputs)], ports[len(graph.inputs) :], operators)


def _array(tensor: Any, is_constant: bool) -> Array:
    array, given = Array(tuple(map(int, () if tensor.shape is None else tensor.shape))), tensor.quantization
    if is_constant:
        array.data = np.empty(0)
    elif given is not None and given.scale is not None:
        array.grid = Grid(float(given.scale[0]), int(given.zeroPoint[0]))
    return array
