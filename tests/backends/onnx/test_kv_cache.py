"""Language models as ONNX files with a cache, beside transformers' own forward pass and `generate()`."""

import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import relative_error, stock_session
from tiny_decoders import FAMILIES, VOCABULARY, decoder_model
from torch import nn

import halka
from halka.backends.onnx.decoder_graph import _Writer
from halka.backends.onnx.export import export_onnx
from halka.backends.onnx.file import OnnxFile, greedy
from halka.backends.onnx.kv_cache import export_with_cache
from halka.backends.onnx.profile import profile_layers
from halka.backends.onnx.weights import Weight
from halka.errors import DataError, ExportError, ModelError
from halka.layers import BlockStore, compress_layer, make_plain, replace_modules
from halka.measure.costs import resize_inputs
from halka.numerics.block_bytes import to_bytes
from halka.numerics.blocks import BLOCK_TYPES, Blocks

PROMPT = [17, 300, 41, 8, 99]
ROUNDING = 0.04  # of the activations to int8, through these models


def block_bytes(weight, kind):
    if not (kind.multiples or kind.curved):
        return torch.from_numpy(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind.name.upper()]))
    # The gguf package encodes none of these, so they get random weights of the same size.
    rows, columns = weight.shape
    codes = torch.randint(2**kind.bits, weight.shape, dtype=torch.uint8)
    multiples = (
        torch.randint(*kind.multiples, (rows, columns // kind.group, 1)).float() if kind.multiples else None
    )
    blocks = Blocks(kind, codes, torch.ones(rows, columns // kind.block, 1).half(), multiples)
    blocks.units *= weight.std() / blocks.values().std()
    return to_bytes(blocks)


def in_blocks(model, inner="q4_0", table="q8_0"):
    model = make_plain(model)
    tables, stores, layers = (model.get_input_embeddings(), model.lm_head), {}, {}
    for layer in model.modules():
        if layer in tables or isinstance(layer, nn.Linear):
            kind = BLOCK_TYPES[table if layer in tables else inner]
            if layer.weight not in stores:
                stores[layer.weight] = BlockStore(block_bytes(layer.weight.detach(), kind), kind, layer)
            layers[layer] = compress_layer(layer, {"weight": stores[layer.weight]})
    return replace_modules(model, layers)


@torch.no_grad()
def logits_of(model, ids):
    return model(input_ids=ids).logits


def in_pieces(path, ids, mask, lengths):
    """The logits from a stock session that gets the tokens a few at a time."""
    session, found, start = onnxruntime.InferenceSession(str(path)), [], 0
    past = {
        x.name: np.zeros((len(ids), x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]
    }
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for end in np.cumsum(lengths):
        feed = {
            "input_ids": ids[:, start:end],
            "attention_mask": mask[:, :end],
            "position_ids": positions[:, start:end],
        }
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]
        logits, *present = session.run(outputs, past | {k: x.contiguous().numpy() for k, x in feed.items()})
        past, start = dict(zip(past, present, strict=True)), end
        found.append(torch.from_numpy(logits))
    return torch.cat(found, 1)


def padded_error(path, model):
    """The worst row of a batch that is whole, left-padded and right-padded, against each row run alone."""
    ids, mask = torch.randint(VOCABULARY, (3, 14)), torch.ones(3, 14, dtype=torch.long)
    mask[1, :7] = mask[2, 9:] = 0
    found = in_pieces(path, ids, mask, [6, 1, 4, 1, 2])
    assert found.isfinite().all()
    return max(
        relative_error(ours[real], logits_of(model, row[real][None])[0])
        for ours, row, real in zip(found, ids, mask.bool(), strict=True)
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_float_file_generates_what_transformers_does(family, path):
    model = decoder_model(family)
    info = export_with_cache(model, path)
    assert info.files == [path] and info.error < 1e-4 and not info.notes
    assert padded_error(path, model) < 1e-4
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    assert PROMPT + list(greedy(OnnxFile(path, 1), PROMPT, 12)) == expected[0].tolist()
    assert path.stat().st_size < sum(x.nbytes for x in model.parameters()) + 30_000  # a tied table once
    onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_q4_0_runs_packed(family, path):
    model = in_blocks(decoder_model(family))
    info = export_with_cache(model, path)
    assert info.operators["MatMulNBits"] == (9 if family == "gpt2" else 15)
    assert not info.operators.keys() & {"MatMul", "FusedMatMul", "Gemm"} and not info.notes
    assert padded_error(path, model) < ROUNDING
    # Rounding may tip a near tie, so each token need only be about the best after those before it.
    tokens = list(greedy(OnnxFile(path, 1), PROMPT, 12))
    logits = logits_of(model, torch.tensor([PROMPT + tokens[:-1]]))[0, -12:]
    assert (logits.max(1).values - logits[range(12), tokens]).max() < 0.1


@pytest.mark.parametrize(
    ("inner", "table"), [("q4_0", "q8_0"), ("q4_0", "q4_0"), ("q5_0", "q6_k"), ("q3_k", "q5_0")]
)
def test_codes_and_scales_go_in_unchanged_and_a_tied_table_once(inner, table, path):
    model = in_blocks(decoder_model(hidden_size=256, num_hidden_layers=1), inner, table)
    assert export_with_cache(model, path).operators["MatMulNBits"] == 8
    stores = {x for x in model.modules() if isinstance(x, BlockStore)}
    assert (
        path.stat().st_size < sum(x.matrix.data.nbytes + x.matrix.grid.scale.nbytes for x in stores) + 20_000
    )
    file = onnx.load(path)
    for node in file.graph.node:
        if node.op_type == "MatMulNBits":
            assert not any(node.input[3:])  # no zero points
            level = next(x for x in node.attribute if x.name == "accuracy_level")
            assert level.i == 4
            level.i = 0  # with activations in float, only the weights could differ
    onnx.save(file, path)
    assert padded_error(path, model) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}, "attention_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "mlp_bias": True}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "llama3",
                    "factor": 8.0,
                    "original_max_position_embeddings": 32,
                }
                | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            },
        ),
        ("mistral", {"sliding_window": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("gpt2", {"max_position_embeddings": 14}),
    ],
)
def test_positions_and_windows(family, settings, path):
    model = decoder_model(family, **settings)
    export_with_cache(model, path)
    assert padded_error(path, model) < 1e-4


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"weights": "int4"}, "MatMulNBits"),
        ({"weights": "int3"}, "MatMulNBits"),
        ({"weights": halka.Format("int6", symmetric=False, group_size=128)}, "MatMulNBits"),
        ({"weights": "int8", "activations": "dynamic"}, "MatMulIntegerToFloat"),
        ({"weights": "int8"}, "MatMul"),
    ],
)
def test_the_stores_that_quantize_makes(options, kernel, path):
    model = halka.quantize(decoder_model(num_hidden_layers=1), **options)
    info = export_with_cache(model, path)
    assert info.operators[kernel] >= 7
    assert any("expands" in note for note in info.notes) == (kernel == "MatMul")
    assert padded_error(path, model) < 2 * ROUNDING


