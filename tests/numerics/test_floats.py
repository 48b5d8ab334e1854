import ml_dtypes
import numpy as np
import pytest
import torch

from halka.errors import HalkaWarning, RecipeError
from halka.numerics import Format, Grid, count_overflow, quantize_tensor, round_float

ORACLES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "e3m4": ml_dtypes.float8_e3m4,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on casts that overflow


def unsigned(name):
    return np.uint16 if Format(name).bits == 16 else np.uint8


def every_value(name):
    return np.arange(2 ** Format(name).bits, dtype=unsigned(name)).view(ORACLES[name]).astype(np.float32)


def hard_cases(name):
    """Every value, every tie, their float32 neighbours, and random bit patterns."""
    values = every_value(name).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    ties = np.append((values[1:] + values[:-1]) / 2, 1.5 * values[-1] - 0.5 * values[-2])
    x = np.concatenate([values, ties, -ties, [np.inf, -np.inf, -0.0]]).astype(np.float32)
    random = np.random.default_rng(0).integers(2**32, size=20_000, dtype=np.uint32).view(np.float32)
    return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf), random[~np.isnan(random)]])


def assert_same_bits(actual, expected):
    actual, numbers = actual.numpy(), ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    np.testing.assert_array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("name", ORACLES)
def test_rounding_is_bit_exact(name):
    x = hard_cases(name)
    assert_same_bits(round_float(torch.from_numpy(x), name), x.astype(ORACLES[name]).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_rounding_matches_torch(name, dtype):
    x = torch.from_numpy(np.append(hard_cases(name), np.float32("nan")))
    assert_same_bits(round_float(x, name), x.to(dtype).float().numpy())


@pytest.mark.parametrize("name", ORACLES)
def test_codes_are_the_bit_patterns_and_saturate(name):
    format, x = Format(name), hard_cases(name)
    grid = Grid(format, torch.ones(1, 1) if format.scaled else None)
    largest = float(ml_dtypes.finfo(ORACLES[name]).max)
    expected = x.clip(-largest, largest).astype(ORACLES[name])
    codes = grid.encode(torch.from_numpy(x))
    np.testing.assert_array_equal(codes.numpy(), expected.view(unsigned(name)))
    assert_same_bits(grid.decode(codes), expected.astype(np.float32))


@pytest.mark.parametrize("name", [name for name in ORACLES if Format(name).scaled])
def test_table(name):
    assert_same_bits(Grid(Format(name)).table(), np.nan_to_num(every_value(name), posinf=0, neginf=0))


def test_tf32_is_the_top_19_bits_of_fp32():
    bits = np.random.default_rng(0).integers(0x7F000000, size=20_000, dtype=np.uint32)
    bits[::2] &= 0xFFFFF000  # ties
    bits[::3] |= 0x80000000
    expected = (bits + 0xFFF + ((bits >> 13) & 1)) >> 13
    x, grid = torch.from_numpy(bits.view(np.float32)), Grid(Format("tf32"))
    np.testing.assert_array_equal(grid.encode(x).numpy(), expected)
    assert_same_bits(grid.decode(grid.encode(x)), (expected << 13).view(np.float32))
    assert_same_bits(round_float(x, "fp32"), x.numpy())


def test_a_split_with_no_name_is_fp16_with_a_shorter_mantissa():
    codes = np.arange(2**12, dtype=np.uint16)
    expected = (codes << 4).view(np.float16).astype(np.float32)
    grid, finite = Grid(Format("e5m6")), np.isfinite(expected)
    assert_same_bits(grid.decode(torch.from_numpy(codes.astype(np.int32))), expected)
    np.testing.assert_array_equal(grid.encode(torch.from_numpy(expected[finite])).numpy(), codes[finite])


def test_truncation_drops_the_low_bits():
    x = hard_cases("bf16")
    truncated = round_float(torch.from_numpy(x), Format("bf16", rounding="truncate"))
    assert_same_bits(truncated, (x.view(np.uint32) & 0xFFFF0000).view(np.float32))


def test_overflow_is_counted_and_reported():
    x = torch.tensor([1.0, 65519.0, 65520.0, -1e6, torch.inf, torch.nan])
    assert [count_overflow(x, name) for name in ("fp16", "bf16", "int8")] == [2, 0, 0]
    with pytest.warns(HalkaWarning, match=r"2 of 6 values overflow fp16: the largest is 1e\+06"):
        assert round_float(x, "fp16")[2] == torch.inf
    with pytest.warns(HalkaWarning, match="2 of 4 values"):
        assert quantize_tensor(x[:4], "fp16").dequantize().tolist() == [1, 65504, 65504, -65504]
    assert round_float(x, "fp16", saturate=True)[3] == -65504


def test_round_float_refuses_integers():
    with pytest.raises(RecipeError, match="not a float format"):
        round_float(torch.ones(1), "int8")
