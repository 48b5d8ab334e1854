"""One layer's time in OpenVINO, for the timing tables."""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import nn

from halka.backends.dummy_layers import dummy_layer
from halka.backends.onnx.builder import Builder
from halka.backends.onnx.skeleton import OPSET, Parts
from halka.backends.onnx.support import is_integer_conv
from halka.backends.openvino.export import translated
from halka.backends.openvino.file import compile_model, library
from halka.backends.openvino.lower import OpenVinoLowering
from halka.backends.openvino.profile import PRODUCTS, kernels_of
from halka.backends.openvino.target import TARGET
from halka.backends.timing import EMPTY_CALL, Product, Timings, each_alone, median_ms
from halka.layers import CompressedConv, CompressedLinear
from halka.scratch import scratch_folder

_VERSION = 1  # of the graphs below; tables of another are not read


def timings(machine: str, threads: int) -> Timings:
    identity = _VERSION, machine, "openvino", library().__version__, threads
    return Timings(identity, _as_run, each_alone(partial(_measure, threads=threads)))


def _as_run(product: Product) -> Product:
    """A lookup takes next to no time. Only a linear layer that computes in float reads its weights packed."""
    if product.compute in ("gather", EMPTY_CALL.compute):
        return EMPTY_CALL
    if product.compute == "static" or (product.compute == "dynamic" and not product.kernel):
        return product._replace(weights="int8")
    return product._replace(compute="float", weights="") if product.kernel else product


def _measure(product: Product, threads: int) -> float:
    layer, example = dummy_layer(product, TARGET)
    x = np.ones(example.shape if example.numel() else 1, np.float32)
    given = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(x.shape))
    graph = ir.Graph([given], [], nodes=[], name="layer", opset_imports={"": OPSET})
    graph.outputs.append(_nodes(OpenVinoLowering(graph, Parts(layer)), layer, given, product))
    with scratch_folder() as scratch:
        ir.save(ir.Model(graph, ir_version=10), file := scratch / "layer.onnx")
        compiled = compile_model(translated(file, layer), threads, profiled=True)
    ms = median_ms(partial(compiled.create_infer_request().infer, [x], share_inputs=True, share_outputs=True))
    if not product.kernel and product.compute != "static":
        return ms
    # Between two such layers, there is nothing to convert.
    kernels = list(kernels_of(compiled))
    own, whole = (sum(x.ms for x in kernels if x.kind in PRODUCTS or every) for every in (False, True))
    return max(min(own, ms * own / max(whole, 1e-9)), 1e-3)


def _nodes(lowering: OpenVinoLowering, layer: nn.Module, x: ir.Value, product: Product) -> ir.Value:
    b: Builder = lowering.b
    if product == EMPTY_CALL:
        return b.op("Relu", x)
    if isinstance(layer, CompressedLinear):
        return lowering.linear(layer, x)
    if isinstance(layer, nn.Linear):
        return b.op("Add", b.op("MatMul", x, layer.weight.T), layer.bias)
    geometry: dict[str, Any] = {"strides": list(product.stride), "dilations": list(product.dilation)}
    convolve = partial(b.op, "Conv", group=product.groups, pads=2 * product.padding, **geometry)
    if not (isinstance(layer, CompressedConv) and is_integer_conv(layer)):
        return convolve(x, layer.weight, layer.bias)
    assert layer.input_quantizer is not None and layer.output_quantizer is not None
    x = lowering.quantize(layer.input_quantizer, x)
    return lowering.quantize(
        layer.output_quantizer, convolve(x, lowering.conv_weight(layer), lowering.conv_bias(layer))
    )
