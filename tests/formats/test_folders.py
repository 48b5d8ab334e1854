"""Output folders and exported files, as each version of them was written.

Each folder also has case.safetensors: its input after preprocessing, and the compressed module's output.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from stored_files import FIXTURES
from support import PatchEncoder, SmallResNet, mlp, relative_error, run
from torch import nn
from typer.testing import CliRunner

import halka
from halka.api.subjects import Subject
from halka.backends.table import get_backend
from halka.calibration import Batch
from halka.cli import app
from halka.layers import manifest_of, stores_of
from halka.pipeline.output import Checksums
from halka.report.html import render_html

FOLDERS = FIXTURES / "folder-v1"
INPUTS = {
    "search": FOLDERS / "rows.npy",  # a module made in Python, searched for ONNX
    "timm": FOLDERS / "picture.png",  # ONNX, with a captured graph and 8-bit inputs and outputs
    "embedding": "the film is very good .",  # the target torch, with cuts, training and sparse int8 layers
    "vit": FOLDERS / "picture.png",  # the target torch, with transformers' image processor
    "phone": FOLDERS / "rows.npy",  # ExecuTorch, searched within a memory budget for a profile's device
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_folder_prepares_its_input_and_both_its_files_answer_as_they_did(name):
    folder, inputs = FOLDERS / name, load_file(FOLDERS / name / "case.safetensors")
    output, task = inputs.pop("output"), Subject.of(folder).open(trust=False)
    torch.testing.assert_close(task.encode([str(INPUTS[name])]), inputs, rtol=0, atol=0.02)
    checkpoint = halka.load(folder, mlp(16, 192, 4) if name in ("search", "phone") else None)
    for model in (task.model, checkpoint):
        # Another CPU may tip an activation to the next code.
        assert relative_error(run(model, inputs), output) < 0.03
    assert manifest_of(checkpoint).recipe == halka.Recipe.load(folder / "recipe.yaml").to_dict()


def test_a_folder_of_version_2_answers_as_it_did_and_knows_its_own_files():
    folder = FIXTURES / "folder-v2" / "table"
    inputs, task = load_file(folder / "case.safetensors"), Subject.of(folder).open(trust=False)
    output, architecture = inputs.pop("output"), nn.Sequential(*mlp(32, 64, 64), nn.ReLU(), nn.Linear(64, 8))
    for model in (task.model, halka.load(folder, architecture)):
        assert relative_error(run(model, inputs), output) < 0.03
    assert task.columns[:2] == ["x0", "x1"] and halka.Report.load(folder).floor.given_up
    assert {x.name for x in folder.iterdir()} - Checksums.load(folder).unchanged(folder) == {
        "case.safetensors"
    }


def test_checksums_cover_a_subfolder_and_tell_a_missed_budget():
    """The folder's large files are left out."""
    checksums = Checksums.load(folder := FIXTURES / "folder-v2" / "nearest")
    assert checksums.missed_budget and (folder / "1_Pooling").is_dir()
    assert checksums.unchanged(folder) == {entry.name for entry in folder.iterdir()} - {"case.safetensors"}


def test_a_pte_file_tells_its_free_axes_and_bounds():
    inputs = load_file(FIXTURES / "pte-v1" / "case.safetensors")
    output, runner = inputs.pop("output"), get_backend("executorch").open(FIXTURES / "pte-v1", None, None)
    assert (
        relative_error(runner(Batch(inputs))["output"], output) < 0.02
    )  # three rows, and the file takes one
    interface = runner.opened.interface
    assert (interface.inputs["tokens"].free, interface.inputs["tokens"].most) == ([1], [1, 8, 8])
    assert interface.one_token == {"up": 16}


def test_an_openvino_folder_with_a_checkpoint_of_version_2_answers_as_it_did():
    folder = FIXTURES / "folder-v2" / "reshaped"
    inputs, task = load_file(folder / "case.safetensors"), Subject.of(folder).open(trust=False)
    output = inputs.pop("output")
    for model in (task.model, halka.load(folder, PatchEncoder())):
        assert relative_error(run(model, inputs), output) < 0.01
    assert task.model.runner.shapes(None) == {"image": ["batch", 3, "height", "width"]}


def test_sparse_int8_layers_keep_their_blocks_of_zeros():
    (block,) = halka.load(FOLDERS / "embedding").encoder.encoder.layer
    query = block.attention.self.query
    kept = stores_of(query)["weight"].matrix.kept().view(-1, 4)
    assert kept.float().mean() == 0.25 and torch.equal(kept.all(1), kept.any(1))
    assert (query.store.format.name, query.input_quantizer.mode) == ("int8", "dynamic")
    assert block.intermediate.dense.out_features == 16


def test_a_stored_search_is_shown_with_its_candidates_and_details():
    report = halka.Report.load(FOLDERS / "search")
    page = render_html(report)
    assert len(report.search.rungs) > 1 and all(
        candidate.summary in page for candidate in report.search.rungs
    )
    assert report.details.layers["0"].original_width == (16, 192) and "InferenceSession" in page


def test_a_task_file_of_a_later_version_is_refused(tmp_path):
    file = shutil.copytree(FOLDERS / "search", tmp_path / "out") / "halka_task.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    result = CliRunner().invoke(app, ["predict", str(file.parent), str(INPUTS["search"])])
    assert result.exit_code == 1 and "newer halka" in result.stderr


def test_a_result_of_an_onnx_file_finds_its_layers_and_values_in_that_file_again():
    folder = FIXTURES / "onnx-v1"
    task, output = (
        Subject.of(folder / "result").open(trust=False),
        load_file(folder / "case.safetensors")["output"],
    )
    inputs = task.encode([str(folder / "rows.npy")])
    for model in (task.model, halka.load(folder / "result", halka.load(folder / "given.onnx"))):
        assert relative_error(model(**inputs)["y"].detach(), output) < 0.02


def test_a_folder_for_a_microcontroller_answers_as_it_did_and_gives_its_file_again(tmp_path):
    folder, inputs = FIXTURES / "litert-v1", load_file(FIXTURES / "litert-v1" / "case.safetensors")
    output, architecture = inputs.pop("output"), nn.Sequential(SmallResNet(12), nn.Softmax(1))
    checkpoint = halka.load(folder, architecture)
    for model in (Subject.of(folder).open(trust=False).model, checkpoint):
        assert relative_error(run(model, inputs), output) < 0.02
    halka.export(checkpoint, tmp_path / "model.tflite", inputs)
    assert (tmp_path / "model.tflite").stat().st_size <= (folder / "model.tflite").stat().st_size
