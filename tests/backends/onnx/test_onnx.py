"""Exported files, run by a stock ONNX Runtime session with default options."""

import shutil
import weakref
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from support import (
    SideBySide,
    SmallResNet,
    batches,
    exported,
    mlp,
    relative_error,
    run,
    stock_session,
    tiny_gpt2,
    tokens,
    with_statistics,
)
from torch import nn

import halka
from halka import Format
from halka.backends.onnx.export import DIALECT, export_traced
from halka.backends.onnx.file import OnnxFile

FLOAT_KERNELS = {"Conv", "FusedConv", "MatMul", "FusedMatMul", "Gemm", "FusedGemm"}


def one_block():
    model = SmallResNet()
    del model.blocks[1]
    return model


def assert_each_matches(layers, folder, x, tolerance=1e-5):
    model = SideBySide(layers)
    predict, info = exported(model, folder, x)
    for layer, found, exact in zip(layers, predict(x), run(model, x), strict=True):
        assert relative_error(found, exact) < tolerance, layer
    return info


WEIGHTS = [
    *(f"int{bits}" for bits in (2, 3, 4, 5, 6, 7, 8, 16)),
    *("nf4", "pow2", "kmeans3", "fp8_e4m3", "e2m2", "fp16", "bf16", "tf32", "e4m6"),
    Format("int4", group_size=16),
    Format("int4", group_size=24),
    Format("int5", granularity="tensor"),
    Format("int8", symmetric=False, group_size=32),
    Format("int16", symmetric=False),
]


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Linear(37, 5), torch.linspace(-2, 3, 222).view(2, 3, 37)),
        (lambda: nn.Embedding(11, 37), torch.tensor([[0, 10, 3], [5, 5, 1]])),
        (lambda: nn.ConvTranspose1d(4, 6, 5, groups=2), torch.linspace(-2, 3, 56).view(2, 4, 7)),
    ],
)
def test_every_weight_format_is_exact_in_the_runtime(make, x, tmp_path):
    info = assert_each_matches([halka.quantize(make(), weights=grid) for grid in WEIGHTS], tmp_path, x)
    assert any("no tf32" in note for note in info.notes)


def test_a_4_bit_table_is_looked_up_packed(tmp_path):
    grids = ["int4", Format("int4", group_size=16), Format("int4", group_size=64, symmetric=False)]
    tables = [halka.quantize(nn.Embedding(11, 128), weights=grid) for grid in grids]
    info = assert_each_matches(tables, tmp_path, torch.tensor([[0, 10, 3], [5, 5, 1]]))
    assert info.operators["GatherBlockQuantized"] == 3


ACTIVATIONS = [
    {"activations": "static"},
    {"activations": "static", "weights": "int4", "activation_format": "int4"},
    {
        "activations": "static",
        "weights": Format("int8", symmetric=False),
        "activation_format": Format("int8"),
    },
    {"activations": "static", "weights": Format("int8", granularity="tensor"), "calibration": (-1, 1)},
    {"activations": "static", "activation_format": Format("int16"), "calibration": (-1, 1)},
    {"activations": "static", "weights": "nf4", "activation_format": "bf16"},
]
DYNAMIC = [
    {},
    {"weights": "int4"},
    {"weights": "int3"},
    {"weights": "int6", "activation_format": "int5"},
    {"activation_format": Format("int8", symmetric=False, granularity="tensor")},
    {"activation_format": Format("int6", symmetric=False, granularity="token")},
    {"activation_format": "fp16"},
]


def test_activation_formats_match_in_linear_layers(tmp_path):
    data = batches(16, 3, 40)
    options = [*ACTIVATIONS, *({"activations": "dynamic", **each} for each in DYNAMIC)]
    layers = [halka.quantize(nn.Linear(40, 8), data, **each) for each in options]
    info = assert_each_matches(layers, tmp_path, data[0], 1e-3)
    assert any("no integer kernel" in note for note in info.notes)


