"""Unstructured pruning, and sparse storage."""

import copy

import pytest
import torch
from support import (
    SmallResNet,
    batches,
    correlated,
    exported,
    mlp,
    model_error,
    relative_error,
    run,
    tiny_gpt2,
)
from torch import nn
from torch.nn.utils import prune as torch_prune

import halka
from halka import Format
from halka.layers import summarize
from halka.numerics import CompressedTensor, Pattern, fit_grid
from halka.pruning.statistics import LayerStatistics
from halka.solvers import refit_masked


def state_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def zeros(layer):
    return float((layer.weight == 0).float().mean())


def test_the_tutorials_random_unstructured():
    model = SmallResNet(10)
    with pytest.warns(halka.HalkaWarning, match="no faster.*'channels'"):
        small = halka.prune(model, structure="weights", layers=["head"], amount=0.3, method="random")
    kept = small.head.weight != 0
    assert kept.sum() == 70 and torch.equal(small.head.weight[kept], model.head.weight[kept])
    assert isinstance(small.stem[0], nn.Conv2d) and state_bytes(small) < state_bytes(model)


@pytest.mark.parametrize("spread", ["even", "global"])
def test_magnitude_agrees_with_pytorch(spread):
    model = mlp()
    small, masked = halka.prune(model, structure="weights", amount=0.6, spread=spread), copy.deepcopy(model)
    for layers in [[masked[0], masked[2]]] if spread == "global" else [[masked[0]], [masked[2]]]:
        torch_prune.global_unstructured(
            [(x, "weight") for x in layers], torch_prune.L1Unstructured, amount=0.6
        )
    assert torch.equal(small[0].weight, masked[0].weight) and torch.equal(small[2].weight, masked[2].weight)


@pytest.mark.parametrize("method", ["random", "magnitude", "wanda", "sweep", "second-order"])
@pytest.mark.parametrize("structure", ["weights", "2:4", "1:8", "1x4", "2x2"])
def test_each_method_keeps_to_each_pattern(structure, method):
    model = nn.Sequential(nn.Conv2d(8, 8, 2), nn.ReLU(), nn.Flatten(), nn.Linear(200, 8))
    amount = None if ":" in structure else 0.5
    small = halka.prune(
        model, batches(16, 8, 6, 6), structure=structure, amount=amount, method=method, spread="even"
    )
    for layer in (small[0], small[3]):
        kept = layer.weight.flatten(1) != 0
        if amount is None:
            keep, run_length = map(int, structure.split(":"))
            assert ((layer.weight != 0).movedim(1, -1).reshape(-1, run_length).sum(1) == keep).all()
        else:
            height, width = map(int, structure.replace("weights", "1x1").split("x"))
            blocks = kept.view(8 // height, height, -1, width).float().mean((1, 3))
            assert set(blocks.unique().tolist()) == {0, 1} and blocks.mean() == 0.5


def test_n_of_m_names_the_narrow_convolutions_that_it_leaves_dense():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 3))
    with pytest.warns(halka.HalkaWarning, match="0, 1: left dense"):
        small = halka.prune(model, structure="2:4")
    assert small[0].weight.all() and small[1].weight.all() and ((small[2].weight != 0).sum(1) == 4).all()


@pytest.mark.parametrize("method", ["sweep", "second-order"])
def test_without_repair_the_data_still_chooses_the_zeros(method):
    model, data = (
        nn.Sequential(nn.Linear(16, 8)),
        [torch.randn(256, 16) * torch.tensor([10] * 8 + [0.01] * 8)],
    )
    weight = halka.prune(model, data, structure="weights", amount=0.5, method=method, repair=False)[0].weight
    assert (weight[:, :8] != 0).float().mean() > 0.85
    assert torch.equal(weight, model[0].weight * (weight != 0))


def test_sparsegpt_does_not_get_round_max_error():
    steps = [
        {"prune": {"structure": "weights", "amount": 0.1}},
        {"quantize": {"weights": "int2", "max_error": 0.01}},
    ]
    with pytest.raises(halka.HalkaError, match="max_error"):
        halka.quantize(mlp(), batches(64, 64), recipe={"steps": steps})


