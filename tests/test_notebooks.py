"""The notebooks run, and so does a search in a real Jupyter kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# Each replaces its notebook's cell tagged "parameters".
SMALL = {
    "1-dg-step-by-step": "ELEMENTS = 200; LIMITS = {'budget': 4}",
    "2-your-own-kernel": "SIZES = {'m': 2, 'n': 8}; LIMITS = {'budget': 1}",
    "3-search-strategies": "SIZE = 8; SEEDS = 1; AXES = dict(rows=[1, 2], vectors=[1], width=[4], columns_first=[1])",
    "4-gemm-across-sizes": "SHAPES = [(4, 2), (2, 4)]; DEPTH = 4; LIMITS = {'budget': 1}",
    "6-time-tiles": "SIZES = {'steps': 3, 'n': 50}; LIMITS = {'budget': 1}",
}
# A search starts a build worker for each core, and a start costs as much as a candidate.
ONE_BUILDER = "import os; os.sched_getaffinity = lambda process: {0}"


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path, as_default):
    for name in ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("MPLBACKEND", raising=False)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


def check_outputs(notebook):
    assert [output for output in outputs(notebook) if output.get("name") == "stderr" or "ename" in output] == []
    for cell in notebook.cells:
        if cell.cell_type == "code" and cell.source.splitlines()[-1].startswith("np.allclose"):
            assert cell.outputs[-1].data["text/plain"] == "True"


@each_notebook
@pytest.mark.timeout(600)
def test_a_notebook_runs_with_a_small_budget(path, tmp_path):
    notebook, folder = nbformat.read(path, 4), tmp_path / "work"
    committed = pictures(notebook)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source = f"{ONE_BUILDER}\n{SMALL[path.stem]}"
    folder.mkdir()
    NotebookClient(notebook, startup_timeout=200, resources={"metadata": {"path": folder}}).execute()
    check_outputs(notebook)
    assert pictures(notebook) == committed
    assert list(folder.iterdir()) == []


@each_notebook
def test_a_notebook_is_committed_with_its_outputs(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    check_outputs(notebook)
    assert not re.search(
        r"/(home|tmp|root|Users)/", str([o.get("text") or o.data.get("text/html") for o in outputs(notebook)])
    )
    assert path.stat().st_size < 500_000


INTERRUPTED_CELL = """
import time, loopy as lp, numpy as np, loopwright as lw

knl = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 2 * x[i]", lang_version=(2018, 2))
FACTOR = 4

def from_a_cell(knl, wg):
    time.sleep(1000 * (wg != 8))
    return lp.split_iname(knl, "i", FACTOR * wg, outer_tag="g.0")

x = np.arange(100, dtype=np.float32)
space = lw.Space(wg=[8, 16])
result = lw.tune(knl, from_a_cell, space, inputs={"x": x}, strategy="exhaustive", timeout=1000, store=False)
print(result.interrupted, [trial.status for trial in result.trials], result.best(x=x)["y"][-1])
"""


def test_a_search_shows_its_progress_and_an_interrupt_keeps_the_result():
    manager, client = start_new_kernel(startup_timeout=200)
    bars, printed = [], []

    def heard(message):
        content = message["content"]
        printed.append(content.get("text", ""))
        if message["msg_type"] == "update_display_data":
            bars.append(content["data"]["text/plain"])
            if "1 of 2 tried" in bars[-1]:
                manager.interrupt_kernel()

    try:
        reply = client.execute_interactive(INTERRUPTED_CELL, timeout=250, output_hook=heard)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "".join(printed) == "True ['ok'] 198.0\n"
    assert re.fullmatch(r"\d+ s, 1 of 2 tried, best [\d.]+ .?s: (untransformed|from_a_cell\(wg=8\))", bars[-2])
    assert bars[-1] == ""
