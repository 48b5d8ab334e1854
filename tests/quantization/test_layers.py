"""Each kind of layer, and what the caller's model may look like."""

import copy
import pickle

import pytest
import torch
from support import SmallResNet, batches, mlp, model_error, relative_error, run, tiny_gpt2, tokens
from torch import nn
from torch.nn.utils import parametrizations, prune

import halka
from halka.layers import CompressedLinear, make_plain, manifest_of, summarize, working_copy


class Scaled(nn.Linear):
    def forward(self, x):
        return 3 * nn.functional.linear(x, self.weight)


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 8, 4, padding="same"), (8, 4, 20)),
    "conv2d": (lambda: nn.Conv2d(4, 8, 3, 2, 1, groups=2, padding_mode="reflect"), (8, 4, 9, 9)),
    "conv3d": (lambda: nn.Conv3d(2, 4, 2, bias=False), (8, 2, 5, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (8, 4, 5, 5)),
    "lstm": (lambda: nn.LSTM(8, 16, 2, bidirectional=True, proj_size=4), (7, 3, 8)),
    "gru": (lambda: nn.GRU(8, 16, batch_first=True), (3, 7, 8)),
    "cell": (lambda: nn.GRUCell(8, 16), (3, 8)),
    "subclass": (lambda: Scaled(16, 8), (32, 16)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv1d(4, 8, 3)), (8, 4, 20)),
    "masked": (lambda: prune.l1_unstructured(nn.Linear(16, 8), "weight", 0.5), (32, 16)),
}


@pytest.mark.parametrize("activations", [None, "dynamic", "static"])
@pytest.mark.parametrize("kind", LAYERS)
def test_each_kind_of_layer_is_compressed_and_reloads(kind, activations, tmp_path):
    make, shape = LAYERS[kind]
    model, data = make().eval(), batches(*shape)
    before = run(model, data[0])
    small = halka.quantize(model, data, activations=activations)
    assert torch.equal(run(model, data[0]), before)
    assert 0 < model_error(small, model, data[0]) < 0.03
    assert all(parameter.ndim == 1 for parameter in small.parameters())
    halka.save(small, tmp_path / "m.safetensors")
    for twin in (halka.load(tmp_path / "m.safetensors", make()), pickle.loads(pickle.dumps(small))):
        assert torch.equal(run(twin, data[0]), run(small, data[0]))


def test_a_transposed_convolution_has_a_scale_for_each_output():
    model = nn.ConvTranspose1d(4, 6, 3, groups=2, bias=False)
    model.weight.data[:, 1] *= 1e-4
    x = torch.randn(2, 4, 9)
    assert relative_error(run(halka.quantize(model), x)[:, 1], run(model, x)[:, 1]) < 0.02


def test_gpt2_projections_are_compressed_like_linear_layers_and_generate():
    model, data = tiny_gpt2(), tokens()
    small = halka.quantize(model, data, activations="static")
    square, original = (each.transformer.h[0].attn.c_proj for each in (small, model))
    assert isinstance(square, CompressedLinear)
    x = torch.randn(4, 32) * 0.01
    assert relative_error(run(square, x), run(original, x)) < 0.1  # transposed, it would be 1.4
    assert small.lm_head.store is small.transformer.wte.store
    assert model_error(small, model, data[0]) < 0.05
    prompt = data[0]["input_ids"][:1]
    cached, plain = (small.generate(prompt, max_new_tokens=5, use_cache=use) for use in (True, False))
    assert torch.equal(cached, plain)


def test_half_of_a_tie_is_not_compressed_alone():
    with pytest.warns(halka.HalkaWarning, match="tied to transformer.wte"):
        small = halka.quantize(tiny_gpt2(), layers=[nn.Linear])
    assert small.lm_head.weight is small.transformer.wte.weight
    assert isinstance(small.transformer.h[0].mlp.c_fc, CompressedLinear)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("extras", [{}, {"kdim": 8, "vdim": 12, "add_bias_kv": True, "add_zero_attn": True}])
@pytest.mark.parametrize("need_weights", [True, False])
def test_rewritten_attention_equals_pytorchs(batch_first, extras, need_weights):
    source = nn.MultiheadAttention(16, 4, batch_first=batch_first, **extras).eval()
    source.in_proj_bias.data.normal_()
    plain = make_plain(working_copy(source))
    q, k, v = torch.randn(3, 5, 16), torch.randn(3, 7, source.kdim), torch.randn(3, 7, source.vdim)
    padding = torch.arange(7) >= torch.tensor([[7], [4], [2]])
    batched = [x if batch_first else x.transpose(0, 1) for x in (q, k, v)]
    calls = [
        (batched, {"key_padding_mask": padding, "attn_mask": torch.ones(5, 7).triu(2).bool()}),
        (batched, {"attn_mask": torch.randn(12, 5, 7), "average_attn_weights": False}),
        ((q[1], k[1], v[1]), {"key_padding_mask": padding[1]}),
    ]
    for args, options in calls:
        options["need_weights"] = need_weights
        torch.testing.assert_close(plain(*args, **options), source(*args, **options))


@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_encoder_projections_really_run_compressed(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    model, data = nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first).eval(), batches(6, 6, 16)
    small = halka.quantize(model, data, activations="static")
    ran = []
    for module in small.modules():
        if isinstance(module, CompressedLinear):  # a hook would itself switch the fused path off
            module.input_quantizer.forward = lambda x, inner=module.input_quantizer.forward: (
                ran.append(1) or inner(x)
            )
    mask = torch.zeros(6, 6, dtype=torch.bool)
    with torch.no_grad():
        found = small(data[0], src_key_padding_mask=mask)
    assert len(ran) >= 6
    assert relative_error(found, run(model, data[0])) < 0.03


