"""A decoder's graph with a KV cache, written from its family's table with no tracing."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from halka.backends.onnx.file import PAST, PRESENT
from halka.backends.onnx.lower import Lowering
from halka.backends.onnx.naming import in_layer, name_nodes
from halka.backends.onnx.skeleton import Parts
from halka.decoders import EMBEDDING, HEAD, Branch, Decoder
from halka.layers import CompressedEmbedding, CompressedLinear, stores_of

# 23 has Attention with a cache. But ONNX Runtime 1.23 computes that wrongly, and 24 makes it refuse the file.
_OPSET, _IR_VERSION = 24, 10
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_HIDDEN = -1e30  # finite, so that padding that sees no token gives no NaN
_TOTAL = "total_sequence"  # the past and the new tokens


def build_decoder(decoder: Decoder) -> ir.Model:
    """`decoder` holds a model from `exportable_copy`."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name=decoder.family.architecture)
    _Writer(graph, decoder).write()
    onnx_model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="halka")
    name_nodes(graph, decoder.model)
    passes.ClearMetadataAndDocStringPass()(onnx_model)
    return onnx_model


class _Writer:
    """Activations are [batch, sequence, features], and layers have GGUF's names."""

    def __init__(self, graph: ir.Graph, decoder: Decoder) -> None:
        self.graph, self.decoder, self.rotary = graph, decoder, decoder.rotary
        self.lowering = Lowering(graph, Parts(decoder.model))
        self.b = self.lowering.b
        # A tied head is still a layer, with its own bias and quantizer.
        self.paths = decoder.layers
        self.ids = self._input("input_ids", _INT64, "batch", "sequence")
        self.mask = self._input("attention_mask", _INT64, "batch", _TOTAL)
        self.positions = self._input("position_ids", _INT64, "batch", "sequence")

    def write(self) -> None:
        b, decoder = self.b, self.decoder
        stream = self._embedding(EMBEDDING, self.ids)
        if "position_embd" in self.paths:
            stream = b.op("Sum", stream, self._embedding("position_embd", self.positions))
        for index in range(decoder.depth):
            for branch in decoder.family.branches:
                # Not Add, which the runtime would fuse with the next norm into a slower kernel.
                stream = b.op("Sum", stream, self._branch(stream, index, branch))
        logits = self._linear(HEAD, self._norm("output_norm", stream))
        vocabulary = decoder.shapes[f"{decoder.head}.weight"][0]
        self.graph.outputs.insert(0, _described(logits, "logits", _FLOAT, "batch", "sequence", vocabulary))

    def _input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        self.graph.inputs.append(_described(ir.Value(), name, dtype, *shape))
        return self.graph.inputs[-1]

    def _layer(self, name: str) -> Any:
        return self.decoder.model.get_submodule(self.paths[name])

    def _tensor(self, name: str, part: str) -> ir.Value | None:
        """A weight or a bias in float, if the layer has it. A tied one is stored once."""
        layer = self._layer(name)
        if store := stores_of(layer).get(part):
            return self.lowering.dense(store)
        owner = self.decoder.head if (name, part) == (HEAD, "weight") else name
        tensor = getattr(layer, part, None)
        return None if tensor is None else self.b.constant(tensor, f"{self.paths[owner]}.{part}")

    def _embedding(self, name: str, index: ir.Value) -> ir.Value:
        with in_layer(self.graph, self.paths[name]):
            if isinstance(layer := self._layer(name), CompressedEmbedding):
                return self.lowering.embedding(layer, index)
            return self.b.op("Gather", self._tensor(name, "weight"), index)

    def _linear(self, name: str, x: ir.Value) -> ir.Value:
        with in_layer(self.graph, self.paths[name]):
            if isinstance(layer := self._layer(name), CompressedLinear):
                return self.lowering.linear(layer, x)
            y = self.b.op("MatMul", x, self.b.op("Transpose", self._tensor(name, "weight")))
            return y if (bias := self._tensor(name, "bias")) is None else self.b.op("Add", y, bias)

    def _norm(self, name: str, x: ir.Value) -> ir.Value:
        with in_layer(self.graph, self.paths[name]):
            gain, bias, epsilon = (
                self._tensor(name, "weight"),
                self._tensor(name, "bias"),
                self.decoder.epsilon,
            )
            if bias is None:
                return self.b.op("RMSNormalization", x, gain, epsilon=epsilon)
            return self.b.op("LayerNormalization", x, gain, bias, epsilon=epsilon)

    def _branch(self, stream: ir.Value, index: int, branch: Branch) -> ir.Value:
        b, start = self.b, f"blk.{index}."
        x = self._norm(start + branch.norm, stream)
        read = [self._linear(start + name, x) for name in branch.readers]
        if branch.attends:
            mixed = self._attention(read, index, branch)
        elif len(read) == 2:
            mixed = b.op("Mul", b.op("Mul", read[0], b.op("Sigmoid", read[0])), read[1])
        else:
            mixed = b.op("Gelu", read[0], approximate="tanh")
        return self._linear(start + branch.writer, mixed)

    def _attention(self, read: Sequence[ir.Value], index: int, branch: Branch) -> ir.Value:
        b, start, size = self.b, f"blk.{index}.", self.decoder.head_size
        counts = [self.decoder.shapes[f"{start}{name}.weight"][0] // size for name in branch.readers]
        if len(read) == 1:
            read, counts = b.several(3, "Split", read[0], axis=-1, num_outputs=3), [counts[0] // 3] * 3
        q = self._positioned(read[0], counts[0], f"{start}attn_q_norm")
        k = self._positioned(read[1], counts[1], f"{start}attn_k_norm")
        names = f"{index}.key", f"{index}.value"
        past = [self._input(f"{PAST}.{x}", _FLOAT, "batch", counts[1], "past_sequence", size) for x in names]
        operands = q, k, read[2], self._visibility(self._window(index)), *past
        mixed, *present = b.several(3, "Attention", *operands, q_num_heads=counts[0], kv_num_heads=counts[1])
        for name, value in zip(names, present, strict=True):
            self.graph.outputs.append(
                _described(value, f"{PRESENT}.{name}", _FLOAT, "batch", counts[1], _TOTAL, size)
            )
        return mixed

    def _positioned(self, x: ir.Value, heads: int, norm: str) -> ir.Value:
        """Queries or keys, with each head normalized and rotated if the family does that."""
        b, size = self.b, self.decoder.head_size
        if norm in self.paths:
            x = self._norm(norm, b.op("Reshape", x, [0, 0, heads, size]))
            x = b.op("Reshape", x, [0, 0, heads * size])
        if self.rotary is None:
            return x
        angles = b.op("Mul", b.op("Unsqueeze", b.cast(self.positions), [2]), self.rotary.inv_freq)
        cos, sin = (
            b.op("Mul", b.op(kind, angles), float(self.rotary.attention_scaling)) for kind in ("Cos", "Sin")
        )
        return b.op("RotaryEmbedding", x, cos, sin, num_heads=heads)

    def _window(self, index: int) -> int | None:
        """How many tokens a block sees, if not all. Qwen's blocks each have their own."""
        config = self.decoder.config
        attention = self.paths[f"blk.{index}.attn_output"].rpartition(".")[0]
        common = config.sliding_window if config.model_type == "mistral" else None
        return getattr(self.decoder.model.get_submodule(attention), "sliding_window", common)

    def _visibility(self, window: int | None) -> ir.Value:
        """[batch, 1, sequence, total]: what is added to attention's scores. All blocks share its nodes."""
        b = self.b
        new, total = (b.op("Gather", b.op("Shape", x), 1) for x in (self.ids, self.mask))
        queries = b.op("Unsqueeze", b.op("Range", b.op("Sub", total, new), total, 1), [1])
        age = b.op("Sub", queries, b.op("Range", 0, total, 1))
        seen = b.op("GreaterOrEqual", age, 0)
        if window is not None:
            seen = b.op("And", seen, b.op("Less", age, window))
        real = b.op("Unsqueeze", b.cast(self.mask, ir.DataType.BOOL), [1, 2])
        return b.op("Where", b.op("And", seen, real), 0.0, _HIDDEN)


def _described(value: ir.Value, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
    value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
    return value
