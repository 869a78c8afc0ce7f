"""The layer, strength, threshold, column and epoch that probes choose inside `fit`."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mechuq.errors import MechuqError
from mechuq.probes import DUDProbe, LinearProbe, SEPProbe, SignedColumn
from mechuq.probes.base import inner_splits
from mechuq.probes.linear import _path_losses, entropy_threshold

WRONG = np.arange(120) % 2
STATES = np.random.default_rng(0).normal(size=(120, 4, 10))
STATES[:, 1, 3] -= 3 * WRONG
ENTROPY = 0.1 + 1.5 * WRONG + np.random.default_rng(1).uniform(0, 0.4, 120)


def test_linear_probe_is_logistic_regression_on_the_telling_layer():
    probe = LinearProbe().fit(STATES, WRONG)
    plain = make_pipeline(StandardScaler(), LogisticRegression(C=probe.C_)).fit(STATES[:, 1], WRONG)
    assert probe.layer_ == 1
    np.testing.assert_allclose(probe.predict_proba(STATES), plain.predict_proba(STATES[:, 1]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_candidates_losses_are_those_of_scikit_learns_regression(dtype):
    X, grid, (train, held_out) = STATES[:, 1].astype(dtype), [0.01, 0.3, 10], inner_splits(WRONG, None, seed=0)[0]
    plain, expected = make_pipeline(StandardScaler(), LogisticRegression(warm_start=True, tol=1e-3)), []
    for C in grid:
        plain.set_params(logisticregression__C=C).fit(X[train], WRONG[train])
        expected.append(log_loss(WRONG[held_out], plain.predict_proba(X[held_out]), normalize=False))
    np.testing.assert_allclose(_path_losses(X, WRONG, (train, held_out), grid), expected, rtol=1e-4)


def test_linear_probe_is_not_misled_by_copies_within_a_group():
    rng = np.random.default_rng(0)
    X, wrong, groups = (array.repeat(4, axis=0) for array in (rng.normal(size=(60, 80)), WRONG[:60], np.arange(60)))
    assert LinearProbe().fit(X, wrong, groups).C_ < LinearProbe().fit(X, wrong).C_


def test_another_shape_is_refused():
    with pytest.raises(MechuqError, match=r"\(4, 10\), not \(3, 10\)"):
        LinearProbe().fit(STATES, WRONG).predict_proba(STATES[:, :3])


def test_sep_threshold_is_the_first_cut_between_the_clusters():
    assert entropy_threshold(np.array([0, 0.105, 0.9, 0.99])) == pytest.approx(0.11)


def test_sep_is_default_logistic_regression_on_high_entropy():
    probe = SEPProbe().fit(STATES, ENTROPY)
    plain = LogisticRegression().fit(STATES[:, 1], WRONG)
    assert probe.layer_ == 1
    np.testing.assert_allclose(probe.predict_proba(STATES), plain.predict_proba(STATES[:, 1]))


def test_sep_cross_validates_on_a_continuous_target():
    high = cross_val_predict(SEPProbe(), STATES[:, 1], ENTROPY, cv=2)
    assert ((high > 0.5) == WRONG).mean() > 0.8


def test_sep_refuses_the_ranks_that_scikit_learn_puts_in_place_of_entropies():
    with pytest.raises(MechuqError, match="got ranks"):
        cross_val_predict(SEPProbe(), STATES[:, 1], ENTROPY, cv=2, method="predict_proba")


@pytest.mark.parametrize("entropy", [0.0, 1.3])
def test_sep_is_constant_on_a_constant_target(entropy):
    assert (SEPProbe().fit(STATES, np.full(120, entropy)).predict_proba(STATES) == 0.5).all()


def test_signed_column_flips_and_standardises_the_best_column():
    probe, column = SignedColumn().fit(STATES, WRONG), STATES[:, 1, 3]
    assert (probe.column_, probe.sign_) == (13, -1)
    np.testing.assert_allclose(probe.decision_function(STATES), (column.mean() - column) / column.std())
    assert not hasattr(probe, "predict_proba")


def test_dud_probe_has_the_papers_widths_and_keeps_its_best_epoch():
    X = STATES[:, 0]
    probe = DUDProbe().fit(X, WRONG)
    _, held_out = inner_splits(WRONG, None, seed=0)[0]
    shapes = [array.shape for array in probe.weights_.values() if array.ndim == 2]
    assert shapes == [(128, 10), (64, 128), (32, 64), (1, 32)]
    assert len(probe.held_out_losses_) == min(50, np.argmin(probe.held_out_losses_) + 11)
    kept = log_loss(WRONG[held_out], probe.predict_proba(X[held_out]))
    assert kept == pytest.approx(min(probe.held_out_losses_), abs=1e-5)


def test_dud_probe_ignores_the_units_of_its_features():
    X = STATES[:40, 1]
    risks = [DUDProbe().fit(scaled, WRONG[:40]).predict_proba(scaled) for scaled in (X, 1024 * X)]
    np.testing.assert_allclose(*risks)
