"""What a model's source may do in its own way, through the whole pipeline."""

import onnx
import pytest
from support import batches
from torch import nn

import halka
from halka.errors import ExportError
from halka.layers.source import Source, attach_source

pytestmark = pytest.mark.usefixtures("unmeasured")


class OwnGraph(Source):
    writes = frozenset({".onnx"})

    def __init__(self, factor):
        self.factor = factor

    def write(self, model, path):
        text = "own (float[n, 16] input) => (float[n, 4] y) { y = Gemm<transB=1>(input, w, b) }"
        graph = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
        for name, values in (("w", self.factor * model[0].weight), ("b", model[0].bias)):
            graph.graph.initializer.append(onnx.numpy_helper.from_array(values.detach().numpy(), name))
        onnx.save(graph, path)


def test_a_source_writes_the_layers_back_and_is_checked(tmp_path):
    model, data = nn.Sequential(nn.Linear(16, 4)), batches(16, 16)
    attach_source(model, OwnGraph(factor=1))
    small = halka.compress(model, data, recipe="int8-weights", out=tmp_path).model
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert graph.name == "own"
    assert (onnx.numpy_helper.to_array(graph.initializer[0]) == small[0].weight.numpy()).all()
    attach_source(model, OwnGraph(factor=2))
    with pytest.raises(ExportError, match="differs"):
        halka.compress(model, data, recipe="int8-weights")
