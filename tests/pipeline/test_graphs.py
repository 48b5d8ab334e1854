"""What a task or a model's source may do in its own way, through the whole pipeline."""

import onnx
import onnxruntime
import pytest
import torch
from support import batches
from torch import nn

import halka
from halka.calibration import Batch
from halka.errors import ExportError
from halka.layers.source import Source, attach_source
from halka.tasks import table
from halka.tasks.generic import Generic
from halka.tasks.task import MAIN

pytestmark = pytest.mark.usefixtures("unmeasured")
STEPS = 3


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.step = nn.Linear(16, 32), nn.Sequential(nn.Linear(32, 32), nn.Tanh())

    def forward(self, input):
        state = self.encoder(input)
        for _ in range(STEPS):
            state = self.step(state)
        return state


class Generation(Generic):
    kind, graph_names = "generation", (MAIN, "step")

    def graphs(self, model):
        return {MAIN: model.encoder, "step": model.step}

    def examples(self, model, batch):
        return {MAIN: batch, "step": Batch({"input": model.encoder(batch.inputs["input"]).detach()})}

    def drive(self, graphs, batch):
        outputs = graphs[MAIN](batch)
        for _ in range(STEPS):
            outputs = graphs["step"](Batch({"input": outputs["output"]}))
        return outputs


def test_a_task_drives_several_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr("halka.pipeline.opening.task_for", lambda x: Generation.of(halka.tasks.task_for(x)))
    monkeypatch.setitem(table.TASKS, Generation.kind, Generation)
    model, data = Generator(), batches(16, 16)
    report = halka.compress(model, data, eval_data=data[:1], out=tmp_path).report
    files = tmp_path / "model.onnx", tmp_path / "step.onnx"
    assert report.compressed.bytes == sum(file.stat().st_size for file in files)
    encoder, step = map(onnxruntime.InferenceSession, files)
    state = data[0].numpy()
    for session in (encoder, *[step] * STEPS):
        (state,) = session.run(None, {"input": state})
    exact = model(data[0]).detach()
    error = float((torch.from_numpy(state) - exact).norm() / exact.norm())
    assert report.quality.agreement["relative_error"] == pytest.approx(error, rel=1e-3)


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