def test_activation_formats_match_in_convolutions(tmp_path):
    data = batches(8, 4, 6, 6)
    layers = [halka.quantize(nn.Conv2d(4, 8, 3), data, **each) for each in ACTIVATIONS]
    assert assert_each_matches(layers, tmp_path, data[0], 3e-3).operators["QLinearConv"] == 3


@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_top_codes_do_not_saturate(kind, tmp_path):
    x, layers = torch.ones(2, 64) if kind == "linear" else torch.ones(2, 64, 5, 5), []
    for groups in [1] if kind == "linear" else [1, 64]:
        layer = nn.Linear(64, 16) if kind == "linear" else nn.Conv2d(64, 64, 3, groups=groups)
        layer.weight.data.fill_(1)[::2] *= -1
        for weights in ("int8", Format("int8")):
            small = halka.quantize(layer, [x], weights=weights, activations="static", calibration="minmax")
            assert small.store.data.max() == (64 if weights == "int8" and groups == 1 else 127)
            layers.append(small)
    predict, info = exported(SideBySide(layers), tmp_path, x)
    for small, found in zip(layers, predict(x), strict=True):
        step = 1e-3 if kind == "linear" else float(small.output_quantizer.scale)
        assert (found - run(small, x)).abs().max() <= step * 1.001, small
    assert not FLOAT_KERNELS & info.operators.keys()


def test_a_bias_far_above_the_weights_does_not_overflow(tmp_path):
    layer, x = nn.Conv2d(1, 2, 1), torch.randn(4, 1, 5, 5)
    layer.weight.data.fill_(1e-7)
    layer.bias.data.fill_(5)
    small = halka.quantize(layer, [x], activations="static")
    predict, info = exported(small, tmp_path, x)
    assert info.operators["QLinearConv"] == 1
    assert (predict(x) - 5).abs().max() < 0.03 and (run(small, x) - 5).abs().max() < 0.03


def test_ties_round_alike_in_training_in_the_module_and_in_the_file(tmp_path):
    layer = nn.Linear(8, 8, bias=False)
    layer.weight.data = torch.eye(8)
    small = halka.quantize(layer, activations="static", calibration=(-3 * 0.25, 252 * 0.25))
    assert small.input_quantizer.zero_point == 3
    x = (torch.arange(-3, 5)[None] + 0.5) * 0.25
    expected = torch.tensor([[-2.0, -2, 0, 0, 2, 2, 4, 4]]) * 0.25
    predict, _ = exported(small, tmp_path, x)
    for found in (small.train()(x.clone().requires_grad_()), small.eval()(x), predict(x)):
        assert torch.equal(found.detach(), expected)


def test_a_rows_answer_does_not_depend_on_its_neighbour(tmp_path):
    data, recipes = batches(64, 64), ["int8", "int8-dynamic", "int4-dynamic", "int4-weights"]
    small, row = SideBySide(halka.quantize(mlp(), data, recipe=each) for each in recipes), data[0][:1]
    predict, _ = exported(small, tmp_path, row)
    for answer in (predict, small):
        torch.testing.assert_close(answer(torch.cat([row, 1000 * row]))[:, :1], answer(row))


def test_a_residual_network_runs_as_one_integer_chain_at_any_size(tmp_path):
    small = halka.quantize(SmallResNet(), batches(8, 3, 12, 12), activations="static")
    example = torch.randn(1, 3, 12, 12).contiguous(memory_format=torch.channels_last)
    predict, info = exported(small, tmp_path, example)
    assert (info.operators["QLinearConv"], info.operators["QLinearAdd"]) == (5, 1)
    assert info.operators["QuantizeLinear"] == 2 and not FLOAT_KERNELS & info.operators.keys()
    assert OnnxFile(tmp_path / "model.onnx").shapes == {"image": ["batch", 3, "height", "width"]}
    for shape in ((1, 3, 12, 12), (2, 3, 12, 12), (7, 3, 18, 10)):
        x = torch.randn(shape)
        assert relative_error(predict(x), run(small, x)) < 0.005
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)


