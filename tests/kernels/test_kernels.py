"""Every path, on every instruction set that runs here, against float64 arithmetic on the decoded weights."""

import random
import re
from dataclasses import replace
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from halka.kernels import Parts, describe
from halka.kernels.compiler import _machine, _optimized, _written
from halka.kernels.decoded import Decoded
from halka.kernels.isa import ISAS, runnable
from halka.kernels.layouts import Encoding
from halka.kernels.matrix import Matrix
from halka.kernels.parts import reference, values_of
from halka.kernels.paths import _DOT
from halka.kernels.product import Call, in_integers, paths_for
from halka.kernels.rounding import fake_quantize
from halka.numerics import CompressedTensor, Format, Grid, Pattern, fit_grid, grid_for_range
from halka.numerics.block_bytes import to_bytes
from halka.numerics.blocks import BLOCK_TYPES
from halka.solvers.block_gptq import solve_blocks

pytest.importorskip("numba")
ir, instructions = (import_module(f"halka.kernels.emit.{name}") for name in ("code", "instructions"))
NATIVE = runnable()
if not NATIVE:
    pytest.skip("no kernels for this processor", allow_module_level=True)
# The shapes of the others' vectors and registers, with their special instructions spelled out.
IMITATED = [
    replace(ISAS[name], name=f"like-{name}", features=NATIVE[0].features, dot="plain", permute="plain")
    for name in ("avx512", "neon")
    if ISAS[name] not in NATIVE
]
EACH_ISA = pytest.mark.parametrize("isa", NATIVE + IMITATED, ids=lambda isa: isa.name)
NARROW, TOKEN = Format("int8", limit=64), Format("int8", granularity="token")
STATIC = Format("int8", symmetric=False, granularity="tensor")


def plain_dot(sums, inputs, weights):
    def byte(words, place, signed):
        return (words << 24 - 8 * place).signed_shift(24) if signed else words >> 8 * place & 255

    signed = sums.code.isa.signed_inputs
    return sum((byte(inputs, n, signed) * byte(weights, n, True) for n in range(4)), sums)


def plain_permute(values, places):
    builder, picks, result = values.code.builder, (places & values.lanes - 1).ir, values.ir
    for lane in map(ir.I32, range(values.lanes)):
        picked = builder.extract_element(values.ir, builder.extract_element(picks, lane))
        result = builder.insert_element(result, picked, lane)
    return ir.Value(values.code, result)


def plain_shuffle(table, picks):
    """Of 16 bytes, which is NEON's width."""
    return picks.compare(">=", 0).choose(plain_permute(table, picks), 0)


@pytest.fixture(autouse=True)
def plain_instructions(monkeypatch):
    monkeypatch.setitem(instructions.DOTS, "plain", plain_dot)
    monkeypatch.setitem(instructions.PERMUTES, "plain", plain_permute)
    monkeypatch.setitem(instructions.SHUFFLES, "plain", plain_shuffle)
    monkeypatch.setitem(_DOT, "plain", 8)


def parts_of(weight, format, inputs=None, pattern=None, amount=0.0, geometry=()):
    matrix = weight.flatten(1)
    fixed = grid_for_range(torch.tensor(-1.0), torch.tensor(2.5), inputs) if inputs == STATIC else Grid(TOKEN)
    rest = fixed.scale, fixed.zero_point
    more = describe(inputs) if inputs else "", weight.shape, geometry
    if format in BLOCK_TYPES:
        return Parts(
            to_bytes(solve_blocks(matrix, BLOCK_TYPES[format], None)), *[None] * 4, *rest, format, *more
        )
    mask = None if pattern is None else Pattern.parse(pattern).mask(torch.rand(matrix.shape), amount)
    if mask is not None:
        mask[::5] = False
    grid = fit_grid(matrix, format)
    packed = CompressedTensor.from_codes(grid.encode(matrix), grid, mask=mask)
    return Parts(
        packed.data, packed.mask, grid.scale, grid.zero_point, grid.codebook, *rest, describe(format), *more
    )


def check(parts, x, isa, gain=None):
    """Returns the kernels that ran."""
    bias, matrix = torch.randn(parts.shape[0]), Matrix(Decoded(parts), isa)
    rounded, weight = parts.rounded(x if gain is None else x * gain).double(), values_of(parts.matrix())
    exact = reference(rounded, bias.double(), None, parts._replace(inputs=""), weight)
    paths = paths_for(matrix, parts, x.shape)
    assert paths
    for path in paths:
        found = Call(matrix, Decoded(parts), x.shape, gain is not None, path)(x, bias, gain, parts)
        torch.testing.assert_close(
            found.double(), exact, rtol=0, atol=4e-6 * max(1, float(exact.abs().max()))
        )
    return {(path.writer.partition(".")[2], in_integers(matrix, parts)) for path in paths}


