import numpy as np
import pytest

from mechuq.errors import MechuqError
from mechuq.probes import folds
from mechuq.probes.base import inner_splits

WRONG = (np.random.default_rng(0).random(200) < 0.3).astype(int)
GROUPS = np.array([f"paragraph {row // 4}" for row in range(200)])


def test_folds_are_stratified_and_keep_groups_together():
    numbers = folds(WRONG, GROUPS, seed=0)
    assert set(numbers) == set(range(5))
    assert all(np.ptp(numbers[name == GROUPS]) == 0 for name in GROUPS)
    assert all(abs(WRONG[numbers == number].mean() - WRONG.mean()) < 0.05 for number in range(5))


def test_folds_follow_the_seed_and_not_the_order_of_rows():
    order = np.random.default_rng(1).permutation(200)
    assert np.array_equal(folds(WRONG[order], GROUPS[order], seed=3), folds(WRONG, GROUPS, seed=3)[order])
    assert not np.array_equal(folds(WRONG, GROUPS, seed=3), folds(WRONG, GROUPS, seed=4))


@pytest.mark.parametrize(
    ("wrong", "groups", "message"),
    [
        ([0] * 20, range(20), "20 right and 0 wrong"),
        ([1] * 20, range(20), "0 right and 20 wrong"),
        ([1] * 4 + [0] * 16, range(20), "16 right and 4 wrong"),
        ([0, 1] * 10, [0, 1, 2, 3] * 5, "at least 5 groups.* in 4 groups"),
        ([1] * 5 + [0] * 15, [0] * 5 + list(range(1, 16)), "wrong answers lie in too few groups"),
    ],
)
def test_folds_refuse_with_the_counts(wrong, groups, message):
    with pytest.raises(MechuqError, match=message):
        folds(wrong, list(groups), seed=0)


def test_inner_splits_keep_groups_together():
    splits = inner_splits(WRONG, GROUPS, seed=0)
    assert len(splits) == 5
    assert all(set(GROUPS[train]).isdisjoint(GROUPS[held_out]) for train, held_out in splits)


def test_inner_splits_shrink_with_the_rarer_class():
    wrong = np.array([1, 1] + [0] * 18)
    assert len(inner_splits(wrong, None, seed=0)) == 2
    assert inner_splits(wrong, np.arange(20) // 2, seed=0) == []
    assert inner_splits(wrong[1:], None, seed=0) == []


def test_large_data_is_split_once():
    assert len(inner_splits(np.arange(6000) % 2, None, seed=0)) == 1
