import pytest
import torch

from halka.numerics import Format, Grid, fit_grid, quantize_tensor


def test_nf4_holds_quantiles_of_the_normal_distribution():
    top = 1 - (1 / 30 + 1 / 32) / 2
    negative, positive = (torch.special.ndtri(torch.linspace(0.5, top, n).double()) for n in (8, 9))
    expected = torch.cat([-negative.flip(0), positive[1:]]) / positive[-1]
    assert Grid(Format("nf4")).table() == pytest.approx(expected, abs=1e-6)


def test_pow2_holds_signed_powers_of_two_and_zero():
    assert Grid(Format("pow2_3")).table().unique().tolist() == [-1, -0.5, -0.25, 0, 0.25, 0.5, 1]


@pytest.mark.parametrize("bits", range(1, 9))
def test_kmeans_holds_zero_and_beats_a_uniform_grid(bits):
    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(bits))
    grid = fit_grid(x, Format(f"kmeans{bits}"))
    assert (grid.codebook.shape, grid.codebook.dtype) == ((2**bits,), torch.float32)
    assert 0 in grid.codebook
    assert (grid.codebook.diff() >= 0).all()
    rival = quantize_tensor(x, f"int{bits}").dequantize() if bits > 1 else torch.zeros_like(x)
    assert (grid.fake_quantize(x) - x).norm() < (rival - x).norm()


def test_kmeans_comes_close_to_the_optimum_for_normal_data():
    x = torch.randn(1, 200_000, generator=torch.Generator().manual_seed(0))
    error = (quantize_tensor(x, "kmeans4").dequantize() - x).square().mean()
    assert error < 1.05 * 0.009497  # the Lloyd-Max quantizer of 16 levels, which need not hold zero


def test_kmeans_recovers_a_few_distinct_values():
    x = torch.tensor([-0.7, 0.0, 0.11, 2.0]).repeat(3, 10) * torch.tensor([[1.0], [10.0], [0.01]])
    torch.testing.assert_close(quantize_tensor(x, "kmeans2").dequantize(), x)
