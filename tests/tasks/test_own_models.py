"""Functions and files that give a model, and the arrays and numeric tables that feed one."""

import sys

import numpy as np
import pytest
import tiny_hub
import torch
from torch import nn

from halka.errors import DataError, ModelError
from halka.models.own import with_place
from halka.tasks import ReadOptions, load_assets, load_task, task_for

X = np.arange(12.0).reshape(6, 2)
Y = [0, 1, 2, 0, 1, 2]
SOURCE = """
import numpy as np, torch
from torch import nn

def plain():
    return nn.Linear(2, 3).double()

def pictures():
    return nn.Conv2d(1, 3, 1), lambda image: np.asarray(image.convert("L").resize((4, 4)))[None]

def words():
    return nn.EmbeddingBag(9, 2), lambda text: [len(word) for word in text.split()]

def weights():
    return plain().state_dict()

def broken():
    raise KeyError("size")
"""


class Two(nn.Module):
    def forward(self, left, right, scale=None):
        return left + right


@pytest.fixture
def project(write, tmp_path, monkeypatch):
    write("mine/nets.py", SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("mine", "mine.nets", "nets"):
        sys.modules.pop(name, None)


@pytest.fixture
def linear():
    return task_for(nn.Linear(2, 3))


@pytest.mark.parametrize("source", ["mine.nets:plain", "mine/nets.py:plain"])
def test_a_function_in_the_current_folder(project, source):
    task = load_task(source)
    assert (task.kind, task.name, task.model.training) == ("generic", source, False)
    assert task.model.weight.dtype == torch.float32


def test_a_function_in_the_home_folder_is_named_without_its_place(project, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(project))
    task = load_task("~/mine/nets.py:plain")
    assert task.name == "nets.py:plain"
    assert with_place(task.name, task.origin) == f"{project / 'mine' / 'nets.py'}:plain"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("mine.nets:weights", "must return an nn.Module"),
        ("mine.nets:broken", "KeyError"),
        ("mine.nets:absent", "absent"),
        ("yours.nets:plain", "No module named 'yours'"),
        ("mine/nets.py", "my_model:build"),
    ],
)
def test_a_function_that_gives_no_model(project, source, message):
    with pytest.raises(ModelError, match=message):
        load_task(source)


def test_a_file_is_not_taken_for_another_of_the_same_name(project, write):
    write("theirs/nets.py", SOURCE.replace("Linear(2, 3)", "Linear(2, 5)"))
    load_task("mine/nets.py:plain")
    with pytest.raises(ModelError, match=r"'nets' is taken by .*mine.*Rename"):
        load_task("theirs/nets.py:plain")
    with pytest.raises(ModelError, match="no file"):
        load_task("nowhere/nets.py:plain")


def test_own_preprocessing_needs_trust_once_it_comes_from_a_folder(project):
    task, photos = load_task("mine.nets:pictures"), tiny_hub.image_folder(project / "photos")
    [batch] = task.read(photos)
    assert (batch["input"].shape, batch["input"].dtype) == ((6, 1, 4, 4), torch.float32)
    task.save_assets("out")
    assert load_assets("out", task.model).example(2)["input"].shape == (2, 1, 4, 4)
    with pytest.raises(ModelError, match="--trust"):
        load_assets("out", task.model).read(photos)
    [again] = load_assets("out", task.model, trust=True).read(photos)
    assert torch.equal(again["input"], batch["input"])


def test_own_preprocessing_of_text(project, write):
    [batch] = load_task("mine.nets:words").read(write("a.csv", "text,label\nfun,1\nso dull,0\n"))
    assert (batch["input"].tolist(), batch["labels"].tolist()) == ([[3, 0], [2, 4]], [1, 0])


def test_whole_models_in_files_need_trust(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 3)), torch.ones(2, 2)
    torch.save(model, tmp_path / "m.pt")
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    for name in ("m.pt", "m.pt2"):
        with pytest.raises(ModelError, match="--trust"):
            load_task(tmp_path / name)
        task = load_task(tmp_path / name, trust=True)
        output = task.model.eval()(**{task.arguments[0]: torch.ones(5, 2)})
        torch.testing.assert_close(output[0].reshape(-1, 3)[0], model(x)[0])


