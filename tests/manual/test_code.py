"""Every block of code in the README, the manual and the notebooks runs."""

from pathlib import Path

import pandas as pd
import plotly.io
import pytest
import torch
import typer
from IPython.core.interactiveshell import InteractiveShell

from mechuq import cli
from tests.manual.pages import NOTEBOOKS, PAGES, REPOSITORY, blocks, code_cells

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run_line(line, command):
    program, name, *arguments = line.split()
    if program == "make":
        assert f"\n{name}:" in (REPOSITORY / "Makefile").read_text()
    elif program != "mechuq":
        assert program == "pip"
    elif name in ("demo", "redraw") or "--slurm" in arguments or "studies/" in line:  # each has tests of its own
        typer.main.get_command(cli.app).commands[name].make_context(name, arguments)
    else:
        assert command(" ".join([name, *arguments, *["--formats", "none"] * (name == "study")]))[0] == 0
    if name == "sample":  # the reader's part
        sample = pd.read_csv(arguments[-1])
        sample.assign(correct=sample.index % 2).to_csv(arguments[-1], index=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(command, reader, page):
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "toml":
            Path(code.split()[1]).write_text(code)  # its first line is a comment with its name
        else:
            assert language == "sh"
            for line in code.replace("\\\n", "").splitlines():
                run_line(line.partition("#")[0], command)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(reader, path, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr(plotly.io.renderers, "default", "json")
    shell, errors = InteractiveShell.instance(), []
    monkeypatch.setattr(shell, "showtraceback", lambda *details, **more: errors.append(shell.get_exception_only()))
    try:
        with torch.enable_grad():  # a notebook may turn it off
            for cell in code_cells(path):
                shell.run_cell(cell.source).raise_error()
    finally:
        shell.restore_sys_module_state()
        InteractiveShell.clear_instance()
    assert not errors  # a widget's callback shows its error, and does not raise it


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_pictures_that_github_shows(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
