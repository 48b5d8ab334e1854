import pytest
import torch

from halka.numerics import Format, RangeObserver, fit_grid, grid_for_range

METHODS = ["minmax", "percentile", "percentile:99", "mse", "entropy"]
SYMMETRIC, ASYMMETRIC = (Format(symmetric=symmetric, granularity="tensor") for symmetric in (True, False))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def observe(*batches):
    observer = RangeObserver()
    for batch in batches:
        observer.update(batch)
    return observer


def error_of_range(x, format, low, high):
    return (
        (grid_for_range(torch.tensor(low), torch.tensor(high), format).fake_quantize(x) - x).square().mean()
    )


def test_percentiles_of_blocks_match_torch_quantile():
    x = randn(5, 500)
    groups = x.split(200, dim=1)
    clip = torch.stack([group.abs().quantile(0.97, dim=1) for group in groups], dim=1)
    torch.testing.assert_close(fit_grid(x, Format(group_size=200), "percentile:97").scale, clip / 127)
    span = x.quantile(0.97, dim=1, keepdim=True) - x.quantile(0.03, dim=1, keepdim=True)
    torch.testing.assert_close(fit_grid(x, Format(symmetric=False), "percentile:97").scale, span / 255)


def test_a_percentile_keeps_the_few_values_of_a_sparse_tensor():
    x = torch.zeros(1, 1000)
    x[0, 7] = 0.01
    torch.testing.assert_close(fit_grid(x, SYMMETRIC, "percentile:99").fake_quantize(x), x)
    assert observe(x).range(ASYMMETRIC, "percentile:99") == pytest.approx((0, 0.01))


@pytest.mark.parametrize("name", ["int2", "int4", "int8", "fp4", "nf4", "kmeans3"])
@pytest.mark.parametrize(
    "options", [{"granularity": "tensor"}, {}, {"group_size": 96, "scale_dtype": "fp16"}]
)
def test_mse_is_never_worse_than_minmax(name, options):
    x, format = randn(300, 500), Format(name, **options)  # more than one chunk of rows
    mse, minmax = ((fit_grid(x, format, c).fake_quantize(x) - x).square().sum(1) for c in ("mse", "minmax"))
    if format.granularity == "tensor":
        assert mse.sum() <= minmax.sum()
    else:
        assert mse.sum() < minmax.sum()
        assert (mse <= minmax * (1 + 1e-5)).all()


def test_mse_finds_the_known_step_for_normal_data():
    grid = fit_grid(randn(1, 100_000), Format("int2"), "mse")
    assert grid.scale.item() == pytest.approx(1.224, rel=0.1)  # Max 1960, three levels


def test_importance_decides_whether_an_outlier_is_clipped():
    x, importance = randn(1, 64), torch.ones(64)
    x[0, 0] = 6
    importance[0] = 0
    assert fit_grid(x, Format("int4"), "mse", importance).fake_quantize(x)[0, 0] < 4
    importance[0] = 1000
    assert fit_grid(x, Format("int4"), "mse", importance).fake_quantize(x)[0, 0] == pytest.approx(6)


def test_entropy_is_one_clip_within_each_block():
    x = randn(3, 20_000)
    x[0, 0], x[1, 0] = 60, -90
    x[2] = x[2].clamp(-1, 1)
    clips = fit_grid(x, Format(), "entropy").scale[:, 0] * 127
    assert 3 < clips[0] == clips[1] < 10
    assert clips[2] == pytest.approx(1)


def test_a_fixed_range_serves_every_block():
    grid = fit_grid(randn(3, 8), Format("int4", symmetric=False, group_size=4), [-1, 2])
    torch.testing.assert_close(grid.scale, torch.full((3, 2), 0.2))
    assert (grid.zero_point == 5).all()
    assert observe(randn(9)).range(SYMMETRIC, (-1, 2)) == (-1, 2)


@pytest.mark.parametrize("calibration", METHODS)
@pytest.mark.parametrize("format", [SYMMETRIC, ASYMMETRIC], ids=str)
def test_batches_give_the_range_of_the_whole(calibration, format):
    x = randn(20_000) * torch.logspace(-6, 1, 20_000)  # the range grows with each batch
    streamed = observe(torch.empty(0, 3), *x.split(999))
    assert streamed.count == 20_000
    assert streamed.range(format, calibration) == observe(x.flip(0)).range(format, calibration)


def test_memory_does_not_grow():
    def held(observer):
        return sum(value.nbytes for value in vars(observer).values() if isinstance(value, torch.Tensor))

    assert held(observe(*(randn(100) * 1.1**step for step in range(512)))) == held(observe(randn(100)))


def test_streamed_minmax_is_exact_and_percentiles_are_close():
    x = randn(300_000) + 0.5
    observer, clip = observe(x), x.abs().quantile(0.999).item()
    assert observer.range(SYMMETRIC, "minmax") == (x.min().item(), x.max().item())
    assert observer.range(SYMMETRIC, "percentile:99.9") == pytest.approx((-clip, clip), abs=0.005)
    ends = x.quantile(torch.tensor([0.001, 0.999])).tolist()
    assert observer.range(ASYMMETRIC, "percentile:99.9") == pytest.approx(ends, abs=0.005)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_streamed_mse_matches_a_search_of_both_ends_on_the_data(name):
    x, format = randn(20_000), Format(name, symmetric=False)
    x = torch.where(x > 0, x**3, x)
    shares = torch.linspace(0.2, 1, 12).tolist()
    best = min(
        error_of_range(x, format, a * x.min().item(), b * x.max().item()) for a in shares for b in shares
    )
    assert error_of_range(x, format, *observe(x).range(format, "mse")) <= 1.02 * best


@pytest.mark.parametrize("calibration", ["mse", "entropy"])
def test_a_spike_of_zeros_does_not_move_the_range(calibration):
    x = randn(50_000).abs()
    low, high = observe(x, torch.zeros(500_000)).range(ASYMMETRIC, calibration)
    assert (low, high) == (0, observe(x).range(ASYMMETRIC, calibration)[1])
    assert high > 3


def test_entropy_drops_outliers_but_is_not_drawn_to_a_spike():
    x = randn(100_000)
    assert 3 < observe(x, torch.tensor([100.0])).range(SYMMETRIC, "entropy")[1] < 8
    assert observe(x, torch.full((100_000,), 0.3)).range(SYMMETRIC, "entropy")[1] > 3


@pytest.mark.parametrize("calibration", METHODS)
@pytest.mark.parametrize("name", ["int8", "int16", "fp8", "nf4", "kmeans", "fp16"])
def test_odd_streams_give_finite_ranges(calibration, name):
    format = Format(name)
    assert observe().range(format, calibration) == (0, 0)
    assert observe(torch.zeros(9)).range(format, calibration) == (0, 0)
    assert observe(torch.full((9,), 2.5).half()).range(format, calibration) == (2.5, 2.5)
    lowest = torch.finfo(torch.float32).min
    masked = observe(randn(50), torch.tensor([-torch.inf, torch.nan, lowest, -1e4]))
    low, high = masked.range(format, calibration)
    assert (masked.count, masked.nonfinite) == (52, 2)
    assert lowest <= low < high < 5
