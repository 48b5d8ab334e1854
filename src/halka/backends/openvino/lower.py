"""Replacing each placeholder by standard nodes, in the patterns that OpenVINO runs in integers."""

import onnx_ir as ir

from halka.backends.onnx.activations import quantize
from halka.backends.onnx.builder import Builder
from halka.backends.onnx.lower import Lowering
from halka.backends.openvino.target import rounds_in_kernel
from halka.backends.openvino.weights import OpenVinoWeight
from halka.layers import CompressedLayer, WeightStore


class OpenVinoLowering(Lowering):
    def weight(self, store: WeightStore) -> OpenVinoWeight:
        plain = super().weight(store)
        return OpenVinoWeight(self.b, store, plain.name, plain.shared)

    def conv_weight(self, layer: CompressedLayer) -> ir.Value:
        return self.weight(layer.store).dense(in_bytes=True)

    def conv_bias(self, layer: CompressedLayer) -> ir.Value:
        codes, step = self.bias_codes(layer)
        return self.b.constant(codes * step)

    def linear(self, layer: CompressedLayer, x: ir.Value) -> ir.Value:
        b, quantizer, step = self.b, None if rounds_in_kernel(layer) else layer.input_quantizer, None
        if layer.gain is not None:
            x = b.op("Mul", x, layer.gain)
        if quantizer is not None:
            given = quantize(b, x, quantizer)
            x, step = (
                b.op("DequantizeLinear", given.codes, given.scale, given.zero_point),
                given.dynamic_scale,
            )
        weight = self.weight(layer.store).dense(in_bytes=quantizer is not None)
        y = b.op("MatMul", x, b.op("Transpose", weight, perm=[1, 0]))
        y = y if step is None else b.op("Mul", y, step)
        return y if layer.bias is None else b.op("Add", y, b.constant(layer.bias))


def add_biases_apart(graph: ir.Graph) -> None:
    """Give each convolution's bias its own Add.

    OpenVINO's reader would shape it by the output's shape, and where that is free, the runtime can lose it.
    """
    b = Builder(graph)
    for node in [node for node in graph.all_nodes() if node.op_type == "Conv" and len(node.inputs) == 3]:
        bias, rank = (
            ir.convenience.get_const_tensor(node.inputs[2]) if node.inputs[2] else None,
            len(node.attributes.get_ints("strides", ())),
        )
        if bias is not None and rank:
            b.before = node
            attributes = {name: each.value for name, each in node.attributes.items()}
            product = b.op("Conv", *node.inputs[:2], **attributes)
            node.op_type = "Add"
            node.attributes.clear()
            node.resize_inputs(2)
            node.replace_input_with(0, product)
            node.replace_input_with(1, b.constant(bias.numpy().reshape(1, -1, *[1] * rank)))