def test_a_layer_left_in_float_stays_in_float_in_the_runtime(tmp_path):
    data = batches(8, 3, 12, 12)
    small = halka.quantize(one_block(), data, activations="static", skip="blocks.0.conv1")
    assert exported(small, tmp_path, data[0])[1].operators["QLinearConv"] == 2


def test_operator_rules_cover_other_blocks(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Conv1d(4, 8, 3, padding="same"), nn.Conv1d(4, 8, 1)
            self.depthwise, self.norm = nn.Conv1d(16, 16, 3, groups=16), nn.BatchNorm1d(16)
            self.up, self.last = nn.ConvTranspose1d(16, 4, 2, 2), nn.Conv1d(4, 4, 1)

        def forward(self, x):
            y = torch.cat([nn.functional.relu6(self.a(x)), nn.functional.leaky_relu(self.b(x))], 1)
            return self.last(self.up(nn.functional.silu(self.norm(self.depthwise(y)))))

    data = batches(8, 4, 20)
    small = halka.quantize(with_statistics(Net()), data, activations="static")
    predict, info = exported(small, tmp_path, data[0])
    assert info.operators["QLinearConv"] == 4 and info.operators["QLinearConcat"] == 1
    x = torch.randn(3, 4, 31)
    assert relative_error(predict(x), run(small, x)) < 0.01


@pytest.mark.parametrize(("recipe", "bits"), [("int8", 8), ("int4-weights", 5), ("fp16", 16)])
def test_a_tied_embedding_is_stored_once(recipe, bits, tmp_path):
    small = halka.quantize(tiny_gpt2(20000), tokens(), recipe=recipe)
    predict, _ = exported(small, tmp_path, tokens(2)[0])
    halka.save(small, tmp_path)
    for name in ("model.onnx", "halka.safetensors"):
        assert (tmp_path / name).stat().st_size < 1.5 * 20000 * 32 * bits / 8
    loaded, batch = halka.load(tmp_path), tokens(3, 7)[0]
    assert loaded.lm_head.store is loaded.transformer.wte.store
    assert relative_error(predict(batch), run(loaded, batch)) < 0.02


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_export_at_any_length(kind, tmp_path):
    small = halka.quantize(kind(8, 16, bidirectional=True))
    predict, _ = exported(small, tmp_path, torch.randn(5, 1, 8))
    x = torch.randn(9, 3, 8)
    assert relative_error(predict(x), run(small, x)) < 1e-4


def test_a_recurrent_state_is_an_input_and_an_output(tmp_path):
    model = nn.LSTM(8, 16, num_layers=2, batch_first=True, bias=False)

    def call(rows, length):
        return {"input": torch.randn(rows, length, 8), "hx": tuple(torch.randn(2, 2, rows, 16))}

    halka.export(model, tmp_path / "m.onnx", call(3, 5))
    inputs = call(7, 11)
    y, state = model(**inputs)
    torch.testing.assert_close(list(OnnxFile(tmp_path / "m.onnx")(inputs).values()), [y, *state])


@pytest.mark.parametrize("io", ["uint8", "int8"])
def test_eight_bit_inputs_and_outputs(io, tmp_path):
    model, data = one_block(), batches(8, 3, 12, 12)
    recipe = halka.Recipe.load({"steps": [{"quantize": {"activations": "static", "io": io}}]})
    halka.save(halka.quantize(model, data, recipe=recipe), tmp_path)
    predict, _ = exported(halka.load(tmp_path, model), tmp_path, data[0])
    runner = OnnxFile(tmp_path / "model.onnx")
    codes = torch.from_numpy(runner.feed({"image": data[0]})["image"])
    assert codes.dtype == predict(codes).dtype == getattr(torch, io)
    assert relative_error(runner({"image": data[0]})["output"], run(model, data[0])) < 0.03


def test_a_half_precision_model_exports_as_float32(tmp_path):
    data = batches(8, 3, 12, 12)
    small = halka.quantize(one_block().bfloat16(), data, activations="static")
    predict, _ = exported(small, tmp_path, data[0])
    assert relative_error(predict(data[0]), run(small, data[0].bfloat16())) < 0.03


def test_weights_past_the_limit_go_to_a_file_that_moves_with_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("halka.backends.onnx.export.INLINE_LIMIT", 1000)
    small, x = halka.quantize(mlp(), activations="dynamic"), torch.randn(2, 64)
    info = halka.export(small, tmp_path / "a" / "m.onnx", x)
    assert [file.name for file in info.files] == ["m.onnx", "m.onnx.data"]
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert relative_error(stock_session(tmp_path / "b" / "m.onnx")(x), run(small, x)) < 1e-3


def test_a_file_that_answers_wrongly_is_never_left(tmp_path, monkeypatch):
    data = batches(32, 64)
    small = halka.quantize(mlp(), data, activations="static")
    (tmp_path / "m.onnx").write_text("earlier")
    monkeypatch.setattr(
        "halka.backends.onnx.activations.static_parameters", lambda _: (np.float32(0.5), np.uint8(9))
    )
    with pytest.raises(halka.HalkaError, match="differs from the model's"):
        halka.export(small, tmp_path / "m.onnx", data[0])
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert (tmp_path / "m.onnx").read_text() == "earlier"


def test_a_graph_that_is_wrong_at_a_second_shape_is_caught(tmp_path):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 if x.shape[1] < 5 else -1)

    model, x = Net(4, 4), torch.randn(2, 4, 4)
    with pytest.warns(halka.HalkaWarning, match="takes only 4 in dimension 1 of 'x'"):
        predict, _ = exported(model, tmp_path, x)
    assert relative_error(predict(x[:1]), run(model, x[:1])) < 1e-5


