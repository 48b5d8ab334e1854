from dataclasses import replace

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch

from halka.errors import HalkaError, RecipeError
from halka.numerics import Format, Grid, fit_grid, grid_for_range

FORMATS = [
    Format("int8", limit=64),
    Format("int8", symmetric=False, granularity="tensor"),
    Format("int8", symmetric=False, granularity="token"),
    Format("int16", symmetric=False),
    Format("int4", group_size=10, scale_dtype="fp16"),
    Format("int3", symmetric=False, group_size=16, scale_dtype="fp16"),
    Format("int2", group_size=128, rounding="truncate"),
    Format("fp8", scale_dtype="fp16"),
    Format("fp4", group_size=16),
    Format("bf16"),
    Format("nf4", group_size=16, scale_dtype="fp16"),
    Format("pow2_3", rounding="truncate"),
    Format("kmeans3", group_size=20),
]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def randn(*shape):
    return torch.randn(shape, generator=seeded())


def run_onnx(text, **inputs):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})


@pytest.mark.parametrize("scale", [0.25, 0.1, 0.0173])
@pytest.mark.parametrize("zero_point", [0, 3, 128])
def test_half_way_inputs_get_the_codes_of_quantize_linear(scale, zero_point):
    scale, zero_point = torch.tensor(scale), torch.tensor(zero_point, dtype=torch.uint8)
    x = torch.arange(-300, 300, 0.5) * scale
    codes, values = run_onnx(
        "g (float[N] x, float s, uint8 z) => (uint8[N] q, float[N] y)"
        "{ q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }",
        x=x,
        s=scale,
        z=zero_point,
    )
    grid = Grid(Format(symmetric=False, granularity="tensor"), scale.view(1, 1), zero_point.view(1, 1))
    np.testing.assert_array_equal(grid.encode(x), codes)
    np.testing.assert_array_equal(grid.fake_quantize(x), values)
    np.testing.assert_array_equal(grid.fake_quantize(x.requires_grad_()).detach(), values)


def test_groups_with_a_short_last_one_match_quantize_linear():
    x = randn(16, 100)
    grid = fit_grid(x, Format(symmetric=False, group_size=32), "mse")
    (codes,) = run_onnx(
        "g (float[16, 100] x, float[16, 4] s, uint8[16, 4] z) => (uint8[16, 100] q)"
        "{ q = QuantizeLinear<axis = 1, block_size = 32>(x, s, z) }",
        x=x,
        s=grid.scale,
        z=grid.zero_point,
    )
    np.testing.assert_array_equal(grid.encode(x), codes)


@pytest.mark.parametrize("shift", [-9, 0, 1, 9])
def test_minmax_matches_dynamic_quantize_linear(shift):
    x = randn(7, 50) + shift
    codes, scale, zero_point = run_onnx(
        "g (float[7, 50] x) => (uint8[7, 50] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }", x=x
    )
    grid = fit_grid(x, Format(symmetric=False, granularity="tensor"))
    assert (grid.scale.item(), grid.zero_point.item()) == (scale, zero_point)
    np.testing.assert_array_equal(grid.encode(x), codes)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_quantize_is_decode_of_encode(format, dtype):
    x = randn(3, 50, 4).to(dtype).transpose(1, 2)
    before, grid = x.clone(), fit_grid(x * 0.7, format)
    codes, fake = grid.encode(x), grid.fake_quantize(x)
    assert (codes.dtype, codes.shape, fake.dtype) == (torch.int32, x.shape, dtype)
    assert format.code_range[0] <= codes.min() <= codes.max() <= format.code_range[1]
    assert torch.equal(fake, grid.decode(codes).to(dtype))
    assert torch.equal(x, before)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_columns_alone_get_the_same_codes(format):
    x = randn(6, 50)
    grid = fit_grid(x, format)
    by_column = torch.cat([grid.column(j).encode(x[:, j : j + 1]) for j in range(50)], dim=1)
    assert torch.equal(by_column, grid.encode(x))


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("calibration", ["minmax", "percentile", "mse", "entropy"])
def test_zero_constant_and_tiny_rows(format, calibration):
    x = torch.stack([torch.zeros(40), torch.full((40,), 3.0), torch.full((40,), 1e-6), randn(40).relu()])
    grid = fit_grid(x, format, calibration)
    fake = grid.fake_quantize(x)
    assert grid.scale is None or (grid.scale.isfinite() & (grid.scale > 0)).all()
    assert fake.isfinite().all()
    assert not fake[x == 0].any()
    assert fake[1] == pytest.approx(x[1], rel=0.05)


