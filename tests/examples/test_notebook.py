"""examples/notebook.ipynb, in a real kernel."""

import html
from pathlib import Path

import nbclient
import nbformat
import tiny_hub

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


def test_the_notebook_shows_progress_and_results(tmp_path):
    folder = tiny_hub.bert(tmp_path / "<bert>", num_hidden_layers=1)
    notebook = nbformat.read(NOTEBOOK, 4)
    given, *cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    given.source += f"\nname = {str(folder)!r}"
    drawn = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *place):
            if message["msg_type"] == "update_display_data":
                drawn.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, *place)

    Client(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    page, scores, layers = (
        cell.outputs[-1].data for cell in cells if cell.outputs and "execution_count" in cell.outputs[-1]
    )
    assert any("Exporting" in bars for bars in drawn) and drawn[-1] == ""
    assert "&lt;bert&gt;" in html.unescape(page["text/html"]) and "<bert>" not in html.unescape(
        page["text/html"]
    )
    assert "Same top answer" in scores["text/plain"] and "int8" in layers["text/plain"]
    assert (tmp_path / "out" / "sentiment" / "model.onnx").is_file()
