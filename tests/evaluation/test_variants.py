"""DUD's two directions in the analyses, and each variant beside the paper's picture."""

import numpy as np
import pytest
from scipy.stats import rankdata

import mechuq
from mechuq import MechuqError, evaluation
from mechuq.evaluation.dud import chance_range, papers_layers
from tests.evaluation.trials import with_noise_trial
from tests.standins import quick_statistics
from tests.synthetic import make_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = with_noise_trial(make_run(tmp_path_factory.mktemp("run"), ["perplexity"], 80), {"weak": 1, "strong": 10})
    run = with_noise_trial(run, {"down_10": 10, "down_1": 1}, "dud_noising_answer")
    return with_noise_trial(run, {"whole": 1}, "dud_noising_answer", "prompt")


def test_a_variant_with_the_papers_picture_shows_every_part_of_it(tmp_path, monkeypatch):
    run = with_noise_trial(make_run(tmp_path, ["length"], 80, layers=32), {"down": 1}, "dud_noising")
    wrong, shape = ~run.table["correct"].to_numpy(dtype=bool), np.full((2, 32), -0.1)
    shape[0, :6], shape[1, 20:29], shape[0, 31] = -0.5, -0.8, 0.1
    scores = np.where(wrong, 3, 1)[:, None] * shape.flatten()
    monkeypatch.setattr(
        type(run), "features", lambda *_: scores + np.random.default_rng(0).normal(0, 1e-3, scores.shape)
    )
    [row] = evaluation.dud_variants(run, resamples=50).itertuples()
    assert (row.direction, row.span, row.negative_share) == ("corrupt", "query", pytest.approx(63 / 64))
    depth = 1 + 2 * wrong.mean()
    assert (row.early_valley, row.late_valley) == pytest.approx((-0.4 * depth, -0.7 * depth), abs=1e-3)
    assert (row.mean_wrong / row.mean_right, row.gap) == pytest.approx((3, 2 * shape.mean()), abs=1e-2)
    assert row.gap_high < 0 and row.best_auroc == row.auroc == 1 > row.chance_high


def test_variants_that_know_nothing_do_not_beat_chance(run, tmp_path):
    table = evaluation.dud_variants(run, resamples=50).set_index("method")
    assert table["negative_share"].to_dict() == {"weak": 0, "strong": 0, "down_10": 1, "down_1": 1, "whole": 1}
    assert (table["best_auroc"] < table["chance_high"]).all()
    assert table["auroc"].tolist() == mechuq.evaluate(run, list(table.index), 50)["auroc"].tolist()
    with pytest.raises(MechuqError, match="no results of dud"):
        evaluation.dud_variants(make_run(tmp_path, ["length"], 10))


def test_the_range_of_chance_is_that_of_the_best_of_so_many_useless_sites():
    """Ranks of noise in five folds of 50 answers, 10 of them wrong, at 24 sites, 1,000 times over."""
    ranks = rankdata(np.random.default_rng(1).random((5, 1000, 24, 50), dtype=np.float32), axis=-1)
    by_fold = (ranks[..., :10].mean(-1) - 5.5) / 40
    others = (by_fold.sum(0) - by_fold) / 4
    best = np.where(others >= 0.5, by_fold, 1 - by_fold).mean(0).max(-1)
    assert list(chance_range(250, 50, 24).values()) == pytest.approx(np.percentile(best, [2.5, 97.5]), abs=0.01)


@pytest.mark.parametrize(("layers", "expected"), [(32, range(6, 23)), (64, range(12, 46)), (1, range(1))])
def test_the_papers_layers_are_scaled_to_the_model(layers, expected):
    assert papers_layers(6, 22, layers) == expected


def test_each_direction_and_span_has_its_own_noise_trial(run):
    table = evaluation.noise_trial(run, resamples=20)
    assert table["method"].unique().tolist() == ["weak", "strong", "down_1", "down_10"]
    assert table.set_index(["method", "features"])["auroc"]["down_10", "not divided"] > 0.95


def test_noising_does_not_stand_for_the_papers_method(run, monkeypatch):
    quick_statistics(monkeypatch)
    verdicts = evaluation.claims(run).set_index("claim")["verdict"]
    assert verdicts["Restoration scores are mostly negative"] == "does not hold"
    assert verdicts["Noising scores are mostly negative"] == "holds"
