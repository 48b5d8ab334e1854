from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from halka.errors import DataError
from halka.tasks import ReadOptions, task_for
from halka.tasks.preparing import prepare_data


def numbered(count):
    """Samples whose value is their own number."""
    return torch.arange(count).float()[:, None].repeat(1, 2)


def prepare(data, eval_data=None, samples=None, eval_samples=None):
    """The numbers of the samples for calibration and for evaluation."""
    with ExitStack() as stack:
        options = ReadOptions(samples=samples)
        settings = {"eval_samples": eval_samples, "for_metric": False, "forward": None, "stack": stack}
        prepared = prepare_data(task_for(nn.Linear(2, 2)), data, eval_data, options, **settings)
        evaluation = prepared.evaluation.batches if prepared.evaluation else list
        parts = [
            [int(row[0]) for batch in batches for row in batch.inputs["input"]]
            for batches in (prepared.calibration, evaluation(), evaluation())
        ]
    assert parts[1] == parts[2], "evaluation data can be read twice"
    return parts[:2]


def reusing_one_buffer():
    buffer = torch.empty(4, 2)
    for rows in numbered(40).split(4):
        yield buffer.copy_(rows)


@pytest.mark.parametrize(
    "make",
    [
        lambda: list(numbered(40).split(4)),
        lambda: iter(numbered(40).split(4)),
        reusing_one_buffer,
        lambda: numbered(40),
        lambda: numbered(40).numpy(),
        lambda: [(numbered(40), [0] * 40)],
        lambda: {"input": numbered(40), "labels": torch.zeros(40)},
        lambda: TensorDataset(numbered(40), torch.zeros(40)),
        lambda: DataLoader(TensorDataset(numbered(40), torch.zeros(40)), batch_size=4, shuffle=True),
    ],
)
def test_each_sample_is_calibrated_on_or_held_out_and_never_both(make):
    calibration, held = prepare(make())
    assert sorted(calibration + held) == list(range(40))
    assert 0 < len(held) <= 16


def test_an_endless_stream_is_read_only_as_far_as_needed():
    def endless():
        for number in range(10**9):
            yield torch.full((1, 2), float(number))

    calibration, held = prepare(endless(), samples=3, eval_samples=6)
    assert (len(calibration), len(held), len({*calibration, *held})) == (3, 6, 9)


def test_a_path_gives_the_samples_asked_for_and_holds_out_others(tmp_path):
    np.save(tmp_path / "x.npy", numbered(100).numpy())
    calibration, held = prepare(tmp_path / "x.npy", samples=30, eval_samples=20)
    assert (len(calibration), len(held), len({*calibration, *held})) == (30, 20, 50)
    calibration, held = prepare(tmp_path / "x.npy")
    assert (len(calibration), len(held)) == (80, 20)


def test_nothing_is_held_out_beside_evaluation_data_or_from_one_sample():
    assert prepare(numbered(6), iter([numbered(3)])) == [[0, 1, 2, 3, 4, 5], [0, 1, 2]]
    assert prepare(numbered(1)) == [[0], []]


def test_a_bad_batch_is_named_by_its_place_in_the_users_data():
    batches = list(numbered(40).split(4))
    batches[7] = torch.full((4, 2), torch.nan)
    with pytest.raises(DataError, match=r"^Batch 8 has NaN"):
        prepare(batches)
