"""`mechuq demo`, with the real model, in a new environment away from the checkout. Each takes some minutes."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from mechuq.cli.demo import METHODS

ROOT = Path(__file__).parents[1]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)  # by way of the sdist
    return next(folder.glob("*.whl"))


def git_url(folder):
    """The last commit, without what has changed since."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_the_demo(source, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    install = ["install", "--no-compile", "--constraint", ROOT / "constraints.txt", source(tmp_path)]
    subprocess.run([tmp_path / "env/bin/pip", *install], check=True)
    subprocess.run([tmp_path / "env/bin/mechuq", "demo"], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("env/lib/*/site-packages/mechuq/py.typed"))
    metrics = pd.read_csv(tmp_path / "mechuq-demo/report/metrics.csv")
    assert len(metrics) == len(METHODS) and metrics["auroc"].notna().all()
