"""Cutting channels and neurons of users' own modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    SmallResNet,
    batches,
    correlated,
    exported,
    mlp,
    model_error,
    relative_error,
    run,
    with_statistics,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import halka
from halka.layers import manifest_of


class Net(nn.Module):
    """Layers by name, and a function that wires them."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            self.add_module(name, layer)
        with_statistics(self)

    def forward(self, x):
        return self.wiring(self, x)


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def gate(m, x):
    y = m.a(x)
    return m.z(y * m.up(m.down(y.mean((2, 3))).relu()).sigmoid()[:, :, None, None])


def halves(m, x):
    left, right = m.a(x).chunk(2, 1)
    return m.z(torch.cat([left, m.b(right)], 1))


def pixels(m, x):
    y = m.a(x).flatten(2).transpose(1, 2)
    return m.z(m.down(F.silu(m.gate(y)) * m.up(y)).permute(0, 2, 1).unflatten(2, (6, 6)))


# In each, `a` is cut, and only `z` gives the output.
NETS = {
    "residual": lambda: Net(
        lambda m, x: m.z(m.b(y := m.a(x).relu()) + y), a=conv(3, 16), b=conv(16, 16), z=conv(16, 4)
    ),
    "cat": lambda: Net(
        lambda m, x: m.z(m.norm(torch.cat([m.a(x), x, m.b(x)], 1))),
        **{"a": conv(3, 16), "b": conv(3, 24), "norm": nn.BatchNorm2d(43), "z": conv(43, 4)},
    ),
    "chunk": lambda: Net(halves, a=conv(3, 32), b=conv(16, 16), z=conv(32, 4)),
    "pixel shuffle": lambda: Net(lambda m, x: m.z(F.pixel_shuffle(m.a(x), 2)), a=conv(3, 32), z=conv(8, 4)),
    "pixel unshuffle": lambda: Net(
        lambda m, x: m.z(F.pixel_unshuffle(m.a(x), 2)), a=conv(3, 8), z=conv(32, 4)
    ),
    "glu": lambda: Net(lambda m, x: m.z(F.glu(m.a(x), 1)), a=conv(3, 32), z=conv(16, 4)),
    "grouped": lambda: Net(
        lambda m, x: m.z(m.b(m.a(x))), a=conv(3, 32), b=conv(32, 64, groups=4), z=conv(64, 4)
    ),
    "depthwise": lambda: Net(
        lambda m, x: m.z(m.b(m.a(x))), a=conv(3, 16), b=conv(16, 32, groups=16), z=conv(32, 4)
    ),
    "one output": lambda: Net(lambda m, x: m.z(m.b(m.a(x))), a=conv(3, 8), b=conv(8, 1), z=conv(1, 4)),
    "flatten": lambda: Net(lambda m, x: m.z(m.a(x).view(x.shape[0], -1)), a=conv(3, 16), z=nn.Linear(576, 4)),
    "squeeze and excite": lambda: Net(
        gate, a=conv(3, 16), down=nn.Linear(16, 8), up=nn.Linear(8, 16), z=conv(16, 4)
    ),
    "gated": lambda: Net(
        pixels,
        a=conv(3, 16),
        gate=nn.Linear(16, 32),
        up=nn.Linear(16, 32),
        down=nn.Linear(32, 16),
        z=conv(16, 4),
    ),
    "transposed": lambda: Net(
        lambda m, x: m.z(m.act(m.b(m.a(x)))),
        a=conv(3, 16),
        b=nn.ConvTranspose2d(16, 16, 2, 2),
        act=nn.PReLU(16),
        z=conv(16, 4),
    ),
}
IMAGES = (8, 3, 6, 6)


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        run(model, x)
    return counter.get_total_flops()


def masked_like(model, small):
    """The original with zeros for each weight that reads a removed channel, found by value alone."""
    twin, cut = copy.deepcopy(model), dict(small.named_modules())
    for name, layer in twin.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.ConvTranspose2d):
            layer.weight.data *= torch.isin(layer.weight, cut[name].weight)
    return twin


