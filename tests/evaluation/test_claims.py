from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import mechuq
from mechuq import evaluation
from mechuq.evaluation.paper_claims import Claim, Measured
from tests.standins import quick_statistics
from tests.synthetic import make_run

METHODS = ["flue", "flue_mean", "dud", "perplexity", "token_entropy", "semantic_entropy"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    names = ["one", "other"]
    runs = [make_run(tmp_path_factory.mktemp("run"), METHODS, 100, dataset=name, seed=len(name)) for name in names]
    for run in runs:  # a regression is quicker to train than the paper's network
        run.methods["dud"] = replace(run.methods["dud"], probe="fused")
    return runs


@pytest.fixture(scope="module")
def of_one(runs):
    with pytest.MonkeyPatch.context() as patches:
        quick_statistics(patches, most_resamples=100)
        return evaluation.claims(runs[0], transfer=runs).set_index("claim")


@pytest.mark.parametrize(
    ("low", "high", "above", "below"),
    [
        (0.6, 0.9, "holds", "does not hold"),
        (0.1, 0.4, "does not hold", "holds"),
        (0.4, 0.9, "can't tell", "can't tell"),
        (0.5, 0.9, "can't tell", "can't tell"),
        (np.nan, np.nan, "can't tell", "can't tell"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, above, below):
    measured = Measured("", 1, (low + high) / 2, low, high)
    assert [Claim("", print, 0.5, side).verdict(measured) for side in (False, True)] == [above, below]


def test_each_claim_measures_what_it_says(runs, of_one):
    run, wrong = runs[0], ~runs[0].table["correct"]
    area = {name: roc_auc_score(wrong, evaluation.held_out(run, name).score) for name in METHODS}
    alone, rates = evaluation.ablations(run, resamples=10)["auroc"][1:3], evaluation.quadrant_summary(run)["error_rate"]
    carried = evaluation.transfer(runs, ["dud"]).set_index(["train", "test"])["auroc"]["other", "one"]
    expected = {
        "DUD beats perplexity": area["dud"] - area["perplexity"],
        "DUD beats every likelihood score": area["dud"] - max(area["perplexity"], area["token_entropy"]),
        "DUD beats sampling": area["dud"] - area["semantic_entropy"],
        "Restoration scores are mostly negative": (run.features("dud") < 0).mean(),
        "Both modules together beat either": area["dud"] - alone.max(),
        "Errors rise from Q1 to Q4": rates[3] - rates[0],
        "Transfer loses under 5%": 1 - carried / area["dud"],
        "FLUE matches semantic entropy": area["flue"] - area["semantic_entropy"],
        "FLUE takes a fifth of its time": 1 / 6,
        "The transition model beats a mean": area["flue"] - area["flue_mean"],
    }
    assert of_one["value"].to_dict() == pytest.approx(expected)
    assert (of_one["low"] <= of_one["value"]).all() and (of_one["value"] <= of_one["high"]).all()
    assert of_one["verdict"]["FLUE takes a fifth of its time"] == "holds"


def test_a_rival_that_knows_the_labels_refutes_dud(tmp_path, monkeypatch):
    quick_statistics(monkeypatch, most_resamples=100)
    run = make_run(tmp_path, ["dud"], signal=0)
    run = mechuq.add_scores(run, "oracle", (~run.table.set_index("id")["correct"]).astype(float))
    run.methods["oracle"] = replace(run.methods["oracle"], kind="perplexity")
    assert evaluation.claims(run).set_index("claim")["verdict"]["DUD beats perplexity"] == "does not hold"


def test_a_proxys_run_tests_only_the_claim_about_proxies(tmp_path):
    run = make_run(tmp_path, ["flue", "flue_mean"])
    run.answers["response"] = run.answers["answer"]
    [row] = evaluation.claims(run).itertuples()
    assert (row.claim, row.verdict, row.value) == ("A proxy model works", "holds", mechuq.evaluate(run)["auroc"][0])


def test_four_groups_decide_no_claim(tmp_path):
    [claim] = evaluation.claims(make_run(tmp_path, ["flue", "semantic_entropy"], 8)).itertuples()
    assert (claim.claim, claim.value, claim.verdict) == ("FLUE takes a fifth of its time", 0.5, "can't tell")
