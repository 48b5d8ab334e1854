"""The file's bytes, as the `gguf` package reads them. None of this needs llama.cpp."""

import math

import gguf
import pytest
import torch
from tiny_decoders import (
    FAMILIES,
    decoder_model,
    layout_of,
    matrices,
    narrow,
    pack,
    save_decoder,
    tokenizer,
    write,
)

from halka.backends.gguf.programs import HOW_TO_INSTALL
from halka.backends.gguf.verify import verify_gguf
from halka.backends.gguf.vocabulary import vocabulary_of
from halka.backends.gguf.write import header_bytes
from halka.errors import ExportError, HalkaError
from halka.layers import WeightStore, compress_layer, pack_sparse
from halka.numerics import CompressedTensor, Format, Grid
from halka.numerics.blocks import BLOCK_TYPES
from halka.tasks.decoders import load_decoder


def tensors_in(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def read_back(file, model):
    return verify_gguf(file, layout_of(model), None, [], None, 1)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "olmo2"])
def test_the_size_is_known_beforehand(tmp_path, family):
    model = narrow(
        decoder_model(family, vocab_size=515, intermediate_size=288, tie_word_embeddings=family != "mistral"),
        0,
        256,
    )
    types = {"token_embd": "q8_0", "blk.0.ffn_down": "q3_k", "blk.1.ffn_down": "q5_0", "blk.0.ffn_up": "q4_1"}
    layout, paths = layout_of(model), matrices(model)
    header = header_bytes(layout, vocabulary_of(tokenizer(FAMILIES[family][1]), layout.decoder), "tiny")
    sizes = [header + layout.footprint.total({paths[x]: each[x] for x in each}) for each in ({}, types)]
    assert write(tmp_path, model, family).stat().st_size == sizes[0]
    assert write(tmp_path, pack(model, types), family).stat().st_size == sizes[1] < sizes[0]


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_keep_their_bytes(tmp_path, kind):
    model = decoder_model(hidden_size=256, num_hidden_layers=1)
    file = write(tmp_path, pack(model, dict.fromkeys(matrices(model), kind)))
    reader = gguf.GGUFReader(file)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert {x.tensor_type.name for x in reader.tensors} == {kind.upper(), "F32"}
    assert kind.upper() in gguf.LlamaFileType(reader.fields["general.file_type"].contents()).name
    assert "output.weight" not in tensors
    attention = model.model.layers[0].self_attn
    assert (tensors["blk.0.attn_v.weight"].data == attention.v_proj.store.data.numpy()).all()
    assert (
        tensors["blk.0.attn_k.weight"].data[:4] == attention.k_proj.store.data[[0, 32, 1, 33]].numpy()
    ).all()
    verdict = read_back(file, model)
    assert math.isnan(verdict.kl) and HOW_TO_INSTALL in verdict.notes[0]


@pytest.mark.parametrize("family", ["mistral", "gpt2", "gemma3", "mixtral", "qwen3_moe"])
def test_shards_give_the_same_file_as_the_module(tmp_path, family):
    empty = load_decoder(save_decoder(tmp_path / "model", family, shard=True), False).model
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert (
        write(tmp_path / "a", empty, family).read_bytes()
        == write(tmp_path, decoder_model(family), family).read_bytes()
    )


def test_floats_are_halved_unless_they_overflow(tmp_path):
    model = decoder_model("gpt2")
    model.transformer.h[1].mlp.c_fc.weight.data[0, 0] = -1e5
    file = write(tmp_path, model, "gpt2")
    wide = {name for name, x in tensors_in(file).items() if x.tensor_type.name == "F32" and len(x.shape) == 2}
    assert wide == {"position_embd.weight", "blk.1.ffn_up.weight"}
    layout = layout_of(model)
    header = header_bytes(layout, vocabulary_of(tokenizer("gpt-2"), layout.decoder), "tiny")
    assert file.stat().st_size == header + layout.footprint.total({})