def edges(isa):
    """Sizes on both sides of each tile's, slab's and band's edge, in seeded mixes."""
    rng = random.Random(0)
    near = lambda *sizes: sorted({max(1, size + step) for size in sizes for step in (-1, 0, 1)})  # noqa: E731
    rows, columns = near(2, isa.lanes, isa.tile, 64, 580), near(3, isa.lanes, 4 * isa.lanes, 96, 384, 1030)
    tokens = near(2, 5, isa.lanes, 64, 130) if isa in NATIVE else [1, 4, 2 * isa.lanes + 1]
    count = max(map(len, (rows, columns, tokens)))
    return zip(
        *(
            rng.sample(sizes * count, count) if len(sizes) < 4 else rng.sample((sizes * 2)[:count], count)
            for sizes in (rows, columns, tokens)
        ),
        strict=True,
    )


@EACH_ISA
def test_sparse_floats_at_every_edge(isa):
    ran = set()
    for number, (rows, columns, tokens) in enumerate(edges(isa)):
        parts = parts_of(
            torch.randn(rows, columns), Format("fp32"), None, ("weights", "2:4")[number % 2], 0.8
        )
        ran |= check(parts, torch.randn(columns, tokens).T, isa)
    assert ran == {("sparse_product", False), ("direct_product", False), ("float_product", False)}


@EACH_ISA
def test_integers_at_every_edge(isa):
    ran = set()
    for number, (rows, columns, tokens) in enumerate(edges(isa)):
        parts = parts_of(torch.randn(rows, columns), NARROW, (TOKEN, STATIC)[number % 2], "1x4", 0.7)
        ran |= check(parts, torch.randn(tokens, 2 * columns)[:, ::2], isa, torch.rand(columns) + 0.5)
    assert ran == {("sparse_product", True), ("integer_product", True)}


@EACH_ISA
@pytest.mark.parametrize("top", [64, 127])
def test_sums_of_extreme_codes_are_exact(isa, top):
    codes = torch.tensor([top, -top, top, 0])[:, None].repeat(4, 512)
    codes[2::4, ::2] *= -1
    grid = Grid(Format("int8"), torch.ones(16, 1))
    x = torch.tensor([255.0, 0, 128, 127, 1e9])[:, None].repeat(1, 512)
    for zero in (0, 255):
        fixed = torch.ones(1, 1), torch.full((1, 1), zero, dtype=torch.uint8)
        parts = Parts(
            codes.to(torch.int8),
            None,
            grid.scale,
            None,
            None,
            *fixed,
            describe(grid.format),
            describe(STATIC),
            codes.shape,
            (),
        )
        matrix, exact = Matrix(Decoded(parts), isa), (x.clamp(max=255).long() - zero) @ codes.T
        paths = paths_for(matrix, parts, x.shape)
        assert len(paths) == 2
        for path in paths:
            assert torch.equal(
                Call(matrix, Decoded(parts), x.shape, False, path)(x - zero, None, None, parts).long(), exact
            )


FORMATS = [
    Format("int4", symmetric=False, group_size=32, scale_dtype="fp16"),
    Format("int8"),
    Format("nf4", group_size=64),
    Format("int3", granularity="tensor"),
    Format("int8", symmetric=False, group_size=16),
    Format("kmeans3"),
    Format("fp8_e4m3"),
    Format("fp16"),
    Format("bf16"),
    "q4_k",
    "q5_1",
    "q6_k",
]


@EACH_ISA
def test_weights_alone_in_each_encoding(isa):
    for format in FORMATS if isa in NATIVE else FORMATS[:3]:
        parts = parts_of(torch.randn(isa.tile + 3, 256 if format in BLOCK_TYPES else 75), format)
        assert check(parts, torch.randn(1, parts.shape[1]), isa) >= {("direct_product", False)}
        assert check(parts, torch.randn(3, 3, parts.shape[1]), isa) >= {("float_product", False)}


def test_groups_of_zeros_add_no_error():
    weight = 1e-4 * torch.randn(5, 75)
    weight[:, 16:32] = weight[:, 64:] = 0
    parts, x = parts_of(weight, FORMATS[4]), 1e4 * torch.randn(1, 75)
    assert ("direct_product", False) in check(parts, x, NATIVE[0])


def test_grouped_weights_with_rounded_inputs():
    parts = parts_of(torch.randn(20, 64), FORMATS[0], Format("int8", group_size=32))
    assert check(parts, torch.randn(9, 64), NATIVE[0], torch.rand(64)) == {("float_product", False)}


@EACH_ISA
@pytest.mark.parametrize("integer", [False, True])
def test_convolutions(isa, integer):
    cases = [
        ((20, 3, 7, 7), (2, 3, 9, 11), (2, 2, 3, 3, 3, 3, 1, 1)),
        ((70, 40, 3, 3), (3, 40, 7, 7), (1, 1, 1, 1, 1, 1, 1, 1)),
        ((5, 17, 4), (1, 17, 70), (1, 2, 3, 2)),
        ((9, 8, 2, 1, 3), (2, 8, 4, 5, 6), (1, 2, 1, 0, 0, 1, 1, 0, 1, 2, 1, 1)),
    ]
    for shape, size, geometry in cases if isa in NATIVE else cases[:1]:
        formats = (NARROW, STATIC) if integer else (Format("fp32"), None)
        parts = parts_of(torch.randn(shape), *formats, "weights", 0.9, geometry)
        assert {kind for _, kind in check(parts, torch.randn(size), isa)} == {integer}
    assert len(paths_for(Matrix(Decoded(parts), isa), parts, size)) == 2


