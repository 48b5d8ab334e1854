"""Mixtures whose experts transformers stacks in 3-D parameters."""

import onnxruntime
import pytest
import torch
import transformers
from tiny_decoders import decoder_model

import halka
from halka.layers import make_plain, summarize, working_copy


def gpt_oss():
    """Its stacks are transposed and interleaved, with biases and a gate of their own."""
    sizes = {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 32,
        "head_dim": 8,
        "num_hidden_layers": 1,
    }
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    }
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes, **heads)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return model


@pytest.mark.parametrize("build", [lambda: decoder_model("qwen3_moe"), gpt_oss], ids=["qwen3_moe", "gpt_oss"])
def test_plain_experts_answer_like_the_stacks(build):
    model, tokens = build(), torch.randint(64, (2, 9))
    plain = make_plain(working_copy(model))
    assert all(parameter.ndim < 3 for parameter in plain.parameters())
    for every_token in (False, True):
        plain.model.layers[0].mlp.experts.every_token = every_token
        torch.testing.assert_close(plain(tokens).logits, model(tokens).logits, atol=1e-4, rtol=0)


def test_experts_are_quantized_reloaded_and_routed_in_onnx_runtime(tmp_path):
    model = decoder_model("mixtral", num_hidden_layers=1, num_local_experts=3, use_cache=False)
    data = torch.randint(500, (8, 32))
    small = halka.quantize(model, [data], weights="int8", activations="dynamic")
    assert sum(x.bytes for x in summarize(small)) < 0.28 * sum(x.bytes for x in summarize(model))
    halka.save(small, tmp_path)
    assert torch.equal(halka.load(tmp_path)(data).logits, small(data).logits)
    halka.export(small, tmp_path / "model.onnx", data[:2])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for tokens in (data[:1, :1], data[2:5, :7]):  # one token leaves an expert with none
        [logits] = session.run(None, {"input_ids": tokens.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), small(tokens).logits, atol=0.05, rtol=0)


def test_a_mixtures_neurons_are_pruned_and_refitted():
    model = decoder_model("mixtral", num_hidden_layers=1, num_local_experts=3, use_cache=False)
    data, unseen = torch.randint(40, (8, 4, 32)), torch.randint(40, (4, 32))
    errors = []
    for repair in (True, False):
        pruned = halka.prune(model, list(data), structure="neurons", amount=0.25, repair=repair)
        assert sum(x.numel() for x in pruned.parameters()) < sum(x.numel() for x in model.parameters())
        errors.append((pruned(unseen).logits - model(unseen).logits).norm())
    assert errors[0] < 0.95 * errors[1]
