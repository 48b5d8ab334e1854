import pytest
import torch
from support import correlated

from halka.numerics import Format, fit_grid
from halka.solvers import Channels, IllConditioned, round_to_grid, smoothquant_scales
from halka.solvers.gptq import gptq


def rounding_to(step):
    return lambda j, values: (values / step).round() * step


def test_gptq_equals_refitting_the_free_columns_by_least_squares():
    x = torch.cat(correlated(2000, 140)).double()
    weight, hessian = torch.randn(3, 140), x.T @ x / len(x)
    found = gptq(weight, hessian.float()[None], len(x), rounding_to(0.5))

    energy = hessian.diag()
    typical = energy.clamp(max=energy.quantile(0.99)).mean()
    damped = hessian + (0.005 + 0.3 * 140 / len(x)) * (energy + typical).diag()
    order, expected = hessian.diag().argsort(descending=True), weight.double()
    for count, j in enumerate(order):
        fixed, free = order[:count], order[count:]
        error = weight.double()[:, fixed] - expected[:, fixed]
        shift = torch.linalg.solve(damped[free][:, free], damped[free][:, fixed] @ error.T)
        expected[:, j] = ((weight[:, j] + shift[0]) / 0.5).round() * 0.5
    assert torch.equal(found, expected.float())


def test_gptq_solves_each_group_with_its_own_statistics():
    xs = [torch.cat(correlated(200, 16)) for _ in range(2)]
    weight = torch.randn(64, 16)
    found = gptq(weight, torch.stack([x.T @ x / len(x) for x in xs]), 800, rounding_to(0.5))
    plain = rounding_to(0.5)(0, weight)
    for x, rows in zip(xs, (slice(0, 32), slice(32, 64)), strict=True):
        assert (x @ (found - weight)[rows].T).norm() < 0.75 * (x @ (plain - weight)[rows].T).norm()


def test_gptq_survives_dead_and_duplicated_columns():
    x = torch.randn(64, 16)
    x[:, 0], x[:, 1] = 0, x[:, 2]
    weight = torch.randn(8, 16)
    found = gptq(weight, (x.T @ x / 64)[None], 64, rounding_to(0.1))
    assert (found - weight).abs().max() < 0.2
    assert torch.equal(found[:, 0], rounding_to(0.1)(0, weight[:, 0]))


def test_gptq_refuses_statistics_it_cannot_use():
    weight = torch.randn(2, 128)
    with pytest.raises(IllConditioned, match="too few"):
        round_to_grid(weight, fit_grid(weight, Format("int8")), torch.eye(128)[None], 4)
    with pytest.raises(IllConditioned, match="singular"):
        gptq(torch.randn(2, 4), torch.full((1, 4, 4), torch.nan), 100, rounding_to(1))


def halves(x):
    return [Channels(part, part.amin(0), part.amax(0)) for part in x.chunk(2)]


def test_equalization_is_used_only_where_it_helps():
    weight, x = torch.rand(32, 64) - 0.5, torch.rand(256, 64) - 0.5
    formats = Format("int8"), Format("int8", symmetric=False, granularity="tensor")
    assert smoothquant_scales(weight, halves(x), *formats, static=True) is None

    x[:, 5] *= 100
    gain = smoothquant_scales(weight, halves(x), *formats, static=True)

    def error(gain):
        a, w = x * gain, weight / gain
        return (
            fit_grid(a, formats[1]).fake_quantize(a) @ fit_grid(w, formats[0]).fake_quantize(w).T
            - x @ weight.T
        ).norm()

    assert gain.argmin() == 5
    assert error(gain) < 0.5 * error(1)
