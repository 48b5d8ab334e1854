"""Nothing of the user's is lost, be it a file in the folder or finished work."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
import tiny_hub
import torch
from commands import refusal
from support import batches, mlp

import halka
from halka import session
from halka.errors import DiskFullError, HalkaError
from halka.files import claimed
from halka.scratch import Scratch, writing_in

pytestmark = pytest.mark.usefixtures("unmeasured")
TORCH = {"target": "torch", "recipe": "int8-weights"}


def compress(**options):
    return halka.compress(mlp(), batches(16, 64), **TORCH | options)


@cache
def result():
    return compress()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_hub.bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def no_work(monkeypatch):
    result()
    monkeypatch.setattr(session, "run_recipe", lambda *args, **kwargs: pytest.fail("compression began"))


def test_an_earlier_output_is_replaced_but_for_what_the_user_put_or_changed_there(bert, tmp_path):
    out = tmp_path / "out"
    halka.compress(bert, out=out, **TORCH)
    (out / "nearest").mkdir()
    for name in ("tokenizer_config.json", "notes.txt", "nearest/mine.txt"):
        (out / name).write_text("mine")
    result().save(out)
    assert not (out / "tokenizer.json").exists()
    assert [*contents(out).values()].count(b"mine") == 3
    assert halka.Report.load(out) == result().report


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors", "recipe.yaml"])
@pytest.mark.parametrize("earlier", [False, True])
def test_a_file_in_the_way_is_refused_before_the_work(name, earlier, bert, tmp_path, no_work):
    (out := tmp_path / "out").mkdir()
    if earlier:
        result().save(out)
    (out / name).write_text("mine")
    before = contents(out)
    flags = "--target", "torch", "--recipe", "int8-weights", "--out", out
    assert f"already holds {name}" in refusal("compress", bert, *flags)
    assert contents(out) == before


def test_another_target_is_refused(tmp_path, no_work):
    result().save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(HalkaError, match="output for the target torch"):
        compress(out=tmp_path, target="onnx")
    assert contents(tmp_path) == before


def test_a_folder_without_a_manifest_is_refused(tmp_path, no_work):
    out = shutil.copytree(Path(__file__).parents[1] / "fixtures/folder-v1/vit", tmp_path / "out")
    with pytest.raises(HalkaError, match="cannot tell its own files"):
        compress(out=out)


def test_a_second_run_is_refused_at_once(tmp_path, no_work):
    with claimed(tmp_path), pytest.raises(HalkaError, match="Another run"):
        compress(out=tmp_path)
    result().save(tmp_path)


def test_a_result_that_its_folder_cannot_take_is_kept(tmp_path, monkeypatch):
    out, run_recipe = tmp_path / "out", session.run_recipe
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(
        session, "run_recipe", lambda *args, **how: (out / "report.json").touch() or run_recipe(*args, **how)
    )
    with pytest.raises(HalkaError, match="kept in") as raised:
        compress(out=out)
    kept = re.search(r"kept in (.*)\.$", str(raised.value))[1]
    assert halka.load(kept, mlp())(torch.randn(1, 64)).shape == (1, 16)
    assert contents(out) == {Path("report.json"): b""}


def test_a_full_output_folder_is_named_and_the_result_kept(tmp_path, monkeypatch):
    def copy(source, target):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("halka.pipeline.output.shutil.copyfile", copy)
    with pytest.raises(DiskFullError, match=f"{re.escape(str(tmp_path / 'out'))} is full.*kept in"):
        compress(out=tmp_path / "out")


def test_any_failure_on_a_full_disk_is_called_so(tmp_path, monkeypatch):
    with pytest.raises(HalkaError, match="cannot open"), writing_in(tmp_path):
        raise HalkaError("The runtime cannot open the file.")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("halka.scratch._is_full", tmp_path.__eq__)
    with pytest.raises(DiskFullError, match=r"is full.*TMPDIR"), writing_in(tmp_path):
        raise HalkaError("The runtime cannot open the file.")


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
def test_the_next_run_clears_what_a_killed_one_left_and_spares_a_living_ones(tmp_path, monkeypatch):
    script = (
        "import os, sys, pathlib; from halka.scratch import Scratch; from halka.files import claimed\n"
        "with claimed(out := pathlib.Path(sys.argv[1])):\n"
        "    held = Scratch(), Scratch(out)\n"
        "    os.kill(os.getpid(), 9)"
    )
    out, environment = tmp_path / "out", os.environ | {"TMPDIR": str(tmp_path)}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    living = Scratch()
    assert subprocess.run([sys.executable, "-c", script, out], env=environment).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("halka-*"))) == 2 and list(out.iterdir())
    monkeypatch.setattr("halka.scratch._swept", set())  # as in a new process
    result().save(out)
    Scratch().remove()
    assert list(tmp_path.glob("halka-*")) == [living.path.parent]
    assert sorted(entry.name for entry in out.iterdir()) == result().report.files