@pytest.mark.parametrize("name", NETS)
def test_the_cut_model_equals_the_masked_one(name, tmp_path):
    model, x = NETS[name]().double(), torch.randn(IMAGES).double()
    small = halka.prune(model, [x], amount=0.5, method="random", spread="even", repair=False)
    assert small.a.out_channels == model.a.out_channels // 2 and not manifest_of(small).frozen
    torch.testing.assert_close(run(small, x), run(masked_like(model, small), x))
    for layer in small.modules():
        if isinstance(layer, nn.Conv2d):
            assert layer.weight.shape[:2] == (layer.out_channels, layer.in_channels // layer.groups)
    halka.save(small, tmp_path / "m.safetensors")
    assert torch.equal(run(halka.load(tmp_path / "m.safetensors", NETS[name]()), x), run(small, x))


@pytest.mark.parametrize("name", NETS)
def test_repair_helps_on_unseen_data(name):
    model, (*data, unseen) = NETS[name](), batches(32, 3, 6, 6, count=9)
    repaired, plain = (
        halka.prune(model, data, amount=0.5, spread="even", repair=each) for each in (True, False)
    )
    assert model_error(repaired, model, unseen) < model_error(plain, model, unseen)


def test_group_norm_loses_the_same_from_each_group():
    model = nn.Sequential(conv(3, 16), nn.GroupNorm(4, 16), conv(16, 4))
    model[1].weight.data = torch.arange(16.0)
    small = halka.prune(model, amount=0.5)
    assert (small[1].weight // 4).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert (small[1].num_groups, small[1].num_channels) == (4, 8)


BLOCKERS = {
    "literal size": lambda y: y.reshape(-1, 16, 36).view(-1, 16, 6, 6),
    "split_with_sizes|literal": lambda y: torch.cat(y.split([6, 10], 1)[::-1], 1),
    "softmax": lambda y: y.softmax(1),
    "slice": lambda y: torch.cat([y[:, 8:], y[:, :8]], 1),
    "fft.*no rule": lambda y: torch.fft.fft(y).real,
}


@pytest.mark.parametrize("reason", BLOCKERS)
def test_what_cannot_be_followed_is_frozen_and_the_rest_is_pruned(reason):
    model = Net(lambda m, x: m.z(m.b(BLOCKERS[reason](m.a(x)))), a=conv(3, 16), b=conv(16, 16), z=conv(16, 4))
    with pytest.warns(halka.HalkaWarning, match=f"Not pruned: a .*({reason})"):
        small = halka.prune(model, batches(*IMAGES), amount=0.5)
    assert (small.a.out_channels, small.b.out_channels, small.z.out_channels) == (16, 8, 4)


@pytest.mark.parametrize("method", ["second-order", "activation", "taylor", "magnitude", "l1"])
def test_each_importance_finds_the_neurons_that_do_not_matter(method):
    model, data = mlp(hidden=64), batches(128, 64)
    model[0].weight.data[::2] *= 1e-3
    model[0].bias.data[::2] *= 1e-3
    small = halka.prune(model, data, structure="neurons", amount=0.5, method=method, repair=False)
    assert torch.equal(small[0].weight, model[0].weight[1::2])


def test_second_order_removal_keeps_one_of_each_twin_and_the_refit_restores_the_output():
    model, (*data, unseen) = mlp(hidden=64), batches(512, 64, count=5)
    model[0].weight.data[32:], model[0].bias.data[32:] = 2 * model[0].weight[:32], 2 * model[0].bias[:32]
    assert model_error(halka.prune(model, data, amount=0.5), model, unseen) < 0.02
    assert (
        model_error(halka.prune(model, data, amount=0.5, method="magnitude", repair=False), model, unseen)
        > 0.2
    )


def test_the_cut_goes_where_it_is_felt_least_unless_it_is_to_be_even():
    layers = {name: mlp(32, 64, 32) for name in ("loud", "quiet")}
    model, data = Net(lambda m, x: m.loud(x) + 0.01 * m.quiet(x), **layers), batches(64, 32, count=8)
    measured, even = (halka.prune(model, data, amount=0.25, spread=spread) for spread in (None, "even"))
    assert (measured.loud[0].out_features, measured.quiet[0].out_features) == (64, 32)
    assert (even.loud[0].out_features, even.quiet[0].out_features) == (48, 48)


@pytest.mark.parametrize("with_data", [True, False])
def test_keep_flops_is_met(with_data):
    model, data = SmallResNet(32), batches(8, 3, 12, 12)
    small = halka.prune(model, data if with_data else None, keep_flops=0.6)
    assert 0.48 < flops(small, data[0]) / flops(model, data[0]) <= 0.6


def test_no_layer_falls_below_a_width_that_runs_fast():
    model = nn.Sequential(nn.Linear(8, 200), nn.ReLU(), nn.Linear(200, 50), nn.ReLU(), nn.Linear(50, 3))
    with pytest.warns(halka.HalkaWarning, match="least width"):
        small = halka.prune(model, amount=0.99)
    assert [layer.out_features for layer in small[::2]] == [16, 8, 3]
    assert [layer.out_features % 8 for layer in halka.prune(model, amount=0.3)[:3:2]] == [0, 0]


def test_selectors_choose_whose_outputs_are_cut():
    model = SmallResNet(16)
    small = halka.prune(model, batches(8, 3, 12, 12), amount=0.5, skip=["stem", "blocks.0"])
    assert [block.conv1.out_channels for block in small.blocks] == [16, 8]
    assert all(
        torch.equal(a, b)
        for a, b in zip(
            small.blocks[0].state_dict().values(), model.blocks[0].state_dict().values(), strict=True
        )
    )


def test_a_recurrent_layer_is_reported():
    model = Net(lambda m, x: m.head(m.lstm(x)[0]), lstm=nn.LSTM(8, 16), head=mlp(16, 32, 4))
    with pytest.warns(halka.HalkaWarning, match="Not pruned: lstm"):
        assert halka.prune(model, batches(5, 3, 8), amount=0.5).head[0].out_features == 16


@pytest.mark.parametrize("structure", ["channels", "weights"])
def test_a_batch_norm_takes_the_refits_shift_for_a_layer_without_a_bias(structure, monkeypatch):
    monkeypatch.setattr("halka.pruning.state.reestimate_norms", lambda *_: False)
    model = with_statistics(nn.Sequential(conv(3, 32), nn.ReLU(), conv(32, 8, bias=False), nn.BatchNorm2d(8)))
    data = [torch.randn(16, 3, 8, 8) + 2 for _ in range(4)]
    pruned = halka.prune(model, data, structure=structure, amount=0.7, layers=["0", "2"])
    with torch.no_grad():
        error = pruned(torch.cat(data)) - model(torch.cat(data))
    assert error.mean((0, 2, 3)).abs().max() < 1e-3 * error.std()


def test_batch_norm_is_estimated_again_only_where_it_helps():
    from halka.calibration import CalibrationData, Probe
    from halka.pruning.norms import reestimate_norms

    model, data = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=None)), batches(64, 8)
    for x in data:
        model(x)
    with torch.no_grad(), CalibrationData(model.eval(), data) as calibration:
        probe, mean = Probe(model, calibration, 256), model[1].running_mean.clone()
        assert not reestimate_norms(model, calibration, probe, ()) and torch.equal(
            model[1].running_mean, mean
        )
        model[0].weight *= 0.5
        assert reestimate_norms(model, calibration, probe, ()) and probe.error(model) < 0.15


