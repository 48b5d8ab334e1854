from functools import cache

import onnx
import pytest
import torch
from support import SmallResNet, batches, relative_error, run, stock_session, tiny_bert, tokens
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
    del model.blocks[1]
    batch = {"image": data[0]}
    sizes = output_sizes(model, batch)
    small = model if activations == "float" else halka.quantize(model, data, activations=activations)
    runs = profiled(small, batch, sizes, tmp_path)
    assert runs.pop(OTHER).ms > 0
    assert {name: run.outputs for name, run in runs.items()} == sizes
    assert runs["blocks.0.conv1"].ms > runs["head"].ms


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Gives a BERT that was quantized by a recipe, its file, and what the export reported."""

    @cache
    def exported(recipe):
        torch.manual_seed(0)
        small = halka.quantize(tiny_bert(), tokens(), recipe=recipe) if recipe else tiny_bert()
        path = tmp_path_factory.mktemp("bert") / "model.onnx"
        return small, path, halka.export(small, path, tokens(1)[0])

    return exported


@pytest.mark.parametrize("recipe", ["int8", None])
def test_a_transformer_is_fused_and_right_at_other_shapes(recipe, classifier):
    small, path, info = classifier(recipe)
    assert info.operators["Transpose"] <= 5 and info.operators["LayerNormalization"] == 5
    assert not {"Erf", "SkipLayerNormalization"} & info.operators.keys()
    in_float = sum(info.operators.get(name, 0) for name in ("MatMul", "FusedMatMul", "Gemm", "FusedGemm"))
    assert not recipe or in_float == 4  # attention's
    graph = onnx.load(path).graph
    last_norm = [node for node in graph.node if node.op_type == "LayerNormalization"][-1].output[0]
    assert (
        next(v for v in graph.value_info if v.name == last_norm).type.tensor_type.shape.dim[1].dim_value == 1
    )
    predict = stock_session(path)
    for rows, length in ((1, 12), (2, 5), (7, 33)):
        batch = tokens(rows, length)[0]
        assert relative_error(predict(batch), run(small, batch)) < (0.02 if recipe else 1e-4)


@pytest.mark.parametrize("recipe", [None, "int8-dynamic", "int8", "int4-weights"])
def test_a_classifiers_last_layers_show_as_narrowed_to_one_token(recipe, classifier):
    batch = tokens()[0]
    sizes = output_sizes(tiny_bert(), batch)
    for name in ("attention.self.query", "attention.output.dense", "intermediate.dense", "output.dense"):
        sizes[f"bert.encoder.layer.1.{name}"] //= 12
    runs = profile_layers(classifier(recipe)[1], batch, 1, sizes)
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
