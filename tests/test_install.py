"""What a user is told when an extra is missing, and whether pyproject.toml and the docs agree."""

import importlib.metadata
import platform
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
import tiny_hub

from halka import errors
from halka.tasks import load_task

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
FOR_USERS = EXTRAS.keys() - {"all", "dev", "bench"}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A halka with one package for every system, and one for none."""
    (record := tmp_path / "halka-1.dist-info").mkdir()
    (record / "METADATA").write_text(
        "Name: halka\nVersion: 1\nRequires-Dist: torch>=2\n"
        'Requires-Dist: here>=1.5; extra == "litert"\n'
        'Requires-Dist: elsewhere; sys_platform == "plan9" and extra == "litert"\n'
        'Requires-Dist: openvino; extra == "openvino"\n'
    )
    monkeypatch.syspath_prepend(tmp_path)


def refusal(extra):
    with pytest.raises(errors.HalkaError, match=f"halka's '{extra}' extra") as caught:
        errors.require("no_such_module", extra)
    return str(caught.value)


@pytest.mark.parametrize(
    ("pip", "start"),
    [
        (pytest, ["/my env/python", "-m", "pip", "install"]),
        (None, ["uv", "pip", "install", "--python", "/my env/python"]),
    ],
    ids=["pip", "uv"],
)
def test_the_command_has_this_python_and_this_systems_packages(pip, start, installed, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", pip)  # any module will do, and None hides it
    monkeypatch.setattr(sys, "executable", "/my env/python")
    assert shlex.split(refusal("litert").split("`")[1]) == [*start, "here>=1.5"]


def test_a_halka_that_is_not_installed_points_to_its_clone(monkeypatch):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter([]))
    assert refusal("text").split("`")[1] == 'pip install ".[text]"'


@pytest.mark.parametrize(("glibc", "told"), [("2.34", "needs glibc 2.35"), ("2.35", '"openvino"')])
def test_openvino_on_arm_linux_depends_on_glibc(glibc, told, installed, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    assert told in refusal("openvino")


@pytest.mark.parametrize(("make", "extra"), [("bert", "text"), ("vit", "vision"), ("wav2vec2", "audio")])
def test_without_transformers_the_extra_for_the_kind_of_model_is_named(make, extra, tmp_path, monkeypatch):
    folder = getattr(tiny_hub, make)(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(errors.HalkaError, match=f"halka's '{extra}' extra"):
        load_task(folder)


def test_a_processor_saved_as_one_file_names_its_extra_too(tmp_path, monkeypatch):
    settings = (folder := tiny_hub.wav2vec2(tmp_path)) / "preprocessor_config.json"
    (folder / "processor_config.json").write_text(f'{{"feature_extractor": {settings.read_text()}}}')
    settings.unlink()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(errors.HalkaError, match="halka's 'audio' extra"):
        load_task(folder)


def test_all_has_every_extra():
    assert set(",".join(re.findall(r"\[(.*?)\]", " ".join(EXTRAS["all"]))).split(",")) == FOR_USERS


def test_the_page_has_every_extra():
    page = (ROOT / "docs" / "install.md").read_text("utf-8")
    assert set(re.findall(r"^\| `([\w-]+)` \|", page, re.MULTILINE)) == EXTRAS.keys()