def test_the_caller_keeps_its_model_and_the_result_is_its_own():
    model, data = SmallResNet(16).train(), batches(8, 3, 12, 12)
    state = copy.deepcopy(model.state_dict())
    small = halka.prune(model, data, amount=0.5)
    small(data[0]).sum().backward()
    assert all(parameter.grad is not None for parameter in small.parameters()) and type(small) is SmallResNet
    for tensor in copy.deepcopy(small).state_dict().values(), small.state_dict().values():
        [each.zero_() for each in tensor]
    assert model.training and all(torch.equal(state[key], x) for key, x in model.state_dict().items())


def test_pruned_twice_then_quantized_it_reloads_and_exports(tmp_path):
    model, data = SmallResNet(32), batches(8, 3, 12, 12)
    steps = [{"prune": {"amount": 0.25}}, {"prune": {"structure": ["channels", "weights"], "amount": 0.3}}]
    recipe = halka.Recipe.load({"steps": [*steps, {"quantize": {"activations": "static"}}]})
    small = halka.quantize(model, data, recipe=recipe)
    halka.save(small, tmp_path / "m.safetensors")
    assert torch.equal(
        run(halka.load(tmp_path / "m.safetensors", SmallResNet(32)), data[0]), run(small, data[0])
    )
    with pytest.raises(halka.HalkaError, match="another architecture"):
        halka.load(tmp_path / "m.safetensors", SmallResNet(48))
    predict, info = exported(small, tmp_path, data[0])
    assert info.operators["QLinearConv"] == 5 and relative_error(predict(data[0]), run(small, data[0])) < 0.01


