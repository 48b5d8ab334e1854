"""The oracle is ExecuTorch's own runtime, used as it would be without halka."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support import SmallResNet, batches, exported, mlp, relative_error, run, stock_program, tiny_bert, tokens
from torch import nn

import halka
from halka.backends.backend import Extent
from halka.backends.executorch import library, parts
from halka.backends.executorch.attention import DelegatedAttention
from halka.backends.executorch.interface import bounded
from halka.backends.executorch.program import Program, use_threads
from halka.backends.tracing import probe_example
from halka.errors import ExportError
from halka.layers import CompressedLayer
from halka.numerics import Format

PHONE = {"target": "executorch"}


def raw(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, CompressedLayer)]


class Branches(nn.Module):
    """What XNNPACK is particular about: joins of unequal grids, and a float layer among integer ones."""

    def __init__(self):
        super().__init__()
        self.net, self.left, self.right = SmallResNet(16), nn.Conv2d(3, 2, 3, padding=1), nn.Conv2d(3, 1, 1)
        self.depthwise, self.plain = nn.Conv2d(3, 3, 3, padding=1, groups=3), nn.Conv2d(3, 3, 1)
        self.right.weight.data *= 5

    def forward(self, image):
        joined = torch.cat([self.left(image), F.relu6(self.right(image))], 1)
        return self.net(self.plain(self.depthwise(joined)))


def test_a_pruned_network_keeps_its_codes_and_takes_any_batch(tmp_path):
    data = batches(8, 3, 12, 12)
    pruned = halka.prune(Branches().eval(), data, amount=0.5, layers=["*conv1"], method="l2", **PHONE)
    small = halka.quantize(pruned, data, activations="static", skip=["plain"], max_error=None, **PHONE)
    example = data[0][:1].contiguous(memory_format=torch.channels_last)
    info = halka.export(small, tmp_path / "m.pte", example, max_batch=17)
    assert info.operators == {"XnnpackBackend": 1} and not info.notes

    content, predict = (tmp_path / "m.pte").read_bytes(), stock_program(tmp_path / "m.pte")
    assert small.net.blocks[0].conv1.store.shape[0] < 16
    for layer in layers_of(small):
        codes = layer.store.matrix.codes().to(torch.int8).view(layer.store.shape)
        order = (0, 1) if codes.ndim == 2 else (1, 2, 3, 0) if layer.groups > 1 else (0, 2, 3, 1)
        assert raw(codes.permute(order)) in content and raw(layer.store.scale) in content
    for rows in (1, 2, 7, 17):
        x = torch.randn(rows, 3, 12, 12)
        assert relative_error(predict(x), run(small, x)) < 0.02
    opened, x = Program(tmp_path / "m.pte"), torch.randn(19, 3, 12, 12)
    assert relative_error(opened.in_parts({"image": x})["output"], run(small, x)) < 0.02
    with pytest.raises(
        ExportError, match=r"takes image \[up to 17, 3, 12, 12\], and not image \[1, 3, 9, 9\]"
    ):
        opened({"image": torch.randn(1, 3, 9, 9)})


def test_a_trained_transformer_keeps_its_four_bits(tmp_path):
    model, data = tiny_bert(), tokens(count=2)
    del model.bert.encoder.layer[1]
    small = halka.quantize(model, data, weights="int4", activations="dynamic", **PHONE)
    small = halka.finetune(small, data, teacher=model, steps=2)
    with pytest.warns(halka.HalkaWarning, match="Outside the XNNPACK delegate.* native_layer_norm"):
        example = dict(reversed(data[0].items()))
        info = halka.export(small, tmp_path / "m.pte", example, max_batch=1, max_length=40)
    assert "forward's arguments: input_ids, attention_mask." in info.notes[0]
    assert not {"addmm", "bmm", "_softmax", "where", "gelu"} & info.operators.keys()

    content, predict = (tmp_path / "m.pte").read_bytes(), stock_program(tmp_path / "m.pte")
    for layer in [layer for layer in layers_of(small) if layer.input_quantizer]:
        nibbles = (layer.store.matrix.codes() + 8).to(torch.uint8)
        assert raw(nibbles[:, ::2] | nibbles[:, 1::2] << 4) in content and raw(layer.store.scale) in content
    for length in (3, 40):
        batch = {name: x[1:] for name, x in tokens(2, length, 1)[0].items()}
        assert relative_error(predict(batch), run(small, batch)) < 0.02
    with pytest.raises(RuntimeError):  # as many values as one longer row
        predict(tokens(2, 8, 1)[0])
    opened = Program(tmp_path / "m.pte")
    assert "bert.encoder.layer.0.output.dense" in opened.interface.one_token
    assert opened.takes(batch) and not opened.takes(tokens(1, 41, 1)[0])


class Corners(nn.Module):
    """Many small cases in one file, since each file takes seconds."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(11, columns) for columns in (6, 70, 7, 5))
        self.full, self.faint, self.short = (
            nn.Conv2d(64, 2, 1, bias=False),
            nn.Conv2d(64, 2, 1),
            nn.Linear(100, 3),
        )
        self.signal = nn.Sequential(nn.Conv1d(64, 4, 1), nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1))
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)  # its float weights are views of one
        nn.init.ones_(self.full.weight)
        nn.init.constant_(self.faint.weight, 1e-7)
        nn.init.constant_(self.faint.bias, 5)

    def forward(self, ids, image, row):
        rows = [table(ids) for table in self.tables]
        pairs = row.view(-1, 25, 4)
        rest = self.short(row), self.signal(image.flatten(2)), self.attention(pairs, pairs, pairs)[0]
        return *rows, self.full(image), self.faint(image), *rest


