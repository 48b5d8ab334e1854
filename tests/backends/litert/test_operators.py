"""Each of LiteRT's operators, in the stock interpreters beside the float model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from micro_support import graph_of, in_litert, in_micro, model_of, operators_of, schema
from support import SmallResNet, batches, mlp, relative_error, run, with_statistics
from torch import nn

import halka
from halka.backends.litert.layout import Builder, Value
from halka.backends.litert.network import Array
from halka.errors import ExportError


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        with_statistics(self)

    def forward(self, x):
        return self.function(x, *self.layers)


def written(model, data, folder):
    small = halka.quantize(model, data, target="litert")
    info = halka.export(small, path := folder / "model.tflite", data[0])
    assert not [note for note in info.notes if "Android" in note or "NOT VERIFIED" in note]
    return small, path


def check_outputs(model, path, x, most=0.06):
    """The file's inputs and feature maps have their channels last."""
    found = in_micro(
        path, x.movedim(1, -1) if list(graph_of(path).tensors[0].shape[1:]) != [*x.shape[1:]] else x
    )
    for at, (ours, exact) in enumerate(zip(found, model(x), strict=True)):
        ours = ours if ours.shape == exact.shape else ours.movedim(-1, 1)
        assert ours.shape == exact.shape and relative_error(ours, exact.detach()) < most, at


def test_a_resnet_is_to_the_int8_specification_and_runs_in_both_interpreters(tmp_path):
    model, data = SmallResNet(), batches(16, 3, 12, 10)
    small, path = written(model, data, tmp_path)
    assert operators_of(path) == [
        "CONV_2D",
        "MAX_POOL_2D",
        *["CONV_2D", "CONV_2D", "ADD"] * 2,
        "MEAN",
        "FULLY_CONNECTED",
    ]
    file, graph = model_of(path), graph_of(path)
    assert {tensor.type for tensor in graph.tensors} == {schema.TensorType.INT8, schema.TensorType.INT32}
    x, weights, bias = (graph.tensors[index] for index in graph.operators[0].inputs)
    assert list(x.shape) == [1, 12, 10, 3] and not weights.quantization.zeroPoint.any()
    np.testing.assert_array_equal(bias.quantization.scale, x.quantization.scale * weights.quantization.scale)
    store = small.stem[0].store
    np.testing.assert_array_equal(weights.quantization.scale, store.scale.flatten())
    codes = file.buffers[weights.buffer].data.view(np.int8).reshape(8, 3, 3, 3)
    np.testing.assert_array_equal(codes, store.matrix.codes().view(8, 3, 3, 3).permute(0, 2, 3, 1))
    content = path.read_bytes()
    assert content.index(codes.tobytes()) % 16 == 0

    step, images = graph.tensors[graph.outputs[0]].quantization.scale[0], data[1].movedim(1, -1)
    for found in (*in_micro(path, images), in_litert(path, images)):
        assert (found - run(small, data[1])).abs().max() < 2.1 * step
        assert relative_error(found, run(model, data[1])) < 0.02


@pytest.mark.parametrize("sides", [(10, 12), (11, 15)])
def test_windows_of_any_padding(sides, tmp_path):
    layers = [
        nn.Conv2d(4, 5, 3, 2, 1),
        nn.Conv2d(4, 5, (4, 2), padding="same"),
        nn.Conv2d(4, 5, 3, padding=2, dilation=2, bias=False),
        nn.Conv2d(4, 8, 3, 2, groups=4),
        nn.Conv2d(4, 6, 3, padding=(0, 3), groups=2),
        nn.Conv2d(4, 5, 3, padding=1, padding_mode="reflect"),
        nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 5, 3, 2), nn.ReLU6()),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AvgPool2d(3, 1, 1),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.AvgPool2d((2, 3)),
        nn.AdaptiveAvgPool2d((1, None)),
        nn.AdaptiveMaxPool2d(1),
        nn.ZeroPad2d((1, 0, 2, 1)),
        nn.Upsample((6, 7), mode="bilinear"),
    ]
    model, data = Calling(lambda x, *all: [each(x) for each in all], *layers), batches(8, 4, *sides)
    check_outputs(model, written(model, data, tmp_path)[1], data[0])


