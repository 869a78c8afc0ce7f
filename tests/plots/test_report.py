import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import mechuq
from mechuq import MechuqError
from mechuq.drawing.look import Look
from mechuq.plots import export
from mechuq.plots.report import cautions, findings
from mechuq.storing import to_csv
from tests.browser import CHROMIUM, needs_browser
from tests.synthetic import MARKUP, make_run

METHODS = ["dud", "flue_mean", "mc_dropout", "perplexity", "length"]
UNLABELLED_CHOICE = {"references": [], "task": "choice", "choices": [MARKUP, "Paris"]}
_TOOLBARS_OVER_FIGURES = """[...document.querySelectorAll('.plot')].filter((plot) => {
  const [own, bar, figure] = [plot, plot.querySelector('.modebar'), plot.querySelector('.main-svg')].map(
    (part) => part.getBoundingClientRect());
  return bar.bottom > figure.top + 1 || bar.top < own.top - 1;
}).length"""


def test_the_report_has_the_metrics_and_every_table(runs, page):
    stored = pd.read_csv(page.parent / "metrics.csv")
    promised = [
        "model",
        "dataset",
        "method",
        "n",
        "auroc",
        "auroc_low",
        "auroc_high",
        "ece",
        "prr",
        "seconds_per_answer",
    ]
    pd.testing.assert_frame_equal(stored[promised], mechuq.evaluate(runs)[promised])
    tables = {path.stem for path in page.parent.glob("tables/*.tex")}
    own = ["metrics", "dud-peaks", "dud-quadrants", "dud-ablations", "flue-correlation", "flue-sweeps", "label-rules"]
    assert tables >= {"auroc-by-run", "ece-by-run", "prr-by-run", "transfer-1", *(f"first-{name}" for name in own)}
    assert "Not shown" not in page.read_text(encoding="utf-8")
    assert "Sequence probability &" in (page.parent / "tables/auroc-by-run.tex").read_text(encoding="utf-8")


@needs_browser
def test_the_page_works_offline_and_keeps_text_as_text(runs, page):
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_context(offline=True).new_page()
        tab.set_default_timeout(180_000)  # a busy machine takes its time over some fifty figures
        tab.set_viewport_size({"width": 1900, "height": 1000})
        errors, requests = [], []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(page.as_uri())
        tab.wait_for_function(
            "[...document.querySelectorAll('.plot')].every(plot => plot.querySelector('.trace, .hm'))"
        )
        assert tab.locator(".plot").count() == page.read_text(encoding="utf-8").count('<div class="plot"') > 40

        examples = tab.locator(".examples").first

        def column(number):
            return examples.locator(f"tbody td:nth-child({number})").all_text_contents()

        assert column(2)[0] == MARKUP and "wrong <b>one" in column(3)
        assert tab.evaluate("window.attacked") is None and tab.locator("img, table b, h2 i").count() == 0
        assert "<i>[second](x)" in tab.locator(".annotation-text").all_text_contents()
        assert examples.locator("td span[style*=background]").count() >= 50

        examples.locator("[name=colour]").select_option("Surprisal")
        surprisal = float(examples.locator("td span").first.get_attribute("title"))
        assert surprisal == pytest.approx(-runs[0].answers["log_probs"][0][0], abs=1e-3)
        assert tab.locator("h2").all_text_contents()[-1] == "The papers' claims"
        assert tab.evaluate(_TOOLBARS_OVER_FIGURES) == 0 and tab.locator(".modebar").count() > 40
        assert tab.locator(".figures").first.bounding_box()["width"] > 0.9 * 1900

        examples.get_by_role("button", name="risk").click()
        rising = [float(risk) for risk in column(7)]
        examples.get_by_role("button", name="risk").click()
        falling = [float(risk) for risk in column(7)]
        assert rising == sorted(rising) and falling == sorted(falling, reverse=True) and falling[0] > rising[-1]
        examples.get_by_role("button", name="Next").click()
        assert examples.locator("output").text_content() == "26 to 50 of 60"
        examples.locator("[name=words]").fill("QUESTION 17")
        assert column(1) == ["q17"]
        examples.locator("[name=words]").fill("")
        examples.locator("[name=kind]").select_option("confident error")
        assert set(column(5)) == {"confident error"}
        assert not errors and [url for url in requests if not url.startswith(("file:", "data:", "blob:"))] == []


