"""The lowest version of every dependency that pyproject.toml allows, in a new environment. It takes some minutes.

torch stays at the version of constraints.txt, since an older one from PyPI brings gigabytes of CUDA with it.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
# One for each library that the commands below do not reach: the engine's, peft, filelock's fallback, openai, openpyxl.
TESTS = [
    "tests/model/test_model.py::test_logits_equal_hugging_faces_with_and_without_a_past",
    "tests/model/test_adapters.py::test_an_adapter_folder_gives_hugging_faces_logits",
    "tests/runs/test_shards.py::test_without_flock_a_killed_shards_lock_is_taken_over",
    "tests/runs/test_judge.py",
    "tests/data/test_own_files.py::test_a_workbook_gives_what_its_cells_show",
]


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = [*project["dependencies"], *project["optional-dependencies"]["adapters"]]
    floors = dict(re.match(r"([\w-]+)>=([\d.]+)", line).groups() for line in ranges)
    floors["torch"] = re.search(r"^torch==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    return [f"{name}=={version}" for name, version in floors.items()]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowest")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    packages = [*lowest_versions(), "hypothesis", "pytest", "pytest-xdist"]
    subprocess.run([folder / "bin/pip", "install", "--no-compile", *packages, "--editable", ROOT], check=True)
    return folder / "bin"


def test_the_commands_work(programs, model, tmp_path):
    for line in (
        "--help",
        "run --help",
        f"run --model {model} --data demo --out run --limit 40 --max-new-tokens 3 --methods dud,ln_entropy,perplexity",
        "sample run --out sample.csv",
    ):
        subprocess.run([programs / "mechuq", *line.split()], cwd=tmp_path, check=True)
    sample = pd.read_csv(tmp_path / "sample.csv")
    sample.assign(correct=sample.index % 2).to_csv(
        tmp_path / "sample.csv", index=False
    )  # a random model is never right
    for line in (
        "label run mine --file sample.csv --column correct",
        "report run --out report --label mine --formats none",
        "fit run --out detector --label mine",
        "score detector --data sample.csv --out scores.csv",
    ):
        subprocess.run([programs / "mechuq", *line.split()], cwd=tmp_path, check=True)
    assert pd.read_csv(tmp_path / "report/metrics.csv")["auroc"].notna().all()
    assert pd.read_csv(tmp_path / "scores.csv")["risk"].notna().sum() == 40


def test_the_other_libraries_work(programs):
    subprocess.run([programs / "pytest", "-q", *TESTS], cwd=ROOT, check=True)
