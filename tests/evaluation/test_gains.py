"""Learning curves, leads, what features add to the likelihoods, and the noise trial."""

import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import mechuq
from mechuq import MechuqError, evaluation
from mechuq.evaluation.heldout import Task, fold_numbers
from tests.evaluation.trials import with_noise_trial
from tests.synthetic import make_run

METHODS = ["dud_gradient", "fused", "flue_mean", "sequence_probability", "semantic_entropy"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The likelihoods know something of the label, and two features of `dud_gradient` know more."""
    run = make_run(tmp_path_factory.mktemp("run"), METHODS, 200, signal=1.5, limits={"semantic_entropy": 100})
    rows = [
        row | {"log_probs": np.subtract(row["log_probs"], 0.3 * ("wrong" in row["tokens"]))}
        for row in run.folder.answers().values()
    ]
    shutil.rmtree(run.path / "answers")
    run.folder.add_answers(rows)
    with run.folder.editing() as manifest:
        manifest["methods"]["dud_gradient"]["probe"] = "fused"
    return with_noise_trial(run, {"noise_10": 10, "noise_1": 1})


def test_a_learning_curve_trains_on_so_many_labels_of_the_training_folds(run, monkeypatch):
    whole, seen, fit = mechuq.evaluate(run, ["dud_gradient", "sequence_probability"], 2)["auroc"], [], Task.fit
    monkeypatch.setattr(Task, "fit", lambda task, rows: seen.append(rows) or fit(task, rows))
    curve = evaluation.learning_curves(run, ["dud_gradient"], resamples=50)
    assert curve["labels"].tolist() == [25, 50, 100, 160, 0]
    assert [rows.sum() for rows in seen] == [25] * 5 + [50] * 5 + [100] * 5
    assert not any(rows[fold_numbers(run) == index % 5].any() for index, rows in enumerate(seen))
    wrong = ~run.table["correct"]
    assert all(abs(wrong[rows].mean() - wrong.mean()) < 0.05 for rows in seen)
    assert curve["auroc"][0] < curve["auroc"][3] == whole[0] and curve["auroc"][4] == whole[1]
    np.testing.assert_allclose(curve["difference"], curve["auroc"] - whole[1])


@pytest.mark.parametrize(
    ("options", "message"), [({"methods": ["flue_mean"]}, "has no probe"), ({"sizes": [0.5]}, "whole numbers")]
)
def test_a_learning_curve_refuses_what_it_cannot_draw(run, options, message):
    with pytest.raises(MechuqError, match=message):
        evaluation.learning_curves(run, **options)


def test_a_lead_is_paired_on_the_answers_that_both_methods_have(run):
    table = evaluation.leads(run, resamples=50).set_index("other")
    assert set(table.index) == set(run.methods) - {"fused"} and table["difference"].is_monotonic_increasing
    wrong, ours, theirs = ~run.table["correct"], evaluation.held_out(run, "fused").score, run.table["semantic_entropy"]
    row = table.loc["semantic_entropy"]
    assert (row["n"], row["subset"]) == (100, True) and row["low"] < row["difference"] < row["high"]
    expected = roc_auc_score(wrong[:100], ours[:100]) - roc_auc_score(wrong[:100], theirs[:100])
    assert row["difference"] == pytest.approx(expected)


def test_only_features_that_know_the_label_add_to_the_likelihoods(run):
    table = evaluation.added_value(run, ["dud_gradient", "noise_1"], resamples=100).set_index("method")
    assert table.loc["dud_gradient", "low"] > 0 > table.loc["noise_1", "low"]
    alone = mechuq.evaluate(run.with_fused([], "alone"), ["alone"], 2)["auroc"].item()
    assert table["likelihoods"].tolist() == pytest.approx([alone] * 2)
    with pytest.raises(MechuqError, match="named sequence_probability"):
        evaluation.added_value(run, ["sequence_probability"])


def test_the_noise_trial_finds_what_the_division_hides(run, tmp_path):
    table = evaluation.noise_trial(run, resamples=50).set_index(["noise_ratio", "features"])
    telling = [(10, "not divided"), (10, "total effect alone")]
    assert table.index[table["auroc"] > 0.95].tolist() == telling and table["auroc"].drop(telling).max() < 0.65
    assert table["low"][10, "not divided"] > 0
    with pytest.raises(MechuqError, match="two or more levels"):
        evaluation.noise_trial(make_run(tmp_path, ["dud", "dud_answer"], 10))
