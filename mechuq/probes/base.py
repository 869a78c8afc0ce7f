"""What the probes share: checks of their input, z-scores, scikit-learn's predictions, and splits.

Splits are stratified and keep groups together: the folds of an evaluation, and those inside a probe's `fit`.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted

from mechuq.errors import MechuqError

Tokens = Float[np.ndarray, "time variables"]
Rows = Int[np.ndarray, " rows"]
Split = tuple[Rows, Rows]

FOLDS, INNER_FOLDS = 5, 5
# More held-out rows than this barely sharpen a choice of layer, and every further split costs a fit per candidate.
ENOUGH_HELD_OUT = 1000


class Probe(BaseEstimator):
    """An estimator whose `decision_function` rises with the risk."""

    example_shape_: tuple[int, ...]

    @property
    def classes_(self) -> Int[np.ndarray, " 2"]:
        return np.array([0, 1])

    def decision_function(self, X: Any) -> Float[np.ndarray, " n"]:
        raise NotImplementedError

    def _features(self, X: ArrayLike, *, fitting: bool = False, max_dims: int = 2) -> Float[np.ndarray, "n ..."]:
        """X as a finite array, whose examples after `fit` must have the shape that they had in it."""
        features = check_array(X, dtype=[np.float64, np.float32], ensure_2d=False, allow_nd=True)
        if features.ndim > max_dims:
            raise MechuqError(f"{type(self).__name__} takes at most {max_dims} axes, not shape {features.shape}.")
        if features.ndim == 1:
            features = features[:, None]
        if fitting:
            self.example_shape_ = features.shape[1:]
        check_is_fitted(self)
        if features.shape[1:] != tuple(self.example_shape_):
            raise MechuqError(f"The probe was fitted on shape {self.example_shape_}, not {features.shape[1:]}.")
        return features

    def _fit_scaler(self, rows: Float[np.ndarray, "n features"]) -> None:
        scaler = StandardScaler().fit(rows)
        self.mean_, self.scale_ = scaler.mean_, scaler.scale_

    def _scaled(self, rows: Float[np.ndarray, "n features"]) -> Float[np.ndarray, "n features"]:
        return (rows - self.mean_) / self.scale_


class LogOddsMixin:
    """For a probe whose `decision_function` is the log-odds of class 1."""

    def predict_proba(self: Any, X: Any) -> Float[np.ndarray, "n 2"]:
        """Column 1 is the risk."""
        risk = expit(self.decision_function(X))
        return np.column_stack([1 - risk, risk])


class Classifier(ClassifierMixin, Probe):
    """A probe trained on wrong = 1."""

    def predict(self, X: Any) -> Int[np.ndarray, " n"]:
        return (self.decision_function(X) > 0).astype(int)


def binary_labels(X: Any, y: ArrayLike, groups: ArrayLike | None) -> Int[np.ndarray, " n"]:
    """The labels as 0 and 1, refused unless both occur and nothing else does."""
    check_consistent_length(X, y, groups)
    values = np.unique(y).tolist()
    if values != [0, 1]:
        raise MechuqError(f"A probe needs both right (0) and wrong (1) answers and no other label: got {values[:5]}.")
    return np.asarray(y, dtype=int)


def by_layer(features: Float[np.ndarray, "n ..."]) -> Float[np.ndarray, "n layers width"]:
    """Plain feature vectors count as a single layer."""
    return features.reshape(len(features), -1, features.shape[-1])


def token_arrays(X: Iterable[ArrayLike], variables: int | None = None) -> list[Tokens]:
    answers = [np.asarray(answer, dtype=float) for answer in X]
    for index, answer in enumerate(answers):
        if answer.shape[:1] == (0,):
            continue
        if answer.ndim != 2 or answer.shape[1] != (variables := variables or answer.shape[1]):
            raise MechuqError(f"Answer {index} has shape {answer.shape}, not [tokens, {variables or 'variables'}].")
        if not np.isfinite(answer).all():
            raise MechuqError(f"Answer {index} holds NaN or infinity.")
    return answers


def folds(wrong: ArrayLike, groups: ArrayLike, seed: int, n_folds: int = FOLDS) -> Int[np.ndarray, " n"]:
    """Each row's fold, from 0. It depends on the groups' names, their labels and the seed, not on the rows' order.

    It is refused if a class or the groups are fewer than the folds, or if a fold would train on one class.
    """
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