@needs_browser
def test_figures_export_in_three_formats_at_the_width_and_with_the_names_asked_for(command, tmp_path, monkeypatch):
    images = export.images  # each takes the browser a while, and one figure is read
    monkeypatch.setattr(export, "images", lambda every: images({key: every[key] for key in every if "/auroc." in key}))
    make_run(tmp_path / "run", ["semantic_entropy", "perplexity", "my_own"], wrong=np.arange(20) < 3)
    with pytest.warns(UserWarning, match="5 folds need"):
        assert command("report run --out report --width 3.5in --font Courier --name perplexity=PPL")[0] == 0
    pdf, png, svg = (path.read_bytes() for path in sorted(tmp_path.glob("report/figures/auroc.[ps]*")))
    assert png.startswith(b"\x89PNG") and float(re.search(rb"MediaBox \[0 0 (\S+)", pdf)[1]) == 3.5 * 72
    assert all(words in svg for words in (b">Semantic entropy<", b">PPL<", b">my_own<", b"font-family: Courier"))


def test_without_a_browser_the_page_is_still_written(tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "no-browser"))
    with pytest.warns(UserWarning, match="install Chrome or Chromium"):
        page = mechuq.write_report(make_run(tmp_path / "run", ["length"]), tmp_path / "report")
    assert "Plotly.newPlot" in page.read_text(encoding="utf-8")
    (mine := page.parent / "figures" / "auroc.png").write_text("mine")
    mechuq.write_report(mechuq.open_run(tmp_path / "run"), page.parent, [])
    assert mine.read_text() == "mine"


@needs_browser
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_without_labels_the_page_opens_on_the_riskiest_answers_with_their_options_as_text(tmp_path):
    run = changed(make_run(tmp_path / "run", ["length", "dud", "flue_mean", "perplexity"], 30), UNLABELLED_CHOICE)
    page = mechuq.write_report(run, tmp_path / "report", [])
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_context(offline=True).new_page()
        tab.set_default_timeout(180_000)
        tab.goto(page.as_uri())
        first_table, text = tab.locator("table").first, tab.locator("body").inner_text()
        riskiest = run.table.nlargest(25, "perplexity")["id"].tolist()
        assert first_table.locator("td:first-child").all_text_contents() == riskiest
        assert first_table.bounding_box()["y"] < 400
        assert "No answer has a label" in text and "Not shown" not in text and "AUROC" not in text

        options = f"A. {MARKUP}\nB. Paris"
        tab.locator("[name=words]").fill("b. paris")
        assert tab.locator(".options").all_text_contents() == [options] * 25 and tab.locator("img").count() == 0
    assert pd.read_csv(page.parent / "tables/made_up-examples.csv")["question"][1] == f"made_up question 1?\n{options}"


def changed(run, change):
    rows = [row | change for row in run.folder.answers().values()]
    shutil.rmtree(run.path / "answers")
    run.folder.add_answers(rows)
    return mechuq.add_label(mechuq.open_run(run.path), "exact_match").reopen(None)


@pytest.mark.parametrize("n_wrong", [0, 2, 20])
def test_too_few_of_one_class_still_gives_the_rest(tmp_path, n_wrong):
    run = make_run(tmp_path / "run", METHODS, wrong=np.arange(20) < n_wrong)
    with pytest.warns(UserWarning, match="5 folds need"):
        text = mechuq.write_report(run, tmp_path / "report", []).read_text(encoding="utf-8")
    assert f"{20 - n_wrong} right and {n_wrong} wrong" in text and "<h3>Restoration curves" in text


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"group": "one document"}, "too few groups for an interval"),
        ({"error": "Out of memory.", "answer": None, "tokens": None, "entropy": None}, "20 of 20 examples could not"),
    ],
)
def test_odd_runs_get_a_page_that_says_what_is_odd(tmp_path, change, sentence):
    run = changed(make_run(tmp_path / "run", METHODS, count=20), change)
    text = mechuq.write_report(run, tmp_path / "report", []).read_text(encoding="utf-8")
    assert sentence in text and "Perplexity (raw score)" in text


