"""A data set's folder, and two files of the same data."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from commands import refusal, run_json
from support import mlp

import halka
from halka.errors import DataError
from halka.tasks import ReadOptions
from halka.tasks.data.texts import read_corpus, read_texts


@pytest.fixture
def folder(write, tmp_path):
    write("README.md", "# A data set\nAbout films.")
    (tmp_path / "data").mkdir()
    shards = {"train-00000-of-00002": "one", "train-00001-of-00002": "two", "test-00000-of-00001": "three"}
    for name, text in shards.items():
        pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), tmp_path / "data" / f"{name}.parquet")
    return tmp_path


def test_the_shards_of_the_right_split_are_the_data(folder):
    assert read_texts(folder, ReadOptions(), None).inputs == [("one",), ("two",)]
    assert read_texts(folder, ReadOptions(evaluating=True), None).inputs == [("three",)]
    assert "".join(read_corpus(folder, ReadOptions(), 1000).inputs).split() == ["one", "two"]


def test_two_subsets_are_refused_by_name(folder):
    (folder / "other").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["four"]}), folder / "other/train.parquet")
    with pytest.raises(DataError, match=r"other/train\.parquet"):
        read_texts(folder, ReadOptions(), None)


def test_columns_are_matched_by_name(write, tmp_path, unmeasured):
    model, rows = mlp(3, 16, 4), 5 * torch.randn(60, 3)
    table = np.c_[rows, model(rows).argmax(1)]

    def saved(name, order):
        lines = [[["a", "b", "c", "label"][i] for i in order], *table[:, order].tolist()]
        return write(name, "\n".join(",".join(map(str, line)) for line in lines))

    data, moved = saved("data.csv", [0, 1, 2, 3]), saved("moved.csv", [2, 3, 0, 1])
    report = halka.compress(model, data, eval_data=moved, recipe="fp16", out=tmp_path / "out").report
    assert report.quality.reference_scores["accuracy"] == 100
    assert run_json("evaluate", tmp_path / "out", "--data", moved)["scores"]["accuracy"] == 100
    assert "no column 'b'" in refusal("evaluate", tmp_path / "out", "--data", saved("less.csv", [0, 2, 3]))
