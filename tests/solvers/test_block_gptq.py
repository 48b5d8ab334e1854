import gguf
import pytest
import torch

from halka.errors import HalkaError
from halka.numerics.block_bytes import from_bytes, to_bytes
from halka.numerics.blocks import BLOCK_TYPES
from halka.quantization.decoder.type_errors import Sample
from halka.solvers.block_gptq import input_factor, output_factor, solve_blocks
from halka.solvers.equalize import awq_scales
from halka.solvers.refit import agreed

KINDS = pytest.mark.parametrize("kind", BLOCK_TYPES.values(), ids=BLOCK_TYPES)


def ggml(kind):
    return gguf.GGMLQuantizationType[kind.name.upper()]


def decoded(blocks):
    return torch.from_numpy(gguf.dequantize(to_bytes(blocks).numpy(), ggml(blocks.kind)))


def hessian(size, rank=24):
    mix = torch.randn(rank, size)
    return mix.T @ mix / rank + 0.05 * torch.eye(size)


def loss(error, inputs, outputs=None):
    return float(((error if outputs is None else outputs @ error) @ inputs * error).sum())


@KINDS
def test_the_gguf_package_decodes_exactly_the_solvers_values(kind):
    weight, inputs = torch.randn(6, 512), hessian(512)
    by_gptq, rounded = (
        solve_blocks(weight, kind, factor) for factor in (input_factor(inputs, 10**5, kind), None)
    )
    assert gguf.GGML_QUANT_SIZES[ggml(kind)] == (kind.block, kind.block_bytes)
    for blocks in (by_gptq, rounded):
        assert torch.equal(decoded(blocks), blocks.values())
        assert torch.equal(from_bytes(to_bytes(blocks), kind).values(), blocks.values())
        assert torch.equal(blocks.plain().dequantize(), blocks.values())
    bits = kind.lattice.bits_per_vector / 8 if kind.lattice else kind.bits
    assert (rounded.values() - weight).std() < 1.4 / 2**bits * (1.3 if bits > 5 else 1)
    assert loss(by_gptq.values() - weight, inputs) < 0.3 * loss(rounded.values() - weight, inputs)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_searched_scales_beat_the_reference_quantizer(name):
    kind, weight = BLOCK_TYPES[name], torch.randn(32, 256)
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), ggml(kind)), ggml(kind)))
    assert (solve_blocks(weight, kind, None).values() - weight).norm() < 0.98 * (theirs - weight).norm()


@KINDS
def test_zero_constant_tiny_and_huge_rows_stay_finite(kind):
    weight = torch.tensor([0, 0.5, -0.5, 1e-6, 1e9])[:, None] * torch.ones(256)
    inputs = hessian(256)
    inputs[3], inputs[:, 3] = 0, 0  # a dead input
    for factor in (None, input_factor(inputs, 4, kind)):
        values = decoded(solve_blocks(weight, kind, factor))
        assert values.isfinite().all()
        assert not values[0].any()
        # A lattice has few points whose coordinates are all alike.
        torch.testing.assert_close(values[1:4], weight[1:4], atol=0.4 if kind.lattice else 0.02, rtol=0)


def test_rows_make_up_for_each_other():
    weight, inputs, outputs = torch.randn(128, 64), hessian(64), hessian(128, rank=4)
    factors = input_factor(inputs, 10**5), output_factor(outputs, 10**5)
    alone, both = (solve_blocks(weight, BLOCK_TYPES["q4_0"], *factors[:n]).values() - weight for n in (1, 2))
    assert loss(both, inputs, outputs) < 0.4 * loss(alone, inputs, outputs)


def test_awq_pays_where_a_few_inputs_are_loud_and_keeps_shared_columns_alike():
    weight, costs, kind = torch.randn(64, 128), torch.ones(128), BLOCK_TYPES["q4_0"]
    costs[::8], shared = 400, torch.arange(128) % 64
    scales = awq_scales([(weight, costs)], 32, shared)
    assert scales.shape == (64,)
    plain, scaled = (solve_blocks(weight * s, kind, None).values() / s - weight for s in (1, scales[shared]))
    assert loss(scaled, costs.diag()) < 0.6 * loss(plain, costs.diag())


def test_a_correction_keeps_what_both_halves_show():
    signal = torch.randn(400, 16) * (torch.arange(16) < 8)
    found = agreed(*((signal + 0.3 * torch.randn(400, 16)) / 2 for _ in range(2)))
    assert (found - signal)[:, :8].std() < 0.25
    assert found[:, 8:].std() < 0.05


def test_the_estimate_foretells_the_solvers_loss():
    weight, inputs, rows = 0.05 * torch.randn(96, 256), hessian(256, rank=200), torch.rand(96) ** 3
    factor = input_factor(inputs, 10**6)
    sample = Sample.of(weight, rows, factor.costs, torch.zeros(256))
    for kind in map(BLOCK_TYPES.get, ("iq2_xs", "q2_k", "iq3_s", "q3_k", "iq4_nl", "q5_1", "q8_0")):
        error = solve_blocks(weight, kind, input_factor(inputs, 10**6, kind)).values() - weight
        assert loss(error, inputs, rows.diag()) / 2 == pytest.approx(sample.error(kind), rel=0.2), kind.name


def test_bytes_of_the_wrong_length_are_refused():
    with pytest.raises(HalkaError, match="q4_0"):
        from_bytes(torch.zeros(2, 17, dtype=torch.uint8), BLOCK_TYPES["q4_0"])