def test_activations_arithmetic_and_moves(tmp_path):
    scale, shift = torch.tensor([0.01, 1, 3, 0.5]).view(4, 1, 1), torch.randn(5, 7)

    def forward(x, conv, squeeze, norm, linear):
        y = conv(x)
        gate = F.hardsigmoid(squeeze(F.adaptive_avg_pool2d(y, 1)))
        return [
            *(f(y) for f in (F.hardswish, torch.sigmoid, torch.tanh, F.relu, F.relu6)),
            y.softmax(1),
            y * gate.expand_as(y),
            (y - x).relu(),
            (y - 1) * scale / 2 + shift,
            1 - y,
            norm(y).relu(),
            torch.cat([y, 2 * x, y.sigmoid()], 1),
            torch.cat([y[:, :1]] * 11, 2),
            y.mean(2),
            y.amax((2, 3)),
            y[:, :, -1],
            y.view(len(x), 2, 2, 5, 7).transpose(1, 2).reshape(len(x), -1),
            linear(y),
        ]

    model = Calling(forward, nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Linear(7, 3))
    check_outputs(model, written(model, data := batches(8, 4, 5, 7), tmp_path)[1], data[0], most=0.08)


def test_a_sensor_network_keeps_its_own_layout_and_flattens_for_nothing(tmp_path):
    layers = nn.Sequential(
        *(nn.Conv1d(3, 8, 5, padding=2), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(8, 8, 3, groups=8), nn.AvgPool1d(2), nn.Flatten(), nn.Dropout()),
        *(nn.Linear(56, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 4), nn.Softmax(1)),
    )
    model, data = Calling(lambda x, layers: [layers(x.transpose(1, 2))], layers), batches(16, 32, 3)
    path = written(model, data, tmp_path)[1]
    assert list(graph_of(path).tensors[0].shape) == [1, 32, 3]
    assert operators_of(path) == [
        *("RESHAPE", "CONV_2D", "MAX_POOL_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D"),
        *("FULLY_CONNECTED", "FULLY_CONNECTED", "SOFTMAX"),
    ]
    check_outputs(model, path, data[0], most=0.02)


@pytest.mark.parametrize("seed", range(30))
def test_any_chain_of_reshapes_and_transposes_arrives_in_order(seed):
    random, builder = np.random.default_rng(seed), Builder()
    x, value = (
        torch.arange(48).view(1, 4, 6, 2),
        Value.of(given := Array((1, 4, 6, 2)), (1, 4, 6, 2), range(4)),
    )
    for _ in range(3):
        shape = [[1, 4, 6, 2], [3, 16], [2, 2, 12], [1, 8, 1, 6], [4, 3, 2, 2]][random.integers(5)]
        order = random.permutation(len(shape)).tolist()
        for move in (lambda y: y.reshape(shape), lambda y: y.permute(order)):  # noqa: B023
            x, value = move(x), builder.moved(value, move)
    result, memory = builder.contiguous(value).array, {given: np.arange(48).reshape(given.shape)}
    for each in builder.network.operators:
        source, argument = memory[each.inputs[0]], each.inputs[1].data
        memory[each.output] = (
            source.transpose(argument) if each.kind == "TRANSPOSE" else source.reshape(argument)
        )
        assert memory[each.output].shape == each.output.shape
    np.testing.assert_array_equal(memory[result], x)


def test_tiny_weights_beside_a_large_bias(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(8, 2)).eval()
    for layer in model[::2]:
        nn.init.constant_(layer.weight, 1e-7), nn.init.constant_(layer.bias, 5)
    path = written(model, data := batches(8, 1, 2, 2), tmp_path)[1]
    torch.testing.assert_close(
        in_micro(path, data[0].movedim(1, -1))[0], torch.full((8, 2), 5.0), atol=0.03, rtol=0
    )


