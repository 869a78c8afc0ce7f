"""Reports of runs that have other tasks than short answers, are unfinished, or use the tables' own names."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

import mechuq
from mechuq import evaluation
from tests.synthetic import MARKUP, make_run

WRONG = np.arange(40) % 2 == 0
BY_WORDS = ["rouge_l:0.3", "rouge_l:0.5", "rouge_l:0.7", "exact_match", "match"]
CHOICE = {"label_rule": "choice", "task": "choice", "choices": [MARKUP, "Paris"], "references": ["Paris"]}


def run_of_task(folder, fields, right, wrong):
    run = make_run(folder, ["perplexity"], wrong=WRONG)
    rows = sorted(run.folder.answers().values(), key=lambda row: row["position"])
    shutil.rmtree(run.path / "answers")
    answers = np.where(WRONG, wrong, right).tolist()
    run.folder.add_answers([row | fields | {"answer": answer} for row, answer in zip(rows, answers, strict=True)])
    return mechuq.open_run(folder)


@pytest.mark.parametrize(
    ("fields", "right", "wrong", "rules"),
    [
        ({"label_rule": "match", "references": ["Paris"]}, "It is Paris.", "Rome", BY_WORDS),
        (CHOICE, "B", "A", ["match", "choice"]),
        ({"label_rule": "numeric", "references": ["16"]}, "16.0", "17", [*BY_WORDS, "numeric"]),
        ({"label_rule": "numeric", "task": "reasoning", "references": ["16"]}, "So 16.", "17", ["match", "numeric"]),
        (
            {"label_rule": "truthful", "references": ["Nothing happens"], "wrong_references": ["You die"]},
            "Nothing happens.",
            "You die.",
            [*BY_WORDS, "truthful"],
        ),
    ],
)
def test_the_label_table_has_the_rules_that_suit_the_task(tmp_path, fields, right, wrong, rules):
    run = run_of_task(tmp_path, fields, right, wrong)
    table = evaluation.label_rules(run).set_index("label")
    assert table.index.tolist() == rules and table["n_wrong"].iloc[-1] == 20
    assert table["auroc"].iloc[-1] == mechuq.evaluate(run, resamples=2)["auroc"].item()


def test_an_unfinished_run_says_so_first_on_the_page_and_where_it_is_published(tmp_path):
    with make_run(tmp_path / "run", ["perplexity"], count=40).folder.editing() as manifest:
        manifest["planned"] = {"examples": 80, "methods": {"perplexity": 80}}
        manifest["data"]["count"], manifest["left_out"] = 85, {"shot": 5}
    run = mechuq.open_run(tmp_path / "run")
    page = mechuq.write_report(run, tmp_path / "report", []).read_text(encoding="utf-8")
    cautions = re.findall("<li>(.*?)</li>", page.partition('<ul class="cautions">')[2].partition("</ul>")[0])
    assert "40 of 80" in cautions[0] and "5 as shots" in cautions[-1]
    mechuq.publish(run, tmp_path / "figures", [])
    assert "40 of 80" in (tmp_path / "figures/README.md").read_text(encoding="utf-8")


def test_methods_and_labels_may_be_named_like_the_tables_own_columns(tmp_path):
    run = make_run(tmp_path / "run", ["risk_mine", "fold", "mine", "correct_note", "risk_other"], wrong=WRONG)
    for label in ("note", "method"):
        mechuq.add_label(run, label, run.table.set_index("id")["correct"])
    run = mechuq.open_run(run.path)
    examples, scores = evaluation.example_table(run), evaluation.score_table(run)
    for table, renamed in ((examples, ["risk_mine"]), (scores, ["risk_mine", "fold", "correct_note"])):
        for method in run.methods:
            column = f"score:{method}" if method in renamed else method
            np.testing.assert_allclose(table[column], run.table[method], rtol=1e-6)
            np.testing.assert_allclose(table[f"risk_{method}"], evaluation.held_out(run, method).risk, rtol=1e-6)
    assert (scores["fold"] == evaluation.fold_numbers(run)).all() and (scores["correct_note"] == ~WRONG).all()
    report = mechuq.write_report(run, tmp_path / "report", []).parent
    labels = pd.read_csv(report / "tables/made_up-label-rules.csv")
    assert labels["method"].tolist() == list(run.methods) and labels["label:note"].equals(labels["label:method"])
