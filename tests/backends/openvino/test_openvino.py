"""OpenVINO files, run by the stock runtime."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tiny_hub
import torch
from commands import run_json as command
from support import (
    SideBySide,
    SmallResNet,
    batches,
    mlp,
    relative_error,
    run,
    stock_openvino,
    tiny_bert,
    tokens,
)
from torch import nn

import halka
from halka import Format
from halka.backends.openvino.backend import OpenVinoRunner
from halka.backends.openvino.file import core
from halka.backends.openvino.timing import timings
from halka.backends.timing import Product
from halka.errors import ExportError

memory = OpenVinoRunner.memory


def exported(model, folder, example):
    info = halka.export(model, folder / "model.xml", example)
    assert [file.name for file in info.files] == ["model.bin", "model.xml"]
    return stock_openvino(folder / "model.xml"), info


def assert_each_matches(layers, folder, x, tolerance=1e-5):
    model = SideBySide(layers)
    predict, info = exported(model, folder, x)
    for layer, found, exact in zip(layers, predict(x), run(model, x), strict=True):
        assert relative_error(found, exact) < tolerance, layer
    return info


def constants(path):
    graph = core().read_model(str(path))
    return {op.get_friendly_name(): op for op in graph.get_ops() if op.get_type_name() == "Constant"}


def precisions(path):
    """Of the inputs of each product, as the runtime computes it."""
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    ops = core().compile_model(str(path), "CPU", settings).get_runtime_model().get_ordered_ops()
    products = (
        x for x in ops if x.get_rt_info()["layerType"].astype(str) in ("Convolution", "FullyConnected")
    )
    return [tuple(op.input(index).get_element_type().get_type_name() for index in (0, 1)) for op in products]


WEIGHTS = [
    *("int3", "int4", "int6", "int8", "int16", "nf4", "fp8_e4m3", "fp16", "bf16"),
    Format("int4", group_size=16),
    Format("int4", group_size=24),
    Format("int5", granularity="tensor"),
    Format("int8", symmetric=False, group_size=32),
]


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Linear(64, 5), torch.linspace(-2, 3, 384).view(2, 3, 64)),
        (lambda: nn.Embedding(11, 64), torch.tensor([[0, 10, 3], [5, 5, 1]])),
        (lambda: nn.Conv1d(3, 5, 5), torch.linspace(-2, 3, 42).view(2, 3, 7)),
    ],
)
def test_every_weight_format_is_exact_in_the_runtime(make, x, tmp_path):
    layers = [halka.quantize(make(), weights=grid) for grid in WEIGHTS]
    if not (table := isinstance(make(), nn.Embedding)):
        sparse = halka.prune(make(), structure="weights", amount=0.5, method="magnitude")
        layers += [sparse, halka.quantize(sparse, weights="int4")]
    info = assert_each_matches(layers, tmp_path, x)
    assert table != any("layers.0, layers.2, layers.11: OpenVINO has integers" in note for note in info.notes)


def test_integer_activations_match(tmp_path):
    data, options = batches(16, 3, 64), [("int8", "static"), ("int4", "static"), ("int8", "dynamic")]
    layers = [
        halka.quantize(nn.Linear(64, 8), data, weights=weights, activations=mode, target="openvino")
        for weights, mode in options
    ]
    assert_each_matches(layers, tmp_path, data[0], 1e-3)
    assert precisions(tmp_path / "model.xml") == [("u8", "i8")] * 3


@pytest.mark.parametrize("activations", [None, "dynamic"])
def test_4_bit_weights_reach_the_kernel_packed(activations, tmp_path):
    small = halka.quantize(mlp(256, 256), weights="int4", activations=activations, target="openvino")
    predict, _ = exported(small, tmp_path, x := torch.randn(16, 256))
    assert precisions(tmp_path / "model.xml") == [("f32", "u4")] * 2
    assert (tmp_path / "model.bin").stat().st_size < 0.62 * (256 * 256 + 256 * 16)
    assert relative_error(predict(x), run(small, x)) < (0.01 if activations else 1e-5)


def test_a_residual_network_runs_in_integers_on_halkas_own_codes(tmp_path):
    small = halka.quantize(SmallResNet(), batches(8, 3, 12, 12), activations="static", target="openvino")
    predict, _ = exported(small, tmp_path, torch.randn(1, 3, 12, 12))
    assert precisions(tmp_path / "model.xml") == [("u8", "i8")] * 6
    store = small.blocks[0].conv1.store
    found = constants(tmp_path / "model.xml")["blocks.0.conv1.codes"].get_data()
    assert np.array_equal(found.reshape(store.matrix_shape), store.matrix.codes())
    for shape in ((1, 3, 12, 12), (7, 3, 18, 10)):
        x = torch.randn(shape)
        assert relative_error(predict(x), run(small, x)) < 0.01


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.first = nn.Conv2d(3, 64, 8, 8), nn.Parameter(torch.randn(1, 1, 64))
        nn.init.normal_(self.conv.bias)

    def forward(self, x):
        return torch.cat([self.first.expand(x.shape[0], -1, -1), self.conv(x).flatten(2).transpose(1, 2)], 1)


def test_a_patch_embedding_keeps_its_bias_where_the_batch_is_free(tmp_path):
    small = halka.quantize(Patches(), data := batches(4, 3, 32, 32), activations="static")
    predict, info = exported(small, tmp_path, data[0])
    assert not info.notes and relative_error(predict(data[1][:3]), run(small, data[1][:3])) < 0.005


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_narrow_table_stays_packed_in_an_integer_model(bits, tmp_path):
    model, data = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 8)), [torch.randint(4000, (8, 5))]
    step = {"activations": "static", "overrides": [{"layers": "0", "weights": f"int{bits}"}]}
    predict, _ = exported(
        small := halka.quantize(model, data, recipe={"steps": [{"quantize": step}]}), tmp_path, data[0]
    )
    assert relative_error(predict(data[0]), run(small, data[0])) < 0.01
    nodes = core().compile_model(str(tmp_path / "model.xml"), "CPU").get_runtime_model().get_ops()
    fixed = (x for x in nodes if x.get_rt_info()["layerType"].astype(str) == "Const")
    assert (
        sum(np.prod(x.get_output_shape(0)) * x.get_output_element_type(0).size for x in fixed)
        < (bits / 8 + 0.2) * 4000 * 64
    )


def test_a_transformer_minds_its_padding_and_keeps_its_names(tmp_path):
    data = tokens()
    small = halka.quantize(tiny_bert(), data, activations="static", target="openvino")
    predict, _ = exported(small, tmp_path, data[0])
    other = tokens(3, 20, 1)[0]
    assert relative_error(predict(other), run(small, other)) < 0.01
    graph = core().read_model(str(tmp_path / "model.xml"))
    names = [port.get_names() for port in (*graph.inputs, *graph.outputs)]
    assert names == [{"input_ids"}, {"attention_mask"}, {"logits"}]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"activations": "static", "activation_format": "int4"}, "only on the grid"),
        ({"activations": "static", "weights": "nf4"}, "integer weights"),
        ({"activations": "static", "io": "uint8"}, "Leave out io"),
    ],
)
def test_what_it_cannot_hold_is_refused_at_once(step, message):
    with pytest.raises(ExportError, match=message):
        halka.compress(mlp(), batches(8, 64), target="openvino", recipe={"steps": [{"quantize": step}]})


def test_anothers_bin_file_is_not_replaced(tmp_path):
    (tmp_path / "model.bin").write_text("mine")
    with pytest.raises(ExportError, match="which is taken"):
        halka.export(mlp(), tmp_path / "model.xml", torch.randn(2, 64))
    assert (tmp_path / "model.bin").read_text() == "mine"


def test_a_folder_serves_the_commands_and_its_own_lines(tmp_path, unmeasured):
    model, out = tiny_hub.bert(tmp_path / "bert", num_hidden_layers=1), tmp_path / "out"
    (texts := tmp_path / "texts.txt").write_text("\n".join(tiny_hub.sentences(60)))
    with pytest.MonkeyPatch.context() as measured:
        measured.setattr(OpenVinoRunner, "memory", memory)
        report = command(
            "compress", model, "--data", texts, "--target", "openvino", "--recipe", "int8", "--out", out
        )
    size = sum((out / f"openvino_model.{suffix}").stat().st_size for suffix in ("xml", "bin"))
    assert report["compressed"]["bytes"] == size and report["compressed"]["working_memory_bytes"] is not None
    assert report["timing"]["runtime"].startswith("OpenVINO 20")
    assert report["details"]["layers"]["bert.encoder.layer.0.intermediate.dense"]["ms"] is not None
    assert command("bench", out)["models"][0]["timing"]["runtime"] == report["timing"]["runtime"]
    script = report["details"]["usage"] + "print(answer[0])"
    answer = subprocess.run(
        [sys.executable, "-c", script], cwd=out, capture_output=True, text=True, check=True
    )
    assert command("predict", out, "Your text here.")["predictions"][0]["classes"][0]["index"] == int(
        answer.stdout
    )


def test_a_search_meets_a_size(tmp_path, unmeasured, monkeypatch):
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 2)
    model, data = mlp(256, 512), batches(64, 256, count=8)
    halka.compress(model, data, target="openvino", max_size="120kB", out=tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.glob("openvino_model.*")) <= 120_000
    assert relative_error(stock_openvino(tmp_path / "openvino_model.xml")(data[0]), run(model, data[0])) < 0.3


def test_the_timing_tables_grow_with_the_work():
    tables = timings("here", 1)
    for small in (
        Product("static", 32, 32, (4,)),
        Product("static", 8, 8, (1, 8, 8), (3, 3), (1, 1), (1, 1)),
    ):
        large = small._replace(inputs=512, outputs=512, positions=(*small.positions[:-1], 64))
        assert 0 < tables.ms(small) < tables.ms(large)


def test_opening_the_runtime_leaves_no_id_for_telemetry(tmp_path):
    hidden = ("OPENVINO_TELEMETRY_OPTOUT", "CI")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    code = "import halka, openvino, openvino_telemetry as t; print(t.Telemetry().consent)"
    environment |= dict.fromkeys(("HOME", "LOCALAPPDATA"), str(tmp_path))
    found = subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert (found.strip(), list(tmp_path.iterdir())) == (b"False", [])
