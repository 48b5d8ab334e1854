"""One layer's time in ONNX Runtime, for the timing tables."""

import math
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch import nn

from halka.backends.onnx.builder import MICROSOFT, Builder
from halka.backends.onnx.target import TARGET
from halka.backends.onnx.weights import Weight
from halka.backends.timing import EMPTY_CALL, Product, Timings, each_alone, median_ms
from halka.layers import WeightStore
from halka.numerics import quantize_tensor

_VERSION = 2  # of the graphs below; tables of another are not read
_GROUP = 32


def timings(machine: str, threads: int) -> Timings:
    identity = _VERSION, machine, onnxruntime.__version__, threads
    return Timings(identity, _as_run, each_alone(partial(_measure, threads=threads)))


def _as_run(product: Product) -> Product:
    """Weights are widened when the file is opened, but for tables and for int4 with dynamic activations."""
    if product.compute == "gather":
        return product
    if product.kernel and product.compute == "dynamic":  # a linear layer over its windows
        return Product(
            "dynamic", product.inputs * math.prod(product.kernel), product.outputs, (product.rows,)
        )
    blocked = (product.compute, product.weights) == ("dynamic", "int4")
    return product._replace(compute="blocked" if blocked else product.compute, weights="")


def _measure(product: Product, threads: int) -> float:
    """The time of one call, without that of a call which does nothing."""
    shape = (*product.positions, product.inputs)
    layer, dtype = (
        (_gather, "int64") if product.weights else (_conv, "uint8") if product.kernel else (_linear, "f4")
    )
    ms, overhead = (_time(build, product, np.ones(shape, dtype), threads) for build in (layer, _idle))
    return overhead if product == EMPTY_CALL else max(ms - overhead, 0.05 * ms)


def _time(build: Any, product: Product, x: np.ndarray, threads: int) -> float:
    given = ir.Value(name="x", type=ir.TensorType(ir.DataType.from_numpy(x.dtype)), shape=ir.Shape(x.shape))
    graph = ir.Graph([given], [], nodes=[], name="layer", opset_imports={"": 21})
    graph.outputs.append(build(Builder(graph), given, product))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    serialized = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
    return median_ms(partial(session.run, None, {"x": x}))


def _idle(b: Builder, x: ir.Value, product: Product) -> ir.Value:
    return b.op("Shape", x)


def _gather(b: Builder, x: ir.Value, product: Product) -> ir.Value:
    values = torch.linspace(-1, 1, product.outputs).repeat(2, 1)
    packed = quantize_tensor(values, TARGET.weight_format(product.weights, "embedding", None))
    store = WeightStore(packed, nn.Embedding.from_pretrained(values))
    return Weight(b, store, "table", shared=False).matrix(b.op("Reshape", x, [-1]))


def _linear(b: Builder, x: ir.Value, product: Product) -> ir.Value:
    shape, bias = (product.inputs, product.outputs), np.ones(product.outputs, np.float32)
    if product.compute == "float":
        return b.op("Add", b.op("MatMul", x, np.ones(shape, np.float32)), bias)
    if product.compute == "blocked":
        blocks = (product.outputs, math.ceil(product.inputs / _GROUP))
        parts = np.ones((*blocks, _GROUP // 2), np.uint8), np.ones(blocks, np.float32)
        sizes = {"K": product.inputs, "N": product.outputs, "block_size": _GROUP}
        y = b.op("MatMulNBits", x, *parts, domain=MICROSOFT, bits=4, accuracy_level=4, **sizes)
        return b.op("Add", y, bias)
    step = None
    if product.compute == "dynamic":
        step = b.op("Max", b.op("ReduceMax", x, [-1]), b.op("Neg", b.op("ReduceMin", x, [-1])))
        x = b.op("Div", x, step)
    operands = (
        b.op("QuantizeLinear", x, 1.0, np.uint8(128)),
        np.ones(shape, np.int8),
        1.0,
        bias,
        np.uint8(128),
    )
    if step is None:
        return b.op("MatMulIntegerToFloat", *operands, None, bias, domain=MICROSOFT)
    return b.op("Add", b.op("Mul", b.op("MatMulIntegerToFloat", *operands, domain=MICROSOFT), step), bias)


def _conv(b: Builder, x: ir.Value, product: Product) -> ir.Value:
    """Between two integer convolutions, which keep the channels last."""
    rank, zero = len(product.kernel), np.uint8(0)
    shape = (product.outputs, product.inputs // product.groups, *product.kernel)
    x = b.op("DequantizeLinear", b.op("Transpose", x, perm=[0, rank + 1, *range(1, rank + 1)]), 1.0, zero)
    if product.compute == "static":
        scales, zeros = np.ones(product.outputs, np.float32), np.zeros(product.outputs, np.int8)
        weight = b.op("DequantizeLinear", np.ones(shape, np.int8), scales, zeros, axis=0)
    else:
        x, weight = b.op("Sum", x), b.constant(np.ones(shape, np.float32))
    y = b.op(
        "Conv",
        x,
        weight,
        strides=list(product.stride),
        dilations=list(product.dilation),
        pads=2 * product.padding,
        group=product.groups,
    )
    return b.op("Transpose", b.op("QuantizeLinear", y, 1.0, zero), perm=[0, *range(2, rank + 2), 1])
