"""Stored task files. Beside each, case.safetensors has the inputs that it made when it was written."""

import dataclasses
import json
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file
from stored_architectures import pattern
from stored_files import FIXTURES, lost
from torch import nn

from halka.tasks import load_assets
from halka.tasks.processors import Processor
from halka.tasks.task import OPTIONAL_FIELDS, SAVED_FIELDS, TASK_FILE

TEXT, PICTURE = "The film is very good .", FIXTURES / "folder-v1" / "picture.png"
# The raw input and the task. The first two were stored as generic, before their tasks had names.
CASES = {
    "tasks-v1/t5": (TEXT, "text-to-text"),
    "tasks-v1/cross-encoder": (TEXT, "reranking"),
    "tasks-v1/sigmoid": (TEXT, "reranking"),
    "tasks-v1/prompted": (TEXT, "embedding"),
    "tasks-v1/pooled-onnx": (TEXT, "embedding"),
    "folder-v2/nearest": (TEXT, "embedding"),
    "tasks-v1/function": (PICTURE, "generic"),
    "tasks-v1/function-elsewhere": (PICTURE, "generic"),
    "tasks-v1/audio": (None, "speech-recognition"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_task_file_makes_the_same_inputs_and_is_saved_again_with_nothing_lost(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES.parent)  # where a function's file is looked for
    folder, (raw, kind) = FIXTURES / name, CASES[name]
    task = load_assets(folder, nn.Module(), trust=name.startswith("tasks-v1/function"))
    inputs = task.encode([str(raw)]) if raw else task.prepare([pattern(100).numpy()])
    torch.testing.assert_close(inputs, load_file(folder / "case.safetensors"))
    task.save_assets(tmp_path)
    before, after = (json.loads((each / TASK_FILE).read_bytes()) for each in (folder, tmp_path))
    assert lost(before | {"kind": kind}, after) == {}


def test_every_field_has_a_value_in_some_fixture():
    files = [json.loads(path.read_bytes()) for path in FIXTURES.rglob(TASK_FILE)]
    assert {*SAVED_FIELDS, *OPTIONAL_FIELDS} - {key for x in files for key in x if x[key]} == set()
    processors, kinds = [file["processor"] for file in files], get_args(Processor)
    settings = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    unsaved = {"load", "literal", "trust"}
    assert settings - {key for x in processors for key in x if x[key]} == unsaved
    assert len({processor["type"] for processor in processors}) == len(kinds)
