"""The default holds a floor on quality, and a named recipe is told against it."""

import pytest
import torch
from support import stock_session
from torch import nn

import halka
from halka.measure.floor import floor_misses
from halka.tasks.metrics import Quality

pytestmark = pytest.mark.usefixtures("unmeasured")


def close_calls():
    """The classes' scores share a large part, which the guard counts as signal, so int8 changes answers."""
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
    with torch.no_grad():
        model[4].weight += torch.randn(64)
        model[4].bias -= model(torch.randn(4000, 32)).mean(0)
    return model, torch.randn(8, 64, 32).unbind(), torch.randn(8, 128, 32).unbind()


def agreement(result, model, data, folder):
    result.save(folder)
    x = torch.cat(data)
    return 100 * (stock_session(folder / "model.onnx")(x).argmax(1) == model(x).argmax(1)).float().mean()


def test_the_default_backs_off_and_a_named_recipe_says_that_it_misses(tmp_path):
    model, data, test = close_calls()
    named = halka.compress(model, data, eval_data=test, recipe="int8")
    assert agreement(named, model, test, tmp_path) < 97.5
    assert str(named.report).startswith("The file misses the floor on quality")

    held = halka.compress(model, data, eval_data=test)
    assert agreement(held, model, test, tmp_path) > 97.5 and held.report.size_ratio > 1.2
    assert not held.report.floor.misses and held.report.floor.default_misses == named.report.floor.misses
    assert held.report.floor.given_up in " ".join(str(held.report).split())
    again = halka.quantize(model, data, recipe=tmp_path / "recipe.yaml")
    assert torch.equal(again(test[0]), held.model(test[0]))


def test_int8_stays_where_it_holds():
    model, data = (
        nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)),
        torch.randn(8, 64, 32).unbind(),
    )
    report = halka.compress(model, data).report
    assert (report.floor.misses, report.floor.given_up) == ([], None)
    assert {layer.activations for layer in report.layers} == {"static int8"}


@pytest.mark.parametrize(
    ("name", "before", "within", "beyond"),
    [("accuracy", 90, 89, 88.9), ("perplexity", 100, 103, 103.1), ("spearman", 80, 79, 78.9)],
)
def test_the_limits_on_scores(name, before, within, beyond):
    def misses(after, allowance=0):
        quality = Quality(1000, scores={name: after}, reference_scores={name: before})
        return floor_misses(quality, lambda *_: (abs(after - before) - allowance, 100))

    assert misses(beyond) and not misses(within) and not misses(beyond, allowance=0.2)


@pytest.mark.parametrize(("name", "within", "beyond"), [("top1", 98, 97.9), ("cosine", 0.99, 0.989)])
def test_the_limits_on_agreement(name, within, beyond):
    assert floor_misses(Quality(1000, agreement={name: beyond}))
    assert not floor_misses(Quality(1000, agreement={name: within}))
