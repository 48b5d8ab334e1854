"""The steps that merge tokens, resize images and factor layers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import (
    SmallResNet,
    batches,
    correlated,
    mlp,
    model_error,
    relative_error,
    run,
    stock_openvino,
    stock_program,
    stock_session,
    tiny_gpt2,
    tokens,
)
from torch import nn

import halka
from halka.errors import HalkaError

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
RUNTIMES = {"onnx": stock_session, "xml": stock_openvino, "pte": stock_program}


def apply(model, data, *steps, **more):
    return halka.quantize(model, data, recipe={"steps": list(steps)}, **more)


def bert(kind="BertForSequenceClassification", **config):
    kind = getattr(transformers, kind)
    return kind(kind.config_class(vocab_size=96, initializer_range=0.2, **SIZES | config)).eval()


def lengths_in(model, batch):
    seen, copied = [], copy.deepcopy(model)
    for name, module in copied.named_modules():
        if name.endswith("intermediate.dense"):
            module.register_forward_hook(lambda _, args, y: seen.append(y.shape[1]))
    run(copied, batch)
    return seen


def test_a_share_of_any_length_is_merged():
    small = apply(bert(), tokens(), {"merge": {"keep": 0.5}})
    assert lengths_in(small, tokens(2, 41)[0]) == [41, 31, 21]
    assert lengths_in(small, tokens(2, 9)[0]) == [9, 7, 5]


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BertForTokenClassification"])
def test_a_rows_answer_does_not_depend_on_its_padding(kind):
    small, batch = apply(bert(kind), tokens(), {"merge": {"keep": 0.3}}), tokens(24, 30, 1)[0]
    together = run(small, batch)
    for row, length in enumerate(batch["attention_mask"].sum(1)):
        alone = run(small, {name: x[row : row + 1, :length] for name, x in batch.items()})[0]
        torch.testing.assert_close(
            together[row, :length] if alone.ndim == 2 else together[row], alone, atol=1e-4, rtol=0
        )


class Encoder(nn.Module):
    def __init__(self, first_only):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder, self.first_only = nn.TransformerEncoder(layer, 3), first_only

    def forward(self, x):
        return self.encoder(x)[:, 0] if self.first_only else self.encoder(x)


@pytest.mark.parametrize("first_only", [True, False])
def test_merging_equal_tokens_changes_nothing(first_only):
    """So sizes weigh in attention as their tokens would, and each position gets its own token back."""
    model, kinds = Encoder(first_only).eval(), torch.randn(4, 6, 16)
    x = kinds[:, [0, *[1, 2, 2, 3, 3, 3, 4, 5, 5, 5] * 2]]
    x = x + 1e-4 * torch.randn_like(x)
    small = apply(model, [x], {"merge": {"keep": {"encoder.layers.0": 0.5, "encoder.layers.1": 0.25}}})
    assert model_error(small, model, x) < 1e-3
    assert model_error(small, model, torch.randn_like(x)) > 0.02


@pytest.mark.parametrize(
    "make",
    [tiny_gpt2, lambda: bert("RoFormerForSequenceClassification"), lambda: bert("MPNetModel"), SmallResNet],
)
def test_blocks_that_know_positions_are_refused(make):
    model = make()
    data = batches(2, 3, 8, 8) if isinstance(model, SmallResNet) else tokens()
    with pytest.raises(HalkaError, match="Merging tokens needs"):
        apply(model, data, {"merge": {"keep": 0.5}})


@pytest.mark.parametrize("suffix", RUNTIMES)
def test_merged_tokens_and_factors_run_in_each_runtime(suffix, tmp_path):
    model, data = bert("BertForTokenClassification", num_hidden_layers=2), tokens(4, 16)
    table = "bert.embeddings.word_embeddings"
    factor = {"ranks": {table: 16, "bert.encoder.layer.0.output.dense": 16}, "rows": {table: 8}}
    small = apply(model, data, {"factor": factor}, {"merge": {"keep": 0.6}})
    rows = {"max_batch": 1} if suffix == "pte" else {}
    halka.export(small, file := tmp_path / f"model.{suffix}", tokens(1, 16)[0], **rows)
    predict = RUNTIMES[suffix](file)
    for batch in (*tokens(rows.get("max_batch", 3), 25, 1), *tokens(1, 2, 1)):
        real = batch["attention_mask"].bool()
        assert relative_error(predict(batch)[real], run(small, batch)[real]) < 1e-4


@pytest.mark.parametrize(("suffix", "crop"), [*((suffix, False) for suffix in RUNTIMES), ("onnx", True)])
def test_a_file_resizes_inside(suffix, crop, tmp_path):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, data = nn.Sequential(*layers, nn.Linear(8, 10)).eval(), batches(4, 3, 32, 32)
    for x in data:
        x[..., 8:-8, 8:-8] *= 2  # so that the middle is not like the whole
    target = {"onnx": "onnx", "xml": "openvino", "pte": "executorch"}[suffix]
    steps = {"resize": {"size": 24, "crop": crop, "repair": False}}, {"quantize": {"activations": "static"}}
    halka.export(apply(model, data, *steps, target=target), file := tmp_path / f"model.{suffix}", data[0])
    predict = RUNTIMES[suffix](file)
    for x in (data[1], *[torch.randn(1, 3, 48, 40)] * (suffix != "pte")):
        top, left = (side // 8 for side in x.shape[2:])
        smaller = x[..., top:-top, left:-left] if crop else F.interpolate(x, None, 0.75, "bilinear")
        assert relative_error(predict(x), run(model, smaller)) < 0.03
    assert relative_error(predict(data[1]), run(model, data[1])) > 0.06


def test_the_refit_after_resizing_helps():
    model, data = SmallResNet(), batches(16, 3, 32, 32, count=9)
    fitted, bare = (apply(model, data[1:], {"resize": {"size": 20, "repair": x}}) for x in (True, False))
    assert model_error(fitted, model, data[0]) < 0.5 * model_error(bare, model, data[0])


def test_the_refit_keeps_a_pruned_heads_zeros():
    steps = {"prune": {"structure": "weights", "amount": 0.5, "layers": "head"}}, {"resize": {"size": 20}}
    small = apply(SmallResNet(), batches(16, 3, 32, 32), *steps)
    assert (small.head.weight == 0).float().mean() == 0.5


def test_factors_follow_the_data_and_beat_the_weights_own_svd():
    model, data = mlp(), correlated(128, 64, 9)
    small, plain = apply(model, data[1:], {"factor": {"ranks": {"0": 16}}}), copy.deepcopy(model)
    u, s, v = torch.linalg.svd(model[0].weight.data)
    plain[0].weight.data = u[:, :16] * s[:16] @ v[:16]
    assert small[0].down.weight.shape == (16, 64)
    assert model_error(small, model, data[0]) < 0.2 * model_error(plain, model, data[0])


def test_the_commonest_rows_stay_whole_and_a_low_rank_table_is_exact():
    model = nn.Sequential(nn.Embedding(200, 32), nn.Linear(32, 32)).eval()
    data, every = [torch.tensor([[7, 150, 7, 150, 7, 3]])], torch.arange(200)
    small = apply(model, data, {"factor": {"ranks": {"0": 8}, "rows": {"0": 2}}})
    wrong = (run(small, every) - run(model, every)).norm(dim=1) > 1e-4
    assert (~wrong).nonzero().flatten().tolist() == [7, 150]
    model[0].weight.data = torch.randn(200, 8) @ torch.randn(8, 32) + 1
    assert model_error(apply(model, data, {"factor": {"ranks": {"0": 8}}}), model, every) < 1e-3


@pytest.mark.parametrize("kind", ["text", "image"])
def test_they_survive_training_copies_and_checkpoints(kind, tmp_path):
    if kind == "text":
        model, data = bert(), tokens()
        steps = [{"factor": {"ranks": {"bert.embeddings.word_embeddings": 8}}}, {"merge": {"keep": 0.5}}]
    else:
        model, data, steps = SmallResNet(), batches(8, 3, 32, 32), [{"resize": {"size": 24}}]
    reshaped = apply(model, data, *steps, {"finetune": {"steps": 2}})
    assert torch.equal(run(pickle.loads(pickle.dumps(reshaped)), data[0]), run(reshaped, data[0]))
    halka.save(small := halka.quantize(reshaped, data, activations="static"), tmp_path)
    assert torch.equal(run(halka.load(tmp_path, model), data[0]), run(small, data[0]))
    assert model_error(small, reshaped, data[0]) < 0.1


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"factor": {"ranks": {"classifier": 2}}}], "its rank must be less"),
        ([{"factor": {"ranks": {"bert.pooler": 2}}}], "names nothing"),
        ([{"factor": {"ranks": {"bert.pooler.dense": 2}, "rows": {"bert.pooler.dense": 2}}}], "none such"),
        ([{"merge": {"keep": {"bert.encoder.layer.0": 0.3, "bert.encoder.layer.1": 0.6}}}], "cannot grow"),
        ([{"merge": {"keep": 50}}], "less than 1"),
        ([{"merge": {"keep": 0.5}}] * 2, "already"),
        ([{"merge": {"keep": 0.5}}, {"prune": {"amount": 0.5}}], "Prune first"),
        ([{"resize": {"size": 20}}], "one argument of"),
    ],
)
def test_what_cannot_be_done_is_refused(steps, message):
    with pytest.raises(HalkaError, match=message):
        apply(bert(), tokens(), *steps)