def test_a_pruned_half_precision_model_is_exported_and_left_as_it_was(path):
    model = decoder_model(num_hidden_layers=3)
    del model.model.layers[1]
    narrow = model.model.layers[1].mlp
    narrow.gate_proj, narrow.up_proj, narrow.down_proj = (
        nn.Linear(64, 96),
        nn.Linear(64, 96),
        nn.Linear(96, 64),
    )
    model = in_blocks(model).bfloat16()
    assert export_with_cache(model, path).error < ROUNDING
    assert len(OnnxFile(path, 1).session.get_inputs()) == 3 + 2 * 2
    assert isinstance(model.lm_head.store, BlockStore) and model.lm_head.input_quantizer is None
    assert model.model.norm.weight.dtype == torch.bfloat16


def test_types_with_no_kernel_get_a_note_or_a_refusal(path):
    example = {"input_ids": torch.tensor([PROMPT])}
    for export in (export_with_cache, lambda *args: export_onnx(*args, example)):
        with pytest.raises(ExportError, match=r'q_proj.*offsets of q4_1.*weights="q4_0"'):
            export(in_blocks(decoder_model(), "q4_1"), path)
    with pytest.raises(ModelError, match="Sequential"):
        export_with_cache(nn.Sequential(nn.Linear(4, 4)), path)
    assert not path.exists()
    model = in_blocks(decoder_model(), "iq4_nl")
    (note,) = export_with_cache(model, path).notes
    assert "q_proj" in note and "no faster" in note
    assert padded_error(path, model) < ROUNDING


