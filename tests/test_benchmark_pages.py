import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")


@pytest.fixture
def pages(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("pages")


def test_the_page_shows_the_stored_results(pages):
    assert pages.with_results(PAGE) == PAGE, "benchmarks.md is stale: run `make benchmark-pages`."


def test_no_result_is_left_out(pages):
    assert PAGE.count(pages.END) == len(pages.BENCHMARKS)
    shown = {pages.language.PERPLEXITY, *(benchmark.results for benchmark in pages.BENCHMARKS)}
    assert set((ROOT / "benchmarks" / "results").glob("*.json")) <= shown


def test_the_page_needs_no_runtime_or_peer():
    script = "import sys, write_pages as w; w.with_results(w.PAGE.read_text('utf-8')); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "benchmarks", text=True)
    heavy = {"torch", "onnxruntime", "nncf", "openvino", "brevitas", "torch_pruning"}
    assert "pages" in loaded.split() and not heavy & set(loaded.split())


def test_a_missing_marker_is_refused_and_takes_no_prose_with_it(pages):
    for marker in (pages.START.format("search.json"), pages.END):
        with pytest.raises(SystemExit, match=r"search\.json"):
            pages.with_results(PAGE.replace(marker, "", 1))
