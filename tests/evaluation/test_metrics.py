from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from mechuq.errors import MechuqError
from mechuq.evaluation.metrics import auroc, ece, prr, rejection_curve, reliability

WRONG, RISK = [0, 1, 0, 1], [0.1, 0.2, 0.7, 0.9]


def test_worked_example():
    assert auroc(WRONG, RISK) == 0.75
    assert ece(WRONG, RISK) == pytest.approx(0.425)
    assert prr(WRONG, RISK) == pytest.approx(4 / 7)


def with_both_classes(values):
    return st.lists(st.tuples(st.booleans(), values), min_size=2).filter(lambda rows: len(dict(rows)) == 2)


@settings(derandomize=True, deadline=None, database=None)
@given(with_both_classes(st.integers(-2, 2) | st.floats(-1e300, 1e300)))
def test_auroc_equals_scikit_learns(rows):
    wrong, score = map(np.array, zip(*rows, strict=True))
    assert auroc(wrong, score) == pytest.approx(roc_auc_score(wrong, score), abs=1e-12)


def test_infinite_scores_rank_and_tie():
    assert auroc([0, 0, 1], [-np.inf, np.inf, np.inf]) == 0.75


@settings(derandomize=True, deadline=None, database=None)
@given(with_both_classes(st.integers(0, 997)))  # a prime, so that no risk is within rounding of a bin's edge
def test_reliability_equals_scikit_learns_and_sums_to_ece(rows):
    wrong, steps = map(np.array, zip(*rows, strict=True))
    risk = steps / 997
    table = reliability(wrong, risk, bins=15)
    np.testing.assert_allclose(table[["accuracy", "confidence"]].T, calibration_curve(~wrong, 1 - risk, n_bins=15))
    assert ece(wrong, risk, 15) == pytest.approx(np.average(abs(table.accuracy - table.confidence), weights=table.n))


def test_bins_are_closed_on_the_right_with_zero_in_the_first():
    table = reliability([0, 1, 0, 1], [1.0, 0.9, 0.7, 0.0])
    assert table[["high", "n"]].to_numpy().tolist() == [[0.1, 2], [0.3, 1], [1.0, 1]]


def test_prr_averages_over_the_orders_of_ties():
    wrong, score = np.array([0, 1, 0, 1, 1]), np.array([0, 0, 1, 1, 1])
    broken = [prr(wrong, score + np.array(order) / 10) for order in permutations(range(5))]
    assert prr(wrong, score) == pytest.approx(np.mean(broken))


def test_prr_is_one_for_the_oracle_and_zero_for_a_constant():
    assert prr(WRONG, WRONG) == pytest.approx(1)
    assert prr(WRONG, [3] * 4) == pytest.approx(0)


def test_rejection_curve():
    expected = [[0, 1 / 2, 1 / 2, 0.5], [0.25, 2 / 3, 2 / 3, 0.5], [0.5, 1 / 2, 1, 0.5], [0.75, 1, 1, 0.5]]
    np.testing.assert_allclose(rejection_curve(WRONG, RISK)[["rejected", "accuracy", "oracle", "random"]], expected)


@pytest.mark.parametrize("metric", [auroc, prr])
@pytest.mark.parametrize("label", [0, 1])
def test_ranking_one_class_is_nan(metric, label):
    assert np.isnan(metric([label] * 4, RISK))


@pytest.mark.parametrize(
    ("metric", "wrong", "score", "message"),
    [
        (auroc, [0, 1], [0.1, np.nan], "1 of 2 scores are NaN"),
        (auroc, [0, 2], [0.1, 0.2], "Labels must be"),
        (prr, [0, 1], [0.1], "one score for each"),
        (prr, [], [], "one score for each"),
        (ece, [0, 1], [0.1, 1.5], "between 0 and 1"),
    ],
)
def test_bad_input_is_refused(metric, wrong, score, message):
    with pytest.raises(MechuqError, match=message):
        metric(wrong, score)
