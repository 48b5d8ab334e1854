"""The search's choice of zeros, on timing tables that are made up: real times depend on the machine."""

import pytest
import torch
from support import SmallResNet, batches, correlated, mlp, run
from torch import nn

import halka
from halka.backends.pytorch import backend
from halka.backends.pytorch.backend import TorchRunner
from halka.backends.table import get_target
from halka.backends.timing import Product, Timings, each_alone
from halka.calibration import CalibrationData
from halka.pruning import start_run
from halka.search.cuts import AMOUNTS, Cuts, measure_zeros
from halka.spec import PruneStep


def made_up(product, threads=1):
    """Times in the proportions that the kernels have."""
    density, floats = 1 - product.zeros, product.compute == "float"
    share = 1 if not product.zeros else 0.05 + 1.3 * density if floats else 0.1 + density
    return 1e-3 * product.inputs * product.outputs * (1 + floats) * share


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 2)
    monkeypatch.setattr("halka.measure.latency.wait_until_idle", lambda: None)
    monkeypatch.setattr("halka.measure.latency._TURN_CALLS", 1)
    monkeypatch.setattr("halka.pipeline.finish.write_html", lambda *_: None)
    monkeypatch.setattr("halka.backends.timing.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(TorchRunner, "memory", lambda *_: None)


class Untraceable(nn.Module):
    """Nine tenths of its 1x4 blocks hardly matter."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(128, 128, 32)
        for layer in self.layers[::2]:
            rows, columns = layer.weight.shape
            layer.weight.data *= (torch.rand(rows, columns // 4) < 0.1).repeat_interleave(4, 1) + 0.002

    def forward(self, x):
        return self.layers(x if x.isfinite().all() else x.nan_to_num())


def test_zeros_are_taken_where_the_tables_say_that_they_pay(monkeypatch):
    monkeypatch.setattr(backend, "_measure", made_up)
    model, data = Untraceable(), batches(64, 128, count=10)
    options = {"eval_data": data[8:], "target": "torch", "min_agreement": 50}
    report = halka.compress(model, data[:8], **options).report
    assert "sparse" in report.search.rungs[1].summary
    assert "graph" in report.frozen[""] and "structure=" not in report.frozen[""]

    monkeypatch.setattr(backend, "_VERSION", 0)
    monkeypatch.setattr(backend, "_measure", lambda product, threads: made_up(product._replace(zeros=0)))
    rungs = halka.compress(model, data[:8], **options).report.search.rungs
    assert not any("sparse" in candidate.summary for candidate in rungs)


def test_a_size_is_met_with_zeros_and_the_recipe_gives_the_same_model(monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "_measure", made_up)
    model, data = Untraceable(), batches(64, 128, count=10)
    options = {"eval_data": data[8:], "target": "torch"}
    found = halka.compress(model, data[:8], max_size="13kB", **options)
    found.save(tmp_path / "out")
    candidate = found.report.search.rungs[found.report.search.chosen]
    assert candidate.bytes == (tmp_path / "out" / "halka.safetensors").stat().st_size <= 13_000
    assert candidate.predicted_bytes == pytest.approx(candidate.bytes, rel=0.08)
    zeros = {name: x for step in found.recipe.steps if step.prune for name, x in step.prune.zeros.items()}
    layers = {layer.name: layer.sparsity for layer in found.report.layers}
    assert zeros and zeros == pytest.approx({name: layers[name] for name in zeros}, abs=0.01)
    again = halka.compress(model, data[:8], recipe=tmp_path / "out" / "recipe.yaml", **options)
    torch.testing.assert_close(
        again.model.state_dict(), halka.load(tmp_path / "out", model).state_dict(), rtol=0, atol=0
    )


def test_the_error_of_zeros_is_foreseen():
    model, data, cuts = mlp(), correlated(128, 64, 20), Cuts()
    with CalibrationData(model, data[:16]) as calibration, torch.no_grad():
        measure_zeros(
            cuts, start_run(model, calibration, None, PruneStep(amount=0.5), get_target("torch"), None)
        )
    x = torch.cat(data[16:])
    for structure, curve in cuts.zeros["2"].items():
        step = {"structure": structure, "zeros": {"2": AMOUNTS[2]}}
        small = halka.quantize(model, data[:16], recipe={"steps": [{"prune": step}]}, target="torch")
        assert small[0].weight.all() and (small[2].weight == 0).float().mean() == AMOUNTS[2]
        error = (run(small, x) - run(model, x)).square().mean() / run(model, x).var()
        assert 0.3 < error / curve[2] < 2


def test_convolutions_are_offered_single_zeros_alone():
    model, cuts = SmallResNet(), Cuts()
    with CalibrationData(model, batches(8, 3, 8, 8)) as calibration, torch.no_grad():
        step = PruneStep(amount=0.5, skip="blocks")
        measure_zeros(cuts, start_run(model, calibration, None, step, get_target("torch"), None))
    assert {name: set(x) for name, x in cuts.zeros.items()} == {
        "stem.0": {"weights"},
        "head": {"1x4", "weights"},
    }


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"zeros": {"0": 0.5}}, "needs one structure"),
        ({"zeros": {"0": 0.5}, "structure": "2:4"}, "needs one structure"),
        ({"zeros": {"0": 0.5}, "structure": "1x4", "amount": 0.5}, "leave out amount"),
        ({"zeros": {"0": 0.5}, "widths": {"0": 8}}, "a step of their own"),
        ({"zeros": {"1": 0.5}, "structure": "1x4"}, "'1' in zeros names nothing"),
    ],
)
def test_zeros_that_cannot_be_made_are_refused(step, message):
    with pytest.raises(halka.HalkaError, match=message):
        halka.quantize(mlp(), recipe={"steps": [{"prune": step}]}, target="torch")


def test_three_timings_serve_every_density():
    asked = []
    tables = Timings(
        "test", lambda x: x, each_alone(lambda product: asked.append(product) or made_up(product))
    )
    for zeros in (0.1, *AMOUNTS):
        product = Product("float", 64, 64, (8,), structure="weights", zeros=zeros)
        assert tables.ms(product) == pytest.approx(min(made_up(product), made_up(product._replace(zeros=0))))
    assert len(asked) == 3


@pytest.mark.parametrize(
    "product",
    [
        Product("dynamic", 16, 8, (4,), weights="int4", structure="1x4", zeros=0.75),
        Product("static", 8, 8, (1, 5, 5), (3, 3), (1, 1), (1, 1), weights="int8"),
        Product("static", 8, 8, (1, 5), (3,), (2,), (1,), groups=8, weights="int8"),
        Product("gather", 1, 8, (4,), weights="int3"),
    ],
)
def test_the_tables_time_layers_of_the_kind_that_is_asked_for(product, monkeypatch):
    timed = []
    monkeypatch.setattr(backend, "median_ms", lambda call: timed.append((call.func, call())))
    state = torch.get_rng_state()
    backend._measure(product, 1)
    ((layer, _),) = timed
    assert layer.store.format.name == product.weights
    assert 1 - layer.store.matrix.kept().float().mean() == product.zeros
    integer = product.compute != "gather" and product.groups == 1
    assert getattr(layer.input_quantizer, "mode", None) == (product.compute if integer else None)
    assert torch.equal(state, torch.get_rng_state())
