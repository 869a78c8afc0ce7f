import numpy as np
import pytest

from mechuq.errors import MechuqError
from mechuq.evaluation.intervals import interval, resample
from mechuq.evaluation.metrics import auroc

GROUPS = np.array(list("abacbadd"))


def test_groups_are_drawn_whole_and_with_replacement():
    counts = resample(lambda rows: np.bincount(rows, minlength=8), GROUPS, seed=0, resamples=250)
    assert counts.shape == (250, 8)
    assert all(np.ptp(counts[:, name == GROUPS], axis=1).max() == 0 for name in "abcd")
    assert (counts[:, [0, 1, 3, 6]].sum(axis=1) == 4).all()
    assert counts.max() > 1


def test_the_seed_pairs_methods():
    first = resample(np.sum, GROUPS, seed=0)
    assert first.shape == (1000,)
    assert np.array_equal(resample(lambda rows: -rows.sum(), GROUPS, seed=0), -first)
    assert not np.array_equal(resample(np.sum, GROUPS, seed=1), first)


def test_width_follows_the_number_of_groups_and_not_of_rows():
    values = np.random.default_rng(0).normal(size=100).repeat(9)
    low, high = interval(resample(lambda rows: values[rows].mean(), np.arange(900) // 9, seed=0))
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.15)


@pytest.mark.filterwarnings("error")
def test_one_class_resamples_are_nan_and_left_out():
    wrong = GROUPS == "c"
    values = resample(lambda rows: auroc(wrong[rows], wrong[rows]), GROUPS, seed=0)
    assert np.isnan(values).mean() == pytest.approx(0.75**4 + 0.25**4, abs=0.06)
    assert interval(values) == (1, 1)
    assert np.isnan(interval(np.full(3, np.nan))).all()


def test_interval_is_the_middle_95_percent():
    assert interval(np.arange(1001.0)) == pytest.approx((25, 975))


def test_one_group_is_refused():
    with pytest.raises(MechuqError, match="at least 2 groups"):
        resample(np.sum, ["a", "a"], seed=0)
