import itertools

import numpy as np
import pytest
import torch
from support import mlp, tiny_bert, tokens
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import halka
from halka.calibration import CalibrationData, sample_rows, to_batch
from halka.layers import manifest_of

X, Y = torch.randn(32, 64, generator=torch.Generator().manual_seed(1)), torch.arange(32)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X)


FORMS = {
    "tensor": lambda: X,
    "list": lambda: [X],
    "numpy": lambda: [X.double().numpy()],
    "tuples": lambda: [(X, Y)],
    "loader": lambda: DataLoader(TensorDataset(X, Y), batch_size=32),
    "loader with no length": lambda: DataLoader(Stream(), batch_size=32),
    "generator": lambda: (x for x in [X]),
    "dict": lambda: [{"input": X, "labels": Y, "id": ["a"] * 32}],
    "dict with another key": lambda: [{"features": X, "label": Y}],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_data_gives_the_same_model(form):
    model = mlp()
    expected = halka.quantize(model, [X], activations="static")
    assert torch.equal(halka.quantize(model, FORMS[form](), activations="static")(X), expected(X))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 4)

    def forward(self, a, b, scale=1.0):
        return self.layer(a + b) * scale


def test_a_tuple_fills_the_required_arguments_and_the_rest_is_the_label():
    batch = to_batch(TwoInputs(), (X, 2 * X, Y))
    assert list(batch.inputs) == ["a", "b"] and batch.label is Y
    with pytest.raises(halka.HalkaError, match="forward="):
        to_batch(TwoInputs(), (X, X, X, Y))


def test_text_batches_keep_their_mask_and_get_decoder_inputs():
    import transformers

    (given,) = tokens(count=1)
    batch = to_batch(tiny_bert(), (*given.values(), Y[:8]))
    assert batch.inputs.keys() == given.keys() and torch.equal(batch.label, Y[:8])
    config = transformers.T5Config(vocab_size=96, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
    batch = to_batch(transformers.T5ForConditionalGeneration(config), {**given, "labels": given["input_ids"]})
    assert torch.equal(batch.inputs["decoder_input_ids"][:, 1:], given["input_ids"][:, :-1])


def test_forward_settles_any_other_batch():
    model = TwoInputs()
    data = [{"pair": [X, X], "name": "n"}]
    small = halka.quantize(model, data, activations="static", forward=lambda m, b: m(*b["pair"], scale=2.0))
    assert torch.equal(small(X, X), halka.quantize(model, [(X, X)], activations="static")(X, X))


def test_padding_does_not_reach_the_statistics():
    import transformers

    model, data = tiny_bert(), tokens()
    other = [{**b, "input_ids": b["input_ids"].masked_fill(b["attention_mask"] == 0, 7)} for b in data]
    a, b = (
        halka.quantize(model, map(transformers.BatchEncoding, each), activations="static").state_dict()
        for each in (data, other)
    )
    assert all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(()), "no batches"),
        ([X, X.clone().fill_(torch.nan)], "Batch 2 has NaN"),
        ([X, X, X / 0], "Batch 3 has NaN or inf"),
        ([X, X[:, :5]], r"batch 2 \(input \[32, 5\]\)"),
        (["some text"], "Batch 1: Cannot pass"),
        ("data.csv", "path"),
        (5, "iterable"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(halka.HalkaError, match=message):
        halka.quantize(mlp(), data, activations="static")


def test_endless_data_is_cut_short_and_that_is_said(monkeypatch):
    monkeypatch.setattr("halka.calibration.data._MOST_BATCHES", 5)
    with pytest.warns(halka.HalkaWarning, match="first 160 samples"):
        halka.quantize(mlp(), itertools.repeat(X), activations="static")
    assert manifest_of(halka.quantize(mlp(), itertools.repeat(X), samples=64)).samples == 64


def test_a_spool_replays_what_a_reused_buffer_held_at_the_time():
    def refilled():
        buffer = torch.empty(2, 64)
        for value in range(3):
            yield buffer.fill_(value)

    with CalibrationData(mlp(), refilled()) as calibration:
        for _ in range(2):
            assert [float(batch.inputs["input"].mean()) for batch in calibration] == [0, 1, 2]


@pytest.mark.parametrize("seed", range(12))
def test_patches_times_weights_equal_the_convolution(seed):
    random = np.random.default_rng(seed)
    rank, groups = seed % 3 + 1, int(random.choice([1, 2]))
    kernel, stride, gap, padding = (tuple(random.integers(1, 3, rank).tolist()) for _ in range(4))
    mode = ["zeros", "reflect", "circular"][seed // 4]
    kind = getattr(nn, f"Conv{rank}d")
    conv = kind(4, 6, kernel, stride, padding, gap, groups, bias=False, padding_mode=mode)
    x = torch.randn(2, 4, *[6] * rank)
    rows, _ = sample_rows(conv, x, 1.0, torch.Generator())
    found = (rows @ conv.weight.view(groups, 6 // groups, -1).transpose(1, 2)).transpose(0, 1).flatten(1)
    torch.testing.assert_close(found, conv(x).movedim(1, -1).reshape(-1, 6))
    some, chosen = sample_rows(conv, x, 0.5, torch.Generator())
    assert torch.equal(some, rows[:, chosen]) and len(chosen) == round(rows.shape[1] / 2)
