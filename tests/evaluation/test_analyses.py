from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import roc_auc_score

from mechuq import MechuqError, evaluate, evaluation
from tests.synthetic import make_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = make_run(tmp_path_factory.mktemp("run"), ["dud", "flue_mean", "mc_dropout"], count=160, signal=3)
    run.methods["dud"] = replace(run.methods["dud"], probe="fused")  # a regression is quick to train
    return run


def test_restoration_curves_are_class_means(run):
    curves = evaluation.restoration_curves(run).query("answers == 'wrong'")
    np.testing.assert_allclose(curves["mean"], run.features("dud")[~run.table["correct"]].mean(0), rtol=1e-5)
    assert curves["module"].tolist() == ["attention"] * 6 + ["mlp"] * 6


@pytest.mark.parametrize("signal", [3, -3])
def test_layer_auroc_finds_the_planted_sites_whatever_their_sign(tmp_path, signal):
    run = make_run(tmp_path, ["dud"], count=160, signal=signal)
    table = evaluation.layer_auroc(run)
    assert table[table["auroc"] > 0.8][["module", "layer"]].to_numpy().tolist() == [["mlp", 4], ["mlp", 5]]
    assert table["auroc"][:10].mean() < 0.55, "choosing the sign on the test fold would give noise about 0.58"
    assert evaluation.peak_layers(run).set_index("module").loc["mlp", "auroc"] == table["auroc"].max()


def test_quadrant_thresholds_come_from_the_right_answers_of_the_training_fold(run):
    table, numbers = evaluation.quadrants(run, layer=5), evaluation.fold_numbers(run)
    sizes = np.abs(run.features("dud")[:, [5, 11]])
    attention, mlp = (sizes > np.percentile(sizes[(numbers != 0) & run.table["correct"]], 75, axis=0))[numbers == 0].T
    assert table["quadrant"][numbers == 0].str[1].astype(int).tolist() == (1 + attention + 2 * mlp).tolist()
    summary = evaluation.quadrant_summary(run, layer=5)
    rates, counts = summary["error_rate"], summary["n"]
    for end in summary["error_rate_low"], summary["error_rate_high"]:  # Wilson's definition
        np.testing.assert_allclose(counts * (rates - end) ** 2, 1.96**2 * end * (1 - end), atol=1e-3)
    assert rates[:2].max() < 0.3 < 0.6 < rates[2:].min()


def test_ablations_lose_the_signal_only_with_its_features(run):
    table = evaluation.ablations(run, resamples=50).set_index("features")
    assert table.index[table["auroc"] < 0.75].tolist() == ["attention only", "without deep layers"]
    assert table.loc["attention only", "high"] < 0


def test_transfer_trains_on_one_run_and_tests_on_another(tmp_path):
    kinds = {"a": 3, "b": 3, "reversed": -3}
    runs = [
        make_run(tmp_path / name, ["llm_check", "length"], signal=s, dataset=name, seed=ord(name[0]))
        for name, s in kinds.items()
    ]
    table = evaluation.transfer(runs).set_index(["train", "test"])["auroc"]
    assert table["a", "b"] > 0.9 > 0.1 > table["a", "reversed"]
    assert table["a", "a"] == evaluate(runs[0], resamples=10)["auroc"][0]
    with pytest.raises(MechuqError, match="two or more runs"):
        evaluation.transfer(runs[:1])


@pytest.mark.parametrize(("column", "dataset"), [("question", "b"), ("context", "b"), ("group", "a")])
def test_transfer_never_trains_on_what_the_test_run_has(tmp_path, column, dataset):
    first, second = (make_run(tmp_path / name, ["llm_check"], dataset=name) for name in "ab")
    second.manifest["data"]["name"] = dataset
    for run in (first, second):
        run.answers.loc[:29, column] = "shared"
    assert evaluation.transfer([first, second])["n_train"].tolist() == [80, 50, 50, 80]


def test_empty_answers_stay_out_of_the_curves_and_quadrants(tmp_path):
    run = make_run(tmp_path, ["dud"], wrong=np.arange(40) < 20)
    run.table["empty"] = np.arange(40) < 4
    assert set(evaluation.restoration_curves(run)["n"]) == {16, 20} and len(evaluation.quadrants(run)) == 36


def test_other_label_rules_relabel_the_same_scores(run):
    table = evaluation.label_rules(run, methods=["flue_mean"]).set_index("label")
    inexact = run.table["answer"] != "right answer"
    assert table.loc["exact_match", "n_wrong"] == inexact.sum() > table.loc["rouge_l:0.5", "n_wrong"]
    assert table.loc["exact_match", "auroc"] == pytest.approx(roc_auc_score(inexact, run.table["flue_mean"]))


def test_token_agreement_equals_scipys(run):
    flue, entropy = np.concatenate(run.arrays("flue_mean", "tokens")), np.concatenate(run.answers["entropy"])
    table = evaluation.token_agreement(run)
    assert table["other"].tolist() == ["length_normalised", "mc_dropout"]
    assert table.loc[0, ["pearson", "spearman"]].tolist() == pytest.approx(
        [pearsonr(flue, entropy)[0], spearmanr(flue, entropy)[0]]
    )


def test_sweeps_score_each_setting(run):
    table = evaluation.sweeps(run).set_index(["parameter", "value"])["auroc"]
    assert table["layers", 1] < 0.65 < 0.95 < table["layers", 2]
    two = [values[:, :2].mean() for values in run.arrays("flue_mean", "by_sample")]
    assert table["samples", 2] == pytest.approx(roc_auc_score(~run.table["correct"], two))


def test_examples_have_kinds_and_a_risk_for_every_token(run):
    table = evaluation.example_table(run)
    errors, truths = (table[table["kind"] == kind] for kind in ("confident error", "hesitant truth"))
    assert set(errors["correct"]) == {False} and set(truths["correct"]) == {True}
    assert errors["confidence"].min() >= table["confidence"][table["correct"]].median()
    unit, risks = evaluation.token_values(run, "dud")
    assert unit == "risk" and [len(risk) for risk in risks] == run.answers["tokens"].map(len).tolist()
    assert roc_auc_score(~table["correct"], [risk.mean() for risk in risks]) > 0.85
