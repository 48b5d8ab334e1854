"""Convolutions that a plain static range serves badly: those of speech, and those before a frozen norm."""

import pytest
import torch
from support import (
    batches,
    exported,
    model_error,
    on_reference,
    relative_error,
    run,
    stock_openvino,
    stock_session,
)
from torch import nn
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import halka
from halka.backends.onnx.target import TARGET
from halka.calibration import iter_batches
from halka.layers import manifest_of, rounds_windows
from halka.search.rounding import measure_rounding
from halka.spec import Option


def speech(length=60):
    """Loud for a moment, and otherwise quiet."""
    x = torch.randn(2, 32, length)
    x[..., :3] *= 300
    return x


class Listener(nn.Module):
    def __init__(self, *convs):
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.eval()

    def forward(self, x):
        return torch.cat([nn.functional.layer_norm(conv(x).mT, [256]) for conv in self.convs], 1)


def test_a_wide_conv1d_gets_a_scale_for_each_window_where_a_static_range_is_too_coarse(tmp_path):
    model = Listener(
        nn.Conv1d(32, 256, 3, stride=2, bias=False),
        nn.Conv1d(32, 256, 4, dilation=2, padding=3, padding_mode="reflect"),
    )
    data, unseen = [speech() for _ in range(4)], speech(41)
    assert model_error(halka.quantize(model, data, activations="static", max_error=None), model, unseen) > 0.2
    with pytest.warns(halka.HalkaWarning, match="dynamic activations"):
        small = halka.quantize(model, data, activations="static")
    assert all(map(rounds_windows, small.convs)) and not manifest_of(small).left_in_float
    assert model_error(small, model, unseen) < 0.03
    assert relative_error(run(small, unseen), on_reference(small, unseen).detach()) < 1e-3

    halka.save(small, tmp_path / "small.safetensors")
    assert torch.equal(run(halka.load(tmp_path / "small.safetensors", model), unseen), run(small, unseen))
    predict, info = exported(small, tmp_path, data[0])
    assert info.operators["MatMulIntegerToFloat"] == 2 and not info.notes
    assert relative_error(predict(unseen), run(small, unseen)) < 1e-3
    halka.export(small, tmp_path / "model.xml", data[0])  # where they compute in float
    assert relative_error(stock_openvino(tmp_path / "model.xml")(unseen), run(model, unseen)) < 0.03


def test_a_search_is_offered_windows_for_a_wide_conv1d_alone():
    model, data = (
        Listener(nn.Conv1d(32, 256, 3, bias=False), nn.Conv1d(32, 256, 1)),
        [speech() for _ in range(4)],
    )
    small = halka.quantize(model, data, activations="static", max_error=None)
    found = measure_rounding(small, model, list(iter_batches(model, data)), TARGET)
    wide, narrow = (
        x.weights[TARGET.options["conv"].index(Option("int8", "dynamic"))] for x in found.families
    )
    assert wide < 0.01 and narrow > 1
    assert all(site.dynamic < site.static / 100 for site in found.sites)


@pytest.mark.parametrize(
    "padding", [{"pads": [1, 2]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
)
def test_the_windows_of_an_onnx_file_are_padded_as_it_says(padding, tmp_path):
    import onnx
    from onnx import helper

    ports = [[helper.make_tensor_value_info(x, 1, ["n", width, x])] for x, width in (("x", 32), ("y", 256))]
    weight = onnx.numpy_helper.from_array(torch.randn(256, 32, 4).numpy(), "w")
    conv = helper.make_node("Conv", ["x", "w"], ["y"], strides=[2], **padding)
    graph, opset = helper.make_graph([conv], "conv", *ports, [weight]), [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opset, ir_version=8), given := tmp_path / "given.onnx")
    predict, info = exported(halka.quantize(halka.load(given), activations="dynamic"), tmp_path, speech())
    assert info.operators["MatMulIntegerToFloat"] == 1
    for x in (torch.randn(1, 32, 20), torch.randn(3, 32, 21)):
        assert relative_error(predict(x), stock_session(given)(x)) < 0.03


class Backbone(nn.Module):
    """Only the first two convolutions are followed by arithmetic that can fold."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, bias=bool(n)) for n in range(4))
        self.frozen, self.by_channel = DetrFrozenBatchNorm2d(8), nn.Parameter(torch.rand(8, 1, 1) + 0.5)
        self.norms = nn.Sequential(nn.GroupNorm(2, 8), nn.GroupNorm(8, 8))
        for x in (*self.frozen.buffers(), *self.norms.parameters()):
            nn.init.uniform_(x, 0.5, 1.5)
        self.eval()

    def forward(self, x):
        x = self.frozen(self.convs[0](x)).relu()
        x = (self.by_channel * self.convs[1](x) - self.by_channel) / self.by_channel.sqrt()
        x = self.by_channel - self.convs[2](x)
        return self.norms(self.convs[3](x) * self.by_channel.view(8))  # along the width


def test_a_frozen_batch_norm_folds_into_its_convolution(tmp_path):
    model, (*data, unseen) = Backbone(), batches(4, 8, 6, 8, count=5)
    small = halka.quantize(model, data, activations="static", max_error=None)
    assert small.folded_affine == ["convs.0", "convs.1"] and model_error(small, model, unseen) < 0.06
    halka.save(small, tmp_path / "small.safetensors")
    assert torch.equal(
        run(halka.load(tmp_path / "small.safetensors", Backbone()), unseen), run(small, unseen)
    )
    predict, info = exported(small, tmp_path, unseen)
    assert info.operators["InstanceNormalization"] == 2 and info.operators["DequantizeLinear"] == 2
    assert relative_error(predict(unseen), run(small, unseen)) < 0.02


def test_a_checkpoint_from_before_that_folding_keeps_its_arithmetic(tmp_path, monkeypatch):
    model, data = Backbone(), batches(4, 8, 6, 8)
    with monkeypatch.context() as patch:
        patch.setattr("halka.graph.static.fold_affine", lambda *_: [])
        halka.save(small := halka.quantize(model, data, activations="static", max_error=None), tmp_path / "a")
    assert torch.equal(run(halka.load(tmp_path / "a", model), data[0]), run(small, data[0]))
