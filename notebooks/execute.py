"""Run notebooks in a scratch folder and store their outputs, with figures as PNG, which GitHub shows."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"
# Figures have their printed size, which is small on a screen.
ENLARGED = "--IPKernelApp.exec_lines=import plotly.io; plotly.io.renderers['png'].scale = 1.5"


def is_worth_keeping(output):
    """Progress bars and controls live only as long as their kernel."""
    return output.get("name") != "stderr" and WIDGET not in output.get("data", {})


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as scratch:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True, extra_arguments=[ENLARGED])
        client.execute(cwd=scratch, env=os.environ | {"PLOTLY_RENDERER": "png"})
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_worth_keeping, cell.outputs))
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        print(path, flush=True)
        execute(path)
