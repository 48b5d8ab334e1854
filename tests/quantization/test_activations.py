"""Static and dynamic activations on inputs that break them."""

import pytest
import torch
from support import SmallResNet, batches, mlp, model_error, relative_error, run, with_statistics
from torch import nn

import halka
from halka.graph import StaticModel
from halka.layers import ActivationQuantizer, CompressedConv, manifest_of


def test_an_outlier_channel_is_smoothed():
    model, data = nn.Linear(64, 32), batches(128, 64)
    for x in data:
        x[:, 3] *= 100
    model.weight.data[:, 3] /= 100
    small = halka.quantize(model, data, activations="static")
    assert small.gain.argmin() == 3 and small.input_quantizer.mode == "static"
    assert model_error(small, model, data[0]) < 0.02
    assert relative_error(small.weight, model.weight.detach()) < 0.02
    unguarded = halka.quantize(model, data, activations="static", equalize=False, max_error=None)
    assert model_error(unguarded, model, data[0]) > 0.2

    with pytest.warns(halka.HalkaWarning, match="Left in float.*moved the model's output by"):
        guarded = halka.quantize(
            nn.Sequential(model, nn.Linear(32, 8)), data, activations="static", equalize=False
        )
    assert list(manifest_of(guarded).left_in_float) == ["0"] and guarded[1].input_quantizer is not None


def test_texts_that_come_one_at_a_time_are_smoothed_too():
    model, data = nn.Linear(64, 32), batches(1, 12, 64, count=32)
    for x in data:
        x[0, 0, 3] = 200  # as a transformer's first token has
    model.weight.data[:, 3] /= 100
    small = halka.quantize(model, data, activations="static", max_error=None)
    assert small.gain.argmin() == 3 and model_error(small, model, data[0]) < 0.02


def test_outlier_rows_get_dynamic_activations():
    model, data = nn.Sequential(nn.Linear(32, 32, bias=False), nn.LayerNorm(32)), batches(64, 32)
    for x in data:
        x[0] *= 300
    with pytest.warns(halka.HalkaWarning, match="dynamic activations"):
        small = halka.quantize(model, data, activations="static")
    assert model_error(small, model, data[0]) < 0.03


class Tagger(nn.Module):
    """Its first layer adds too little to the logits for their error to tell."""

    def __init__(self):
        super().__init__()
        self.branch, self.head = nn.Linear(32, 32, bias=False), nn.Linear(32, 5)

    def forward(self, x):
        return {"logits": self.head(x.tanh() + 0.05 * self.branch(x).tanh())}


def test_a_tagger_gives_up_a_range_that_is_coarse_for_most_tokens():
    data = batches(4, 16, 32)
    for x in data:
        x[:, 0] *= 30
    with pytest.warns(halka.HalkaWarning, match="moved its own output"):
        small = halka.quantize(Tagger().eval(), data, activations="static")
    assert (small.branch.input_quantizer.mode, small.head.input_quantizer.mode) == ("dynamic", "static")


@pytest.mark.parametrize("undone", [True, False])
def test_a_depthwise_convolution_with_wild_gains(undone):
    gains = torch.logspace(-3, 2, 8)
    depthwise, pointwise = nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.Conv2d(8, 8, 1)
    depthwise.weight.data *= gains.view(-1, 1, 1, 1)
    pointwise.weight.data /= gains.view(1, -1, 1, 1)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), depthwise, *[pointwise] * undone)
    data = batches(8, 3, 10, 10)
    small = halka.quantize(model, data, activations="static")
    found, exact = run(small, data[0]), run(model, data[0])
    assert max(relative_error(found[:, channel], exact[:, channel]) for channel in range(8)) < 0.1
    assert "0" not in manifest_of(small).left_in_float and (undone or "1" in manifest_of(small).left_in_float)


def test_uneven_channels_between_convolutions_are_balanced_at_no_cost():
    model, gains = SmallResNet(), torch.logspace(-1, 1, 8)
    for block in model.blocks:
        block.norm1.weight.data *= gains
        block.norm1.bias.data *= gains
        block.conv2.weight.data /= gains.view(1, -1, 1, 1)
    *data, unseen = batches(8, 3, 12, 12, count=5)
    with_it, without = (
        halka.quantize(model, data, activations="static", equalize=equalize, max_error=None)
        for equalize in (True, False)
    )
    assert model_error(with_it, model, unseen) < 0.5 * model_error(without, model, unseen)
    assert with_it.blocks[0].conv2.gain is None


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Conv1d(16, 16, 1), nn.Conv1d(16, 16, 1)
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, mask):
        x = self.before(x).transpose(1, 2)
        weights = (self.q(x) @ self.k(x).transpose(1, 2) + mask).softmax(-1)
        return self.after((weights @ self.v(x)).transpose(1, 2))


