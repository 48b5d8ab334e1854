"""Replacing each placeholder by the nodes that ONNX Runtime's integer kernels take."""

import json
from collections import Counter
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from torch import nn

from halka.backends.onnx.activations import fake_quantize, quantize, static_parameters
from halka.backends.onnx.builder import MICROSOFT, Builder
from halka.backends.onnx.file import IO_KEY
from halka.backends.onnx.skeleton import DOMAIN, Parts
from halka.backends.onnx.support import linear_kernel, may_saturate
from halka.backends.onnx.weights import Weight
from halka.graph import StaticModel
from halka.layers import ActivationQuantizer, CompressedConv, CompressedLayer, WeightStore, stores_of

_FAST_ACCURACY_LEVEL = 4  # MatMulNBits then rounds its input to int8, in the weights' groups


class Lowering:
    """The nodes of each compressed part."""

    def __init__(self, graph: ir.Graph, parts: Parts) -> None:
        self.b, self.parts = Builder(graph), parts
        self.users = Counter(store for module in parts.paths for store in stores_of(module).values())
        self.users.update(parts.of(node) for node in graph.all_nodes() if _is(node, "Weight"))
        self.on_grid: dict[ir.Value, ActivationQuantizer] = {}

    def weight(self, store: WeightStore) -> Weight:
        return Weight(self.b, store, self.parts.paths[store].removesuffix(".store"), self.users[store] > 1)

    def dense(self, store: WeightStore) -> ir.Value:
        return self.weight(store).dense()

    def quantize(self, quantizer: ActivationQuantizer, x: ir.Value) -> ir.Value:
        if self.on_grid.get(x) is quantizer:
            return x
        y = fake_quantize(self.b, x, quantizer)
        self.on_grid[y] = quantizer
        return y

    def embedding(self, layer: CompressedLayer, index: ir.Value) -> ir.Value:
        b, weight = self.b, self.weight(layer.store)
        rows = weight.matrix(b.op("Reshape", index, [-1]))
        return b.op("Reshape", rows, b.op("Concat", b.op("Shape", index), [weight.columns], axis=0))

    def _integers(self, layer: CompressedLayer, transposed: bool) -> tuple[ir.Value, np.ndarray, np.ndarray]:
        """Codes, scales and zero points. Unsigned codes take a slower kernel, which cannot saturate."""
        unsigned = not layer.store.format.symmetric or may_saturate(layer)
        codes, zeros = self.weight(layer.store).integers(unsigned, transposed)
        assert layer.store.scale is not None
        scale = layer.store.scale.float().flatten().numpy()
        return (codes, scale[0], zeros[0]) if len(scale) == 1 else (codes, scale, zeros)

    def conv_weight(self, layer: CompressedLayer) -> ir.Value:
        return self.b.op("DequantizeLinear", *self._integers(layer, transposed=False), axis=0)

    def bias_codes(self, layer: CompressedLayer) -> tuple[np.ndarray, np.ndarray]:
        """An integer convolution's, and their step."""
        assert layer.input_quantizer is not None and layer.store.scale is not None
        step = static_parameters(layer.input_quantizer)[0] * layer.store.scale.float().flatten().numpy()
        bias = np.zeros(layer.store.shape[0]) if layer.bias is None else layer.bias.detach().double().numpy()
        return np.round(bias / step).clip(-(2**31), 2**31 - 1).astype(np.int32), step

    def conv_bias(self, layer: CompressedLayer) -> ir.Value:
        codes, step = self.bias_codes(layer)
        return self.b.op("DequantizeLinear", codes, step[0] if len(step) == 1 else step, axis=0)

    def windows(self, layer: CompressedConv, x: ir.Value) -> ir.Value:
        """A Conv1d of a padded input, by im2col. The channels go last, so that whole rows are copied."""
        b, taps = self.b, np.arange(layer.store.shape[2]) * layer.dilation[0]
        length = b.op("Gather", b.op("Shape", x), 2)
        starts = b.op("Range", 0, b.op("Sub", length, taps[-1]), layer.stride[0])
        places = b.op("Add", b.op("Reshape", starts, [-1, 1]), taps)
        rows = b.op("Gather", b.op("Transpose", x, perm=[0, 2, 1]), places, axis=1)
        rows = b.op("Reshape", rows, [0, 0, layer.store.matrix_shape[1]])
        return b.op("Transpose", self.linear(layer, rows), perm=[0, 2, 1])

    def linear(self, layer: CompressedLayer, x: ir.Value) -> ir.Value:
        b, weight, quantizer = self.b, self.weight(layer.store), layer.input_quantizer
        bias = None if layer.bias is None else b.constant(layer.bias)
        kernel = linear_kernel(layer)
        if layer.gain is not None:
            x = b.op("Mul", x, layer.gain)
        if kernel == "integer":
            assert quantizer is not None
            given = quantize(b, x, quantizer)
            codes, scale, zeros = self._integers(layer, transposed=True)
            if isinstance(layer, CompressedConv):  # its windows come tap by tap
                by_channel = b.op("Reshape", codes, [*layer.store.shape[1:], weight.rows])
                codes = b.op("Reshape", b.op("Transpose", by_channel, perm=[1, 0, 2]), [-1, weight.rows])
            operands = (
                given.codes,
                codes,
                given.scale,
                scale,
                given.zero_point,
                zeros if zeros.any() else None,
            )
            if given.dynamic_scale is None:
                return b.op("MatMulIntegerToFloat", *operands, bias, domain=MICROSOFT)
            y = b.op("Mul", b.op("MatMulIntegerToFloat", *operands, domain=MICROSOFT), given.dynamic_scale)
        else:
            in_kernel = quantizer is not None and quantizer.format.group_size is not None
            if quantizer is not None and not in_kernel:
                x = self.quantize(quantizer, x)
            if kernel == "blocked":
                y = b.op(
                    "MatMulNBits",
                    x,
                    *weight.blocks(),
                    domain=MICROSOFT,
                    K=weight.columns,
                    N=weight.rows,
                    bits=weight.kernel_bits,
                    block_size=weight.format.group_size,
                    accuracy_level=_FAST_ACCURACY_LEVEL if in_kernel else 0,
                )
            else:
                y = b.op("MatMul", x, b.op("Transpose", weight.matrix()))
        return y if bias is None else b.op("Add", y, bias)


