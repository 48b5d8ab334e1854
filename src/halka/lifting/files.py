"""Reading an ONNX file and its external data, and refusing those that are not whole."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from halka.errors import ModelError, brief
from halka.layers import LayerSummary

OLDEST_OPSET = 11
_INTEGER_KERNEL = re.compile(r"Integer|^Q[A-Z]|NBits|Bnb4|BlockQuantized|^DynamicQuantize(MatMul|LSTM)")
_CODES = ir.DataType.INT8, ir.DataType.INT4, ir.DataType.UINT4
_ASIDE = "halka.aside"  # a domain that the converter leaves alone
_FEWEST_CODES = 256


def is_onnx(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() == ".onnx"


def read_onnx(path: Path, least_opset: int = 0) -> ir.Model:
    """Its external data is checked, and is read when it is first needed."""
    try:
        proto = onnx.load_model(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {brief(error)}") from error
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.graph.output and proto.opset_import):  # the opsets follow the graph
        raise ModelError(
            f"{path} is cut short or damaged, or is no ONNX file. It has {path.stat().st_size:,} bytes: "
            "compare that with its source, and copy or download it again."
        )
    proto = in_opset(proto, least_opset)
    try:
        model = ir.from_proto(proto)
    except Exception as error:
        raise ModelError(f"{path} is damaged: {brief(error.__cause__ or error)}") from error
    for graph in model.graphs():
        for value in graph.initializers.values():
            value.const_value = _located(value.const_value, path)
    for node in model.graph.all_nodes():
        for name, each in list(node.attributes.items()):
            if each.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, _located(each.value, path))
    return model


def in_opset(proto: onnx.ModelProto, least: int) -> onnx.ModelProto:
    """`proto` itself if it has that opset or a later one, or else it is used up. Its interface stays."""
    own = next((each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")), least)
    if own >= least:
        return proto
    try:
        for node in _nodes_in(proto.graph):  # ONNX Runtime has some operators of its own in ONNX's domain
            node.domain = node.domain if node.domain or onnx.defs.has(node.op_type) else _ASIDE
        proto.opset_import.add(domain=_ASIDE, version=1)
        raised = onnx.version_converter.convert_version(proto, least)
    except Exception as error:
        raise ModelError(
            f"halka needs opset {least} here, and ONNX's converter cannot raise the file's opset {own} to "
            f"it: {brief(error)}. Export the model in opset {least} or later."
        ) from error
    for node in (node for node in _nodes_in(raised.graph) if node.domain == _ASIDE):
        node.domain = ""
    raised.opset_import.remove(next(each for each in raised.opset_import if each.domain == _ASIDE))
    declared = {each.name: each for each in (*proto.graph.input, *proto.graph.output)}
    for each in (*raised.graph.input, *raised.graph.output):
        each.CopyFrom(declared.get(each.name, each))
    return raised


def _nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from (inner for attribute in node.attribute for inner in _nodes_in(attribute.g))


def _located(tensor: ir.TensorProtocol | None, path: Path) -> ir.TensorProtocol:
    assert tensor is not None
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    place = os.fspath(tensor.location)
    if (file := _beside(path, Path(place))) is None:
        raise ModelError(
            f"{path} names external data outside its folder, {place!r}, which halka does not read. Save the "
            "model with its data beside it."
        )
    if not file.is_file():
        raise ModelError(f"{path} lacks its external data: copy {place!r} into its folder.")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"The external data of {path}, {place!r}, is cut short. Copy or download it again.")
    where = file.name, tensor.offset, tensor.length
    return ir.ExternalTensor(
        *where, tensor.dtype, shape=tensor.shape, name=tensor.name or "", base_dir=file.parent
    )


def _beside(path: Path, place: Path) -> Path | None:
    """The real path of a model's data, unless that is outside its folder."""
    if place.anchor or ".." in place.parts:  # first, since Windows would connect to a share to resolve it
        return None
    file = Path(os.path.realpath(path.parent / place))
    # In the hub's cache, a model and its data are both links into one other folder.
    inside = file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent
    return file if inside else None


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (each.const_value for each in graph.initializers.values() if each.const_value is not None)
    for node in model.graph.all_nodes():
        yield from (each.value for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR)


def files_of(path: Path) -> list[Path]:
    """An ONNX file and the external data files that it names."""
    tensors = stored_tensors(read_onnx(path))
    return [path, *sorted({Path(each.path) for each in tensors if isinstance(each, ir.ExternalTensor)})]


def sign_of_quantization(model: ir.Model) -> str | None:
    """What shows that a model is quantized, if anything does."""
    for node in model.graph.all_nodes():
        first = node.inputs[0] if node.inputs else None
        stored = first is not None and ir.convenience.get_const_tensor(first) is not None
        rounds = stored and node.op_type in ("QuantizeLinear", "DequantizeLinear", "BitShift")
        if rounds or _INTEGER_KERNEL.search(node.op_type):
            return f"{node.op_type} nodes"
    codes = (x for x in stored_tensors(model) if x.dtype in _CODES and len(x.shape) > 1)
    return next((f"{x.dtype.name.lower()} weights" for x in codes if x.size >= _FEWEST_CODES), None)


def stored_weights(model: ir.Model) -> list[LayerSummary]:
    """A row for each tensor of weights or codes, with the operator that reads it."""
    rows = {}
    for node in model.graph.all_nodes():
        for value in filter(None, node.inputs):
            if (
                tensor := ir.convenience.get_const_tensor(value)
            ) is not None and tensor.size >= _FEWEST_CODES:
                kind = tensor.dtype.name.lower().replace("float16", "fp16").replace("float", "fp32")
                rows[value] = LayerSummary(
                    str(value.name), node.op_type, tensor.size, tensor.nbytes, kind, ""
                )
    return list(rows.values())
