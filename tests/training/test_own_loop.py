"""`make_trainable` and `freeze`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    SmallResNet,
    batches,
    exported,
    first,
    mlp,
    on_reference,
    relative_error,
    run,
    tiny_bert,
    tiny_gpt2,
    tokens,
)
from torch import nn
from torch.nn.utils import prune as torch_prune

import halka
from halka import Format
from halka.layers import stores_of
from halka.numerics import Grid, fit_grid

FORMATS = [
    *("int8", "int4", "int2", "nf4", "kmeans3", "pow2", "fp8_e4m3", "fp4", "fp16", "bf16", "e4m7"),
    Format("int3", granularity="tensor"),
    Format("int4", symmetric=False, group_size=24),
    Format("int4", rounding="stochastic"),
    Format("int5", rounding="truncate"),
]


def train(model, teacher, data, optimizer=None, passes=5):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
    for batch in data * passes:
        output = model(**batch).logits if isinstance(batch, dict) else model(batch)
        optimizer.zero_grad()
        F.mse_loss(output, run(teacher, batch)).backward()
        optimizer.step()
    return model.eval()


def stores(model):
    return [store for module in model.modules() for store in stores_of(module).values()]


def test_step_sizes_get_the_gradient_of_torchs_learnable_fake_quantizer():
    x, weights = torch.randn(6, 200) * 2, torch.randn(6, 200)
    ours, theirs = (torch.linspace(0.1, 0.6, 6).requires_grad_() for _ in range(2))
    zero_point = torch.tensor([0, 3, 7, 8, 11, 15])
    exact = torch._fake_quantize_learnable_per_channel_affine(x, theirs, zero_point.float(), 0, 0, 15, 1.0)
    grid = Grid(Format("int4", symmetric=False), ours[:, None], zero_point[:, None].byte())
    (exact * weights).sum().backward()
    (grid.fake_quantize(x) * weights).sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


def test_a_codebooks_entry_gets_the_gradient_of_its_users():
    x, weights = torch.randn(4, 64), torch.randn(4, 64)
    fitted = fit_grid(x, Format("kmeans3"))
    ours, theirs = (fitted.codebook.clone().requires_grad_() for _ in range(2))
    (Grid(fitted.format, fitted.scale, None, ours).fake_quantize(x) * weights).sum().backward()
    (theirs[fitted.encode(x).long()] * fitted.scale * weights).sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("weights", FORMATS, ids=str)
def test_training_starts_from_the_given_codes_and_freezing_keeps_the_last(weights):
    model, data = mlp(), batches(32, 64)
    small = halka.quantize(model, weights=weights)
    trainable = halka.make_trainable(small)
    assert torch.equal(trainable(data[0]), on_reference(small, data[0]))
    train(trainable, mlp(), data, passes=15)
    frozen = halka.freeze(trainable)
    assert torch.equal(on_reference(frozen, data[0]), trainable(data[0]))
    torch.testing.assert_close(frozen(data[0]), trainable(data[0]))  # the kernels sum in another order
    assert frozen.state_dict().keys() == small.state_dict().keys()
    for before, after in zip(stores(small), stores(frozen), strict=True):
        assert (after.format, after.matrix.nbytes) == (before.format, before.matrix.nbytes)
        assert not torch.equal(after.data, before.data)
        assert before.scale is None or not torch.equal(after.scale, before.scale)
        if before.codebook is not None:
            assert not torch.equal(after.codebook, before.codebook)
            assert 0 in after.codebook and (after.codebook.diff() >= 0).all()


def test_a_trained_static_network_saves_and_exports_what_training_computed(tmp_path):
    model, data = SmallResNet(), batches(8, 3, 16, 16)
    small = halka.quantize(model, data, weights="int4", activations="static", activation_format="int4")
    trainable = train(halka.make_trainable(small), model, data)
    frozen = halka.freeze(trainable)
    assert torch.equal(on_reference(frozen, data[0]), trainable(data[0]))
    torch.testing.assert_close(frozen(data[0]), trainable(data[0]))
    for address, quantizer in frozen.edge_quantizers.items():
        assert quantizer.scale != small.edge_quantizers[address].scale
    halka.save(trainable, tmp_path / "m.safetensors")
    assert torch.equal(halka.load(tmp_path / "m.safetensors", model)(data[0]), frozen(data[0]))
    predict, _ = exported(trainable, tmp_path, data[0])
    assert relative_error(predict(data[0]), run(frozen, data[0])) < 0.02


def test_half_way_inputs_get_the_same_codes_in_training_the_module_and_the_file(tmp_path):
    layer = nn.Linear(16, 16, bias=False)
    nn.init.eye_(layer.weight)
    small = halka.quantize(nn.Sequential(layer), activations="static", calibration=(-3.5, 124.0))
    assert (small[0].input_quantizer.scale, small[0].input_quantizer.zero_point) == (0.5, 7)
    x = (torch.arange(-16, 16).view(2, 16) + 0.5) / 2
    expected = (x * 2).round().clamp(min=-7)
    predict, _ = exported(small, tmp_path, x)
    for answer in (halka.make_trainable(small)(x), small(x), predict(x)):
        assert torch.equal((answer * 2).round(), expected)


@pytest.mark.parametrize("weights", [None, "int8", "int4", "kmeans4"])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.AdamW(p, 1e-2, weight_decay=0.1),
        lambda p: torch.optim.SGD(p, 0.3, momentum=0.9, weight_decay=0.01),
        lambda p: torch.optim.Muon([x for x in p if x.ndim == 2], 0.02),  # it mixes a matrix's entries
    ],
    ids=["AdamW", "SGD", "Muon"],
)
def test_pruned_weights_stay_zero(weights, optimizer):
    pruned = halka.prune(mlp(), structure="2:4")
    trainable = halka.make_trainable(halka.quantize(pruned, weights=weights) if weights else pruned)
    frozen = halka.freeze(train(trainable, mlp(), batches(32, 64), optimizer(trainable.parameters())))
    for index in (0, 2):
        zeros = pruned[index].weight == 0
        assert not frozen[index].weight[zeros].any()
        assert relative_error(frozen[index].weight.detach(), pruned[index].weight) > 0.01


@pytest.mark.parametrize("by_torch", [False, True])
def test_zeros_too_few_for_a_mask_stay_zero_after_a_checkpoint(by_torch, tmp_path):
    model = mlp()
    if by_torch:
        torch_prune.random_unstructured(model[0], "weight", 0.1)
    pruned = model if by_torch else halka.prune(model, structure="weights", amount=0.1, method="random")
    halka.save(halka.quantize(pruned, weights="int4"), tmp_path / "m.safetensors")
    small = halka.load(tmp_path / "m.safetensors", mlp())
    assert small[0].store.mask is None
    frozen = halka.freeze(train(halka.make_trainable(small), mlp(), batches(32, 64), passes=20))
    assert not frozen[0].weight[pruned[0].weight == 0].any()


def test_only_selected_layers_train_and_the_argument_is_left_alone():
    data = batches(32, 64)
    small = halka.quantize(mlp(), data, activations="static")
    before = copy.deepcopy(small.state_dict())
    frozen = halka.freeze(train(halka.make_trainable(small, layers=[nn.Linear], skip=["0"]), mlp(), data))
    changed = {name for name, x in frozen.state_dict().items() if not torch.equal(x, before[name])}
    assert changed == {"2.bias", "2.store.data", "2.store.scale", "2.input_quantizer.scale"}
    torch.testing.assert_close(small.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in frozen.parameters())


def test_a_tied_head_stays_tied():
    model, data = tiny_gpt2(), tokens()
    frozen = halka.freeze(
        train(halka.make_trainable(halka.quantize(model, weights="int4")), model, data, passes=1)
    )
    assert frozen.lm_head.store is frozen.transformer.wte.store
    assert frozen.generate(data[0]["input_ids"][:1], max_new_tokens=2).shape == (1, 14)


def test_recurrent_and_transposed_layers_train():
    for layer, x in (
        (nn.LSTM(8, 8), torch.randn(5, 4, 8)),
        (nn.ConvTranspose1d(4, 6, 3, groups=2), torch.randn(2, 4, 9)),
    ):
        trainable = halka.make_trainable(halka.quantize(layer, weights="int4"))
        output = trainable(x)
        (output[0] if isinstance(output, tuple) else output).square().sum().backward()
        assert all(parameter.grad.any() for parameter in trainable.parameters())
        torch.testing.assert_close(run(halka.freeze(trainable), x), first(output))


def test_masters_stay_float32_in_a_half_model():
    trainable = halka.make_trainable(halka.quantize(mlp())).bfloat16()
    assert trainable(torch.randn(2, 64).bfloat16()).dtype == torch.bfloat16
    assert trainable[0].store.master.dtype == trainable[0].store.stretch.dtype == torch.float32


@pytest.mark.parametrize("build", [tiny_bert, tiny_gpt2])
def test_hugging_faces_trainer_trains_saves_and_resumes(build, tmp_path):
    from transformers import Trainer, TrainingArguments

    model, (batch,) = build(), tokens(rows=16, count=1)
    labels = batch["input_ids"] if build is tiny_gpt2 else batch["input_ids"][:, 0] % 3
    rows = [{name: x[row] for name, x in (batch | {"labels": labels}).items()} for row in range(16)]
    pruned = halka.prune(model, structure="2:4")
    small = halka.quantize(pruned, [batch], activations="static")

    def trained(resume):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=30,
            save_steps=20,
            learning_rate=3e-3,
            weight_decay=0.1,
            use_cpu=True,
            report_to=[],
        )
        trainer = Trainer(halka.make_trainable(small), arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        return halka.freeze(trainer.model)

    frozen, resumed = trained(None), trained(str(tmp_path / "checkpoint-20"))
    assert frozen(**batch, labels=labels).loss < 0.9 * small(**batch, labels=labels).loss
    assert relative_error(run(resumed, batch), run(frozen, batch)) < 0.02
    for name, layer in pruned.named_modules():
        if stores_of(layer):
            assert not frozen.get_submodule(name).weight[layer.weight == 0].any()