def test_tables_extremes_and_short_groups(tmp_path):
    data = [(torch.randint(11, (4, 5)), torch.rand(4, 64, 2, 2), torch.randn(4, 100)) for _ in range(2)]
    data[0][1][0] = 1  # every activation at its top code
    formats = {"tables.1": "int4", "tables.2": "int2", "tables.3": "fp16", "short": "int4"}
    step = {
        "activations": "static",
        "calibration": "minmax",
        "max_error": None,
        "skip": ["signal.1", "attention"],
    }
    step["overrides"] = [{"layers": name, "weights": weights} for name, weights in formats.items()]
    small = halka.quantize(Corners().eval(), data, recipe={"steps": [{"quantize": step}]}, **PHONE)
    halka.export(small, tmp_path / "m.pte", data[0], max_batch=1)
    inputs = [x[:1].clone() for x in data[0]]
    found, expected = stock_program(tmp_path / "m.pte").all(inputs), [y.detach() for y in small(*inputs)]
    torch.testing.assert_close(found[:4], expected[:4], rtol=1e-6, atol=1e-6)
    assert found[4].flatten().tolist() == pytest.approx([64] * 8, rel=0.01)
    assert found[5].flatten().tolist() == pytest.approx([5] * 8, rel=0.01)
    assert all(relative_error(a, b) < 0.02 for a, b in zip(found[6:], expected[6:], strict=True))


def test_a_table_is_looked_up_by_a_square_of_positions(tmp_path):
    class RelativeBias(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(16, 2)

        def forward(self, tokens):
            return self.table(tokens[0, :, None] + tokens).permute(2, 0, 1).softmax(-1)

    small, tokens = halka.quantize(RelativeBias(), **PHONE), torch.randint(8, (1, 9))
    info = halka.export(small, tmp_path / "m.pte", tokens[:, :5], max_batch=1)
    assert not any("takes only" in note for note in info.notes)
    torch.testing.assert_close(stock_program(tmp_path / "m.pte").all([tokens])[0], small(tokens))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", ["none", "causal", "grouped", "bool", "inf", "lowest"])
def test_attention_is_pytorchs_even_where_a_row_sees_nothing(kind, rows):
    query, key, value = (
        torch.randn(rows, heads, 5, 8) for heads in (4, *[2 if kind == "grouped" else 4] * 2)
    )
    seen = (torch.rand(rows, 1, 5, 5) > 0.4).index_fill(2, torch.tensor(1), False)
    options = {
        "none": {"scale": 0.2},
        "causal": {"is_causal": True},
        "grouped": {"enable_gqa": True},
        "bool": {"attn_mask": seen},
        "inf": {"attn_mask": torch.randn(seen.shape).masked_fill(~seen, -torch.inf)},
        "lowest": {"attn_mask": ~seen[0, 0] * torch.finfo(torch.float32).min},
    }[kind]
    with DelegatedAttention():
        found = F.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(query, key, value, **options))