def _is(node: ir.Node, kind: str) -> bool:
    return node.domain == DOMAIN and node.op_type == kind


def lower(onnx_model: ir.Model, model: nn.Module, kind: type[Lowering]) -> None:
    """Turn the skeleton of `model` into a graph that the runtime can run."""
    graph, parts = onnx_model.graph, Parts(model)
    lowering = kind(graph, parts)
    handlers: dict[str, Callable[..., ir.Value]] = {
        "Weight": lowering.dense,
        "Quantize": lowering.quantize,
        "Embedding": lowering.embedding,
        "Linear": lowering.linear,
        "Windows": lowering.windows,
        "ConvWeight": lowering.conv_weight,
        "ConvBias": lowering.conv_bias,
    }
    for node in [node for node in graph.all_nodes() if node.domain == DOMAIN]:
        lowering.b.before = node
        old, new = node.outputs[0], handlers[node.op_type](parts.of(node), *node.inputs)
        if old.is_graph_output():
            node.domain, node.op_type, node.version = "", "Identity", None
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, new)
        else:
            new.type, new.shape = new.type or old.type, new.shape or old.shape
            old.replace_all_uses_with(new)
            node.graph.remove(node, safe=True)  # type: ignore[union-attr]
    graph.opset_imports.pop(DOMAIN, None)
    if isinstance(model, StaticModel) and model.io_dtype:
        onnx_model.metadata_props[IO_KEY] = json.dumps(_narrow_boundary(lowering.b, model))


def _narrow_boundary(b: Builder, model: StaticModel) -> dict[str, dict[str, float]]:
    """Make the float inputs and outputs 8-bit. Returns their grids."""
    graph, dtype, grids = b.graph, np.dtype(model.io_dtype), {}

    def parameters(address: str, name: str | None) -> tuple[np.float32, np.ndarray]:
        scale, zero_point = static_parameters(model.edge_quantizers[address])  # type: ignore[arg-type]
        shifted = int(zero_point) - (128 if model.io_dtype == "int8" else 0)
        grids[str(name)] = {"scale": float(scale), "zero_point": shifted}
        return scale, np.array(shifted, dtype)

    b.before = graph[0]
    for value in graph.inputs:
        if f"input:{value.name}" in model.edge_quantizers:
            uses = list(value.uses())
            real = b.op("DequantizeLinear", value, *parameters(f"input:{value.name}", value.name))
            for node, index in uses:
                node.replace_input_with(index, real)
            value.dtype = ir.DataType.from_numpy(dtype)
    b.before = None
    for index, value in enumerate(list(graph.outputs)):
        if f"output:{index}" in model.edge_quantizers:
            name, value.name = value.name, f"{value.name}_float"
            codes = b.op("QuantizeLinear", value, *parameters(f"output:{index}", name))
            codes.name, codes.dtype, codes.shape = name, ir.DataType.from_numpy(dtype), value.shape
            graph.outputs[index] = codes
    return grids
