"""The modules that `quantize` and `prune` return, on the kernels."""

import copy
import gc
import os
import pickle
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import on_reference
from torch import nn

import halka
from halka.errors import CheckpointError, HalkaError
from halka.kernels import compiler, operators
from halka.kernels.isa import runnable
from halka.layers import WeightStore
from halka.numerics import CompressedTensor

pytest.importorskip("numba")
if not runnable():
    pytest.skip("no kernels for this processor", allow_module_level=True)


@contextmanager
def chosen_anew(**environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setattr(operators, "_told", set())
        operators.chosen.cache_clear()
        try:
            yield patch
        finally:
            operators.chosen.cache_clear()


def same(found, exact, tolerance=1e-5):
    torch.testing.assert_close(found, exact, rtol=0, atol=tolerance * float(exact.detach().abs().max()))


def layer(inputs=192, outputs=130):
    return nn.Sequential(nn.Linear(inputs, outputs)).eval()


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    data = [torch.randn(64, 192) * torch.linspace(1, 30, 192) for _ in range(2)]
    blocks = halka.prune(layer(), structure="1x4", amount=0.8)
    return {
        "sparse": halka.prune(layer(), structure="weights", amount=0.9),
        "blocks": halka.quantize(blocks, activations="dynamic"),
        "static": halka.quantize(layer(), data, activations="static", max_error=None),
        "int4": halka.quantize(layer(), weights="int4"),
    }


@pytest.fixture(params=["sparse", "blocks", "static", "int4"])
def model(models, request):
    return copy.deepcopy(models[request.param])


def test_a_call_decodes_nothing_and_keeps_no_float_copy(model, monkeypatch):
    x = torch.randn(2, 20, 192)
    exact = on_reference(model, x)
    same(model(x), exact)
    monkeypatch.setattr("halka.kernels.Parts.matrix", None)
    monkeypatch.setattr(WeightStore, "forward", None)
    with torch.inference_mode():
        same(model(x[:, :19]), exact[:, :19])
    [prepared] = operators._prepared[model[0].store.data.untyped_storage()].values()
    held = [
        x for packed in prepared.matrix._packed.values() for x in packed.parts.values() if torch.is_tensor(x)
    ]
    assert 0 < sum(x.nbytes for x in held) < 0.4 * 4 * 192 * 130  # int8, padded to the widest tiles


def test_the_first_call_does_not_widen_int8_codes(models, monkeypatch):
    model, unpacked, unpack = copy.deepcopy(models["static"]), [], CompressedTensor._unpack
    monkeypatch.setattr(CompressedTensor, "_unpack", lambda x, data: unpacked.append(x) or unpack(x, data))
    model(torch.randn(20, 192))
    assert not unpacked


def test_packed_weights_go_with_their_model(models):
    gc.collect()
    before, model = len(operators._prepared), copy.deepcopy(models["int4"])
    model(torch.randn(1, 192))
    assert len(operators._prepared) == before + 1
    del model
    gc.collect()
    assert len(operators._prepared) == before


def test_gradients_are_the_references(model):
    x, direction = torch.randn(7, 192, requires_grad=True), torch.randn(7, 130)
    for_x, for_bias = torch.autograd.grad(model(20 * x), [x, model[0].bias], direction)
    same(for_x, torch.autograd.grad(on_reference(model, 20 * x), x, direction)[0])
    same(for_bias, direction.sum(0))


def test_an_input_may_be_written_to_before_the_backward_pass(model):
    x = torch.randn(3, 192, requires_grad=True)
    [exact] = torch.autograd.grad(on_reference(model, 20 * x).sum(), x)
    y = model(hidden := 20 * x)
    hidden += 100
    same(torch.autograd.grad(y.sum(), x)[0], exact)


def test_inference_tensors(models):
    other = halka.quantize(layer(), weights="int4")
    with torch.inference_mode():
        model, x = copy.deepcopy(models["int4"]).requires_grad_(False), torch.randn(2, 192)
        model(x)
        model.load_state_dict(other.state_dict())
    assert torch.equal(model(x), other(x))
    model(x.clone().requires_grad_()).sum().backward()


def test_inputs_of_another_dtype_are_refused():
    model = halka.quantize(nn.Sequential(nn.Linear(16, 8, bias=False)))
    with pytest.raises(RuntimeError, match="dtype"):
        model(torch.ones(2, 16, dtype=torch.long))


def test_a_scale_that_asks_for_a_gradient_gets_it(models):
    model = copy.deepcopy(models["int4"])
    scale = model[0].store.scale.requires_grad_()
    assert torch.autograd.grad(model(torch.randn(2, 192)).sum(), scale)[0].any()


def test_the_tables_of_old_image_sizes_are_dropped(monkeypatch):
    monkeypatch.setattr(operators, "_MOST_HELD", 1000)
    model = halka.quantize(nn.Sequential(nn.Conv1d(4, 4, 3)))
    for length in range(100, 106):
        model(torch.randn(1, 4, length))
    [prepared] = operators._prepared[model[0].store.data.untyped_storage()].values()
    assert len(prepared.calls) <= 2


def test_odd_inputs(model):
    assert model(torch.zeros(0, 192)).shape == (0, 130)
    x = torch.randn(3, 192)
    same(model(x[0]), on_reference(model, x[0]))
    same(model(x[:1].expand(9, -1)), on_reference(model, x[:1].expand(9, -1)))
    same(
        torch.vmap(model.requires_grad_(False))(x) if model[0].input_quantizer is None else model(x), model(x)
    )
    x[1] = torch.nan
    assert model(x)[1].isnan().any() and model(x)[::2].isfinite().all()
    with pytest.raises(RuntimeError, match=r"shapes|size"):
        model(torch.randn(3, 191))
    half = copy.deepcopy(model).bfloat16()
    same(half(x[::2].bfloat16()), on_reference(half, x[::2].bfloat16()), 0.03)


def test_changed_tensors_are_packed_again(models):
    first, second = copy.deepcopy(models["int4"]), halka.quantize(layer(), weights="int4")
    x = torch.randn(2, 192)
    twin, before = pickle.loads(pickle.dumps(first)), first(x)
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(x), second(x)) and torch.equal(twin(x), before)


