import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mechuq
from mechuq import MechuqError, evaluation, plots
from mechuq.drawing.look import Look
from mechuq.evaluation.heldout import Task
from mechuq.plots import gains, stored
from mechuq.plots.contents import run_items, summary_items
from mechuq.plots.numbers import Numbers
from tests.browser import needs_browser
from tests.synthetic import make_run

VERSION_1 = Path(__file__).parents[1] / "stored/version-1/figures"


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published, tmp_path / "figures")


@pytest.fixture
def old_folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "old")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def keep_only(folder, name, /, **changes):
    items = json.loads((folder / "numbers/contents.json").read_bytes())["items"]
    kept = [item | changes for item in items if item["name"] == name]
    (folder / "numbers/contents.json").write_text(json.dumps({"format_version": 1, "items": kept}))
    (folder / "README.md").unlink()  # which tells of the others


def test_runs_published_one_by_one_give_the_same_folder(study, runs, published, tmp_path):
    for run in reversed(runs):
        study.publish([run], tmp_path, [])
    assert contents(tmp_path) == contents(published)
    assert "Transfer loses under 5%" in (tmp_path / "tables/claims.csv").read_text()


def test_without_the_other_folders_a_run_is_replaced_and_the_rest_is_kept(study, runs, published, folder, tmp_path):
    elsewhere = replace(study, out=tmp_path)
    elsewhere.publish([make_run(tmp_path / "second", ["length"], 20)], folder, [], replace=["second"])
    (before, _), (after, _) = stored.read(published), stored.read(folder)
    assert after.table("metrics", ["second"])["method"].tolist() == ["length"]
    assert after.table("leads", ["second"]).empty and after.table("runs")["answers"].tolist() == [60, 20]
    for kind in before.tables.keys() - {"transfer", "transfer-claims"}:
        assert after.table(kind, ["first"]).equals(before.table(kind, ["first"])), kind
    assert set(after.table("transfer")["train"]) == {"first"} and after.table("transfer-claims", ["first"]).empty


def test_without_the_other_folders_the_same_run_keeps_its_transfer(study, runs, published, folder, tmp_path):
    replace(study, out=tmp_path).publish(runs[1:], folder, [])
    assert contents(folder) == contents(published)


def test_a_run_that_the_study_no_longer_names_is_dropped_only_on_request(study, runs, folder):
    shorter = replace(study, entries=[study.entries[0], replace(study.entries[1], name="third")])
    with pytest.raises(MechuqError, match=r"second \(60 answers\), which would be lost"):
        shorter.publish(runs[:1], folder, [])
    shorter.publish(runs[:1], folder, [], replace=["second"])
    numbers, _ = stored.read(folder)
    assert not [kind for kind, table in numbers.tables.items() if table.isin(["second"]).any(axis=None)]
    assert "Transfer loses" not in (folder / "tables/claims.csv").read_text()


def test_no_probe_is_trained_twice(study, runs, tmp_path, monkeypatch):
    fits, fit = [], Task.fit

    def counted(task, rows):
        fits.append((task.features.tobytes(), task.wrong.tobytes(), rows.tobytes()))
        return fit(task, rows)

    monkeypatch.setattr(Task, "fit", counted)
    study.publish([mechuq.open_run(runs[1].path)], tmp_path, [])
    assert len(set(fits)) == len(fits) > 0


def test_the_rest_is_drawn_on_demand_and_has_the_tables_of_the_report(runs, page, folder, command):
    assert len(contents(folder)) + sum(bool(item.draw) for item in summary_items(stored.read(folder)[0], Look())) <= 60
    assert command("redraw figures --all --out all --formats none")[0] == 0
    tables = [path for path in page.parent.glob("tables/first-*.csv") if not path.stem.endswith("examples")]
    assert len(tables) > 10 and not (folder / "tables" / tables[0].name).exists()
    assert all(path.read_bytes() == Path("all/tables", path.name).read_bytes() for path in tables)


def test_stored_numbers_draw_what_the_run_does(runs, published):
    drawn = {"dud-restoration": plots.restoration_curves, "dud-quadrants": plots.quadrants, "leads": plots.leads}
    drawn |= {"flue-cosine": plots.cosine_map, "rejection": plots.rejection_curves, "cost": plots.cost_against_auroc}
    items = {item.name: item for item in run_items(stored.read(published)[0], "first", Look()) if item.draw}
    for name, plot in drawn.items():
        assert items[name].draw(items[name].make()).to_json() == plot(runs[0]).to_json(), name


def test_the_scores_give_the_metrics(published):
    scores = pd.read_parquet(published / "numbers/scores.parquet").set_index(["run", "method"]).sort_index()
    for row in pd.read_csv(published / "tables/metrics.csv").itertuples():
        own = scores.loc[row.run, row.method]
        assert roc_auc_score(~own["correct"], own["score"]) == pytest.approx(row.auroc)


