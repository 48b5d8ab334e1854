"""examples/notebook.ipynb, in IPython. A kernel of its own would spend most of a minute on imports."""

import html
import json
from pathlib import Path

import pytest
import tiny_hub
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    shell = InteractiveShell.instance()
    shell.kernel = None  # which tells a notebook from a terminal
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_the_notebook_shows_progress_and_results(shell, tmp_path, unmeasured):
    folder = tiny_hub.bert(tmp_path / "<bert>", num_hidden_layers=1)
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    given, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    with capture_output() as shown:
        runs = [shell.run_cell(cell) for cell in (f"{given}\nname = {str(folder)!r}", *code)]
    for run in runs:
        run.raise_error()
    page, scores, layers = (shell.display_formatter.format(run.result)[0] for run in runs[1:])
    bars = [each.data["text/plain"] for each in shown.outputs if each.update]
    assert any("Exporting" in each for each in bars) and bars[-1] == ""
    assert "&lt;bert&gt;" in (framed := html.unescape(page["text/html"])) and "<bert>" not in framed
    assert "Same top answer" in scores["text/plain"] and "int8" in layers["text/plain"]
    assert (tmp_path / "out" / "sentiment" / "model.onnx").is_file()