@pytest.mark.parametrize("value", [-torch.inf, torch.finfo(torch.float32).min, -1e4])
def test_masks_and_softmax_stay_in_float(value):
    model, mask = MaskedAttention(), torch.full((6, 6), value).triu(1)
    data = [{"x": x, "mask": mask} for x in batches(8, 16, 6)]
    small = halka.quantize(model, data, activations="static")
    scales = [m.scale for m in small.modules() if isinstance(m, ActivationQuantizer)]
    assert isinstance(small, StaticModel) and len(scales) == 5 and all(0 < scale < 0.1 for scale in scales)
    assert small.q.input_quantizer is small.v.input_quantizer
    assert model_error(small, model, data[0]) < 0.03


def test_too_few_rows_fall_back_on_rounding_with_a_notice():
    model, x = nn.Linear(128, 16), torch.randn(4, 128)
    x[:, 0], x[:, 1] = 0, x[:, 2]
    with pytest.warns(halka.HalkaWarning, match=r"too few calibration rows \(4\) for 128 inputs"):
        small = halka.quantize(model, [x], weights="int4")
    assert torch.equal(small.weight, halka.quantize(model, weights="int4").weight)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.usual, self.rare = nn.Conv1d(4, 8, 1), nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 1)
        self.rare_head = nn.Linear(5, 5)

    def forward(self, x):
        y = self.stem(x)
        return self.usual(y) if x.mean() < 1 else self.rare_head(self.rare(y))


def test_a_branch_that_calibration_never_takes():
    model = Branching()
    small = halka.quantize(model, batches(16, 4, 5), activations="static")
    notes = " ".join(manifest_of(small).notes)
    assert "graph was not captured" in notes and "rare_head: called by no calibration batch" in notes
    assert list(manifest_of(small).left_in_float) == ["rare"]
    assert small.rare_head.input_quantizer.mode == "dynamic"
    assert model_error(small, model, torch.rand(4, 4, 5) + 1) < 0.03


def test_nan_made_inside_the_model_names_the_layer_and_the_batch():
    model = mlp()
    model[1].forward = torch.log
    with pytest.raises(halka.HalkaError, match="Batch 1: NaN or inf reaches the layer '2'"):
        halka.quantize(model, batches(8, 64), activations="static")


def test_a_static_model_is_called_like_the_original():
    class Net(SmallResNet):
        config = None

        def forward(self, image, flip=False):
            return {"logits": super().forward(image.flip(3) if flip else image), "size": (image.mean(),)}

    model = Net()
    model.config = {"classes": 10}
    small = halka.quantize(
        model, [torch.randn(4, 3, size, 12) for size in (12, 16, 20)], activations="static"
    )
    assert isinstance(small, StaticModel) and small.config == model.config
    assert not any(isinstance(module, nn.BatchNorm2d) for module in small.modules())
    for x in (torch.randn(1, 3, 12, 12), torch.randn(7, 3, 30, 18)):
        found = small(image=x, flip=False)
        assert found.keys() == {"logits", "size"} and isinstance(found["size"], tuple)
        assert model_error(small, model, x) < 0.03
    with pytest.raises(halka.HalkaError, match="differs in: flip"):
        small(x, True)
    with pytest.raises(halka.HalkaError, match="shape"):
        small(x[:, :2])


def test_a_branch_on_the_size_is_never_answered_wrongly():
    class Net(SmallResNet):
        def forward(self, image):
            return super().forward(image) * (1 if image.shape[2] < 100 else -1)

    small = halka.quantize(Net(), batches(4, 3, 12, 12), activations="static")
    with pytest.raises(halka.HalkaError, match=r"\.\.99"):
        small(torch.randn(1, 3, 100, 12))


def test_a_convolution_called_twice_keeps_one_weight():
    conv = nn.Conv2d(4, 4, 3, padding=1)
    model = with_statistics(nn.Sequential(conv, nn.ReLU(), conv, nn.ReLU(), nn.BatchNorm2d(4)))
    data = batches(8, 4, 8, 8)
    small = halka.quantize(model, data, activations="static")
    one, other = (module for module in small.modules() if isinstance(module, CompressedConv))
    assert one.store is other.store and one.input_quantizer is not other.input_quantizer
    assert model_error(small, model, data[0]) < 0.04


def test_several_passes_give_the_same_weights_as_one(monkeypatch):
    model, data = mlp(), batches(128, 64)
    expected = halka.quantize(model, data, weights="int4")
    monkeypatch.setattr("halka.quantization.weights.HESSIAN_BYTES", 4 * 96**2)
    assert torch.equal(halka.quantize(model, data, weights="int4")(data[0]), expected(data[0]))


def test_a_massive_token_does_not_cost_the_others_their_accuracy():
    model, data = nn.Linear(64, 32), batches(8, 16, 64)
    for x in data:
        x[:, 0, 3] = 300
    small = halka.quantize(model, data[1:], activations="static", calibration=(-4, 4), max_error=None)
    assert relative_error(run(small, data[0])[:, 1:], run(model, data[0])[:, 1:]) < 0.3