@pytest.mark.parametrize("trust", [False, True])
def test_directions_for_files_that_are_no_model(tmp_path, write, trust):
    torch.save(nn.Linear(2, 3).state_dict(), tmp_path / "m.pth")
    (tmp_path / "empty").mkdir()
    cases = {
        tmp_path / "m.pth": "state dict.*my_model:build",
        write("m.safetensors", ""): "without an architecture",
        write("m.onnx", ""): "cut short or damaged",
        write("m.pt", "PK\x03\x04"): "Cannot load",
        tmp_path / "absent.pt": "no file or folder",
        tmp_path / "empty": "no config.json",
    }
    for path, message in cases.items():
        with pytest.raises(ModelError, match=message):
            load_task(path, trust=trust)


def test_arrays_and_tables_agree(tmp_path, write):
    np.savez(tmp_path / "named.npz", x_test=X, y_test=Y)
    np.savez(tmp_path / "ordered.npz", X.astype(">i4"), np.array(Y, float)[:, None])
    np.savez_compressed(tmp_path / "one-hot.npz", Labels=np.eye(3)[Y], input=np.asfortranarray(X), other=X)
    rows = list(zip(X.tolist(), Y, strict=True))
    write("a.csv", "id;a;b;label;remark\n" + "".join(f"7;{a:.0f},0;{b};{y};fine\n" for (a, b), y in rows))
    write("a.jsonl", "".join(f'{{"features": {x}, "y": {y}}}\n' for x, y in rows))
    for path in tmp_path.iterdir():
        [batch] = task_for(nn.Linear(2, 3)).read(path)
        assert (batch["input"].tolist(), batch["labels"].tolist()) == (X.tolist(), Y), path
        assert batch["input"].dtype == torch.float32


def test_npy_for_reading_and_predicting(linear, tmp_path):
    np.save(tmp_path / "all.npy", X)
    np.save(tmp_path / "one.npy", X[5])
    assert linear.example() is None
    dataset = linear.read(tmp_path / "all.npy", ReadOptions(samples=3))
    assert (dataset.samples, dataset.total, dataset.scored) == (3, 6, False)
    assert linear.example(4)["input"].shape == (4, 2)
    batch = linear.encode([str(tmp_path / "one.npy"), str(tmp_path / "all.npy")])
    assert batch["input"].tolist() == [X[5].tolist(), *X.tolist()]


def test_several_inputs_go_by_name(tmp_path):
    np.savez(tmp_path / "a.npz", right=-X, left=X)
    [batch] = task_for(Two()).read(tmp_path / "a.npz")
    assert (list(batch), batch["left"].tolist()) == (["left", "right"], X.tolist())


def test_the_label_flag_chooses_a_split_and_does_not_bind_calibration_data(linear, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=Y, x_test=X[:2], y_test=Y[:2])
    np.save(tmp_path / "b.npy", X)
    assert linear.read(tmp_path / "a.npz", ReadOptions(label_column="y_test")).samples == 2
    assert linear.read(tmp_path / "b.npy", ReadOptions(label_column="y_test", labelled=False)).samples == 6


def test_targets_that_are_no_classes_are_not_labels(linear, tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=np.linspace(0, 1, 6))
    assert linear.read(tmp_path / "a.npz").notes == ["No labels: 'y' does not hold classes."]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": X}, "'a', 'b'.*takes 'input'"),
        ({"x": X, "y": Y[:5]}, "same samples"),
        ({"x": X, "y_train": Y, "y_test": Y}, "--label-column"),
        ({"x": np.where(X == 7, np.nan, X)}, "index 3 holds NaN"),
        ({"x": np.array([{}, {}])}, "pickles"),
        ({"x": np.array(["a", "b"])}, "not of real numbers"),
        ({"x": X[:0]}, "no samples"),
    ],
)
def test_bad_arrays(linear, tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=message):
        linear.read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\n1,2\n3,\n", "line 3, column 'b'"),
        ("a.csv", "a;b\n1,200;2\n", "decimals or thousands"),
        ("a.csv", "text\nso dull\n", "needs a tokenizer"),
        ("a.npy", "1,2\n", "not a readable NumPy file"),
        ("a.xlsx", "", "as CSV"),
        ("a.csv.gz", "1,2\n", "Cannot read"),
    ],
)
def test_bad_files(linear, write, name, content, message):
    with pytest.raises(DataError, match=message):
        linear.read(write(name, content))
