import datasets
import numpy as np
import pandas as pd
import pytest
import tiny_hub
import torch

import halka
from halka.data.in_memory import as_table
from halka.errors import DataError

TEXTS = tiny_hub.sentences(12)
LABELS = [tiny_hub.SENTIMENTS[at % 3 == 0] for at in range(len(TEXTS))]


def test_what_a_program_holds_is_read_as_its_file_is(task_of, write):
    task, frame = task_of("bert"), pd.DataFrame({"review": [*TEXTS, None], "label": [*LABELS, "POSITIVE"]})
    expected = task.read(write("a.csv", frame.to_csv()))
    assert len(expected.items) == len(expected.targets) == len(TEXTS)
    backwards = datasets.ClassLabel(names=tiny_hub.SENTIMENTS[::-1])
    hub = datasets.Dataset.from_pandas(frame).cast_column("label", backwards)
    for data in (frame, frame.convert_dtypes(), frame.to_dict("records"), hub):
        found = task.read(as_table(data, "data"))
        assert (found.items, found.targets) == (expected.items, expected.targets)
    for data in (TEXTS, (None, *TEXTS), np.array(TEXTS), frame["review"], hub["review"]):
        assert task.read(as_table(data, "data")).items == expected.items
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    assert task.read(as_table(pairs, "data")).items == pairs
    assert task_of("gpt2").read(as_table(TEXTS, "data")).samples == 2


def test_a_data_sets_images_are_read_from_their_bytes(task_of, tmp_path):
    folder = tiny_hub.image_folder(tmp_path)
    files = sorted(folder.glob("*/*.png"))
    columns = {
        "image": [{"bytes": x.read_bytes(), "path": None} for x in files],
        "label": [x.parent.name for x in files],
    }
    hub = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    found, expected = (next(iter(task_of("vit").read(x))) for x in (as_table(hub, "data"), folder))
    torch.testing.assert_close(found, expected)


def test_batches_stay_batches():
    batch = {"input_ids": torch.ones(2, 3, dtype=torch.long), "text": ["a", "b"]}
    tensors = datasets.Dataset.from_dict({"x": [[1.0]]}).with_format("torch")
    for data in ([batch], [(batch["input_ids"], "a")], [], "a.csv", np.ones((2, 3)), tensors):
        assert as_table(data, "data") is data


def test_a_bad_row_is_named_by_its_index(task_of):
    rows = [{"text": "good", "label": "POSITIVE"}, {"text": "bad", "label": "awful"}]
    with pytest.raises(DataError, match=r"^eval_data, row 1: the label 'awful'"):
        halka.compress(task_of("bert").model, TEXTS, eval_data=rows)