@pytest.mark.parametrize("rank", [1, 2])
def test_convolutions_keep_their_padding_and_memory_format(rank):
    kind, x = (nn.Conv1d, nn.Conv2d)[rank - 1], torch.randn(2, 8, *[9, 10][:rank])
    convs = (
        kind(8, 16, 4, padding="same"),
        kind(16, 16, 3, 2, 2, padding_mode="reflect"),
        kind(16, 4, 1, groups=2),
    )
    model = halka.prune(nn.Sequential(*convs), structure="weights", amount=0.8)
    same(model(x), on_reference(model, x))
    same(model(x[0]), on_reference(model, x[0]))
    assert model[0](x).is_contiguous()
    if rank == 2:
        last = model[0](x.contiguous(memory_format=torch.channels_last))
        assert last.relu_() is last  # as a ResNet does
        assert last.is_contiguous(memory_format=torch.channels_last) and torch.equal(last, model[0](x).relu())


@pytest.mark.parametrize("name", ["blocks", "sparse"])
def test_compile_and_export_see_one_operator(models, name):
    model, x = models[name], torch.randn(5, 192, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), model(x))
    same(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (compiled, model)))
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert [str(node.target) for node in program.graph.nodes if node.op == "call_function"] == [
        "halka.product.default"
    ]
    x = torch.randn(40, 192)
    assert torch.equal(program.module()(x), model(x))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_threads_change_no_bit(model, two_threads):
    inputs = [torch.randn(200 + n % 2, 192) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model, inputs))
    torch.set_num_threads(1)
    assert all(torch.equal(found, model(x)) for found, x in zip(together, inputs, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_runs_the_kernels(models, two_threads):
    model, x = copy.deepcopy(models["blocks"]), torch.randn(2000, 192)
    with torch.no_grad():
        exact = model(x).numpy()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            try:
                os._exit(not (model(x).numpy() == exact).all() or model(x[:1]).shape != (1, 130))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_compiled_code_is_read_from_disk_unless_it_is_damaged(models, tmp_path, monkeypatch):
    x, compilations, optimized = torch.randn(1, 192), [], compiler._optimized
    monkeypatch.setenv("HALKA_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_optimized", lambda *given: compilations.append(1) or optimized(*given))

    def afresh():
        monkeypatch.setattr(compiler, "_kernels", {})
        return copy.deepcopy(models["int4"])(x)

    first = afresh()
    assert torch.equal(afresh(), first) and len(compilations) == 1
    [file] = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-200] + bytes(200))
    assert torch.equal(afresh(), first) and len(compilations) == 2


def test_without_numba_the_answers_are_the_same_and_it_says_so_once(model):
    x = torch.randn(4, 192)
    fast = model(x)
    with chosen_anew() as patch, warnings.catch_warnings(record=True, action="always") as told:
        for name in [name for name in sys.modules if name.partition(".")[0] == "numba"]:
            patch.setitem(sys.modules, name, None)
        same(model(x), fast)
        same(model(x), fast)
    assert len(told) == 1 and "slower" in str(told[0].message) and "Numba" in str(told[0].message)


def test_where_llvm_does_not_load_the_reference_runs(models):
    def refused():
        raise OSError("cannot allocate executable memory")

    model, x = models["int4"], torch.randn(4, 192)
    with chosen_anew() as patch, pytest.warns(halka.HalkaWarning, match="does not load.*executable memory"):
        patch.setattr("halka.kernels.isa.runnable", refused)
        assert torch.equal(model(x), on_reference(model, x))


def test_an_instruction_set_that_the_processor_lacks_is_refused(models):
    with chosen_anew(HALKA_ISA="mmx"), pytest.raises(HalkaError, match="this processor runs"):
        models["int4"](torch.randn(1, 192))


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("mask", lambda x: torch.full_like(x, 255)),
        ("mask", torch.zeros_like),
        ("mask", lambda x: x[:, :-1]),
        ("data", lambda x: x[:, :-4]),
        ("scale", lambda x: x[:-1]),
    ],
)
def test_parts_that_do_not_fit_never_reach_a_kernel(models, tmp_path, part, change):
    model, file, name = copy.deepcopy(models["blocks"]), tmp_path / "model.safetensors", f"0.store.{part}"
    halka.save(model, file)
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    save_file(tensors | {name: change(tensors[name]).contiguous()}, file, metadata)
    with pytest.raises(CheckpointError, match="damaged"):
        halka.load(file, layer())
    setattr(model[0].store, part, change(tensors[name]))
    with pytest.raises(HalkaError):
        model(torch.randn(2, 192))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_decodes_each_weight_once_and_still_checks_its_input(kind):
    small, decoded = halka.quantize(kind(8, 16), target="torch"), []
    for name, store in small.stores.items():
        store.register_forward_hook(lambda *_, name=name: decoded.append(name))
    small(torch.randn(5, 2, 8))
    assert decoded == ["weight_ih_l0", "weight_hh_l0"]
    with pytest.raises(RuntimeError, match="input_size"):
        small(torch.randn(5, 2, 9))
    with pytest.raises((ValueError, RuntimeError), match="type"):
        small(torch.randn(5, 2, 8).double())
