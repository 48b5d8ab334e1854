from pathlib import Path

import pytest
import torch
from support import SmallResNet, batches, mlp
from torch import nn

import halka
from halka.layers import manifest_of, summarize
from halka.spec import NAMED_RECIPES

FIXTURE = Path(__file__).parents[1] / "fixtures" / "recipe-v1.yaml"


def formats(model):
    return {row.name: row.weights for row in summarize(model) if row.weights != "fp32"}


@pytest.mark.parametrize("name", NAMED_RECIPES)
def test_a_named_recipe_survives_yaml(name, tmp_path):
    recipe = halka.Recipe.load(name)
    (tmp_path / "r.yaml").write_text(recipe.to_yaml())
    assert halka.Recipe.load(tmp_path / "r.yaml") == recipe


def test_a_version_1_recipe_that_prunes_and_trains_still_runs(exported_once):
    data, recipe = batches(64, 64, count=6), FIXTURE.with_name("recipe-v1-pruning.yaml")
    small = halka.compress(mlp(), data[:5], eval_data=data[5:], recipe=recipe).model
    assert small[0].weight.shape == (48, 64) and (small[0].weight == 0).float().mean() >= 0.5
    assert manifest_of(small).training[0]["steps"] == 4 and set(formats(small)) == {"0", "2"}


def test_a_version_1_recipe_still_runs(tmp_path):
    recipe = halka.Recipe.load(FIXTURE)
    (tmp_path / "r.yaml").write_text(recipe.to_yaml())
    assert halka.Recipe.load(tmp_path / "r.yaml") == recipe
    small = halka.quantize(SmallResNet(), batches(8, 3, 12, 12), recipe=FIXTURE)
    assert isinstance(small.stem[0], nn.Conv2d)
    assert small.blocks[0].conv1.store.format == halka.Format("int8", limit=64)
    assert small.head.store.format == halka.Format(
        "int4", symmetric=False, group_size=16, rounding="truncate"
    )
    assert small.head.input_quantizer is None
    fixed = small.blocks[1].conv2
    assert float(small.edge_quantizers["blocks/1/conv2:conv2d:0"].scale) == pytest.approx(8 / 255)
    assert fixed.input_quantizer.mode == "static"


def test_the_recorded_recipe_reproduces_the_model():
    model, data = mlp(), batches(32, 64)
    small = halka.quantize(model, data, weights=halka.Format("int5", rounding="stochastic"), skip=model[0])
    again = halka.quantize(model, data, recipe=halka.Recipe.load(manifest_of(small).recipe))
    assert torch.equal(small(data[0]), again(data[0]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: [{quantize: {wieghts: int8}}]", "wieghts: unknown key.*weights"),
        ("steps: [{quantize: {weights: int9}}]", "int9"),
        ("steps: [{quantize: {weights: {name: int4, group: 3}}}]", "group"),
        ("steps: [{quantize: {activations: statik}}]", "'dynamic' or 'static'"),
        ("steps: [{quantize: {calibration: [3, 1]}}]", "range"),
        ("steps: [{quantize: {io: uint8}}]", "static"),
        ("steps: [{shrink: {}}]", "shrink: unknown key"),
        ("steps: []", "at least 1"),
        ("version: 99\nsteps: []", "version 99.*Upgrade"),
        ("steps: [\n{", "line 2"),
        ("int8", "mapping"),
    ],
)
def test_a_bad_recipe_is_explained(text, message, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(halka.HalkaError, match=message):
        halka.Recipe.load(tmp_path / "r.yaml")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(halka.HalkaError, match="int4-weights"):
        halka.Recipe.load("int44")


def test_selectors_are_names_globs_types_and_modules():
    model = SmallResNet()
    second = ["blocks.1.conv1", "blocks.1.conv2"]
    assert list(formats(halka.quantize(model, layers=nn.Linear))) == ["head"]
    assert list(formats(halka.quantize(model, layers="blocks.1"))) == second
    assert list(formats(halka.quantize(model, layers=[model.blocks], skip="*.0.conv?"))) == second
    assert list(formats(halka.quantize(model, skip=[type(model.blocks[0]), model.stem]))) == ["head"]
    with pytest.raises(halka.HalkaError, match=r"'haed' in skip matches no layer.*'head'"):
        halka.quantize(model, skip=["haed"])
    with pytest.raises(halka.HalkaError, match="another model"):
        halka.quantize(model, layers=[nn.Linear(2, 2)])