def test_a_residual_branch_of_any_network_can_go():
    def wiring(m, x):
        x = x + m.needed(x)
        return x + m.second(m.first(x).relu())

    model, data = (
        Net(wiring, needed=mlp(16, 16, 16), first=nn.Linear(16, 32), second=nn.Linear(32, 16)),
        correlated(64, 16),
    )
    model.second.weight.data *= 1e-3
    model.second.bias.data *= 1e-3
    small = halka.prune(model, data, structure="layers", amount=0.5)
    assert {name.split(".")[0] for name, _ in small.named_parameters()} == {"needed"}
    assert model_error(small, model, data[0]) < 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "how much"),
        ({"amount": 30}, "less than 1"),
        ({"amount": 0.5, "keep_flops": 0.5}, "not both"),
        ({"amount": 0.5, "structure": "filters"}, "filters.*channels"),
        ({"amount": 0.5, "structure": "heads"}, "No heads can be pruned.*neurons"),
        ({"amount": 0.5, "structure": "layers"}, "no residual block"),
        ({"amount": 0.5, "method": "wanda"}, "single weights"),
        ({"amount": 0.5, "method": "taylor"}, "need calibration data"),
        ({"keep_flops": 0.5, "structure": "weights"}, "zeros remove no FLOPs"),
        ({"amount": 0.3, "structure": "2:4"}, "N:M fixes"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(halka.HalkaError, match=message):
        halka.prune(mlp(), **options)


def test_a_quantized_model_cannot_change_shape():
    with pytest.raises(halka.HalkaError, match="Prune first"):
        halka.prune(halka.quantize(mlp()), batches(4, 64), amount=0.5)


def test_a_model_that_takes_a_list_of_images(tmp_path):
    def detect(m, images):
        return list(m.z(m.a(torch.cat([F.interpolate(x[None], (8, 8)) for x in images])).relu()))

    model = Net(detect, a=conv(3, 16), z=conv(16, 4))
    model.z.weight.data[:, ::2] = 0  # so half of the channels can go
    data = [[torch.randn(3, 8 + count, 6 + at) for at in range(count)] for count in (2, 2, 3, 2)]
    small = halka.prune(model, data, amount=0.5)
    assert small.a.out_channels == 8
    halka.save(small, tmp_path)
    torch.testing.assert_close(halka.load(tmp_path, model)(data[2]), model(data[2]), atol=0.03, rtol=0)