@EACH_ISA
def test_rounding_gives_the_references_bits(isa):
    halves = (torch.arange(-300, 300) + 0.5).view(6, 100) / 4
    fixed = Grid(STATIC, torch.full((1, 1), 0.25), torch.full((1, 1), 77, dtype=torch.uint8))
    assert torch.equal(
        fake_quantize(halves, STATIC, fixed.scale, fixed.zero_point, isa), fixed.fake_quantize(halves)
    )
    x = torch.randn(6, 96) * torch.tensor([0, 1e-40, 1e-3, 1, 1e30, 1])[:, None]
    x[5, 7] = -torch.inf
    for format in (TOKEN, Format("int4", group_size=16)):
        assert torch.equal(fake_quantize(x, format, None, None, isa), fit_grid(x, format).fake_quantize(x))
    x[3, -1] = torch.nan
    assert fake_quantize(x, TOKEN, None, None, isa) is None


def test_nothing_is_read_or_written_beyond_a_tensor():
    """NaN lies on both sides of the input, and would show in the result."""
    parts = parts_of(torch.randn(11, 13), Format("fp32"), None, "weights", 0.5)
    for tokens in (1, 9):
        x = F.pad(torch.randn(13 * tokens), (64, 64), value=torch.nan)[64:-64].view(tokens, 13)
        check(parts, x, NATIVE[0])


def test_a_codebook_of_another_dtype_is_not_read_as_float32():
    parts = parts_of(torch.randn(5, 16), Format("kmeans3"))
    parts, x = parts._replace(codebook=parts.codebook.half()), torch.randn(1, 16)
    matrix = Matrix(Decoded(parts), NATIVE[0])
    found = Call(matrix, Decoded(parts), x.shape, False, paths_for(matrix, parts, x.shape)[0])(
        x, None, None, parts
    )
    weight = values_of(parts._replace(codebook=parts.codebook.float()).matrix())
    torch.testing.assert_close(found, x @ weight.T)


def test_arms_dot_product_is_found_on_linux(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.core.codegen.get_host_cpu_features", lambda: "+crc,+fp-armv8,+lse,+neon")
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("halka.kernels.isa._CPU_INFO", file := tmp_path / "cpuinfo")
    for features, found in (("fp asimd", []), ("fp asimd asimddp", [ISAS["neon"]])):
        file.write_text(f"Features\t: {features}\n", encoding="utf-8")
        assert runnable() == found


def assembly(writer, isa, *variant):
    """For any instruction set, whether or not this processor has it."""
    machine = _machine(isa, f"{'aarch64' if isa.name == 'neon' else 'x86_64'}-unknown-linux-gnu")
    return machine.emit_assembly(_optimized(_written(writer, isa, *variant)[0], machine))


INSTRUCTIONS = {
    "avx2": (r"vpmaddubsw.*ymm", r"vfmadd\w+ps.*ymm", r"vpshufb.*ymm"),
    "avx-vnni": (r"\{vex\}\s+vpdpbusd.*ymm", r"vfmadd\w+ps.*ymm", r"vpshufb.*ymm"),
    "avx512": (r"vpmaddubsw.*zmm", r"vfmadd\w+ps.*zmm", r"vexpandps.*zmm"),
    "avx512-vnni": (r"vpdpbusd.*zmm", r"vfmadd\w+ps.*zmm", r"vexpandps.*zmm"),
    "neon": (r"sdot\s+v\d+\.4s", r"fmla\s+v\d+\.4s", r"tbl\s+v\d+\.16b"),
}


@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
def test_each_instruction_set_compiles_to_its_instructions(isa):
    dot, fma, expand = INSTRUCTIONS[isa.name]
    kernels = [
        ("dense.integer_product", (isa.dot, 2, True), dot),
        ("sparse.sparse_product", (isa.exact_dot(True), 2, False, False), dot),
        ("sparse.sparse_product", (None, 2, True, True), fma),
        ("dense.direct_product", (Encoding("lookup", True, "zero", True), 1), fma),
        ("dense.float_product", (Encoding("masked"), 2, False), expand),
        ("transpose.turn", (), r"vmovup|ldr|ldp"),
        ("rows.round_rows", (True, False, True), r"vroundps|vrndscaleps|frintn"),
    ]
    for writer, variant, wanted in kernels:
        text = assembly(writer, isa, *variant)
        assert re.search(wanted, text), writer
        assert "zmm" not in text or isa.lanes == 16
        # A call into a maths library would mean that an operation has no instruction.
        assert not re.search(r"roundevenf|fmaf|__extend|__gnu_", text), writer
