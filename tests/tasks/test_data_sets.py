"""A data set's folder, and two files of the same data."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny_hub
import torch
from commands import refusal, run_json
from support import mlp

import halka
from halka.data.texts import read_corpus, read_texts
from halka.errors import DataError
from halka.tasks import ReadOptions, task_for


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


@pytest.mark.parametrize(
    "names", [("NOTES.md", "data/train.arrow"), ("about.txt", "data.json"), ("train.txt", "wiki.test.txt")]
)
def test_texts_that_may_not_be_the_data_are_refused(write, tmp_path, names):
    for name in names:
        write(name, "words")
    with pytest.raises(DataError, match=names[1]):
        read_texts(tmp_path, ReadOptions(), None)


def test_subfolders_may_be_splits(write, tmp_path):
    for name in ("train/positive/1.txt", "test/negative/2.txt", "README_zh-CN.md"):
        write(name, name)
    assert read_texts(tmp_path, ReadOptions(evaluating=True), None).inputs == [("test/negative/2.txt",)]


def test_class_numbers_count_by_the_names_that_the_file_has(task_of, tmp_path):
    features = {"info": {"features": {"label": {"names": ["positive", "negative"], "_type": "ClassLabel"}}}}
    table = pyarrow.table({"text": ["good"], "label": [0]}, metadata={"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert task_of("bert").read(tmp_path / "a.parquet").targets == [tiny_hub.SENTIMENTS.index("POSITIVE")]


def test_rows_of_several_labels_reach_the_batches(write, tmp_path):
    x, y = [[1.0, 2.0], [3.0, 4.0]], [[1, 0, 1], [0, 1, 0]]
    np.savez(tmp_path / "a.npz", x=x, y=y)
    write("a.json", json.dumps({"features": x, "labels": y}))
    for path in tmp_path.iterdir():
        [batch] = task_for(mlp(2, 4, 3)).read(path)
        assert batch["labels"].tolist() == y
