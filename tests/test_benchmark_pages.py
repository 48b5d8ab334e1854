import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_pages_and_pictures_show_the_stored_results(script, tmp_path):
    for page, rewritten in script("write_pages").PAGES.items():
        text = page.read_text(encoding="utf-8")
        assert rewritten(text) == text, f"{page.name} is stale: run `make benchmark-pages`."
    script("pages").headline.draw(tmp_path / "drawn.svg")
    drawn, kept = (
        re.findall(r">([^<]+)</text>", file.read_text(encoding="utf-8"))
        for file in (tmp_path / "drawn.svg", ROOT / "docs" / "results.svg")
    )
    assert drawn == kept and any("×" in text for text in kept)


def test_every_stored_result_is_shown_and_can_be_rerun(script):
    files = set((ROOT / "benchmarks" / "results").glob("*.json"))
    assert files == {benchmark.results for benchmark in script("pages").BENCHMARKS}
    stored = {f"{file.stem}/{case}" for file in files for case in script("records").read(file)}
    assert stored <= script("rows").ROWS.keys()


def test_a_row_without_its_data_says_at_once_where_that_comes_from(tmp_path):
    command = [sys.executable, "-X", "importtime", "run.py", "search/distil*", "--data", tmp_path]
    done = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert done.returncode == 1 and "Socher" in done.stderr and "ILSVRC" not in done.stderr
    loaded = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "pages" in loaded and not {"torch", "onnxruntime", "nncf", "openvino"} & loaded


def test_a_result_names_the_last_commit_that_changed_the_source(script, tmp_path, monkeypatch):
    def commit(name):
        (tmp_path / name).write_text("")
        for arguments in (["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", name]):
            subprocess.run(["git", *arguments], cwd=tmp_path, check=True)
        return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=tmp_path, text=True)[:7]

    monkeypatch.setattr(records := script("records"), "ROOT", tmp_path)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    source, _ = commit("pyproject.toml"), commit("README.md")
    assert records.source_commit() == source
    (tmp_path / "constraints.txt").write_text("")
    assert records.source_commit() == f"{source}-dirty"


def test_a_missing_marker_is_refused_and_takes_no_prose_with_it(script):
    pages = script("pages")
    for marker in (pages.START.format("search"), pages.END):
        with pytest.raises(SystemExit, match="results: search"):
            pages.with_results(PAGE.replace(marker, "", 1))
