"""figures/ and the results page, against the scores that are stored with them."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mechuq

ROOT = Path(__file__).parents[2]
FIGURES = ROOT / "figures"


@pytest.fixture(scope="module")
def metrics():
    return pd.read_parquet(FIGURES / "numbers/metrics.parquet")


def test_they_are_of_the_checked_in_study(metrics):
    entries = mechuq.read_study(ROOT / "studies/replication.toml").entries
    assert metrics.groupby("run")["n"].max().to_dict() == {entry.name: entry.options["limit"] for entry in entries}


def test_scikit_learn_gets_every_auroc_from_the_stored_scores(metrics):
    for row in metrics.itertuples():
        scores = pd.read_parquet(FIGURES / f"numbers/{row.run}-scores.parquet").dropna(subset=row.method)
        # Scores are stored in float32, which makes a few more ties.
        assert roc_auc_score(~scores["correct"], scores[row.method]) == pytest.approx(row.auroc, abs=1e-3), row


def test_every_ece_lies_in_its_interval(metrics):
    assert metrics["ece"].between(metrics["ece_low"], metrics["ece_high"]).all()


def test_the_tables_are_those_of_the_numbers(tmp_path):
    shutil.copytree(FIGURES / "numbers", tmp_path / "numbers")
    mechuq.redraw(tmp_path, formats=[])
    drawn, kept = (
        {path.name: path.read_text() for path in place.glob("tables/*.csv")} for place in (tmp_path, FIGURES)
    )
    assert drawn == kept


def test_the_results_page_has_the_aurocs_of_the_main_sets(metrics):
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("**", "")
    for row in metrics[metrics["run"].isin(["squad", "halueval", "triviaqa", "hotpotqa"])].itertuples():
        cell = f"{row.auroc:.2f} ({row.auroc_low:.2f} to {row.auroc_high:.2f})"
        assert any(line.startswith(f"| `{row.method}`") and cell in line for line in page.splitlines()), row
