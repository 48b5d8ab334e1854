"""What the model and the teacher are given, seen from hooks on them."""

import copy
import itertools
import random

import pytest
import torch
from support import batches, mlp, tiny_bert, tokens
from torch import nn

import halka
from halka.calibration import cache, to_batch
from halka.layers import manifest_of
from halka.training import feed
from halka.training.rows import Batcher


def watch(model, wanted=lambda: True):
    calls = []

    def record(module, args, kwargs):
        if wanted():
            calls.append([*args, *kwargs.values()])

    model.register_forward_pre_hook(record, with_kwargs=True)
    return calls


def steps_of(model, data, steps, **options):
    """The inputs of each training step, and of each call of the teacher."""
    student, teacher = halka.quantize(model, weights="int4"), copy.deepcopy(model)
    trained, taught = watch(student, torch.is_grad_enabled), watch(teacher)
    tuned = halka.finetune(student, data, teacher=teacher, steps=steps, progress=False, **options)
    return trained[1:], taught, manifest_of(tuned)  # the first call only tries the loss


def ids(calls):
    return [value for call in calls for value in call[0][:, 0].tolist()]


@pytest.mark.parametrize("wrap", [list, iter, torch.cat])
def test_held_back_samples_and_their_copies_are_never_trained_on(wrap):
    data = batches(25, 64)
    trained, _, manifest = steps_of(mlp(), wrap(data + data), 30)
    held = 100 - len(set(ids(trained)))
    assert manifest.training[0]["held_back"] == 20 and 10 <= held <= 20


def test_the_teacher_answers_each_batch_once():
    counts = [len(steps_of(mlp(), batches(25, 64), steps)[1]) for steps in (5, 50)]
    assert counts[0] == counts[1]


def test_augmented_data_is_read_again_and_is_seeded():
    class Noisy:
        def __iter__(self):
            return (torch.randn(20, 64) + random.random() for _ in range(3))

    first, second = (ids(steps_of(mlp(), Noisy(), 12, batch_size=20)[0]) for _ in range(2))
    assert len(set(first)) == len(first) > 200
    assert first == second


def test_data_larger_than_memory_and_disk_allow_is_all_used(monkeypatch):
    monkeypatch.setattr(feed, "_WINDOW_SAMPLES", 40)
    monkeypatch.setattr(cache, "_MOST_BYTES", 10_000)
    seen = ids(steps_of(mlp(), batches(20, 64, count=6), 12, batch_size=20)[0])
    assert len(set(seen)) == 116 and len(seen) == 232


def test_an_endless_stream_is_read_only_as_far_as_needed(monkeypatch):
    monkeypatch.setattr(feed, "_WINDOW_SAMPLES", 100)
    count = itertools.count()
    steps_of(mlp(), (torch.randn(50, 64) for _ in count), 5)
    assert next(count) == 4


def test_text_is_batched_by_length_and_no_token_is_lost():
    data = [*tokens(16, 40, count=10), *tokens(16, 9, count=10)]
    trained, _, _ = steps_of(tiny_bert(), data, 18, batch_size=16)

    def texts(pairs):
        return {
            tuple(row[real > 0].tolist())
            for rows, mask in pairs
            for row, real in zip(rows, mask, strict=True)
        }

    masks = torch.cat([mask.flatten() for _, mask in trained])
    assert masks.float().mean() > 0.9
    assert len(texts(trained)) == 288 and texts(trained) <= texts(batch.values() for batch in data)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_the_labels_of_padding_that_halka_adds_are_ignored(dtype):
    model, ones = tiny_bert(), (torch.ones(1, length, dtype=torch.long) for length in (3, 5))
    short, long = (
        to_batch(model, ({"input_ids": x, "attention_mask": x.clone()}, x.to(dtype, copy=True))) for x in ones
    )
    batcher = Batcher(model, long)
    joined = batcher.join([*batcher.split(short), *batcher.split(long)])
    assert joined.label.tolist() == [[1, 1, 1, -100, -100], [1] * 5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bool])
@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: {"tags": y}], ids=["alone", "in a dict"])
def test_labels_that_no_value_can_pad_keep_the_shape_of_their_tokens(dtype, wrap):
    model, ones = tiny_bert(), [torch.ones(2, length, dtype=torch.long) for length in (5, 3, 4)]
    masks = [ones[0], ones[1], ones[2].tril(2)]
    given = [
        to_batch(model, ({"input_ids": x, "attention_mask": mask.clone()}, wrap(x.to(dtype))))
        for x, mask in zip(ones, masks, strict=True)
    ]
    batcher = Batcher(model, given[0])
    for count, size in ((2, 4), (3, 1)):  # before the data has shown any padding, and after
        samples = [sample for batch in given[:count] for sample in batcher.split(batch)]
        joined = batcher.batches(samples, size, random.Random(0))
        assert sum(batch.size for batch in joined) == 2 * count
        for batch in joined:
            assert torch.equal(batch.flat()[-1], torch.ones_like(batch.mask, dtype=dtype))


def test_padding_stays_for_a_model_that_reads_it():
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(96, 8)

        def forward(self, input_ids, attention_mask):
            return self.table(input_ids).mean(1)

    trained, _, _ = steps_of(Careless(), tokens(16, 30), 10, batch_size=4)
    assert {call[0].shape[1] for call in trained} == {30}


def test_batches_whose_first_axis_is_time_stay_whole():
    data = batches(7, 3, 8, count=5)
    trained, _, manifest = steps_of(nn.GRU(8, 8), data, 8, batch_size=2)
    assert all(any(torch.equal(call[0], batch) for batch in data) for call in trained)
    assert any("cannot be run apart" in note for note in manifest.notes)


def test_forward_runs_batches_of_any_form():
    data = [{"pair": (x, ["name"] * 8)} for x in batches(8, 64)]
    trained, _, _ = steps_of(mlp(), data, 6, forward=lambda model, batch: model(2 * batch["pair"][0]))
    assert len(set(ids(trained))) == 24 and set(ids(trained)) < set(ids([[2 * x["pair"][0]] for x in data]))


def test_hidden_states_may_come_beside_the_logits_as_a_detectors_do():
    class Detector(nn.Sequential):
        def forward(self, x):
            return {"logits": super().forward(x), "last_hidden_state": x}

    model, data = Detector(nn.Linear(16, 4)).eval(), [torch.randn(8, 16) for _ in range(8)]
    trained = halka.finetune(halka.quantize(model, weights="int2"), data, teacher=model, steps=2)
    assert trained(data[0]).keys() == {"logits", "last_hidden_state"}
