"""The quick part of benchmarks/architectures.py, and what other architectures have shown."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from support import batches, model_error
from torch import nn

import halka
from halka.layers import manifest_of


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    with torch.no_grad():
        yield importlib.import_module("architectures")


def short_regnet():
    from torchvision.models import regnet

    return regnet.RegNet(regnet.BlockParams([2], [64], [16], [1.0], [2], se_ratio=0.25), 10)


@pytest.mark.parametrize("name", ["RegNetY", "U-Net", "ViT (torchvision)", "DistilBERT", "GPT-2"])
def test_every_step_works(sweep, name, tmp_path, monkeypatch):
    """The two slowest to export are a stage shorter than in the benchmark, with each kind of block."""
    whole = sweep.ARCHITECTURES[name]
    shorter = {"RegNetY": short_regnet, "U-Net": lambda: whole.construct((16, 32))}.get(name, whole.construct)
    monkeypatch.setitem(sweep.ARCHITECTURES, name, replace(whole, construct=shorter))
    result = sweep.measure(name, tmp_path)
    assert 0.25 <= result["flops_cut"] < 0.4
    assert 0 < result["pruning_error"] < 0.8
    assert 0 < result["quantization_error"] < 0.2
    assert result["out_of_reach"] < 0.2
    assert name in importlib.import_module("pages.architectures").render({"all": {"models": {name: result}}})


def test_heads_that_share_a_bias_are_cut_alike(sweep):
    model, (batch, *_) = sweep.ARCHITECTURES["T5"].build()
    pruned = halka.prune(model, structure="heads", amount=0.5, method="random")
    assert not manifest_of(pruned).frozen
    first, second = (block.layer[1].EncDecAttention for block in pruned.decoder.block)
    assert first.n_heads == second.n_heads < 4
    sweep.check_generation(pruned, batch)


def test_a_speech_model_needs_no_data_and_keeps_a_layer_in_each_stack(sweep):
    model, (batch, *_) = sweep.ARCHITECTURES["Whisper"].build()
    pruned = halka.prune(model, structure="layers", amount=0.99)
    assert len(pruned.model.encoder.layers) == len(pruned.model.decoder.layers) == 1
    sweep.check_generation(pruned, batch)


class Decoder(nn.Module):
    """Its blocks are in a dict, so they cannot be renumbered, and the first tells the cache's length."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(20, 8), nn.Embedding(20, 8)
        self.blocks = nn.ModuleDict({name: CachingBlock(index) for index, name in enumerate("abc")})

    def forward(self, input_ids, past_key_values=None, use_cache=False):
        cache = {} if past_key_values is None else past_key_values
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]) + cache.get(0, 0))
        for block in self.blocks.values():
            x = block(x, cache)
        return transformers.modeling_outputs.CausalLMOutputWithPast(
            logits=x, past_key_values=cache if use_cache else None
        )


class CachingBlock(nn.Linear):
    def __init__(self, slot):
        super().__init__(8, 8)
        self.slot = slot

    def forward(self, x, cache):
        cache[self.slot] = cache.get(self.slot, 0) + x.shape[1]
        return x + super().forward(x)


def test_a_layer_that_the_cache_needs_stays():
    pruned = halka.prune(Decoder(), structure="layers", amount=0.5)
    assert manifest_of(pruned).frozen == {"blocks.a": "the model cannot use its cache without it"}
    assert isinstance(pruned.blocks["a"], CachingBlock)


class SpelledOutLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def test_a_product_with_a_transposed_weight_is_a_linear_layer():
    plain = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))
    spelled = nn.Sequential(SpelledOutLinear(8, 64), nn.ReLU(), SpelledOutLinear(64, 4))
    spelled.load_state_dict(plain.state_dict())
    data = batches(64, 8)
    ours, expected = (halka.prune(model, data, amount=0.5) for model in (spelled, plain))
    assert ours[0].out_features == 32
    assert model_error(ours, expected, data[0]) < 1e-4


class Selecting(nn.Module):
    """Weighs two paths against each other, channel by channel."""

    def __init__(self):
        super().__init__()
        self.scores, self.values, self.head = nn.Linear(8, 64), nn.Linear(8, 32), nn.Linear(32, 4)

    def forward(self, x):
        weights = self.scores(x).view(len(x), 2, -1).softmax(1)
        return self.head(weights[:, 0] * self.values(x))


def test_channels_are_followed_past_a_softmax_over_paths():
    pruned = halka.prune(Selecting(), amount=0.5)
    assert (pruned.scores.out_features, pruned.values.out_features) == (32, 16)


class Standardized(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight / self.weight.std(), self.bias)


def test_a_computed_weight_is_reported():
    model = nn.Sequential(Standardized(8, 32), nn.ReLU(), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
    pruned = halka.prune(model, amount=0.5)
    assert manifest_of(pruned).frozen == {"0": "a weight computed by div in 0"}
    assert (pruned[0].out_features, pruned[2].out_features) == (32, 32)
