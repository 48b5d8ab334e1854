import pytest
import torch
from support import SmallResNet, batches, tiny_bert, tokens
from torch import nn

import halka
from halka.backends.onnx.profile import profile_layers
from halka.backends.runner import OTHER


def output_sizes(model, batch):
    """What PyTorch's own layers give."""
    sizes, hooks = {}, []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding):
            hooks.append(module.register_forward_hook(lambda m, x, y, n=name: sizes.update({n: y.numel()})))
    model(**batch)
    for hook in hooks:
        hook.remove()
    return sizes


def profiled(model, batch, layers, folder):
    halka.export(model, folder / "model.onnx", batch)
    return profile_layers(folder / "model.onnx", batch, 1, layers)


@pytest.mark.parametrize("activations", ["float", None, "static"])
def test_each_convolution_is_found_after_the_runtimes_fusions(activations, tmp_path):
    model, data = SmallResNet(20), batches(4, 3, 32, 32)  # 20 channels are no whole number of blocks
    batch = {"image": data[0]}
    sizes = output_sizes(model, batch)
    small = model if activations == "float" else halka.quantize(model, data, activations=activations)
    runs = profiled(small, batch, sizes, tmp_path)
    assert runs.pop(OTHER).ms > 0
    assert {name: run.outputs for name, run in runs.items()} == sizes
    assert runs["blocks.0.conv1"].ms > runs["head"].ms


@pytest.mark.parametrize(
    "settings", [None, {"activations": "dynamic"}, {"activations": "static"}, {"weights": "int4"}], ids=str
)
def test_a_classifiers_last_layers_show_as_narrowed_to_one_token(settings, tmp_path):
    model, data = tiny_bert(), tokens()
    sizes = output_sizes(model, data[0])
    for name in ("attention.self.query", "attention.output.dense", "intermediate.dense", "output.dense"):
        sizes[f"bert.encoder.layer.1.{name}"] //= 12
    runs = profiled(halka.quantize(model, data, **settings) if settings else model, data[0], sizes, tmp_path)
    assert {name: run.outputs for name, run in runs.items() if name != OTHER} == sizes


def test_a_module_that_was_made_plain_gets_the_time_of_its_parts(tmp_path):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    runs = profiled(model, {"src": torch.randn(2, 5, 16)}, ["self_attn", "linear1", "absent"], tmp_path)
    assert set(runs) == {"self_attn", "linear1", OTHER}
    assert (runs["self_attn"].outputs, runs["linear1"].outputs) == (4 * 2 * 5 * 16, 2 * 5 * 32)


def test_odd_names_survive_the_profilers_file(tmp_path):
    names = ["a'b", "c#7", "<d> $é$"]
    model = nn.Sequential()
    for name, width in zip(names, (8, 9, 10), strict=True):
        model.add_module(name, nn.Linear(width - 1, width))
    runs = profiled(
        halka.quantize(model, activations="dynamic"), {"input": torch.randn(2, 7)}, names, tmp_path
    )
    assert [runs[name].outputs for name in names] == [16, 18, 20]
