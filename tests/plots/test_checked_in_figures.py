"""figures/ and the results page, against the scores that are stored with them."""

from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mechuq
from mechuq.drawing.look import Look
from mechuq.plots import stored
from mechuq.plots.contents import summary_items
from tests.browser import needs_browser
from tests.plots.texts import faults

ROOT = Path(__file__).parents[2]
FIGURES = ROOT / "figures"


@pytest.fixture(scope="module")
def metrics():
    return pd.read_parquet(FIGURES / "numbers/metrics.parquet")


def test_they_are_few_and_of_the_checked_in_study():
    assert sum(path.is_file() for path in FIGURES.rglob("*")) <= 60
    study, (numbers, style) = mechuq.read_study(ROOT / "studies/replication.toml"), stored.read(FIGURES)
    about = numbers.table("runs").set_index("run")
    assert about["answers"].to_dict().items() <= {entry.name: entry.options["limit"] for entry in study.entries}.items()
    held = numbers.table("metrics").groupby("run")["method"].agg(set)
    for entry in (entry for entry in study.entries if entry.name in held):
        assert held[entry.name] == {name.partition("=")[0] for name in entry.options["methods"]}
    assert (about["note"] == "").all() and style == study.style


def test_scikit_learn_gets_every_auroc_from_the_stored_scores(metrics):
    scores = pd.read_parquet(FIGURES / "numbers/scores.parquet")
    for run, rows in metrics.groupby("run"):
        own = scores[scores["run"] == run]
        wide, wrong = own.pivot(index="id", columns="method", values="score"), ~own.groupby("id")["correct"].first()
        common = wide[rows["method"][~rows["subset"]]].notna().all(axis=1)
        for row in rows.itertuples():
            judged = common & wide[row.method].notna()
            # Scores are stored in float32, which makes a few more ties.
            assert roc_auc_score(wrong[judged], wide[row.method][judged]) == pytest.approx(row.auroc, abs=1e-3), row


def test_every_ece_lies_in_its_interval(metrics):
    assert metrics["ece"].between(metrics["ece_low"], metrics["ece_high"]).all()


def test_the_tables_and_captions_are_those_of_the_numbers(tmp_path):
    mechuq.redraw(FIGURES, formats=[], out=tmp_path)
    drawn, kept = (
        {path.name: path.read_text("utf-8") for path in place.glob("tables/*")} for place in (tmp_path, FIGURES)
    )
    assert drawn == kept
    lines, kept_lines = ((place / "README.md").read_text("utf-8").splitlines() for place in (tmp_path, FIGURES))
    assert set(lines) == {line for line in kept_lines if not line.startswith("![")}


def test_a_figure_of_duds_features_says_how_many_answers_it_traced(metrics):
    captions = {item.name: item.caption for item in summary_items(stored.read(FIGURES)[0], Look()) if item.draw}
    traced = metrics.set_index(["run", "method"])["n"]["triviaqa", "dud"]
    assert f"DUD traced {traced} of them." in captions["restoration"]
    assert "of them" not in captions["auroc"]


def test_a_first_place_that_may_be_chance_is_called_so():
    captions = {item.name: item.caption for item in summary_items(stored.read(FIGURES)[0], Look()) if item.draw}
    assert "On MMLU that is not clearly above chance." in captions["auroc"]


@needs_browser
def test_no_text_of_theirs_is_cut_off_or_overlaps():
    numbers, style = stored.read(FIGURES)
    items = summary_items(numbers, look := Look.of_report(**style))
    assert faults({item.name: item.draw(item.make(), look) for item in items if item.draw}) == {}


def test_the_results_page_has_the_aurocs(metrics):
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("**", "")
    is_control = metrics["run"].str.endswith("-lens") & ~metrics["method"].str.match("flue(_last_two|_tuned)?$|token_")
    for row in metrics[
        ~metrics["run"].isin(["triviaqa-noise", "triviaqa-directions", "mmlu"]) & ~is_control
    ].itertuples():
        cell = f"{row.auroc:.2f} ({row.auroc_low:.2f} to {row.auroc_high:.2f})"
        assert any(line.startswith(f"| `{row.method}`") and cell in line for line in page.splitlines()), row
