import pytest
import torch

from halka.errors import HalkaError
from halka.numerics import CompressedTensor, Format, fit_grid, pack, quantize_tensor, unpack

NAMES = ["fp32", "tf32", "fp16", "bf16", "e6m5", "fp8", "e3m2", "fp4", "nf4", "pow2_5", "kmeans1", "kmeans8"]
FORMATS = [
    *map(Format, NAMES),
    *(Format(f"int{bits}") for bits in (*range(2, 9), 16)),
    *(Format(f"int{bits}", symmetric=False, group_size=8) for bits in (2, 3, 4, 8, 16)),
    Format("int4", granularity="tensor"),
]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bits", range(1, 33))
def test_a_row_is_one_little_endian_integer(bits):
    for columns in (1, 3, 8, 21):
        codes = torch.randint(2**bits, (3, columns), generator=torch.Generator().manual_seed(columns))
        codes[0] = 2**bits - 1
        data = pack(codes, bits)
        for row, packed in zip(codes.tolist(), data.tolist(), strict=True):
            number = sum(code << (bits * place) for place, code in enumerate(row))
            assert bytes(packed) == number.to_bytes(-(-columns * bits // 8), "little")
        assert unpack(data, bits, columns).tolist() == codes.tolist()


def test_packing_refuses_what_does_not_fit():
    with pytest.raises(HalkaError, match="4 bits hold 0 to 15, not -1 to 16"):
        pack(torch.tensor([[-1, 16]]), 4)
    with pytest.raises(HalkaError, match="rows of 5 bytes"):
        unpack(torch.zeros(2, 4, dtype=torch.uint8), 4, 9)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_compressed_tensor_gives_back_its_codes_and_values(format):
    x = randn(6, 3, 7)
    grid = fit_grid(x.flatten(1), format)
    codes, values = grid.encode(x.flatten(1)), grid.fake_quantize(x.flatten(1))
    tensor = CompressedTensor.from_codes(codes, grid, x.shape)
    index = torch.tensor([5, 0, 5])
    assert tensor.data.nbytes == 6 * -(-21 * format.bits // 8)
    assert torch.equal(tensor.dequantize(), values.view(6, 3, 7))
    assert torch.equal(tensor.rows(index), values[index])
    assert torch.equal(tensor.rows(index[:1]), values[5:])
    assert tensor.rows(index[:0]).shape == (0, 21)
    tensor.dequantize().zero_()  # the result is the caller's own
    assert torch.equal(tensor.codes(), codes)
    assert tensor.codes().dtype == codes.dtype


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16), ("fp32", torch.float32)]
)
def test_native_floats_are_stored_as_a_cast(name, dtype):
    x = randn(4, 9)
    data = quantize_tensor(x, name).data
    assert data.dtype == dtype
    assert torch.equal(data, x.to(dtype))


def test_signed_codes_are_native_at_8_bits_and_offset_below():
    x = torch.tensor([[-7.0, 0.0, 7.0, 1.0]])
    assert quantize_tensor(x, "int4").data.tolist() == [[0x81, 0x9F]]
    assert quantize_tensor(x, "int8").data.tolist() == [[-127, 0, 127, 18]]


def test_four_bits_take_an_eighth_plus_scales():
    x = randn(64, 256)
    tensor = quantize_tensor(x, Format("int4", group_size=32, scale_dtype="fp16"))
    assert tensor.nbytes == x.nbytes // 8 + 64 * 8 * 2
    assert tensor.data.untyped_storage().nbytes() == x.nbytes // 8


@pytest.mark.parametrize("shape", [(), (100,), (0,), (0, 4), (4, 0)])
def test_scalars_vectors_and_empty_tensors(shape):
    x = randn(*shape)
    tensor = quantize_tensor(x, "int4")
    torch.testing.assert_close(tensor.dequantize(), x, atol=0.3, rtol=0)
    assert tensor.nbytes <= 54


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_and_infinity_are_refused(bad):
    with pytest.raises(HalkaError, match="NaN or infinity"):
        quantize_tensor(torch.tensor([[1.0, bad]]), "int8")