def test_patterns_at_ragged_edges_and_with_ties():
    assert Pattern.parse("2:4").mask(torch.rand(3, 9)).sum(1).tolist() == [5] * 3
    assert Pattern.parse("2x4").mask(torch.rand(3, 9), 0.5).shape == (3, 9)
    assert Pattern().mask(torch.ones(4, 5), 0.25).sum() == 15


def test_better_methods_give_lower_error_on_unseen_data():
    model, (*data, unseen) = nn.Linear(64, 32), correlated(256, 64, 5)
    for x in (*data, unseen):
        x *= torch.logspace(-1, 0.5, 64)

    def error(method, repair=True):
        small = halka.prune(model, data, structure="weights", amount=0.7, method=method, repair=repair)
        return model_error(small, model, unseen)

    errors = [
        *(error(name, False) for name in ("random", "magnitude", "wanda")),
        error("sweep"),
        error("second-order"),
    ]
    assert errors == sorted(errors, reverse=True)


def test_the_masked_refit_is_the_least_squares_solution():
    x, weight, mask = torch.randn(200, 12), torch.randn(5, 12), torch.rand(5, 12) < 0.5
    found = refit_masked(weight, (x.T @ x / 200)[None], mask)
    for row, kept, ours in zip(weight, mask, found, strict=True):
        expected = torch.linalg.lstsq(x[:, kept], x @ row[:, None]).solution[:, 0]
        torch.testing.assert_close(ours[kept], expected, atol=1e-4, rtol=1e-4)
    assert not found[~mask].any()


def test_zeros_go_where_they_are_felt_least():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.loud(x) + 0.02 * self.quiet(x)

    small = halka.prune(Two(), batches(64, 32, count=8), structure="weights", amount=0.5)
    assert zeros(small.quiet) > 0.8 and zeros(small.loud) + zeros(small.quiet) == pytest.approx(1, abs=0.002)


def test_a_model_that_cannot_be_captured_is_still_pruned():
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if x.abs().sum() > 0 else x

    model, data = Branching(*mlp()), correlated(128, 64)
    with pytest.warns(halka.HalkaWarning, match="refitted alone"):
        small = halka.prune(model, data, structure="2:4")
    assert model_error(small, model, data[0]) < 0.6 * model_error(
        halka.prune(model, structure="2:4"), model, data[0]
    )


def test_ninety_percent_zeros_make_much_smaller_files(tmp_path):
    model, x = nn.Linear(1024, 1024), torch.randn(2, 1024)
    small = halka.prune(model, structure="weights", amount=0.9)
    halka.save(small, tmp_path / "m.safetensors")
    predict, _ = exported(small, tmp_path, x)
    for size in (state_bytes(small), *(file.stat().st_size for file in tmp_path.iterdir())):
        assert size < 0.14 * state_bytes(model)
    assert relative_error(predict(x), run(small, x)) < 1e-5
    assert summarize(small)[0].sparsity == pytest.approx(0.9, abs=1e-4)


FORMATS = [
    "int8",
    "int4",
    "int3",
    "nf4",
    "kmeans3",
    "pow2",
    "fp8_e4m3",
    "fp16",
    "e4m6",
    Format("int4", group_size=16),
]


@pytest.mark.parametrize("weights", FORMATS, ids=str)
def test_a_sparse_tensor_equals_the_dense_one(weights):
    x = torch.randn(7, 45) * (mask := torch.rand(7, 45) < 0.3)
    grid = fit_grid(x, Format(weights) if isinstance(weights, str) else weights)
    dense, sparse = (CompressedTensor.from_codes(grid.encode(x), grid, mask=each) for each in (None, mask))
    assert torch.equal(sparse.dequantize(), dense.dequantize()) and sparse.nbytes < dense.nbytes
    assert torch.equal(sparse.rows(torch.tensor([3, 0])), dense.dequantize()[[3, 0]])