def test_a_failed_attempt_lets_go_of_its_file_before_the_next_is_written(tmp_path):
    opened, alive = weakref.WeakSet(), []

    def open_file(path):
        opened.add(file := DIALECT.open(path))
        return file

    def write(*arguments):
        alive.append(len(opened))
        DIALECT.write(*arguments)

    model = nn.Identity()
    model.forward = lambda x: -x if x.shape[0] % 2 else x + 1
    dialect = replace(DIALECT, open=open_file, write=write)
    export_traced(dialect, model, tmp_path / "m.onnx", torch.randn(2), None)
    assert alive == [0, 0]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, :100] if x.shape[1] > 100 else x,
        lambda x: F.pad(x, (0, 0, 0, 1)) if x.shape[1] % 2 else x,
    ],
)
def test_a_branch_on_the_length_fixes_the_length(change, tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 4))
    model[0].forward = change
    with pytest.warns(halka.HalkaWarning, match="takes only 32 in dimension 1"):
        halka.export(model, tmp_path / "m.onnx", torch.randn(2, 32, 4))


def test_len_leaves_the_batch_free_and_the_example_always_fits(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.RNN(4, 4, batch_first=True)

        def forward(self, x):
            return self.rnn(x)[0].reshape(len(x), -1)

    model, x = Net(), torch.randn(7, 1, 4)
    predict, _ = exported(model, tmp_path, x[:4])
    assert relative_error(predict(x), run(model, x)) < 1e-5


def test_refusals_name_what_would_work(tmp_path):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    x = torch.ones(2, 64)
    small = halka.quantize(mlp(), activations="dynamic", activation_format="fp8_e4m3")
    for model, name, example, message in [
        (small, "m.onnx", x, r"halka\.quantize\(.*activation_format='int8'"),
        (mlp(), "m.mlmodel", x, r"\.onnx"),
        (mlp(), "m.onnx", x[:, :3], r"input \[2, 3\]"),
        (Branching(64, 64), "m.onnx", x, "control flow"),
    ]:
        with pytest.raises(halka.HalkaError, match=message):
            halka.export(model, tmp_path / name, example)
    assert not list(tmp_path.iterdir())
