"""Stratified splits that keep groups together: the folds of an evaluation, and the splits inside a probe's `fit`."""

from functools import lru_cache

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from mechuq.errors import MechuqError

Rows = Int[np.ndarray, " rows"]
Split = tuple[Rows, Rows]

INNER_FOLDS = 5
# More held-out rows than this barely sharpen a choice of layer, and every further split costs a fit per candidate.
ENOUGH_HELD_OUT = 1000


def folds(wrong: ArrayLike, groups: ArrayLike, seed: int, n_folds: int = 5) -> Int[np.ndarray, " n"]:
    """Each row's fold, from 0. It depends on the groups' names, their labels and the seed, not on the rows' order."""
    labels = np.asarray(wrong, dtype=int)
    n_wrong, n_groups = int(labels.sum()), len(np.unique(groups))
    n_right = len(labels) - n_wrong
    counts = f"{n_right} right and {n_wrong} wrong answers in {n_groups} groups"
    if min(n_right, n_wrong) < n_folds:
        raise MechuqError(f"{n_folds} folds need at least {n_folds} right and {n_folds} wrong answers: got {counts}.")
    if n_groups < n_folds:
        raise MechuqError(f"{n_folds} folds need at least {n_folds} groups: got {counts}.")
    numbers = np.empty(len(labels), dtype=int)
    for number, (train, test) in enumerate(_group_splits(labels, groups, seed, n_folds)):
        if np.ptp(labels[train]) == 0:
            kind = "right" if labels[train[0]] else "wrong"
            raise MechuqError(f"The {kind} answers lie in too few groups for every fold to train on one: got {counts}.")
        numbers[test] = number
    return numbers


def inner_splits(labels: Int[np.ndarray, " n"], groups: ArrayLike | None, seed: int | None) -> list[Split]:
    """Up to five (train, held-out) splits with both classes on both sides; none where the data allows none."""
    n_groups = len(labels) if groups is None else len(np.unique(groups))
    n_splits = min(INNER_FOLDS, n_groups, *np.bincount(labels, minlength=2))
    if n_splits < 2:
        return []
    if groups is None:
        # The splitter would draw from numpy's global generator if it were handed None.
        state = int(np.random.default_rng(seed).integers(2**32))
        splits = list(StratifiedKFold(n_splits, shuffle=True, random_state=state).split(labels, labels))
    else:
        splits = _group_splits(labels, groups, seed, n_splits)
    usable = [split for split in splits if all(len(np.unique(labels[side])) == 2 for side in split)]
    held_out = np.cumsum([len(rows) for _, rows in usable])
    return usable[: np.searchsorted(held_out, ENOUGH_HELD_OUT) + 1]


def _group_splits(labels: Int[np.ndarray, " n"], groups: ArrayLike, seed: int | None, n_splits: int) -> list[Split]:
    # Renumbering the sorted names shuffles the groups, and leaves the splitter itself deterministic.
    names, group_of_row = np.unique(groups, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(names))[group_of_row]
    return list(_stratified_splits(tuple(labels.tolist()), tuple(shuffled.tolist()), n_splits))


@lru_cache(maxsize=16)
def _stratified_splits(labels: tuple[int, ...], groups: tuple[int, ...], n_splits: int) -> list[Split]:
    """Kept, since the splitter loops over the groups in Python, and every probe of a run asks for the same splits."""
    return list(StratifiedGroupKFold(n_splits).split(labels, labels, groups))
