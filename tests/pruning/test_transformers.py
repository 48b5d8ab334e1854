"""Heads and whole blocks of transformers."""

import subprocess
import sys

import pytest
import torch
import transformers
from support import batches, model_error, run, tiny_bert, tokens
from torch import nn

import halka

SIZES = {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 0}


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=3, n_head=4, initializer_range=0.2, **SIZES)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        **SIZES,
    )
    return transformers.LlamaForCausalLM(config).eval()


def assert_generates_with_its_cache(model):
    prompt = torch.tensor([[5, 9, 33]])
    cached, plain = (
        model.generate(prompt, min_new_tokens=6, max_new_tokens=6, use_cache=use) for use in (True, False)
    )
    assert cached.shape == (1, 9) and torch.equal(cached, plain)


def test_silent_bert_heads_go_and_the_counts_follow():
    model, data = tiny_bert(), tokens()
    for layer in model.bert.encoder.layer:
        layer.attention.output.dense.weight.data.normal_()[:, 8:24] = 0
    small = halka.prune(model, data, structure="heads", amount=0.5, repair=False)
    for layer in small.bert.encoder.layer:
        attention = layer.attention.self
        assert (attention.num_attention_heads, attention.all_head_size, attention.attention_head_size) == (
            2,
            16,
            8,
        )
    assert model_error(small, model, data[0]) < 1e-5


def test_fused_qkv_loses_the_same_head_three_times():
    model, data = gpt2(), tokens()
    for block in model.transformer.h:
        block.attn.c_proj.weight.data[8:16] = 0
    small = halka.prune(model, data, structure="heads", amount=0.25, repair=False)
    assert [(block.attn.num_heads, block.attn.c_attn.out_features) for block in small.transformer.h] == [
        (3, 72)
    ] * 3
    assert model_error(small, model, data[0]) < 1e-5
    assert_generates_with_its_cache(small)


def test_query_heads_go_with_their_key_value_head():
    small = halka.prune(llama(), tokens(), structure=["heads", "neurons"], amount=0.5, spread="even")
    for layer in small.model.layers:
        attention = layer.self_attn
        assert (
            attention.q_proj.out_features,
            attention.k_proj.out_features,
            attention.num_key_value_groups,
        ) == (16, 8, 2)
        assert layer.mlp.gate_proj.out_features == layer.mlp.up_proj.out_features == 32
    assert_generates_with_its_cache(small)


@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_own_attention(batch_first):
    model, data = nn.TransformerEncoderLayer(16, 4, 32, batch_first=batch_first).eval(), batches(6, 5, 16)
    model.self_attn.out_proj.weight.data[:, :8] = 0
    small = halka.prune(model, data, structure="heads", amount=0.5, repair=False)
    assert (small.self_attn.num_heads, small.self_attn.head_dim) == (2, 4)
    assert model_error(small, model, data[0]) < 1e-5


def test_the_block_that_does_least_goes_and_the_cache_has_no_gap():
    model, data = llama(), tokens()
    first = model.model.layers[0]
    first.self_attn.o_proj.weight.data.zero_()
    first.mlp.down_proj.weight.data.zero_()
    small = halka.prune(model, data, structure="layers", amount=0.34)
    assert (
        len(small.model.layers) == small.config.num_hidden_layers == 2 and model.config.num_hidden_layers == 3
    )
    assert model_error(small, model, data[0]) < 1e-3
    assert_generates_with_its_cache(small)


def test_a_pruned_model_works_in_a_pipeline(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood", encoding="utf-8")
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    small = halka.prune(tiny_bert(), structure=["heads", "neurons"], amount=0.5)
    (answer,) = transformers.pipeline("text-classification", model=small, tokenizer=tokenizer)("good")
    expected = run(small, dict(tokenizer("good", return_tensors="pt"))).softmax(-1).max()
    assert answer["score"] == pytest.approx(float(expected))


def test_a_folder_loads_in_a_new_process_with_no_further_argument(tmp_path):
    data = tokens()
    small = halka.prune(gpt2(), data, structure=["layers", "heads", "neurons"], amount=0.4)
    small = halka.prune(small, structure="neurons", amount=0.5, layers="transformer.h.1")
    assert (
        len(small.transformer.h) == len({block.mlp.c_fc.out_features for block in small.transformer.h}) == 2
    )
    small = halka.prune(small, structure="2:4")
    halka.save(small, tmp_path / "small")
    torch.save((data[0], run(small, data[0])), tmp_path / "case.pt")
    script = (
        "import gc; gc.disable(); import halka, torch; x, y = torch.load('case.pt'); "
        "assert halka.load('small')(**x)[0].equal(y); gc.freeze()"  # collecting would take seconds
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