@pytest.mark.parametrize("format", [format for format in FORMATS if format.scaled], ids=str)
@pytest.mark.parametrize("extreme", [-torch.inf, torch.finfo(torch.float32).min, 1e-44])
def test_scales_stay_finite_and_positive(format, extreme):
    scale = fit_grid(torch.tensor([[extreme, 0, -extreme]]), format).scale
    assert (scale.isfinite() & (scale > 0)).all()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 7, 8, 16])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("scale_dtype", ["fp32", "fp16"])
def test_minmax_errs_by_half_a_step_at_most(bits, symmetric, scale_dtype):
    x = randn(8, 64) * torch.logspace(-6, 3, 8)[:, None]
    grid = fit_grid(x, Format(f"int{bits}", symmetric=symmetric, scale_dtype=scale_dtype))
    assert ((grid.fake_quantize(x) - x).abs() <= 0.51 * grid.scale.float()).all()


def test_a_token_does_not_depend_on_its_batch():
    format, row = Format(symmetric=False, granularity="token"), randn(1, 1, 32)
    batch = torch.cat([row, 1000 * row])
    assert torch.equal(
        fit_grid(batch, format).fake_quantize(batch)[:1], fit_grid(row, format).fake_quantize(row)
    )


def test_the_gradient_matches_torch():
    x, ours = (randn(500).mul(3).requires_grad_() for _ in range(2))
    torch.fake_quantize_per_tensor_affine(x, 0.25, 5, 0, 15).square().sum().backward()
    grid = Grid(
        Format("int4", symmetric=False), torch.tensor([[0.25]]), torch.tensor([[5]], dtype=torch.uint8)
    )
    grid.fake_quantize(ours).square().sum().backward()
    assert torch.equal(ours.grad, x.grad)


@pytest.mark.parametrize("format", [format for format in FORMATS if format.scaled], ids=str)
def test_the_gradient_stops_only_where_values_are_clipped(format):
    x = randn(6, 50)
    grid = fit_grid(x, format)
    x[0, :2] = torch.tensor([100, -torch.inf])
    fake = grid.fake_quantize(x.requires_grad_())
    fake.sum().backward()
    assert torch.equal(fake, grid.decode(grid.encode(x)))
    assert x.grad.flatten().tolist() == [0, 0] + [1] * 298


@pytest.mark.parametrize("name", ["int4", "fp4", "nf4", "pow2"])
def test_rounding_modes_choose_between_the_two_neighbours(name):
    grid = grid_for_range(torch.tensor(-1.0), torch.tensor(1.0), Format(name))
    low, high = grid.format.code_range
    levels = grid.decode(torch.arange(low, high + 1))
    x = torch.rand(10_000, generator=seeded()) * 2 - 1
    below = torch.where(levels <= x[:, None], levels, -2).amax(1)
    above = torch.where(levels >= x[:, None], levels, 2).amin(1)

    def rounded(values, rounding, seed=1):
        return replace(grid, format=Format(name, rounding=rounding)).fake_quantize(values, seeded(seed))

    assert torch.equal(rounded(x, "nearest"), torch.where(x - below < above - x, below, above))
    assert torch.equal(rounded(x[:99], "nearest"), rounded(x, "nearest")[:99])
    assert torch.equal(rounded(x, "truncate"), torch.where(x > 0, below, above))
    noisy = rounded(x, "stochastic")
    assert ((noisy == below) | (noisy == above)).all()
    assert torch.equal(noisy, rounded(x, "stochastic"))
    assert not torch.equal(noisy, rounded(x, "stochastic", seed=2))
    assert rounded(torch.full((20_000,), -0.3), "stochastic").mean() == pytest.approx(-0.3, abs=0.003)
    assert not rounded(torch.zeros(1000), "stochastic").any()


@pytest.mark.parametrize("format", [format for format in FORMATS if format.name != "kmeans3"], ids=str)
def test_dynamic_quantization_stays_on_its_device_and_reads_no_values(format):
    x = torch.empty(2, 3, 50, device="meta")
    assert fit_grid(x, format).fake_quantize(x).is_meta


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_an_empty_batch(format):
    x = torch.empty(0, 50)
    assert fit_grid(x, format, "mse").fake_quantize(x).shape == (0, 50)


def test_misuse_is_named():
    with pytest.raises(HalkaError, match=r"\[4, 1\] do not fit a tensor of shape \[8, 4\]"):
        fit_grid(randn(4, 8), Format()).encode(randn(8, 4))
    with pytest.raises(RecipeError, match="needs a codebook"):
        grid_for_range(torch.zeros(1, 1), torch.ones(1, 1), Format("kmeans")).encode(randn(4))
    with pytest.raises(HalkaError, match="one for each column"):
        fit_grid(randn(4, 8), Format(), "mse", torch.ones(4))
