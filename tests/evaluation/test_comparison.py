from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC
from tqdm import tqdm

import mechuq
from mechuq import MechuqError, evaluation
from mechuq.evaluation import comparison
from tests.synthetic import TRAINED, make_run

PROBED = [name for name in TRAINED if not name.startswith("dud_")]
PARTS = {"fused": ["flue_mean", "dud_gradient", "linear_probe"]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"), ["perplexity", "p_true", "length", "linear_probe"], count=200)


def test_metrics_equal_scikit_learns_on_raw_and_out_of_fold_scores(run):
    table, wrong = mechuq.evaluate(run).set_index("method"), ~run.table["correct"]
    assert table.loc["perplexity", "auroc"] == pytest.approx(roc_auc_score(wrong, run.table["perplexity"]))
    held_out = evaluation.held_out(run, "linear_probe")
    assert table.loc["linear_probe", "auroc"] == pytest.approx(roc_auc_score(wrong, held_out.risk))
    assert (table["auroc_low"] < table["auroc"]).all() and (table["auroc"] < table["auroc_high"]).all()
    assert table["seconds_per_answer"].tolist() == [1, 2, 3, 4] and set(table["n"]) == {200}


def test_folds_keep_groups_together(run):
    numbers = pd.Series(evaluation.fold_numbers(run))
    assert numbers.nunique() == 5 and (numbers.groupby(run.table["group"]).nunique() == 1).all()


def test_only_scores_that_are_not_probabilities_are_calibrated(run):
    np.testing.assert_array_equal(evaluation.held_out(run, "p_true").risk, run.table["p_true"])
    assert evaluation.held_out(run, "length").risk.mean() == pytest.approx((~run.table["correct"]).mean(), abs=0.02)


@pytest.mark.parametrize("method", ["perplexity", "linear_probe"])
def test_a_folds_risks_do_not_depend_on_its_own_labels(run, method, monkeypatch):
    numbers, before = evaluation.fold_numbers(run), evaluation.held_out(run, method).risk
    flipped = mechuq.add_label(
        run, "flipped", dict(zip(run.table["id"], run.table["correct"] ^ (numbers == 0), strict=True))
    )
    monkeypatch.setattr(evaluation.heldout, "fold_numbers", lambda run: numbers)
    after = evaluation.held_out(flipped, method).risk
    np.testing.assert_allclose(after[numbers == 0], before[numbers == 0])
    assert not np.allclose(after[numbers != 0], before[numbers != 0])


@pytest.mark.parametrize("method", PROBED)
def test_every_trained_method_finds_a_planted_signal(tmp_path, method):
    run = make_run(tmp_path, [method, *PARTS.get(method, [])], count=160, signal=3)
    assert mechuq.evaluate(run, [method], resamples=10)["auroc"].item() > 0.85


@pytest.mark.parametrize("method", PROBED)
def test_every_trained_method_is_at_chance_on_shuffled_labels_with_many_features(tmp_path, method):
    run = make_run(tmp_path, [method, *PARTS.get(method, [])], count=160, signal=3, layers=60, width=100)
    shuffled = np.random.default_rng(0).permutation(run.table["correct"])
    run = mechuq.add_label(run, "shuffled", pd.Series(shuffled, run.table["id"]))
    assert 0.35 < mechuq.evaluate(run, [method], resamples=10)["auroc"].item() < 0.65  # three standard errors


def test_a_paired_difference_is_tighter_than_its_two_intervals(tmp_path):
    run = make_run(tmp_path, ["perplexity", "length"], signal=1)
    near = run.table.set_index("id")["perplexity"] + np.random.default_rng(0).normal(0, 0.05, len(run))
    run = mechuq.add_scores(run, "near", near)
    table, paired = mechuq.evaluate(run).set_index("method"), mechuq.compare(run, "perplexity", "near").iloc[0]
    assert paired["difference"] == pytest.approx(table.loc["perplexity", "auroc"] - table.loc["near", "auroc"])
    assert paired["high"] - paired["low"] < 0.2 * (table["auroc_high"] - table["auroc_low"]).min()


def test_failures_shrink_the_common_examples_and_a_limit_does_not(tmp_path):
    run = make_run(tmp_path, ["perplexity", "sar", "verbalized"], limits={"sar": 40, "verbalized": 70})
    failure = {"method": "verbalized", "error": "No number.", "arrays": {}, "final": True}
    run.folder.add_results([failure | {"id": f"q{index}"} for index in range(70, 80)])
    table = mechuq.evaluate(mechuq.open_run(tmp_path))
    assert table[["n", "failures", "subset"]].to_numpy().tolist() == [[70, 0, False], [40, 0, True], [70, 10, False]]
    kept = run.table.iloc[:70]
    assert table["auroc"][0] == pytest.approx(roc_auc_score(~kept["correct"], kept["perplexity"]))


@pytest.mark.parametrize("n_wrong", [0, 3, 30])
def test_too_few_of_one_class_gives_the_counts_and_what_can_be_computed(tmp_path, n_wrong):
    run = make_run(tmp_path, ["perplexity", "dud"], wrong=np.arange(30) < n_wrong)
    with pytest.warns(UserWarning, match=f"{30 - n_wrong} right and {n_wrong} wrong"):
        table = mechuq.evaluate(run)
    assert table["auroc"].notna().tolist() == [n_wrong == 3, False] and table["ece"].isna().all()


def test_a_method_one_answer_short_is_still_ranked_with_the_rest(tmp_path):
    table = mechuq.evaluate(make_run(tmp_path, ["perplexity", "sar"], limits={"sar": 79}))
    assert table["n"].tolist() == [79, 79] and not table["subset"].any()


def test_a_bare_score_among_features_does_not_count_as_scored(tmp_path):
    run = make_run(tmp_path, ["llm_check"], limits={"llm_check": 79})
    run.folder.add_results([{"id": "q79", "method": "llm_check", "score": 0.0, "arrays": {}, "final": True}])
    assert mechuq.evaluate(mechuq.open_run(tmp_path))["n"].item() == 79


def test_runs_are_compared_side_by_side(run, tmp_path):
    other = make_run(tmp_path, ["perplexity"], dataset="other", seed=1)
    wide = evaluation.across_models([run, other]).set_index("method")
    assert wide.loc["perplexity", "other"] == mechuq.evaluate(other)["auroc"].item()
    assert wide.notna().sum().to_dict() == {"made_up": 4, "other": 1}


def test_an_unknown_method_is_named(run):
    with pytest.raises(MechuqError, match="no method 'dud'"):
        mechuq.compare(run, "dud", "length")


@pytest.mark.parametrize("progress", [True, False])
def test_evaluating_shows_progress_if_asked(tmp_path, capsys, monkeypatch, progress):
    monkeypatch.setattr(comparison, "tqdm", lambda *given, delay, **options: tqdm(*given, **options))
    mechuq.evaluate(make_run(tmp_path, ["perplexity", "length"], count=20), resamples=10, progress=progress)
    assert ("Evaluating: 100%" in capsys.readouterr().err) == progress


def test_a_probe_that_overfits_is_not_taken_at_its_word(tmp_path):
    mechuq.probes.register_probe("sharp", partial(SVC, C=1e4, gamma=0.05))
    with make_run(tmp_path, ["saplma"], count=200, signal=0).folder.editing() as manifest:
        manifest["methods"]["saplma"]["probe"] = "sharp"
    run = mechuq.open_run(tmp_path)
    assert mechuq.evaluate(run, resamples=2)["ece"].item() < 0.1


def test_old_and_new_runs_of_one_model_group_and_other_weights_do_not():
    old = {"fingerprint": "sampled"}
    new, edited = (old | {"weights": {"exact": exact, "dtypes": {"float32": 1}}} for exact in ("a", "b"))
    assert comparison.model_numbers([old, new, edited, {"fingerprint": "other"}, new, old]) == [0, 0, 1, 2, 0, 0]