@pytest.mark.parametrize("fault", ["no positions", "a short sight", "swapped codes", "a stale cache"])
def test_a_wrong_graph_is_caught_and_the_earlier_file_stays(fault, path, monkeypatch):
    blocks, attention = Weight.blocks, _Writer._attention

    def swapped(self):
        data, *rest = blocks(self)
        return self.b.op("BitwiseXor", data, np.uint8(1)), *rest

    def stale(self, *args):  # right for a prompt, and wrong only in the steps after it
        mixed, values = attention(self, *args), self.graph.outputs.pop()
        halved = self.b.op("Mul", values, 0.5)
        name, values.name = values.name, f"{values.name}.whole"
        halved.name, halved.type = name, values.type
        self.graph.outputs.append(halved)
        return mixed

    patches = {
        "no positions": (_Writer, "_positioned", lambda self, x, *_: x),
        "a short sight": (_Writer, "_window", lambda *_: 12),
        "swapped codes": (Weight, "blocks", swapped),
        "a stale cache": (_Writer, "_attention", stale),
    }
    monkeypatch.setattr(*patches[fault])
    path.write_bytes(b"earlier")
    with pytest.raises(ExportError, match="differs from the model's"):
        export_with_cache(in_blocks(decoder_model()), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]


def test_a_cached_file_is_run_and_profiled_like_any_other(path, monkeypatch):
    monkeypatch.setattr("halka.backends.onnx.export.INLINE_LIMIT", 1000)
    model = decoder_model("gpt2")
    assert [file.name for file in export_with_cache(model, path).files] == ["model.onnx", "model.onnx.data"]
    runner, ids = OnnxFile(path, 1), torch.randint(VOCABULARY, (2, 9))
    assert runner.caches and list(runner({"input_ids": ids})) == ["logits"]
    assert relative_error(runner({"input_ids": ids})["logits"], logits_of(model, ids)) < 1e-4
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 4 + [0] * 5])
    inputs = resize_inputs({"input_ids": ids, "attention_mask": mask}, runner.shapes, 3)
    found = runner(inputs)["logits"]
    assert relative_error(found[2, 3:], logits_of(model, ids[:1, 3:])[0]) < 1e-4
    assert relative_error(found[1], model(input_ids=ids, attention_mask=mask).logits[1].detach()) < 1e-4
    assert list(runner.feed(inputs)) == [x.name for x in runner.session.get_inputs()]
    with pytest.raises(ExportError, match="no 'input_ids'"):
        runner({"attention_mask": mask})

    runs = profile_layers(path, inputs, 1, ["transformer.h.1.mlp.c_fc", "lm_head"])
    assert runs["transformer.h.1.mlp.c_fc"].outputs == 3 * 9 * 256
    assert runs["lm_head"].outputs == 3 * 9 * VOCABULARY


def test_greedy_stops(path):
    export_with_cache(decoder_model("mistral"), path)
    runner = OnnxFile(path, 1)
    tokens = list(greedy(runner, PROMPT, 6))
    assert len(tokens) == 6
    assert list(greedy(runner, PROMPT, 6, stop={tokens[3]})) == tokens[:3]
    assert list(greedy(runner, PROMPT, 0)) == []
    with pytest.raises(DataError, match="no tokens"):
        greedy(runner, [], 6)


def test_block_types_are_traced_too(path):
    model, ids = in_blocks(decoder_model(num_hidden_layers=1)), torch.randint(VOCABULARY, (2, 7))
    assert export_onnx(model, path, {"input_ids": ids}).operators["MatMulNBits"] == 7
    assert relative_error(stock_session(path)(ids), logits_of(model, ids)) < 1e-4
    assert [list(x.dims) for x in onnx.load(path).graph.initializer].count([VOCABULARY, 64]) == 1
    with pytest.raises(ModelError, match="no KV cache"):
        greedy(OnnxFile(path, 1), PROMPT, 1)
