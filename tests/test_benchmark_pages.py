import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


@pytest.fixture
def pages(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("pages")


def test_the_pages_show_the_stored_results(pages):
    for path, text in pages.current_pages(DOCS).items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run `make benchmark-pages`."


def test_no_page_or_result_is_left_out(pages):
    marked = {page for page in DOCS.glob("*.md") if pages.END in page.read_text(encoding="utf-8")}
    assert marked == set(pages.current_pages(DOCS))
    shown = {pages.language.PERPLEXITY, *(benchmark.results for benchmark in pages.BENCHMARKS)}
    assert set((ROOT / "benchmarks" / "results").glob("*.json")) <= shown


def test_the_pages_need_no_runtime_or_peer():
    script = "import sys, write_pages as w; w.current_pages(w.DOCS); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "benchmarks", text=True)
    heavy = {"torch", "onnxruntime", "nncf", "openvino", "brevitas", "torch_pruning"}
    assert "pages" in loaded.split() and not heavy & set(loaded.split())


def test_a_loss_is_bold_and_a_tie_is_not(pages):
    times, points = pages.markdown.times, pages.markdown.points
    assert [times(x) for x in (2.444, 0.999, 0.89, 0.00078)] == ["2.44×", "1.00×", "**0.89×**", "**0.0008×**"]
    assert [points(x) for x in (0.77, -0.001, -1.27)] == ["+0.77", "+0.00", "**-1.27**"]


def test_a_page_without_markers_is_refused(pages, tmp_path):
    (tmp_path / pages.BENCHMARKS[0].page).write_text("# Prose alone\n")
    with pytest.raises(SystemExit, match=re.escape(pages.START)):
        pages.current_pages(tmp_path)
