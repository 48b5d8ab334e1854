"""Attention, RMS norms and rotary positions in opset 21. PyTorch is the oracle."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import exported, relative_error, run, tokens
from tiny_decoders import decoder_model
from torch import nn

import halka


class Attentions(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.bias = nn.Linear(16, 48), nn.RMSNorm(16), nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x, mask):
        q, k, v = (y.unflatten(-1, (4, 4)).transpose(1, 2) for y in self.qkv(self.norm(x)).chunk(3, -1))
        keys, attend = mask[:, None, None].bool(), F.scaled_dot_product_attention
        return (
            attend(q, k, v),
            attend(q, k, v, is_causal=True, scale=0.3),
            attend(q[:, :, :1], k, v, is_causal=True),
            attend(q, k, v, keys),
            attend(q, k, v, keys & keys.transpose(2, 3)),  # padding sees nothing
            attend(q, k, v, self.bias * mask[:, None, None]),
            attend(q, k[:, :2], v[:, :2], keys, enable_gqa=True),
            attend(q, k, v[..., :2]),
            attend(q, k, v, keys).transpose(1, 2).flatten(2),
        )


def case(rows, length):
    return {"x": torch.randn(rows, length, 16), "mask": tokens(rows, length)[0]["attention_mask"]}


def opset_of(path):
    return next(each.version for each in onnx.load(path).opset_import if not each.domain)


def test_every_kind_of_attention(tmp_path):
    model, path = Attentions().eval(), tmp_path / "model.onnx"
    info = halka.export(model, path, case(3, 7))
    assert opset_of(path) == 21 and not info.notes
    assert info.operators["SimplifiedLayerNormalization"] == 1
    for inputs in (case(1, 2), case(5, 19)):
        found = onnxruntime.InferenceSession(path).run(None, {k: x.numpy() for k, x in inputs.items()})
        for ours, exact in zip(found, model(**inputs), strict=True):
            torch.testing.assert_close(torch.from_numpy(ours), exact, atol=1e-5, rtol=1e-4)


class LastToken(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.q, self.k, self.v, self.head = (nn.Linear(16, 16) for _ in range(4))
        self.options = options

    def forward(self, x, mask):
        q, k, v = (layer(x).unflatten(-1, (4, 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        seen = (mask[:, None] * mask[..., None]).bool().tril()[:, None]
        y = F.scaled_dot_product_attention(q, k, v, **self.options or {"attn_mask": seen})
        return self.head(x + y.transpose(1, 2).flatten(2))[:, -1]


@pytest.mark.parametrize("options", [{}, {"is_causal": True}])
def test_attention_for_one_token(options, tmp_path):
    model = LastToken(**options).eval()
    predict, info = exported(model, tmp_path, case(3, 7))
    assert not info.notes and relative_error(predict(batch := case(6, 4)), run(model, batch)) < 1e-5


def test_a_decoder_with_rotary_positions(tmp_path):
    model = halka.quantize(decoder_model("llama", num_hidden_layers=1), skip="*.k_proj")
    predict, _ = exported(model, tmp_path, tokens(2)[0])
    assert opset_of(tmp_path / "model.onnx") == 21
    for batch in (tokens(1, 5)[0], tokens(3, 20)[0]):
        assert relative_error(predict(batch), run(model, batch)) < 1e-4


class Hearing(nn.Module):
    """As Whisper's encoder, it always takes as many tokens."""

    def __init__(self):
        super().__init__()
        self.places, self.layers = (
            nn.Parameter(torch.randn(512, 16)),
            nn.ModuleList(nn.Linear(16, 16) for _ in range(3)),
        )

    def forward(self, x):
        q, k, v = (layer(x + self.places).view(-1, 512, 2, 8).transpose(1, 2) for layer in self.layers)
        return nn.functional.scaled_dot_product_attention(q, k, v, scale=0.9).transpose(1, 2).reshape(x.shape)


def test_long_attention_without_a_mask_is_the_runtimes_own(tmp_path):
    model, x = Hearing().eval(), torch.randn(3, 512, 16)
    predict, info = exported(model, tmp_path, x[:2])
    assert info.operators["MultiHeadAttention"] == 1 and relative_error(predict(x), run(model, x)) < 1e-5
