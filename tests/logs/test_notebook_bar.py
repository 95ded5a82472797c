"""The progress bar in a real Jupyter kernel."""

import pytest

# A kernel starts in a second. Importing torch in it would take several more.
CELL = """
from treadle._logging import notebook, terminal
notebook._REFRESH_SECONDS = 0
screen = terminal.Terminal()
screen.progress("step 1/4", 0.25, ["loss 2"])
screen.line("a row")
screen.progress("step 3/4", 0.75, ["<b>loss 1"])
"""


@pytest.mark.slow
def test_a_notebook_has_one_bar_which_is_updated_in_place_and_then_emptied(monkeypatch, tmp_path):
    nbclient = pytest.importorskip("nbclient")
    pytest.importorskip("ipykernel")
    from nbformat import v4

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = v4.new_notebook(cells=[v4.new_code_cell(CELL), v4.new_code_cell(f"{CELL}screen.close()")])
    nbclient.execute(notebook, kernel_name="python3")
    (bar, row), (closed_bar, _) = (cell.outputs for cell in notebook.cells)
    assert bar.data["text/plain"] == "step 3/4  <b>loss 1"
    assert '<progress value="0.7500"' in bar.data["text/html"]
    assert "&lt;b&gt;loss 1" in bar.data["text/html"]
    assert (row.text, closed_bar.data["text/html"]) == ("a row\n", "")
