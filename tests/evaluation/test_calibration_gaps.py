import numpy as np
import pytest

import mechuq
from mechuq.evaluation import ece_interval, held_out
from mechuq.evaluation.intervals import Gaps, resample
from mechuq.evaluation.metrics import bin_gaps, ece
from tests.evaluation.simulated import CHANCES, SPREADS, answers, true_error
from tests.synthetic import make_run

EVEN = SPREADS["even"]


@pytest.mark.parametrize("chance", ["calibrated", "too low"])
@pytest.mark.parametrize(("count", "group_size"), [(80, 1), (200, 5), (1000, 1)])
def test_the_interval_holds_the_true_error_and_always_the_estimate(chance, count, group_size):
    rng, truth, found = np.random.default_rng(0), true_error(CHANCES[chance], EVEN), []
    for _ in range(60):
        wrong, risk, groups = answers(rng, count, group_size, CHANCES[chance], EVEN)
        found.append((ece(wrong, risk), *ece_interval(wrong, risk, groups, resamples=60)))
    estimate, low, high = np.transpose(found)
    assert ((low <= estimate) & (estimate <= high)).all()
    assert ((low <= truth) & (truth <= high)).mean() >= 0.9
    if count == 1000:  # it is not merely wide
        assert (high - low).max() < 0.1 and (low > truth / 2).all() == (chance != "calibrated")


def test_a_paired_difference_allows_for_unequal_bias():
    """Both are calibrated, but the risk that fills ten bins has thrice the bias of that which fills one."""
    rng, found = np.random.default_rng(0), []
    for _ in range(40):
        wrong, risk, groups = answers(rng, 80, 1, CHANCES["calibrated"], EVEN)
        spread, flat = (gaps_of(wrong, one, groups) for one in (risk, np.full(80, 0.5)))
        found.append((spread.ece - flat.ece, *spread.interval_minus(flat)))
    difference, low, high = np.transpose(found)
    assert difference.mean() > 0.05 and ((low <= difference) & (difference <= high)).all()
    assert ((low <= 0) & (high >= 0)).mean() >= 0.9
    assert spread.interval_minus(spread) == (0, 0)


def gaps_of(wrong, risk, groups):
    draws = resample(lambda rows: bin_gaps(wrong[rows], risk[rows]), groups, seed=0, resamples=60)
    return Gaps.of(bin_gaps(wrong, risk), draws, len(groups))


def test_evaluate_and_compare_give_these_intervals(tmp_path):
    run = make_run(tmp_path, ["perplexity"], count=400)
    run = mechuq.add_scores(run, "alarmed", dict.fromkeys(run.table["id"], 0.99), probability=True)
    expected = ece_interval(~run.table["correct"], held_out(run, "perplexity").risk, run.table["group"])
    assert mechuq.evaluate(run).loc[0, ["ece_low", "ece_high"]].tolist() == pytest.approx(expected)
    paired = mechuq.compare(run, "alarmed", "perplexity").set_index("metric").loc["ece"]
    assert 0.3 < paired["low"] < paired["difference"] < paired["high"] < 0.65
