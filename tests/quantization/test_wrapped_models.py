"""Models that are compiled, hooked, wrapped or scripted."""

import copy
from functools import partial, reduce

import pytest
import torch
from support import SmallResNet, batches, exported, mlp, model_error, relative_error, run
from torch import nn

import halka
from halka.errors import ModelError
from halka.graph import StaticModel


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def compiled_part(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


def closed_over(model):
    original = model.forward
    model.forward = lambda input: original(input)
    return model


class Timed:
    def __init__(self, function):
        self.function = function

    def __call__(self, input):
        return self.function(input)


def in_an_object(model):
    model.forward = Timed(torch.compile(model.forward, backend="eager"))
    return model


def over_a_list(model):
    steps = {"layers": list(model)}
    model.forward = lambda input: reduce(lambda x, layer: layer(x), steps["layers"], input)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.fixture(scope="module")
def unwrapped():
    """A model, an input, and each step with the answer that it leads to."""
    torch.manual_seed(0)
    plain, data = mlp(), [(x, torch.zeros(32, dtype=torch.long)) for x in batches(32, 64)]
    steps = partial(halka.quantize, data=data, weights="int4"), partial(halka.prune, data=data, amount=0.5)
    x, answers = data[0][0], {}
    for step in steps:
        torch.manual_seed(0)
        answers[step] = run(step(plain), x)
    return plain, x, answers


@pytest.mark.parametrize(
    "wrap",
    [compiled_forward, compiled_in_place, compiled_part, closed_over, in_an_object, over_a_list, compiled],
)
def test_a_wrapped_model_is_compressed_like_the_plain_one(wrap, unwrapped):
    plain, x, answers = unwrapped
    model = wrap(copy.deepcopy(plain))
    for step, expected in answers.items():
        torch.manual_seed(0)
        assert torch.equal(run(step(model), x), expected) and not torch.equal(expected, run(plain, x))
    assert torch.equal(run(model, x), run(plain, x))


def test_the_file_of_a_compiled_forward_is_smaller(tmp_path):
    model = compiled_forward(mlp(256, 256))
    exported(halka.quantize(model), tmp_path, torch.randn(2, 256))
    assert (tmp_path / "model.onnx").stat().st_size < 1.2 * sum(x.numel() for x in model.parameters())


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = SmallResNet()

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def test_a_forward_of_any_arguments_takes_labelled_batches(tmp_path):
    model, images = Wrapper().eval(), batches(8, 3, 12, 12)
    small = halka.quantize(model, [(x, torch.randint(10, (8,))) for x in images], activations="static")
    predict, info = exported(small, tmp_path, (images[0], torch.randint(10, (8,))))
    assert info.operators["QLinearConv"] == 5
    assert relative_error(predict(images[1]), run(model, images[1])) < 0.05


def test_a_hook_on_the_original_runs_in_the_static_model():
    model, data, seen = SmallResNet(), batches(8, 3, 12, 12), []
    model.blocks[0].register_forward_hook(lambda module, args, output: seen.append(output) or -output)
    small = halka.quantize(model, data, activations="static")
    seen.clear()
    assert model_error(small, model, data[0]) < 0.05
    assert len(seen) == 2 and relative_error(*seen) < 0.05


def test_a_hook_still_reaches_the_object_that_it_reports_to():
    class Tap(list):
        def hook(self, module, args, output):
            self.append(output)

    model, taps = mlp(), (Tap(), Tap())
    taps[0].model = model
    model[0].register_forward_hook(taps[0].hook)
    model[1].register_forward_hook(partial(Tap.hook, taps[1]))
    run(halka.quantize(model), torch.randn(2, 64))
    assert list(map(len, taps)) == [1, 1]


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch 2.16 cannot script")


@needs_torchscript
def test_a_scripted_part_is_left_as_it_is():
    model = nn.Sequential(mlp(), torch.jit.script(nn.GELU()))
    assert 0 < model_error(halka.quantize(model), model, torch.randn(8, 64)) < 0.02


@pytest.fixture(scope="module")
def reloaded(tmp_path_factory):
    torch.manual_seed(0)
    model, data, folder = SmallResNet(), batches(8, 3, 12, 12), tmp_path_factory.mktemp("static")
    halka.save(halka.quantize(model, data, activations="static"), folder)
    return halka.load(folder, model), model, data[0]


@pytest.mark.parametrize("path", ["blocks.0", "blocks.1.norm1", "stem", "stem.2"])
def test_a_hook_on_a_captured_model_sees_and_changes_what_the_originals_does(path, reloaded):
    (small, model, image), seen = reloaded, []
    assert isinstance(small, StaticModel)

    def hooked(each):
        return each.get_submodule(path).register_forward_hook(lambda _, x, y: seen.append(y.relu()) or y / 2)

    with hooked(small), hooked(model):
        assert model_error(small, model, image) < 0.05
    assert len(seen) == 2 and relative_error(*seen) < 0.05


@needs_torchscript
@pytest.mark.parametrize("call", [halka.quantize, halka.compress, lambda m, x: halka.prune(m, x, amount=0.5)])
def test_torchscript_is_refused_by_name(call):
    with pytest.raises(ModelError, match="unscripted model"):
        call(torch.jit.trace(mlp(), torch.randn(2, 64)), batches(8, 64))
