import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from mechuq.probes import CombinedProbe, FusedProbe

rng = np.random.default_rng(0)
WRONG = rng.integers(2, size=600)
NOISE = rng.normal(size=(600, 60))


def test_with_fixed_variances_it_is_scikit_learns_regression():
    X = NOISE + 0.3 * WRONG[:, None]
    ours = CombinedProbe([10], [0.25, 0.25], trust=None).fit(X, WRONG)
    np.testing.assert_allclose(
        ours.decision_function(X), FusedProbe([10]).fit(X, WRONG).decision_function(X), atol=0.01
    )


def test_the_block_with_the_signal_gains_weight_and_the_others_lose_it():
    X = NOISE + 0.5 * np.outer(WRONG, np.arange(60) // 20 == 1)
    first, second, third = CombinedProbe([20, 40]).fit(X, WRONG).variances_
    assert max(first, third) < 0.5 and second > 2


def test_the_offset_counts_as_it_is_and_labels_can_overturn_it():
    X = np.column_stack([NOISE[:, 0] + WRONG, NOISE[:, 1]])
    scores = CombinedProbe([1], [0, 0], has_offset=True).fit(X, WRONG).decision_function(X)
    assert np.ptp(scores - X[:, 0]) < 1e-5
    misleading = np.column_stack([-X[:, 0], X[:, 0]])
    scores = CombinedProbe([1], [0, 1], has_offset=True).fit(misleading, WRONG).decision_function(misleading)
    expected = LogisticRegression().fit(X[:, :1], WRONG).decision_function(X[:, :1])
    assert roc_auc_score(WRONG, scores) == pytest.approx(roc_auc_score(WRONG, expected))
    np.testing.assert_allclose(scores, expected, atol=0.1)