def test_pruned_and_trained_it_reloads_and_gives_the_same_file(tmp_path):
    model, data = nn.Sequential(SmallResNet(), nn.Softmax(1)).eval(), batches(16, 3, 8, 8)
    small = halka.quantize(halka.prune(model, data, amount=0.4, target="litert"), data, target="litert")
    trained = halka.finetune(small, [(x, torch.zeros(16).long()) for x in data], steps=10)
    halka.save(trained, tmp_path / "saved.safetensors")
    for name, each in {"a": trained, "b": halka.load(tmp_path / "saved.safetensors", model)}.items():
        halka.export(each, tmp_path / f"{name}.tflite", data[0])
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()
    assert not torch.equal(*(each.get_buffer("0.head.store.scale") for each in (trained, small)))
    graph = graph_of(tmp_path / "a.tflite")
    grid = graph.tensors[graph.outputs[0]].quantization
    assert (grid.scale[0], grid.zeroPoint[0]) == (1 / 256, -128)  # which the kernel insists on


def test_a_wrong_operator_is_caught_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(halka.backends.litert.lower._ACTIVATIONS, (0, 6), "RELU")
    model = Calling(lambda x, linear: (linear(x), F.relu6(x)), nn.Linear(4, 4))
    with pytest.raises(ExportError, match=r"relu6 \(as step \d of the graph\) differs .* by \d+ codes"):
        written(model, [8 * torch.randn(64, 4)], tmp_path)
    assert not (tmp_path / "model.tflite").exists()


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (nn.GELU(), r"gelu \(in 1\)"),
        (nn.LayerNorm(8), r"layer_norm \(in 1\)"),
        (nn.ConvTranspose1d(4, 4, 2), r"conv_transpose1d \(in 1\)"),
        (nn.Hardtanh(), r"hardtanh \(in 1\): of the clamps"),
        (nn.AdaptiveAvgPool1d(3), r"adaptive_avg_pool1d \(in 1\): \[8\] is no multiple of \[3\]"),
    ],
)
def test_other_operators_are_refused_by_name_before_calibration(layer, named, monkeypatch):
    monkeypatch.setattr("halka.session.Session.apply", None)
    with pytest.raises(ExportError, match=named):
        halka.compress(nn.Sequential(nn.Conv1d(4, 4, 1), layer).eval(), batches(4, 4, 8), target="litert")


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        (lambda x, linear: [y := linear(x), y[:, 0].clamp_(max=9)][0], "clamp in place on a view"),
        (lambda x, linear: [(y := linear(x)).view(-1, 2, 2), y.relu_()][0], "relu in place on a view"),
        (lambda x, linear: linear(x - x.mean(0)), "one sample at a time"),
        (lambda x, linear: F.pad(linear(x), (1, 1), value=2), r"pad \(after layers.0\)"),
    ],
)
def test_what_the_file_would_compute_otherwise_is_refused_before_calibration(forward, said, monkeypatch):
    monkeypatch.setattr("halka.steps.run.quantize_model", None)
    with pytest.raises(ExportError, match=said):
        halka.quantize(Calling(forward, nn.Linear(4, 4)), batches(8, 4), target="litert")


def test_what_would_leave_a_float_is_refused(tmp_path):
    model, data = mlp(), batches(8, 64)
    with pytest.raises(ExportError, match="cannot leave 2 in float"):
        halka.quantize(model, data, target="litert", skip="2")
    with pytest.raises(ExportError, match="no float operator"):
        halka.compress(model, data, target="litert", recipe="int8-weights")
    with pytest.raises(ExportError, match='target="litert"'):
        halka.export(halka.quantize(model, data, activations="static"), tmp_path / "a.tflite", data[0])
    with pytest.raises(ExportError, match="has 6 to 9 in dimension 2"):
        uneven = [torch.randn(4, 2, length) for length in (6, 9, 6, 6)]
        halka.compress(nn.Sequential(nn.Conv1d(2, 2, 1)), uneven, eval_data=uneven, target="litert")