def test_the_claims_are_under_the_runs_label_with_rouge_l_beside_it(runs, published):
    claims = pd.read_csv(published / "tables/claims.csv").query("run == 'first'")
    for label in ("exact_match", "rouge_l:0.5"):
        expected = evaluation.claims(runs[0].relabel(label), transfer=[]).set_index("claim")["value"]
        found = claims[claims["label"] == label].set_index("claim")["value"]
        assert found.drop("Transfer loses under 5%").to_dict() == pytest.approx(expected.to_dict())
    assert claims.groupby("claim")["value"].nunique()["DUD beats perplexity"] == 2


def test_a_run_whose_own_rule_is_rouge_l_is_drawn_as_the_legend_says():
    table = pd.DataFrame(
        [("ours", "match", True, 0.1), ("ours", "rouge_l:0.5", False, 0.2), ("theirs", "rouge_l", True, 0.3)],
        columns=["run", "label", "own_label", "value"],
    ).assign(claim="DUD beats perplexity", low=0.05, high=0.4, needs="over", bound=0.0, verdict="holds")
    points = [trace for trace in gains.draw_claims(table).data if trace.text]
    colours = {x: colour for trace in points for x, colour in zip(trace.x, trace.marker.color, strict=True)}
    assert {x for x, colour in colours.items() if colour == "white"} == {0.2, 0.3} and 0.1 in colours


def test_a_caption_follows_its_numbers(published):
    leads = stored.read(published)[0].table("leads").assign(difference=0.1, low=0.05, high=0.2)
    assert "on both runs, and clearly behind some method on neither run" in gains.say_leads(leads, Look())
    leads.loc[0, ["difference", "low", "high"]] = -0.2, -0.3, -0.1
    found = gains.say_leads(leads, Look())
    assert "behind some method on 1 of the 2 runs" in found and "between −0.200 and 0.100" in found


def test_no_text_of_the_data_is_in_it(published):
    texts = [pd.read_parquet(path).to_csv(header=False) for path in published.glob("numbers/*.parquet")]
    texts += [path.read_text(encoding="utf-8") for path in published.glob("tables/*")]
    assert not [
        text for text in texts for words in (" question ", "<img", "<b>one", " answer", "first0") if words in text
    ]


def test_a_name_stays_text_in_the_readme_and_is_kept_for_redrawing(runs, tmp_path):
    run = make_run(tmp_path / "run", ["length"], 20, dataset="mine")
    mechuq.publish(run, tmp_path / "figures", [], names={"mine": "[Ours](x)"})
    mechuq.redraw(tmp_path / "figures", [], names={"length": "Tokens"})
    readme = (tmp_path / "figures/README.md").read_text(encoding="utf-8")
    assert "Tokens comes first on &#91;Ours&#93;(x)" in readme and "](x)" not in readme


@needs_browser
def test_drawing_again_gives_the_same_bytes_and_leaves_other_files(old_folder):
    keep_only(old_folder, "transfer-1")
    (old_folder / "mine.svg").write_text("mine")
    drawings = []
    for _ in range(2):
        mechuq.redraw(old_folder)
        drawings.append((old_folder / "transfer-1.svg").read_bytes())
    assert drawings[0] == drawings[1] and b"Trained on" in drawings[0]
    assert (old_folder / "mine.svg").read_text() == "mine"


def test_without_a_browser_nothing_is_lost(old_folder, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(old_folder / "no-browser"))
    keep_only(old_folder, "auroc")
    with pytest.raises(MechuqError, match="install Chrome"):
        mechuq.redraw(old_folder)
    assert (old_folder / "tables/metrics.csv").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"name": "../auroc"}, "outside"), ({"figure": "pie"}, "kind of figure"), ({"numbers": "lost.parquet"}, "lost")],
)
def test_damaged_contents_of_version_1_are_refused(old_folder, changes, message):
    keep_only(old_folder, "auroc", **changes)
    with pytest.raises(MechuqError, match=message):
        mechuq.redraw(old_folder, [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"tables": ["../runs"]}, "outside"), ({"tables": ["lost"]}, "lost"), ({"format_version": 3}, "newer mechuq")],
)
def test_damaged_contents_are_refused(folder, changes, message):
    path = folder / "numbers/contents.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(MechuqError, match=message):
        mechuq.redraw(folder, [])


def test_a_run_is_not_added_to_a_folder_of_version_1(study, runs, old_folder):
    with pytest.raises(MechuqError, match="format version 1"):
        study.publish(runs[:1], old_folder, [])
    assert contents(old_folder) == contents(VERSION_1)