def test_pruned_weights_stay_zero_in_every_format_and_in_the_file(tmp_path):
    class All(nn.ModuleList):
        def forward(self, x):
            return torch.stack([layer(x) for layer in self])

    data = correlated(128, 40)
    pruned = halka.prune(nn.Linear(40, 8), data, structure="1:4")
    options = [{"weights": each} for each in FORMATS] + [
        {"activations": each} for each in ("static", "dynamic")
    ]
    model = All(halka.quantize(pruned, data, **each) for each in options)
    for layer in model:
        assert not layer.weight[pruned.weight == 0].any() and layer.store.mask is not None
    predict, _ = exported(model, tmp_path, data[0])
    assert max(map(relative_error, predict(data[0]), run(model, data[0]))) < 1e-3


def test_zeros_survive_an_optimizer_and_a_second_pruning():
    data = correlated(64, 64)
    pruned = halka.prune(mlp(), data, structure="2:4")
    gone = pruned[0].weight == 0
    small = halka.quantize(pruned, data, activations="static")
    optimizer = torch.optim.AdamW(small.parameters())
    small(data[0]).square().sum().backward()
    optimizer.step()
    for model in (small, halka.prune(pruned, data, structure="weights", amount=0.7)):
        assert not model[0].weight[gone].any()


def test_a_recipe_prunes_and_rounds_jointly(monkeypatch):
    monkeypatch.setattr("halka.quantization.run.solve_weights", None)  # the second sweep, which must not run
    model, data = mlp(), correlated(128, 64)
    recipe = halka.Recipe.load(
        {"steps": [{"prune": {"structure": "2:4"}}, {"quantize": {"weights": "int4"}}]}
    )
    small = halka.quantize(model, data, recipe=recipe)
    assert [(row.weights[:4], row.sparsity) for row in summarize(small)] == [("int4", 0.5)] * 2
    assert model_error(small, model, data[0]) < 0.25


def test_pytorchs_masks_become_real_savings(tmp_path):
    model, x = mlp(), torch.randn(4, 64)
    for layer in model[::2]:
        torch_prune.l1_unstructured(layer, "weight", 0.8)
    dense = state_bytes(mlp())
    kept = halka.prune(model, structure="weights", amount=0.1)
    assert torch.equal(run(kept, x), run(model, x)) and state_bytes(kept) < 0.26 * dense
    assert state_bytes(halka.quantize(model)) < 0.13 * dense
    halka.save(kept, tmp_path / "m.safetensors")
    assert torch.equal(run(halka.load(tmp_path / "m.safetensors", mlp()), x), run(model, x))


def test_recurrent_and_transposed_layers_get_zeros_and_embeddings_do_not():
    lstm = halka.prune(nn.LSTM(8, 8), batches(4, 2, 8), structure="weights", amount=0.5)
    assert (lstm.weight_hh_l0 == 0).sum() == 128 == (halka.quantize(lstm).weight_hh_l0 == 0).sum()
    assert zeros(halka.prune(nn.ConvTranspose2d(8, 8, 2, groups=2), structure="2:4")) == 0.5
    with pytest.warns(halka.HalkaWarning, match="lm_head.*embedding"):
        small = halka.prune(tiny_gpt2(), structure="2:4")
    assert small.lm_head.weight is small.transformer.wte.weight and small.lm_head.weight.all()


def test_without_repair_the_statistics_are_gathered_in_parts_too(monkeypatch):
    model, data, asked, gather = mlp(), correlated(128, 64), [], LayerStatistics.gather
    whole = halka.prune(model, data, structure="2:4", repair=False)
    monkeypatch.setattr(LayerStatistics, "hessian_bytes", lambda *_: 2**30)
    monkeypatch.setattr(
        LayerStatistics,
        "gather",
        lambda stats, names, hold_out: asked.append(names) or gather(stats, names, hold_out),
    )
    parts = halka.prune(model, data, structure="2:4", repair=False)
    assert asked == [["0"], ["2"]] and torch.equal(run(parts, data[0]), run(whole, data[0]))


class RareBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.rare, self.usual = nn.Linear(64, 64), mlp()

    def forward(self, x):
        return self.usual(self.rare(x) if len(x) == 33 else x)


def test_a_layer_that_only_the_trial_batch_reaches_gets_the_even_share():
    data = [torch.randn(33, 64), torch.randn(32, 64)]
    small = halka.prune(RareBranch(), data, structure="weights", amount=0.5, seed=0)  # holds out the first
    assert zeros(small.rare) == 0.5