def test_the_tutorials_quantize_dynamic():
    model = SmallResNet()
    small = halka.quantize(model, layers=[nn.Linear], activations="dynamic")
    rows = {row.name: row.activations for row in summarize(small) if row.weights != "fp32"}
    assert rows == {"head": "dynamic int8"} and type(small) is SmallResNet
    assert model_error(small, model, torch.randn(4, 3, 12, 12)) < 0.02


@pytest.mark.parametrize("activations", [None, "static"])
def test_the_callers_model_is_left_as_it_was(activations):
    model = SmallResNet().train()
    model.blocks[0].norm1.eval()
    model.head.weight.requires_grad_(False)
    state, flags = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    small = halka.quantize(model, batches(8, 3, 12, 12), activations=activations, skip="head")
    with torch.no_grad():
        for tensor in small.state_dict().values():
            tensor.zero_()
    assert [module.training for module in model.modules()] == flags
    assert all(torch.equal(state[key], tensor) for key, tensor in model.state_dict().items())
    assert not model.head.weight.requires_grad and not any(m._forward_hooks for m in model.modules())


@pytest.mark.parametrize("activations", [None, "static"])
def test_inplace_changes_the_model_only_on_success(activations):
    model, data = SmallResNet(), batches(8, 3, 12, 12)
    with pytest.raises(halka.HalkaError):
        halka.quantize(model, [*data, torch.randn(3)], activations=activations, inplace=True)
    expected = run(halka.quantize(model, data, activations=activations), data[0])
    assert halka.quantize(model, data, activations=activations, inplace=True) is model
    assert torch.equal(run(model, data[0]), expected)


def test_a_users_hook_still_runs():
    model, x = mlp(), torch.randn(4, 64)
    model[0].register_forward_hook(lambda module, args, output: -output)
    assert model_error(halka.quantize(model, [x]), model, x) < 0.02


class Quirky(nn.Module):
    """Keeps its layers in a plain list too, taps one by a hook, samples, and overrides train()."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.taps = nn.Linear(16, 16), nn.Linear(16, 1), {}
        self.steps = [self.a, self.b]
        self.a.register_forward_hook(lambda module, args, output: self.taps.update(hidden=output))

    def train(self, mode=True):
        super().train(mode)

    def forward(self, x):
        self.steps[0](x)
        return self.steps[1](self.taps["hidden"] + torch.randn(len(x), 16))


def test_a_users_quirks_with_one_output_and_one_row_a_batch():
    model, data = Quirky(), batches(1, 16, count=64)
    small = halka.quantize(model, data, activations="static")
    assert small.steps == [small.a, small.b] and not manifest_of(small).left_in_float and not model.taps
    x, outputs = torch.cat(data), []
    for each in (small, model):
        torch.manual_seed(1)
        outputs.append(run(each, x))
    assert 0 < relative_error(*outputs) < 0.1


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_a_weight_that_its_parent_reads_runs_in_integers_or_is_reported(activations):
    class Net(nn.Sequential):
        def forward(self, x):
            return nn.functional.linear(self[0](x), self[2].weight, self[2].bias)

    small = halka.quantize(Net(*mlp()), batches(64, 64), activations=activations)
    integer = small.get_submodule("2").input_quantizer is not None
    assert integer == (activations == "static") == ("2" not in manifest_of(small).left_in_float)


@pytest.mark.parametrize("path", ["1", "3"])
def test_a_layer_whose_bias_has_another_reader_is_reported_as_such(path):
    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + self.get_submodule(path).bias.sum()

    model, data = Net(*(nn.Conv1d(4, 4, 1) for _ in range(3)), nn.Linear(6, 6)), batches(16, 4, 6)
    small = halka.quantize(model, data, activations="static")
    manifest = manifest_of(small)
    assert list(manifest.left_in_float) == [path] and "weight or bias" in manifest.left_in_float[path]
    assert "no calibration batch" not in " ".join(manifest.notes)
    assert model_error(small, model, data[0]) < 0.05


def test_a_second_step_compresses_the_rest():
    small = halka.quantize(halka.quantize(mlp(), weights="int4", layers="0"), weights="fp16")
    assert [row.weights[:4] for row in summarize(small)] == ["int4", "fp16"]
    assert not manifest_of(small).left_in_float


def test_a_large_bare_parameter_is_reported():
    model = mlp()
    model.table = nn.Parameter(torch.randn(100, 100))
    with pytest.warns(halka.HalkaWarning, match="table.*bare parameter"):
        halka.quantize(model)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Sequential(nn.LayerNorm(4), nn.ReLU()), {}, "Nothing to quantize"),
        (mlp(), {"layers": [nn.Conv2d]}, "Nothing to quantize"),
        (mlp(), {"activations": "static"}, "need calibration data"),
        (mlp(), {"weights": "int1"}, "int1"),
        (mlp(), {"target": "tflite"}, "onnx"),
        (mlp(), {"device": "nowhere"}, "device"),
        (mlp(), {"recipe": "int8-weights", "weights": "int4"}, "not both"),
        (mlp().state_dict(), {}, "nn.Module"),
        (nn.LazyLinear(3), {}, "no values"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(halka.HalkaError, match=message):
        halka.quantize(model, **options)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_broken_weights_are_named(value):
    model = SmallResNet()
    model.blocks[1].conv2.weight.data[0, 0, 0, 0] = value
    with pytest.raises(halka.HalkaError, match=r"blocks\.1\.conv2\.weight holds NaN or inf"):
        halka.quantize(model)