def test_a_sparse_float_layer_is_written_as_float(tmp_path):
    model = decoder_model()
    model.model.layers[0].mlp.up_proj.weight.data[:, ::2] = 0
    dense = write(tmp_path, model).read_bytes()
    model = pack_sparse(model, ["model.layers.0.mlp.up_proj"])
    assert model.model.layers[0].mlp.up_proj.store.mask is not None
    assert write(tmp_path, model).read_bytes() == dense


def test_a_half_precision_model_reads_back(tmp_path):
    model = pack(decoder_model().bfloat16(), {"blk.0.attn_q": "q8_0"})
    assert HOW_TO_INSTALL in read_back(write(tmp_path, model), model).notes[0]


@pytest.mark.parametrize("name", ["blk.0.attn_q.weight", "blk.1.ffn_up.weight", "output_norm.weight"])
def test_one_changed_bit_is_caught(tmp_path, name):
    model = pack(decoder_model(), {"blk.0.attn_q": "q4_0"})
    file = write(tmp_path, model)
    tensor, data = tensors_in(file)[name], bytearray(file.read_bytes())
    data[tensor.data_offset + tensor.n_bytes - 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(ExportError, match=name):
        read_back(file, model)


@pytest.mark.parametrize("kept", [0, 3000, -100])
def test_a_cut_file_is_caught(tmp_path, kept):
    file = write(tmp_path, model := decoder_model())
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ExportError, match="truncated"):
        read_back(file, model)


@pytest.mark.parametrize("cause", ["int8", "scales its inputs", "rounds its activations"])
def test_other_compression_is_refused(tmp_path, cause):
    model = decoder_model()
    mlp = model.model.layers[1].mlp
    if cause == "int8":
        grid = Grid(Format("int8"), torch.full((256, 1), 0.01))
        store = WeightStore(CompressedTensor.from_codes(torch.ones(256, 64).short(), grid), mlp.up_proj)
        mlp.up_proj = compress_layer(mlp.up_proj, {"weight": store})
    elif cause == "scales its inputs":
        pack(model, {"blk.1.ffn_up": "q8_0"}).model.layers[1].mlp.up_proj.gain = torch.ones(64)
    else:
        pack(model, {"blk.1.ffn_up": "q8_0"}).model.layers[
            1
        ].mlp.up_proj.input_quantizer = torch.nn.Identity()
    with pytest.raises(ExportError, match=rf'1\.mlp\.up_proj.*{cause}.*weights="q4_0", target="gguf"'):
        write(tmp_path, model)
    assert not list(tmp_path.iterdir())


def test_weights_that_are_no_numbers_are_refused(tmp_path):
    model = decoder_model()
    model.model.layers[0].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ExportError, match="not a number"):
        write(tmp_path, model)


_LONG = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("qwen2", {"head_dim": 32}, "add up to its width"),
        ("llama", {"rope_parameters": _LONG | {"rope_type": "yarn", "beta_fast": 8.0}}, "beta_fast=8"),
        (
            "qwen3",
            {"rope_parameters": _LONG | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
            "rope_type='llama3'",
        ),
        ("gemma2", {"tie_word_embeddings": False}, "tied to its embedding"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("smollm3", {"no_rope_layers": [0, 1]}, "no_rope_layers"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused(family, config, cause):
    with pytest.raises(HalkaError, match=f"{cause}.*'onnx'"):
        layout_of(decoder_model(family, **config))


def test_pruned_heads_are_refused(tmp_path):
    model = decoder_model()
    model.model.layers[1].self_attn.q_proj = torch.nn.Linear(64, 32, bias=False)
    with pytest.raises(ExportError, match="heads were pruned"):
        write(tmp_path, model)


def test_a_type_must_fit_the_rows(tmp_path):
    with pytest.raises(ExportError, match="rows of 64 weights, and q4_k needs a multiple of 256"):
        write(tmp_path, pack(decoder_model("qwen2"), {"blk.0.ffn_up": "q4_k"}), "qwen2")
