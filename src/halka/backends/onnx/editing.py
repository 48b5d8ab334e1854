"""Writing a model that came from an ONNX file: its own graph, with the layers as they now are."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from halka.backends.backend import ExportInfo, ExportOptions
from halka.backends.onnx.builder import Builder
from halka.backends.onnx.export import Dialect, exportable_copy
from halka.backends.onnx.naming import SCOPES, name_nodes
from halka.backends.onnx.skeleton import DOMAIN, Parts
from halka.backends.onnx.support import is_integer_conv
from halka.backends.tracing import example_batch
from halka.backends.verify import verify
from halka.errors import ExportError
from halka.files import staged_file
from halka.graph.capture import PREFIX
from halka.layers import CompressedConv, CompressedEmbedding, CompressedLinear, rounds_windows, stores_of
from halka.layers.factored import FactoredEmbedding, FactoredLinear
from halka.lifting import OnnxModel
from halka.lifting import layers as lifted_layers
from halka.lifting.files import in_opset
from halka.lifting.nodes import attributes_of
from halka.lifting.outline import edges_of

_WITH_NAMED_INITIALIZERS = 4  # the first IR version in which they need not be inputs


def export_edited(
    dialect: Dialect, model: OnnxModel, path: Path, example: Any, options: ExportOptions
) -> ExportInfo:
    """In the lowest of the dialect's opsets in which the runtime takes the new nodes, or the file's own."""
    copy, lifted = exportable_copy(model, dialect.target), model.lifted
    assert isinstance(copy, OnnxModel)
    inputs = example_batch(copy, example, options.forward).inputs
    own = lifted.skeleton.opset_imports[""]
    *earlier, last = sorted({max(own, opset) for opset in dialect.opsets})
    with staged_file(path) as scratch:
        for opset in (*earlier, last):
            dialect.write(_edited(dialect, copy, opset), copy, scratch)
            try:
                file = dialect.open(scratch)
                break
            except ExportError:
                if opset == last:
                    raise
        if lifted.held:
            file(inputs)
            file = dialect.open(scratch, held=lifted.held)
        error = verify(dialect.target.kernels, file, copy, [inputs])
        del file  # it is opened again next, and Windows cannot move a mapped file
        operators = dialect.operators(scratch)
        files = [path.with_name(each.name) for each in sorted(scratch.parent.iterdir())]
    return ExportInfo(files, error, dialect.notes(copy), operators)


def _edited(dialect: Dialect, model: OnnxModel, opset: int) -> ir.Model:
    file = ir.serde.deserialize_model(in_opset(ir.serde.serialize_model(model.lifted.skeleton), opset))
    graph = file.graph
    _Layers(graph, model).fill()
    dialect.lower_layers(file, model)
    passes.RemoveUnusedNodesPass()(file)
    passes.DeduplicateInitializersPass()(file)  # a traced graph has thousands of equal scalars
    name_nodes(graph, model)
    passes.NameFixPass()(file)
    del graph.opset_imports[lifted_layers.DOMAIN]
    for node in graph.all_nodes():
        node.metadata_props.clear()
        node.doc_string = None
        for value in (x for x in node.outputs if x not in graph.outputs):
            value.shape = None  # pruning may have changed it
            value.metadata_props.clear()
            value.type = value.type if value.is_graph_output() else None
    least = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    file.ir_version = max(file.ir_version, least, _WITH_NAMED_INITIALIZERS)
    return file


class _Layers:
    """Turns a skeleton's placeholders into float nodes, and into the placeholders that `lower` takes."""

    def __init__(self, graph: ir.Graph, model: OnnxModel) -> None:
        self.b, self.model = Builder(graph), model
        self.paths = Parts(model).paths
        self.names = {x: name for name, x in model.named_parameters()}
        self.users = Counter(x for _, x in model.named_parameters(remove_duplicate=False))

    def fill(self) -> None:
        b, model, lifted = self.b, self.model, self.model.lifted
        edges = edges_of(model)
        for name, attribute in lifted.constants.items():
            b.graph.initializers[name].replace_all_uses_with(
                self._stored(model.get_parameter(f"{lifted_layers.CONSTANTS}.{attribute}"), name)
            )
        for node in list(b.graph.all_nodes()):
            b.before, outputs = node, node.outputs
            if node.domain == lifted_layers.DOMAIN:
                outputs = [self._fill_layer(node)]
            elif path := lifted.reshapes.get(str(outputs[0].name)):
                changes: Any = model.get_submodule(path).changes
                if any(changes):
                    node.replace_input_with(1, b.op("Add", node.inputs[1], changes))
            for value in outputs:
                if quantizer := edges.get(name := str(value.name)):
                    value = _followed(value, "Quantize", DOMAIN, part=f"/{self.paths[quantizer]}")
                if lifted.held and name in lifted.held.watched:  # lowering renames a placeholder's output
                    _followed(value, "Identity")

    def _fill_layer(self, node: ir.Node) -> ir.Value:
        settings = attributes_of(node)
        layer, old = self.model.get_submodule(path := settings.pop(lifted_layers.PART)), node.outputs[0]
        node.metadata_props[SCOPES] = repr([PREFIX + path, ""])
        if node.op_type == "Weight":
            new = self.b.op("Reshape", self._weight(layer), list(settings["shape"]))
        elif node.op_type in ("Linear", "Embedding"):
            new = (self._linear if node.op_type == "Linear" else self._embedding)(layer, node.inputs[0])
        else:
            new = self._convolution(node.op_type, layer, node.inputs[0], settings)
        if new.uses() or new.is_graph_output():  # another layer is the very same
            node.prepend(copy := ir.node("Identity", [new]))
            new = copy.outputs[0]
        _succeed(old, new)
        node.graph.remove(node, safe=True)  # type: ignore[union-attr]
        return new

    def _part(self, kind: str, module: nn.Module, *inputs: Any) -> ir.Value:
        return self.b.op(kind, *inputs, domain=DOMAIN, part=f"/{self.paths[module]}")

    def _stored(self, values: Tensor, name: str) -> ir.Value:
        """What a file had in float16 stays so."""
        if self.model.lifted.in_half and torch.equal(values.half().float(), values):
            if self.b.before is None:
                self.b.before = self.b.graph[0]
            return self.b.cast(self.b.constant(values.half(), name))
        return self.b.constant(values, name)

    def _weight(self, layer: Any) -> ir.Value:
        if stores := stores_of(layer):
            return self._part("Weight", stores["weight"])
        return self._stored(layer.weight, self.names[layer.weight])

    def _bias(self, layer: Any) -> list[ir.Value]:
        return [] if layer.bias is None else [self._stored(layer.bias, self.names[layer.bias])]

    def _linear(self, layer: Any, x: Any) -> ir.Value:
        if isinstance(layer, FactoredLinear):
            return self._linear(layer.up, self._linear(layer.down, x))
        if isinstance(layer, CompressedLinear):
            return self._part("Linear", layer, x)
        if self.users[layer.weight] > 1:
            weight = self.b.op("Transpose", self._weight(layer), perm=[1, 0])
        else:
            weight = self._stored(layer.weight.T, self.names[layer.weight])
        y = self.b.op("MatMul", x, weight)
        return y if layer.bias is None else self.b.op("Add", y, *self._bias(layer))

    def _embedding(self, layer: Any, index: Any) -> ir.Value:
        if isinstance(layer, FactoredEmbedding):
            rest = self._embedding(layer.rest, self.b.op("Gather", layer.slots, index))
            return self.b.op("Add", self._linear(layer.up, self._embedding(layer.down, index)), rest)
        if isinstance(layer, CompressedEmbedding):
            return self._part("Embedding", layer, index)
        return self.b.op("Gather", self._weight(layer), index)

    def _convolution(self, kind: str, layer: Any, x: Any, settings: dict[str, Any]) -> ir.Value:
        if rounds_windows(layer):
            return self._part("Windows", layer, self._padded(layer, x, **settings))
        compressed = isinstance(layer, CompressedConv)
        if compressed and layer.input_quantizer is not None:
            x = self._part("Quantize", layer.input_quantizer, x)
        if compressed and is_integer_conv(layer):
            parts = [self._part("ConvWeight", layer), self._part("ConvBias", layer)]
        else:
            parts = [self._weight(layer), *self._bias(layer)]
        settings |= {"group": layer.groups, "strides": list(layer.stride)}
        y = self.b.op(kind, x, *parts, **settings)
        return (
            self._part("Quantize", layer.output_quantizer, y) if compressed and layer.output_quantizer else y
        )

    def _padded(
        self, conv: Any, x: Any, pads: Sequence[int] = (0, 0), auto_pad: str = "", **_: Any
    ) -> ir.Value:
        """The input of a Conv1d."""
        b = self.b
        if not auto_pad.startswith("SAME"):
            return b.op("Pad", x, [0, 0, pads[0], 0, 0, pads[1]]) if any(pads) else x
        over = b.op("Mod", b.op("Sub", b.op("Gather", b.op("Shape", x), [2]), 1), conv.stride[0])
        total = b.op("Max", b.op("Sub", (conv.kernel_size[0] - 1) * conv.dilation[0], over), 0)
        before = b.op("Div", b.op("Add", total, int(auto_pad == "SAME_LOWER")), 2)
        return b.op("Pad", x, b.op("Concat", [0, 0], before, [0, 0], b.op("Sub", total, before), axis=0))


def _followed(value: ir.Value, kind: str, domain: str = "", **attributes: Any) -> ir.Value:
    """The output of a new node on `value`, which takes its place and its name."""
    source, node = value.producer(), ir.node(kind, [None], attributes, domain=domain)
    assert source is not None and source.graph is not None
    node.metadata_props.update(source.metadata_props)
    source.graph.insert_after(source, node)
    node.outputs[0].name = f"{value.name}_before_{kind}"
    _succeed(value, node.outputs[0])
    node.replace_input_with(0, value)
    return node.outputs[0]


def _succeed(old: ir.Value, new: ir.Value) -> None:
    """`new` takes the place and the name of `old`."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name
    new.type, new.shape = old.type, old.shape