def test_probes_are_carried_between_the_runs_that_transfer_names(tmp_path):
    runs = [make_run(tmp_path / name, ["llm_check"], 20, dataset=name, seed=len(name)) for name in ("one", "other")]
    out = mechuq.write_report(
        runs[0], tmp_path / "report", [], transfer=[mechuq.open_run(runs[0].path), runs[1]]
    ).parent
    pd.testing.assert_frame_equal(pd.read_csv(out / "tables/transfer-1.csv"), mechuq.evaluation.transfer(runs))
    assert pd.read_csv(out / "metrics.csv")["run"].nunique() == 1


def test_a_report_replaces_its_own_files_and_no_others(tmp_path):
    first, second = (make_run(tmp_path / name, ["length"], dataset=name) for name in ("a", "b"))
    out = mechuq.write_report(first, tmp_path / "report", []).parent
    (out / "tables" / "mine.csv").write_text("mine")
    mechuq.write_report(second, out, [])
    assert {path.name.partition("-")[0] for path in out.glob("tables/*")} == {"b", "mine.csv"}
    (out / "metrics.csv").write_text("with my notes")
    with pytest.raises(MechuqError, match=r"metrics\.csv has been edited"):
        mechuq.write_report(first, out, [])
    (tmp_path / "index.html").write_text("my site")
    with pytest.raises(MechuqError, match="not written by mechuq"):
        mechuq.write_report(first, tmp_path, [])


def test_the_findings_say_who_leads_and_by_how_sure_a_margin(tmp_path):
    run = make_run(tmp_path, ["perplexity", "length"], count=100)
    run = mechuq.add_scores(run, "twin", run.table.set_index("id")["perplexity"])
    metrics = mechuq.evaluate(run)
    text = " ".join(findings(run, metrics))
    assert "Perplexity leads" in text and "cannot be told from the next best, twin" in text
    assert "It beats the control Answer length" in text and "lacks question_only" in text
    assert "PPL leads" in " ".join(findings(run, metrics, Look.of(names={"perplexity": "PPL"})))
    assert cautions(run, metrics) == ["Only 100 examples are compared, so the intervals are wide."]


def test_the_cautions_name_weak_effects_and_cut_off_answers(tmp_path, monkeypatch):
    run = make_run(tmp_path, ["dud_gradient", "length"], wrong=np.arange(40) < 10)
    metrics, results = mechuq.evaluate(run), run.results
    metrics.loc[1, "auroc_low"] = 0.6
    run.table["truncated"] = np.arange(40) < 8
    monkeypatch.setattr(run, "results", lambda name: results(name).assign(flagged=np.arange(40) < 20))
    text = " ".join(cautions(run, metrics))
    assert all(part in text for part in ("Only 10 answers are wrong", "For 50% of answers", "20% of answers were cut"))
    assert "Length alone predicts" in text


def test_text_stays_text_in_csv_and_latex():
    table = pd.DataFrame({"a_b": ["=1+1", r"[x] \input{y} 5% & <z>"], "n": [-1.5, np.nan]})
    assert to_csv(table).splitlines()[1] == "'=1+1,-1.5"
    assert to_csv(pd.DataFrame({"a": ["Hi\r=1"]})) == 'a\n"Hi\n=1"\n'
    assert export.to_latex(table).splitlines()[2:6:3] == [
        r"a\_b & n \\",
        r"{[}x] \textbackslash{}input\{y\} 5\% \& \textless{}z\textgreater{} & -- \\",
    ]
