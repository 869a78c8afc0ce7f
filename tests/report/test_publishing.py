import json
import shutil

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mechuq
from mechuq import MechuqError, plots
from mechuq.report.contents import FIGURES
from tests.browser import needs_browser
from tests.synthetic import make_run

METHODS = ["dud", "flue_mean", "mc_dropout", "perplexity"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    names = ["first", "[second](x)"]
    return [make_run(tmp_path_factory.mktemp("run"), METHODS, 40, dataset=name, seed=len(name)) for name in names]


@pytest.fixture(scope="module")
def published(runs, tmp_path_factory):
    mechuq.publish(runs, folder := tmp_path_factory.mktemp("figures"), formats=[])
    return folder


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published, tmp_path / "figures")


def items(folder):
    return json.loads((folder / "numbers/contents.json").read_bytes())["items"]


def keep_only(folder, name, /, **changes):
    kept = [item | changes for item in items(folder) if item["name"] == name]
    (folder / "numbers/contents.json").write_text(json.dumps({"format_version": 1, "items": kept}))


def test_it_has_every_table_of_the_report_and_every_kind_of_figure(runs, published, tmp_path):
    report = mechuq.write_report(runs, tmp_path, []).parent
    tables = [path for path in report.glob("tables/*.csv") if not path.stem.endswith("examples")]
    assert len(tables) > 10
    assert all(path.read_bytes() == (published / "tables" / path.name).read_bytes() for path in tables)
    assert {item["figure"] for item in items(published)} == {*FIGURES, None}


def test_stored_numbers_draw_what_the_run_does(runs, published):
    drawn = {"dud-restoration": plots.restoration_curves, "dud-quadrants": plots.quadrants}
    drawn |= {"flue-cosine": plots.cosine_map, "rejection": plots.rejection_curves, "cost": plots.cost_against_auroc}
    for name, plot in drawn.items():
        [item] = [item for item in items(published) if item["name"] == f"first-{name}" and item["figure"]]
        again = FIGURES[item["figure"]](pd.read_parquet(published / "numbers" / item["numbers"]))
        assert again.to_json() == plot(runs[0]).to_json()


def test_the_scores_give_the_metrics(published):
    scores = pd.read_parquet(published / "numbers/first-scores.parquet")
    metrics = pd.read_csv(published / "tables/metrics.csv").query("run == 'first'")
    assert metrics["auroc"].tolist() == pytest.approx(
        [roc_auc_score(~scores["correct"], scores[name]) for name in METHODS]
    )


def test_no_text_of_the_data_is_in_it(published):
    texts = [pd.read_parquet(path).to_csv() for path in published.glob("numbers/*.parquet")]
    texts += [path.read_text(encoding="utf-8") for path in published.glob("tables/*")]
    assert not [
        text for text in texts for words in (" question ", "<img", "<b>one", " answer", "first0") if words in text
    ]
    assert "](x)" not in (published / "README.md").read_text(encoding="utf-8")


@needs_browser
@pytest.mark.parametrize(("name", "words"), [("first-dud-quadrants", b"Error rate"), ("first-flue-cosine", b"Cosine")])
def test_drawing_again_gives_the_same_bytes_and_leaves_other_files(folder, name, words):
    keep_only(folder, name)
    (folder / "mine.svg").write_text("mine")
    drawings = []
    for _ in range(2):
        mechuq.redraw(folder)
        drawings.append((folder / f"{name}.svg").read_bytes())
    assert drawings[0] == drawings[1] and words in drawings[0] and (folder / "mine.svg").read_text() == "mine"


def test_without_a_browser_nothing_is_lost(folder, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(folder / "no-browser"))
    keep_only(folder, "auroc")
    with pytest.raises(MechuqError, match="install Chrome"):
        mechuq.redraw(folder)
    assert (folder / "tables/metrics.csv").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"name": "../auroc"}, "outside"), ({"figure": "pie"}, "kind of figure"), ({"numbers": "lost.parquet"}, "lost")],
)
def test_damaged_contents_are_refused(folder, changes, message):
    keep_only(folder, "auroc", **changes)
    with pytest.raises(MechuqError, match=message):
        mechuq.redraw(folder, [])


def test_a_readme_of_the_users_is_not_replaced(runs, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(MechuqError, match="not written by mechuq"):
        mechuq.publish(runs, tmp_path, [])