class Scores(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layer, self.ending = nn.Linear(6, 1), ending

    def forward(self, x):
        return self.ending(self.layer(x))


@pytest.mark.parametrize(
    ("model", "shape", "batch", "most"),
    [
        (nn.GRU(6, 4), (5, 3, 6), 1, {0: 128, 1: 4}),  # its first step does not depend on the others either
        (nn.TransformerEncoderLayer(6, 2, 8), (5, 3, 6), 1, {0: 128, 1: 4}),
        (Scores(torch.squeeze), (3, 6), 0, {0: 4}),
        (Scores(lambda y: (y, y.mean())), (3, 6), 0, {0: 4}),
        (Scores(lambda y: y.cumsum(0)), (3, 6), None, {0: 128}),
    ],
)
def test_the_batch_is_the_axis_whose_rows_are_independent(model, shape, batch, most):
    shapes, _ = probe_example(model.eval(), torch.randn(shape), None)
    _, bounds, interface = bounded(model, shapes, Extent(rows=4))
    assert [given.batch for given in interface.inputs.values()] == [batch]
    assert {dim: size for (_, dim), size in bounds.items()} == most


def test_a_model_may_write_to_its_input_and_squeeze_its_output(tmp_path):
    model, x = nn.Sequential(nn.ReLU(inplace=True), Scores(torch.squeeze)), torch.randn(5, 6)
    halka.export(model, tmp_path / "m.pte", x.clone(), max_batch=1)
    found = Program(tmp_path / "m.pte").in_parts({"input": x})["output"]
    torch.testing.assert_close(found, run(model, x))

    def pool():
        return library.module(library.BINDINGS)._threadpool_get_thread_count()

    before, held = pool(), [Program(tmp_path / "m.pte").loaded.load_method("forward")]
    with pytest.warns(halka.HalkaWarning, match="other programs are loaded"):
        assert use_threads(before + 1) == before == pool()
    assert held[0]([torch.ones(1, 6)])[0].ndim == 0


def test_a_file_that_answers_otherwise_does_not_stand(tmp_path, monkeypatch):
    file = tmp_path / "m.pte"
    small = halka.quantize(mlp(), activations="dynamic", **PHONE)
    file.write_text("earlier")
    dynamic = parts._dynamic
    monkeypatch.setattr(parts, "_dynamic", lambda x: dynamic(x * 1.5))
    with pytest.raises(ExportError, match="In ExecuTorch, 'output' differs"):
        halka.export(small, file, torch.randn(4, 64), max_batch=1)
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({}, "would be no smaller"),
        ({"weights": "int4", "activations": "dynamic"}, "only symmetric"),
        ({"weights": Format("int4", group_size=32), "activations": "dynamic", **PHONE}, "bf16 scales"),
        ({"activations": "dynamic", "activation_format": "int4", **PHONE}, "nearest int8"),
    ],
)
def test_a_grid_that_would_be_rounded_again_is_refused(options, why, tmp_path):
    with pytest.raises(ExportError, match=f'{why}.* halka.quantize\\(.*target="executorch"\\)'):
        halka.export(halka.quantize(mlp(), **options), tmp_path / "m.pte", torch.randn(2, 64))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", ["int8-weights", "fp16", "q4_0"])
def test_a_recipe_that_gains_nothing_is_refused_before_any_work(recipe):
    with pytest.raises(halka.HalkaError, match=r"no smaller|GGUF"):
        halka.compress("no/such-model", recipe=recipe, **PHONE)


def test_weights_alone_are_warned_of_at_the_callers_line():
    with pytest.warns(halka.HalkaWarning, match="will not export") as caught:
        halka.quantize(mlp(), **PHONE)
    assert {each.filename for each in caught if each.category is halka.HalkaWarning} == {__file__}


def test_bf16_scales_survive_a_checkpoint_and_onnx(tmp_path):
    model, x = mlp(), torch.randn(4, 64)
    small = halka.quantize(model, weights="int4", activations="dynamic", **PHONE)
    assert small[0].store.scale.dtype == torch.bfloat16 and relative_error(run(small, x), run(model, x)) < 0.2
    halka.save(small, tmp_path)
    assert torch.equal(run(halka.load(tmp_path, model), x), run(small, x))
    assert relative_error(exported(small, tmp_path, x)[0](x), run(small, x)) < 0.01


def test_bounds_are_for_pte_files_alone(tmp_path):
    with pytest.raises(ExportError, match=r"for \.pte files"):
        halka.export(mlp(), tmp_path / "m.onnx", torch.randn(2, 64), max_batch=4)
    with pytest.raises(halka.HalkaError, match="max_length must be a whole number"):
        halka.export(mlp(), tmp_path / "m.pte", torch.randn(2, 64), max_length=0)


@pytest.mark.parametrize(
    ("hidden", "version", "message"),
    [
        ("executorch", None, r"halka's 'executorch' extra"),
        ("executorch.runtime", "1.6.0", r'does not match the installed torch .* "torch==2\.15\.\*"'),
        (None, "1.1.0", "too old"),
    ],
)
def test_a_missing_or_mismatched_executorch_is_named_at_once(hidden, version, message, monkeypatch):
    library.check.cache_clear()
    monkeypatch.setattr(library, "installed_version", lambda: version)
    if hidden:
        monkeypatch.setitem(sys.modules, hidden, None)
    with pytest.raises(halka.HalkaError, match=message):
        halka.compress("no/such-model", recipe="int8-dynamic", **PHONE)
