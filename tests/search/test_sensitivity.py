"""The search's predictions, against what the real thing then does."""

import pytest
import torch
from support import SmallResNet, batches, correlated, mlp, model_error, run, tiny_bert, tokens
from torch import nn

import halka
from halka.backends.onnx import timing
from halka.backends.table import get_target
from halka.backends.timing import Product
from halka.calibration import CalibrationData, iter_batches
from halka.pruning import Prunables, start_run
from halka.search.cuts import measure_cuts
from halka.search.rounding import measure_rounding
from halka.spec import PruneStep

ONNX = get_target("onnx")


def rounding_of(model, data):
    small = halka.quantize(model, data, activations="static", max_error=None, equalize=False)
    return measure_rounding(small, model, list(iter_batches(model, data)), ONNX)


def error(small, model, data):
    ours, exact = (torch.cat([run(each, batch) for batch in data]) for each in (small, model))
    return float((ours - exact).square().mean() / exact.var())


def test_a_formats_damage_is_foreseen_for_each_kind_of_layer():
    model, data = tiny_bert(), tokens(16, 12, 8)
    families = {family.layers[0]: family for family in rounding_of(model, data).families}
    assert len(families["bert.encoder.layer.0.attention.self.query"].layers) == 3
    for name in ("bert.embeddings.word_embeddings", "bert.pooler.dense"):
        family = families[name]
        for option, foreseen in zip(get_target("onnx").options[family.role], family.weights, strict=True):
            if option.weights == "int4" and option.activations != "dynamic":
                grid = option.grid(ONNX, family.role)
                assert (
                    0.2
                    < error(halka.quantize(model, data, weights=grid, layers=name), model, data) / foreseen
                    < 5
                )


def test_a_layer_with_outlying_inputs_stands_out():
    model, data = mlp(), batches(64, 64)
    with torch.no_grad():
        model[0].bias[0], model[2].weight[:, 0] = 100, 0
    sites = {site.layers[0]: site.static for site in rounding_of(model, data).sites}
    alone = halka.quantize(model, data, activations="static", max_error=None, equalize=False, layers="2")
    assert sites["2"] > 100 * sites["0"]
    assert sites["2"] == pytest.approx(error(alone, model, data), rel=0.5)


def prune(model, data, **step):
    return halka.quantize(model, data, recipe={"steps": [{"prune": step}]})


def test_a_widths_error_is_foreseen():
    model, data = mlp(64, 256), correlated(128, 64, 20)
    with CalibrationData(model, data[:16]) as calibration, torch.no_grad():
        (group,) = measure_cuts(
            Prunables(start_run(model, calibration, None, PruneStep(amount=0.5), ONNX, None)), 0.02
        ).groups
    for index in (3, 8):
        small = prune(model, data[:16], widths={"0": group.units[index]})
        assert small[0].out_features == group.units[index]
        assert 0.5 < error(small, model, data[16:]) / group.error[index] < 2


def test_widths_and_blocks_go_together_and_the_refit_helps(tmp_path):
    model, data = SmallResNet(16), batches(16, 3, 12, 12, count=8)
    step = {"widths": {"blocks.1.conv1": 8}, "drop": ["blocks.0"]}
    small, bare = prune(model, data[1:], **step), prune(model, data[1:], repair=False, **step)
    assert [m.out_channels for m in small.modules() if isinstance(m, nn.Conv2d)] == [16, 8, 16]
    assert model_error(small, model, data[0]) < 0.5 * model_error(bare, model, data[0])
    halka.save(small, tmp_path)
    assert torch.equal(run(halka.load(tmp_path, model), data[0]), run(small, data[0]))


def test_a_refit_on_few_samples_of_many_like_tokens_does_not_overfit(monkeypatch):
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)).eval()
    data = [torch.randn(8, 1, 64) + 0.02 * torch.randn(8, 200, 64) for _ in range(20)]
    tested = error(prune(model, data[:12], widths={"0": 96}), model, data[12:])
    monkeypatch.setattr("halka.pruning.reconstruction._RIDGE_STRENGTHS", (1,))
    assert tested < 0.8 * error(prune(model, data[:12], widths={"0": 96}), model, data[12:])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"widths": {"2": 8}}, "names nothing to cut"),
        ({"widths": {"0": 97}}, "8 to 96 neurons"),
        ({"drop": "0"}, "names nothing to cut"),
        ({"widths": {"0": 8}, "amount": 0.5}, "leave out amount"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(step, message):
    with pytest.raises(halka.HalkaError, match=message):
        prune(mlp(), batches(8, 64), **step)


def test_timing_tables_are_measured_once_for_each_machine_and_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("HALKA_CACHE", str(tmp_path))
    product, tables = Product("static", 64, 64, (8,)), timing.timings("a", 1)
    measured = tables.ms(product)
    tables.save()
    monkeypatch.setattr(timing, "_measure", lambda *_, **__: -1)
    assert timing.timings("a", 1).ms(product) == measured > 0
    assert timing.timings("b", 1).ms(product) == timing.timings("a", 2).ms(product) == -1
    (file,) = tmp_path.iterdir()
    file.write_text("[1,")
    assert timing.timings("a", 1).ms(product) == -1


@pytest.mark.parametrize(
    "build",
    [lambda: (mlp(64, 128), correlated(64, 64, 8)), lambda: (SmallResNet(16), batches(32, 3, 8, 8, count=8))],
)
def test_a_deep_models_trials_by_gradient_agree_with_running_them(build, monkeypatch):
    model, data = build()

    def measured():
        with CalibrationData(model, data) as calibration, torch.no_grad():
            prunables = Prunables(start_run(model, calibration, None, PruneStep(amount=0.5), ONNX, None))
            return [group.error[1] for group in measure_cuts(prunables, 0.02).groups]

    by_running = measured()
    monkeypatch.setattr("halka.pruning.statistics._DEEP", 0)
    monkeypatch.setattr("halka.calibration.Probe.error", None)
    monkeypatch.setattr("halka.pruning.explicit.Prunables.block_errors", lambda self: [])
    assert measured() == pytest.approx(by_running, rel=0.5)