def test_a_readme_of_the_users_is_not_replaced(runs, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(MechuqError, match="not written by mechuq"):
        mechuq.publish(runs, tmp_path, [])


def test_another_study_does_not_replace_published_runs_of_the_same_name(study, published, folder, tmp_path):
    other = make_run(tmp_path / "first", mechuq.open_run(study.out / "first").methods, 60, dataset="first")
    with pytest.raises(MechuqError, match=r"first \(60 answers\), which would be lost"):
        replace(study, out=tmp_path).publish([other], folder, [])
    with pytest.raises(MechuqError, match="which would be lost"):
        mechuq.publish(other, folder, [])
    with pytest.raises(MechuqError, match="Unknown published run 'frist'"):
        mechuq.publish(other, folder, [], replace=["frist"])
    assert contents(folder) == contents(published)


def test_a_run_of_an_older_folder_gives_way_only_to_more_of_the_same(tmp_path):
    def made(name, count, methods=("length", "perplexity"), seed=0):
        run = make_run(tmp_path / name, methods, wrong=[index % 2 for index in range(count)])
        run.table["confidence"] = np.random.default_rng(seed).random(count)
        return run

    mechuq.publish(made("whole", 30), folder := tmp_path / "figures", [])
    numbers, style = stored.read(folder)
    stored.write(
        folder, Numbers({**numbers.tables, "runs": numbers.table("runs").drop(columns=["run_id", "weights"])}), style
    )
    for run in (made("trial", 20), made("one method", 30, ["length"])):
        with pytest.raises(MechuqError, match="fewer answers or methods"):
            mechuq.publish(run, folder, [])
    with pytest.raises(MechuqError, match="would be lost"):
        mechuq.publish(made("another prompt", 40, seed=1), folder, [])
    mechuq.publish(made("larger", 40), folder, [])
    assert stored.read(folder)[0].table("runs")["answers"].tolist() == [40]


@pytest.mark.parametrize("name", ["README.md", "tables/metrics.tex"])
def test_an_edited_file_is_not_replaced(study, runs, folder, name):
    (folder / name).write_bytes((folder / name).read_bytes().replace(b"\n", b"\r\n"))
    mechuq.redraw(folder, [])  # git's line ends are no edit
    (folder / name).write_bytes((folder / name).read_bytes() + b"My own words.")
    before = contents(folder)
    for write in (lambda: mechuq.redraw(folder, []), lambda: study.publish(runs, folder, [])):
        with pytest.raises(MechuqError, match=f"{Path(name).name} has been edited"):
            write()
    assert contents(folder) == before
    (folder / name).rename(folder / "mine")
    mechuq.redraw(folder, [])
    assert (folder / "mine").read_bytes() == before[name]


def test_a_paragraph_of_the_users_is_seen_in_a_folder_from_before_digests(old_folder):
    (path := old_folder / "README.md").write_bytes(path.read_bytes() + b"My own words.")
    with pytest.raises(MechuqError, match=r"README\.md has been edited"):
        mechuq.redraw(old_folder, [])


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_copy_of_a_folder_from_before_digests_is_redrawn_and_its_edits_are_kept(old_folder, has_listing):
    listing, edited, readme = (old_folder / name for name in (".mechuq-report.json", "tables/metrics.tex", "README.md"))
    edited.write_bytes(b"My own table.")
    readme.write_bytes(readme.read_bytes().replace(b".**", b", in my words.**").replace(b"\n", b"\r\n"))
    before = contents(old_folder)
    os.utime(listing, (0, 0)) if has_listing else listing.unlink()  # as after `git pull`, or `cp -r figures/*`
    with pytest.warns(UserWarning, match="earlier keeps them"):
        mechuq.redraw(old_folder, [])
    kept = contents(old_folder / "earlier")
    assert kept.items() <= before.items() and {"README.md", "tables/metrics.tex"} <= kept.keys()
    assert "tables/metrics.csv" not in kept and b"toprule" in edited.read_bytes()
    mechuq.redraw(old_folder, [])
    assert contents(old_folder / "earlier") == kept


def test_a_run_is_added_to_a_folder_that_was_copied_without_its_hidden_files(study, runs, published, folder):
    for path in list(folder.rglob(".*")):
        path.unlink()
    study.publish(runs[1:], folder, [])
    assert contents(folder) == contents(published)


def test_output_of_one_kind_does_not_replace_another(runs, page, published, folder):
    for write in (
        lambda: mechuq.write_report(runs, folder, []),
        lambda: mechuq.write_report(runs, folder / "numbers", []),
        lambda: mechuq.redraw(VERSION_1, [], out=folder),
        lambda: mechuq.publish(runs, page.parent, []),
    ):
        with pytest.raises(MechuqError, match="would be lost"):
            write()
    assert contents(folder) == contents(published)
