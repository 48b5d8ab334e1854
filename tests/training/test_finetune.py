import copy
import itertools
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import (
    SmallResNet,
    batches,
    correlated,
    exported,
    mlp,
    model_error,
    run,
    tiny_bert,
    tiny_gpt2,
    tokens,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import halka
from halka.calibration import Batch, to_batch
from halka.layers import manifest_of, summarize
from halka.report import Report
from halka.training import loop, precision
from halka.training.hidden import pair_states


def finetune(*args, **options):
    return halka.finetune(*args, progress=False, **options)


def summary(model):
    return manifest_of(model).training[-1]


@pytest.fixture
def case():
    """A model, its int2 version, batches to train on, and one to test on."""
    model, (*data, test) = mlp(), correlated(128, 64, count=9)
    return model, halka.quantize(model, weights="int2"), data, test


def same(a, b):
    return all(
        torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    )


def test_distillation_wins_accuracy_back_without_labels(case):
    model, small, data, test = case
    tuned = finetune(small, data, teacher=model, steps=200)
    assert model_error(tuned, model, test) < 0.5 * model_error(small, model, test)
    assert [(x.weights, x.bytes) for x in summarize(tuned)] == [
        (x.weights, x.bytes) for x in summarize(small)
    ]


def test_a_static_network_recovers_and_exports(tmp_path):
    model, (*data, test) = (
        SmallResNet(),
        [x + torch.randn(32, 3, 1, 1) for x in batches(32, 3, 8, 8, count=9)],
    )
    small = halka.quantize(model, data[:2], weights="int2", activations="static")
    tuned = finetune(small, data, teacher=model, steps=200)
    assert model_error(tuned, model, test) < 0.8 * model_error(small, model, test)
    predict, _ = exported(tuned, tmp_path, test)
    torch.testing.assert_close(predict(test), run(tuned, test), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "loss",
    [None, "labels", F.cross_entropy, nn.CrossEntropyLoss(), lambda y, t: F.nll_loss(y.log_softmax(1), t)],
)
def test_labels_replace_the_teacher(loss):
    x = torch.randn(1500, 8)
    labels = (x[:, 0] > 0).long()
    loader = DataLoader(TensorDataset(x[:1000], labels[:1000]), batch_size=50, shuffle=True)
    tuned = finetune(halka.quantize(mlp(8, 32, 2)), loader, loss=loss, steps=100, lr=0.01)
    assert (tuned(x[1000:]).argmax(1) == labels[1000:]).float().mean() > 0.9


def test_a_task_loss_adds_to_distillation():
    student, teacher, x = nn.Linear(1, 1), nn.Linear(1, 1), torch.randn(400, 1)
    teacher.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    slopes = [
        finetune(
            student, [(x, 3 * x)], teacher=teacher, loss="labels", distill=weight, steps=300, lr=0.05
        ).weight.item()
        for weight in (0, 1, 100)
    ]
    assert slopes == pytest.approx([3, 2, 1], abs=0.25)


def test_a_language_model_learns_the_next_token():
    ids = (torch.arange(60)[:, None] + torch.arange(8)) % 96
    tuned = finetune(tiny_gpt2(), [{"input_ids": ids, "labels": ids}], steps=60, lr=0.02)
    assert (run(tuned, {"input_ids": ids})[:, :-1].argmax(2) == ids[:, 1:]).float().mean() > 0.8


def test_the_result_is_never_worse_than_what_was_given(case):
    model, small, data, _ = case
    with pytest.warns(halka.HalkaWarning, match="did not lower the held-back loss"):
        tuned = finetune(small, data, teacher=model, steps=20, lr=30.0)
    assert same(tuned, small)


def test_a_nan_loss_stops_training_and_keeps_the_best_state(case):
    model, small, data, test = case
    calls = itertools.count()

    def loss(output, label):
        return F.mse_loss(output, label) * (torch.nan if torch.is_grad_enabled() and next(calls) == 55 else 1)

    with pytest.warns(halka.HalkaWarning, match="NaN or inf at step 55.*best state, from step 50"):
        tuned = finetune(small, [(x, run(model, x)) for x in data], loss=loss, steps=100)
    assert model_error(tuned, model, test) < model_error(small, model, test)


def test_arguments_and_random_state_are_left_as_they_were():
    model, teacher, data = SmallResNet().train(), SmallResNet().train(), batches(8, 3, 8, 8)
    model.stem[1].eval().requires_grad_(False)
    before, state = copy.deepcopy((model, teacher)), torch.get_rng_state()
    tuned = finetune(model, data, teacher=teacher, steps=10)
    assert torch.equal(state, torch.get_rng_state())
    for given, kept in zip((model, teacher), before, strict=True):
        assert same(given, kept)
        assert [m.training for m in given.modules()] == [m.training for m in kept.modules()]
        assert all(parameter.grad is None for parameter in given.parameters())
    assert same(tuned.stem[1], model.stem[1]) and not same(tuned.head, model.head)
    assert not tuned.training


def test_the_time_limit_ends_training(case, monkeypatch):
    model, small, data, _ = case
    now = 0.0

    def tick(module, args):
        nonlocal now
        now += torch.is_grad_enabled()

    small.register_forward_pre_hook(tick)
    monkeypatch.setattr(loop.time, "perf_counter", lambda: now)
    tuned = finetune(small, data, teacher=model, time_limit="1m", steps=10_000)
    assert now == 60 and summary(tuned)["best_step"] > 40


def test_products_in_bfloat16_train_float32_weights():
    model, (*data, test) = mlp(), correlated(128, 64, count=9)
    small, seen = halka.prune(model, structure="weights", amount=0.6, method="magnitude"), set()
    with nn.modules.module.register_module_forward_hook(lambda layer, args, y: seen.add(y.dtype)):
        tuned = finetune(small, data, teacher=model, steps=100, precision="bfloat16")
    assert torch.bfloat16 in seen and {x.dtype for x in tuned.parameters()} == {torch.float32}
    assert model_error(tuned, model, test) < 0.8 * model_error(small, model, test)


@pytest.mark.parametrize(
    ("wait", "offset", "gains"), [(0.05, 0, True), (-0.05, 0, False), (0.05, 500, False)]
)
def test_bfloat16_is_chosen_only_where_it_is_faster_and_harmless(wait, offset, gains, monkeypatch):
    clock = [0.0]

    class Timed(nn.Linear):
        def forward(self, x):
            clock[0] += 0.1 + wait * (-1 if torch.is_autocast_enabled("cpu") else 1)
            return super().forward(x + offset) - super().forward(0 * x + offset)

    monkeypatch.setattr(precision, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert precision.gains_from_bfloat16(Timed(64, 8), Batch({"x": torch.randn(16, 64)})) == gains


def test_half_precision_models_train(case):
    model, _, data, test = case
    small = halka.quantize(copy.deepcopy(model).bfloat16(), weights="int2", layers=["0"])
    tuned = finetune(small, data, teacher=model, steps=60)
    errors = [(run(m, test.bfloat16()) - run(model, test)).norm() for m in (tuned, small)]
    assert errors[0] < 0.8 * errors[1] and tuned[2].weight.dtype == torch.bfloat16


def test_a_setback_holds_in_half_precision(case, monkeypatch):
    """The loss only rises, and the rates after a setback are zero, so the first weights must stay."""
    model, _, data, _ = case
    weights = []

    def rising(run):
        weights.append(run._objective.model[2].weight.detach().clone())
        return 2.0 ** len(weights)

    monkeypatch.setattr(loop.Loop, "_held_loss", rising)
    monkeypatch.setattr(loop, "_BACK_OFF", 0)
    small = halka.quantize(copy.deepcopy(model).bfloat16(), weights="int2", layers=["0"])
    with pytest.warns(halka.HalkaWarning, match="did not lower"):
        finetune(small, data, teacher=model, steps=20)
    assert not torch.equal(weights[1], weights[0]) and torch.equal(weights[2], weights[0])


def test_a_folded_convolution_is_paired_with_the_teachers_norm():
    model, data = SmallResNet(), batches(8, 3, 8, 8)
    small, batch = halka.quantize(model, data, activations="static", equalize=False), to_batch(model, data[0])
    pairs = pair_states(small, model, batch, batch)
    assert pairs["blocks.1.conv2"] == "blocks.1.norm2" and pairs["stem.0"] == "stem.1"


def test_hidden_states_are_matched_after_a_block_is_dropped():
    import transformers

    model, data = (
        transformers.BertForSequenceClassification(
            transformers.BertConfig(
                vocab_size=96,
                hidden_size=32,
                num_hidden_layers=3,
                num_attention_heads=4,
                intermediate_size=64,
                initializer_range=0.1,
            )
        ).eval(),
        tokens(count=12),
    )
    small = halka.prune(model, structure="layers", amount=0.34)

    def last_state_error(student):
        ours, theirs = (
            m.bert(**data[0]).last_hidden_state[data[0]["attention_mask"] > 0] for m in (student, model)
        )
        return float((ours - theirs).detach().norm())

    plain, hidden = (
        finetune(small, data[1:], teacher=model, steps=40, hidden=flag) for flag in (False, True)
    )
    assert last_state_error(hidden) < last_state_error(plain)


@pytest.mark.parametrize("structure", ["weights", "1x4", "2:4"])
@pytest.mark.parametrize("weights", [None, "int4"])
def test_gradual_pruning_beats_one_cut_and_reaches_its_pattern(case, structure, weights):
    model, _, data, test = case
    cut = {"structure": structure, "amount": 0.5 if structure == "2:4" else 0.75}
    start = halka.quantize(model, weights=weights) if weights else model
    tuned = finetune(start, data, teacher=model, prune=cut, steps=150)
    assert model_error(tuned, model, test) < 0.7 * model_error(halka.prune(model, **cut), model, test)
    for layer in (tuned[0], tuned[2]):
        kept = layer.store.matrix.kept()
        assert kept.float().mean() == 1 - cut["amount"]
        runs = set(kept.view(-1, 4).sum(1).tolist())
        assert runs == {"1x4": {0, 4}, "2:4": {2}}.get(structure, runs | {1, 2})


def test_sparsity_follows_the_cubic_schedule(case):
    model, _, data, _ = case
    student, seen = copy.deepcopy(model), []

    def record(module, args):
        if torch.is_grad_enabled():
            seen.append(float((module.weight == 0).float().mean()))

    student[0].register_forward_pre_hook(record)
    finetune(student, data, teacher=model, prune={"structure": "weights", "amount": 0.8}, steps=50)
    assert seen == pytest.approx([0.8 * (1 - max(0, 1 - step / 30) ** 3) for step in range(51)], abs=0.002)


def test_global_gradual_pruning_of_gpt2_spares_its_table_and_loads(tmp_path):
    model, data = tiny_gpt2(), tokens()
    tuned = finetune(model, data, prune={"structure": "weights", "amount": 0.6, "spread": "global"}, steps=10)
    kept = [layer.store.matrix.kept() for layer in tuned.modules() if hasattr(layer, "store")]
    assert len(kept) == 4 and len({round(float(x.float().mean()), 1) for x in kept}) > 1
    assert torch.cat([x.flatten() for x in kept]).float().mean() == pytest.approx(0.4, abs=0.001)
    halka.save(tuned, tmp_path)
    assert torch.equal(run(halka.load(tmp_path), data[0]), run(tuned, data[0]))


def test_rounds_of_pruning_and_recovery_from_a_generator(tmp_path):
    model, (*data, test) = mlp(hidden=256), correlated(128, 64, count=9)
    tuned = finetune(model, iter(data), prune={"structure": "neurons", "keep_flops": 0.125}, steps=300)
    assert tuned[0].out_features == 32
    assert [each["steps"] for each in manifest_of(tuned).training] == [100] * 3
    assert model_error(tuned, model, test) < model_error(
        halka.prune(model, data, keep_flops=0.125), model, test
    )
    halka.save(tuned, tmp_path)
    assert same(halka.load(tmp_path, model), tuned)


def test_the_recorded_recipe_makes_the_same_model(case):
    model, _, data, _ = case
    tuned = finetune(halka.quantize(model, data, weights="int2"), data, teacher=model, steps=20)
    recipe = halka.Recipe.load(manifest_of(tuned).recipe)
    assert recipe.to_dict()["steps"][1] == {"finetune": {"steps": 20}}
    assert same(halka.quantize(model, data, recipe=recipe), tuned)


@pytest.mark.parametrize("kind", ["list", "path"])
def test_compress_trains_on_all_that_is_not_held_out(kind, tmp_path, exported_once):
    import numpy as np

    model, x, trained, evaluated = mlp(), torch.randn(400, 64), set(), set()
    np.save(tmp_path / "x.npy", x.numpy())

    def record(module, args):
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and hasattr(module[0], "store"):
            trained.update(args[0][:, 0].tolist())

    def metric(predict, held_out):
        for batch in held_out:
            evaluated.update((batch["input"] if isinstance(batch, dict) else batch)[:, 0].tolist())
        return 0.0

    model.register_forward_pre_hook(record)
    recipe = {"steps": [{"quantize": {"weights": "int2"}}, {"finetune": {"steps": 30}}]}
    data = list(x.split(20)) if kind == "list" else tmp_path / "x.npy"
    result = halka.compress(model, data, recipe=recipe, samples=40, eval_samples=60, metric=metric)
    assert len(trained) > 280 and len(evaluated) == 60 and not trained & evaluated
    assert result.report.calibration_samples == 40
    result.save(tmp_path / "out")
    assert "Trained for 30 steps" in str(Report.load(tmp_path / "out"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": None}, "no labels to train on. Give teacher="),
        ({"teacher": mlp(outputs=3)}, r"no shape in common with the teacher's"),
        ({"teacher": mlp(inputs=3)}, "The teacher fails"),
        ({"teacher": "bert"}, "teacher must be a torch.nn.Module"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"loss": lambda output: output}, "Cannot compute the loss.*TypeError"),
        ({"loss": lambda output, label: output.sum() * torch.nan}, "The loss is nan before any training"),
        ({"steps": 0}, "steps: Input should be greater than 0"),
        ({"time_limit": "soon"}, "'90s', '30m' or '2h'"),
        ({"distill": 0}, "nothing to learn from"),
        ({"rounds": 2}, "rounds are for pruning shapes"),
        ({"prune": {"structure": "weights"}}, "say how much to remove"),
        ({"prune": {"amont": 0.5}}, "unknown key; the keys here are structure"),
        ({"prune": {"amount": 0.5}}, "Prune first, then quantize"),
        ({"layers": ["7"]}, "matches no layer"),
        ({"skip": ["*"]}, "Nothing to train"),
        ({"data": []}, "no batches"),
        ({"data": None}, "Training needs data"),
        ({"data": [torch.ones(50, 64)]}, "at least two different samples"),
        ({"data": [torch.ones(50, 3)]}, "fails on batch 1"),
        ({"data": [(torch.randn(50, 64), torch.full((50,), 16))], "teacher": None}, "from 16 to 16"),
        ({"checkpoint": __file__}, "is a file"),
    ],
)
def test_bad_input_is_refused_with_its_cause(case, options, message):
    model, small, data, _ = case
    with pytest.raises(halka.HalkaError, match=message):
        finetune(small, **{"data": data, "teacher": model, **options})


def test_a_recipe_with_a_custom_loss_cannot_be_rerun(case):
    model, _, data, _ = case
    with pytest.raises(halka.HalkaError, match="which a file cannot hold"):
        halka.quantize(model, data, recipe=halka.Recipe.load({"steps": [{"finetune": {"loss": "custom"}}]}))


def test_progress_goes_to_stderr_and_a_good_run_warns_of_nothing(capsys):
    model = tiny_bert()
    with warnings.catch_warnings():
        warnings.simplefilter("error", halka.HalkaWarning)
        halka.finetune(halka.quantize(model, weights="int2"), tokens(), teacher=model, steps=20)
    out, err = capsys.readouterr()
    assert not out and "100%: step 20, held-back loss" in err


@pytest.mark.parametrize(("steps", "checks"), [(50, 10), (200, 19)])
def test_a_long_run_has_more_states_to_choose_from_at_its_end(steps, checks, monkeypatch):
    model, checked = mlp(), []
    monkeypatch.setattr("halka.training.loop.Loop._check", lambda loop: checked.append(loop.at.step))
    small = halka.quantize(model, weights="int2")
    halka.finetune(small, torch.randn(100, 64), teacher=model, steps=steps, batch_size=10, progress=False)
    assert len(checked) == checks and checked[8] == 0.9 * steps and checked[-1] == steps
