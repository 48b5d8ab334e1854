"""Language models as ONNX files with a cache, beside transformers' own forward pass and `generate()`."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from support import relative_error, stock_session
from tiny_decoders import VOCABULARY, decoder_model
from torch import nn

import halka
from halka.backends.onnx.backend import OnnxRunner
from halka.backends.onnx.builder import Builder
from halka.backends.onnx.export import DIALECT, export_traced
from halka.backends.onnx.file import OnnxFile
from halka.backends.onnx.kv_cache import export_decoder
from halka.backends.onnx.profile import profile_layers
from halka.backends.onnx.weights import Weight
from halka.calibration import Batch
from halka.errors import ExportError, ModelError
from halka.layers import BlockStore, compress_layer, make_plain, replace_modules
from halka.measure.costs import resize_inputs
from halka.numerics.block_bytes import to_bytes
from halka.numerics.blocks import BLOCK_TYPES, Blocks
from halka.steps import run_recipe
from halka.tasks.greedy import greedy_search

PROMPT = [17, 300, 41, 8, 99]
ROUNDING = 0.04  # of the activations to int8, through these models
export_with_cache = partial(export_decoder, DIALECT)


def block_bytes(weight, kind):
    if not (kind.multiples or kind.table):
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


def of_any_family(kind, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, pad_token_id=None, **sizes | settings
    )
    config.initializer_range = 0.2
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    "build",
    [
        partial(decoder_model, rope_parameters={"rope_type": "yarn", "factor": 4.0}, num_hidden_layers=1),
        partial(
            of_any_family, "gemma2", num_key_value_heads=2, sliding_window=4, head_dim=16, num_hidden_layers=2
        ),
        partial(of_any_family, "gpt_neox"),  # which rotates a part of each head
    ],
)
def test_a_float_file_generates_what_transformers_does(build, path):
    info = export_with_cache(model := build(), path)
    assert info.files == [path] and info.error < 1e-4 and not info.notes
    assert padded_error(path, model) < 1e-4
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    found, _ = greedy_search(OnnxRunner(path, 1).steps(Batch({})), torch.tensor([PROMPT]), {}, 17)
    assert found.tolist() == expected.tolist()
    assert path.stat().st_size < sum(x.nbytes for x in model.parameters()) + 40_000  # a tied table once
    onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize(("inner", "table"), [("q5_0", "q4_0"), ("q3_k", "q6_k")])
def test_codes_and_scales_go_in_unchanged_and_a_tied_table_once(inner, table, path):
    model = in_blocks(decoder_model(hidden_size=256, num_hidden_layers=1), inner, table)
    info = export_with_cache(model, path)
    assert info.operators["MatMulNBits"] == 8 and not info.notes
    assert padded_error(path, model) < ROUNDING
    stores = {x for x in model.modules() if isinstance(x, BlockStore)}
    assert (
        path.stat().st_size < sum(x.matrix.data.nbytes + x.matrix.grid.scale.nbytes for x in stores) + 30_000
    )
    file = onnx.load(path)
    copied = {x for node in file.graph.node if node.op_type in ("Unsqueeze", "Gather") for x in node.input}
    assert not any(name.startswith("present") for name in copied)  # for the heads that share them
    for node in file.graph.node:
        if node.op_type == "MatMulNBits":
            assert not any(node.input[3:])  # no zero points
            level = next(x for x in node.attribute if x.name == "accuracy_level")
            assert level.i == 4
            level.i = 0  # with activations in float, only the weights could differ
    onnx.save(file, path)
    assert padded_error(path, model) < 1e-4


def test_the_stores_that_quantize_makes(path):
    overrides = [
        {"layers": ["*.q_proj"], "weights": "int3"},
        {"layers": ["*.k_proj"], "weights": halka.Format("int6", symmetric=False, group_size=128)},
        {"layers": ["*.up_proj"], "weights": "int8", "activations": "dynamic"},
        {"layers": ["*.down_proj"], "weights": "nf4"},
    ]
    recipe = {"steps": [{"quantize": {"weights": "int4", "overrides": overrides}}]}
    model = run_recipe(decoder_model(num_hidden_layers=1), None, halka.Recipe.load(recipe))
    info = export_with_cache(model, path)
    assert (info.operators["MatMulNBits"], info.operators["MatMulIntegerToFloat"]) == (6, 1)
    (note,) = info.notes
    assert "down_proj" in note and "expands" in note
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


def test_types_with_no_kernel_are_refused(path):
    example = {"input_ids": torch.tensor([PROMPT])}
    for export in (export_with_cache, lambda *args: export_traced(DIALECT, *args, example, None)):
        with pytest.raises(ExportError, match=r'q_proj.*offsets of q4_1.*weights="q4_0"'):
            export(in_blocks(decoder_model(), "q4_1"), path)
    with pytest.raises(ModelError, match="Sequential"):
        export_with_cache(nn.Sequential(nn.Linear(4, 4)), path)
    assert not path.exists()


@pytest.mark.parametrize("fault", ["swapped codes", "a stale cache"])
def test_a_wrong_graph_is_caught_and_the_earlier_file_stays(fault, path, monkeypatch):
    blocks, dialect = Weight.blocks, DIALECT

    def swapped(self):
        data, *rest = blocks(self)
        return self.b.op("BitwiseXor", data, np.uint8(1)), *rest

    def stale(onnx_model, _):  # right for a prompt, and wrong only in the steps after it
        values = onnx_model.graph.outputs.pop()
        halved = Builder(onnx_model.graph).op("Mul", values, 0.5)
        name, values.name = values.name, f"{values.name}.whole"
        halved.name, halved.type = name, values.type
        onnx_model.graph.outputs.append(halved)

    if fault == "swapped codes":
        monkeypatch.setattr(Weight, "blocks", swapped)
    else:
        dialect = replace(DIALECT, keep_cache=stale)
    path.write_bytes(b"earlier")
    with pytest.raises(ExportError, match="differs from the model's"):
        export_decoder(dialect, in_blocks(decoder_model(num_hidden_layers=1)), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]


def test_a_cached_file_is_run_and_profiled_like_any_other(path, monkeypatch):
    monkeypatch.setattr("halka.backends.onnx.export.INLINE_LIMIT", 1000)
    model = decoder_model("gpt2", num_hidden_layers=1, max_position_embeddings=18)
    assert [file.name for file in export_with_cache(model, path).files] == ["model.onnx", "model.onnx.data"]
    runner, ids = OnnxFile(path, 1), torch.randint(VOCABULARY, (2, 9))
    assert runner.caches and list(runner({"input_ids": ids})) == ["logits"]
    assert relative_error(runner({"input_ids": ids})["logits"], logits_of(model, ids)) < 1e-4
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 4 + [0] * 5])
    inputs = resize_inputs(
        {"input_ids": ids, "attention_mask": mask}, OnnxRunner(path, 1).shapes(Batch({})), 3
    )
    found = runner(inputs)["logits"]
    assert relative_error(found[2, 3:], logits_of(model, ids[:1, 3:])[0]) < 1e-4
    assert relative_error(found[1], model(input_ids=ids, attention_mask=mask).logits[1].detach()) < 1e-4
    assert list(runner.feed(inputs)) == [x.name for x in runner.session.get_inputs()]
    with pytest.raises(ExportError, match="no 'input_ids'"):
        runner({"attention_mask": mask})

    runs = profile_layers(path, inputs, 1, ["transformer.h.0.mlp.c_fc", "lm_head"])
    assert runs["transformer.h.0.mlp.c_fc"].outputs == 3 * 9 * 256
    assert runs["lm_head"].outputs == 3 * 9 * VOCABULARY


def test_block_types_are_traced_too(path):
    model, ids = in_blocks(decoder_model(num_hidden_layers=1)), torch.randint(VOCABULARY, (2, 7))
    assert export_traced(DIALECT, model, path, {"input_ids": ids}, None).operators["MatMulNBits"] == 7
    assert relative_error(stock_session(path)(ids), logits_of(model, ids)) < 1e-4
    assert [list(x.dims) for x in onnx.load(path).graph.initializer].count([VOCABULARY, 64]) == 1
    assert not OnnxFile(path, 1).caches
