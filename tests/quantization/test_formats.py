"""Each choice of numerics, through `halka.quantize`."""

import pytest
import torch
from support import batches, correlated, mlp, model_error, relative_error
from torch import nn

import halka
from halka import Format
from halka.layers import manifest_of
from halka.numerics import quantize_tensor


def state_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize("rounding", ["nearest", "truncate"])
@pytest.mark.parametrize(
    "name", ["int2", "int5", "int16", "nf4", "pow2", "kmeans3", "fp8_e5m2", "e3m2", "tf32"]
)
def test_without_data_a_layer_holds_what_the_numerics_give(name, rounding):
    layer, grid = nn.Linear(48, 8), Format(name, rounding=rounding)
    small = halka.quantize(layer, weights=grid, calibration="minmax")
    assert torch.equal(small.weight, quantize_tensor(layer.weight, grid).dequantize())


def test_error_falls_with_each_bit():
    model, x = mlp(), torch.randn(64, 64)
    errors = [
        model_error(halka.quantize(model, weights=f"int{bits}"), model, x) for bits in (*range(2, 9), 16)
    ]
    assert errors == sorted(errors, reverse=True) and errors[-2] < 0.01


def test_four_bits_take_an_eighth_in_memory_and_on_disk(tmp_path):
    layer = nn.Linear(512, 256, bias=False)
    small = halka.quantize(layer, weights=Format("int4"))
    assert state_bytes(small) == state_bytes(layer) // 8 + 256 * 4
    halka.save(small, tmp_path / "m.safetensors")
    assert (tmp_path / "m.safetensors").stat().st_size < state_bytes(small) + 2000


@pytest.mark.parametrize("weights", ["int3", "int4", "nf4", "kmeans3", "pow2", "e2m1"])
def test_gptq_beats_rounding_on_unseen_data(weights):
    model, (*data, unseen) = nn.Linear(64, 32), correlated(256, 64, 5)
    by_gptq, rounded = (halka.quantize(model, data, weights=weights, method=m) for m in ("gptq", "round"))
    assert model_error(by_gptq, model, unseen) < 0.7 * model_error(rounded, model, unseen)


def test_bias_correction_restores_the_mean_output():
    model, x = nn.Conv2d(8, 8, 3, groups=2), torch.randn(16, 8, 6, 6) + 3

    def shift(correct):
        small = halka.quantize(model, [x], weights="int3", method="round", bias_correction=correct)
        return (small(x) - model(x)).mean((0, 2, 3)).abs().max()

    assert shift(True) < 1e-4 and shift(False) > 0.05


def test_calibration_methods_set_the_activation_range():
    x = torch.randn(4000, 16) * torch.randn(4000, 16).exp()

    def top(calibration):
        options = {"activation_format": Format("int4"), "calibration": calibration, "equalize": False}
        return (
            float(
                halka.quantize(nn.Linear(16, 4), [x], activations="static", **options).input_quantizer.scale
            )
            * 7
        )

    assert top("minmax") == pytest.approx(float(x.abs().max()))
    assert top((-2.0, 2.0)) == pytest.approx(2)
    assert top("percentile:99") == pytest.approx(float(x.abs().quantile(0.99)), rel=0.05)
    assert top("mse") < 0.5 * top("minmax") and top("entropy") < 0.5 * top("minmax")


def test_a_fixed_range_needs_no_data():
    small = halka.quantize(nn.Linear(4, 4), activations="static", calibration=(-1, 1))
    assert torch.equal(small(torch.full((1, 4), 5.0)), small(torch.full((1, 4), 50.0)))
    assert halka.quantize(nn.Linear(4, 4), calibration=(-0.1, 0.1)).weight.abs().max() == pytest.approx(0.1)


def test_stochastic_rounding_follows_the_seed_and_spares_the_callers_generator():
    layer, grid = nn.Linear(32, 32), Format("int4", rounding="stochastic")
    state = torch.get_rng_state()
    a, b, c = (halka.quantize(layer, weights=grid, seed=seed).weight for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("columns", [100, 576])
def test_a_short_last_group_is_reported(columns):
    layer = nn.Linear(columns, 16)
    with pytest.warns(halka.HalkaWarning, match="short group"):
        small = halka.quantize(layer, batches(128, columns), weights=Format("int4", group_size=128))
    assert small.store.scale.shape == (16, -(-columns // 128))
    assert relative_error(small.weight, layer.weight.detach()) < 0.12


@pytest.mark.parametrize("symmetric", [True, False])
def test_degenerate_rows_with_fp16_scales(symmetric):
    layer = nn.Linear(32, 4)
    layer.weight.data[:3] = torch.tensor([[0.0], [0.25], [1e-6]])
    grid = Format("int4", symmetric=symmetric, group_size=16, scale_dtype="fp16")
    weight = halka.quantize(layer, batches(64, 32), weights=grid).weight
    assert weight.isfinite().all() and not weight[0].any()
    torch.testing.assert_close(weight[1:3], layer.weight.data[1:3], rtol=0.2, atol=0)


def test_a_layer_that_overflows_fp16_stays_in_float():
    model = mlp()
    model[0].weight.data[0, 0] = 1e6
    with pytest.warns(halka.HalkaWarning, match="overflow fp16"):
        small = halka.quantize(model, weights="fp16")
    assert list(manifest_of(small).left_in_float) == ["0"]
    assert torch.equal(small[2].weight, model[2].weight.half().float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activations", [None, "dynamic", "static"])
def test_half_precision_models_keep_their_dtype(dtype, activations):
    model, data = mlp().to(dtype), [x.to(dtype) for x in batches(64, 64)]
    small = halka.quantize(model, data, activations=activations)
    assert small(data[0]).dtype == dtype
    assert model_error(small, model, data[0]) < 0.03


def test_casting_a_compressed_model_spares_its_scales():
    small = halka.quantize(mlp(), batches(64, 64), activations="static")
    scale = small[0].store.scale.clone()
    assert small.bfloat16()(torch.randn(2, 64).bfloat16()).dtype == torch.bfloat16
    assert torch.equal(small[0].store.scale, scale)
