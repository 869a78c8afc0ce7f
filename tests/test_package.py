import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

import mechuq

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_the_demo_away_from_the_checkout(folder_of, tmp_path):
    """On a tiny model. `make drills` installs it with its dependencies, and runs the real one."""
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    assert (site / "mechuq" / "py.typed").is_file() and len(list(site.iterdir())) == 2
    program = "import sys, mechuq.cli.demo as d; print(d.__file__); d.demo(d.Path('out'), sys.argv[1], 3)"
    environment = os.environ | {"PYTHONPATH": str(site), "BROWSER_PATH": str(tmp_path / "no-browser")}
    command = [sys.executable, "-c", program, folder_of("llama")]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout
    assert output.startswith(str(site))
    assert "<h3>Restoration curves" in (tmp_path / "out/report/index.html").read_text(encoding="utf-8")


def test_the_version_is_that_of_the_project():
    assert mechuq.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_tab_completion_shows_the_public_names_and_each_exists():
    assert "trace" in dir(mechuq) and not [name for name in dir(mechuq) if name.startswith("_")]
    assert all(getattr(mechuq, name) for name in dir(mechuq))
